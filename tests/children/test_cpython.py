"""CPython's own tests of subprocesses give the same results with `install` as without."""

import importlib.util
import json

import pytest

from tests.children.suites import assert_as_without

pytestmark = [pytest.mark.peer, pytest.mark.timeout(1200)]

RUNNER = """
    import json, unittest
    outcomes = {{}}

    class Result(unittest.TestResult):
        def startTest(self, test):
            outcomes[test.id()] = ["passed", ""]

    result = Result()
    unittest.defaultTestLoader.loadTestsFromName({module!r}).run(result)
    outcomes |= {{test.id(): ["failed", why] for test, why in result.failures + result.errors}}
    outcomes |= {{test.id(): ["skipped", why] for test, why in result.skipped}}
    with open("outcomes.json", "w") as file:
        json.dump(outcomes, file)
"""


@pytest.mark.parametrize("module", ["test.test_subprocess", "test.test_asyncio.test_subprocess"])
def test_the_results_are_the_same(box, pytestconfig, module):
    if importlib.util.find_spec("test.support") is None:
        pytest.skip("this Python was installed without its tests")

    def run(install=False):
        result = box.worker(RUNNER.format(module=module), install=install, timeout=550)
        assert result.returncode == 0 and b"otel-sandbox:" not in result.stderr, result.stderr
        return json.loads((box.folder / "outcomes.json").read_text())

    installed = run(install=True)
    assert_as_without(pytestconfig, module, installed, run)
    assert len(installed) > 30
    assert len(box.events("sandbox.process.exit")) > 30
