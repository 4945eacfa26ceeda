"""CPython's own tests of subprocesses give the same results with `install` as without."""

import importlib.util
import json

import pytest

pytestmark = [pytest.mark.peer, pytest.mark.timeout(1200)]

RUNNER = """
    import json, unittest
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromName({module!r}).run(result)
    outcomes = {{test.id(): "failed: " + why for test, why in result.failures + result.errors}}
    outcomes |= {{test.id(): "skipped" for test, _ in result.skipped}}
    with open("outcomes.json", "w") as file:
        json.dump([result.testsRun, outcomes], file)
"""


@pytest.mark.parametrize("module", ["test.test_subprocess", "test.test_asyncio.test_subprocess"])
def test_the_results_are_the_same(box, module):
    if importlib.util.find_spec("test.support") is None:
        pytest.skip("this Python was installed without its tests")
    runs = []
    for install in (False, True):
        result = box.worker(RUNNER.format(module=module), install=install, timeout=550)
        assert result.returncode == 0 and b"otel-sandbox:" not in result.stderr, result.stderr
        runs.append(json.loads((box.folder / "outcomes.json").read_text()))
    (count, without), (count_installed, installed) = runs
    assert count == count_installed > 30
    assert len(box.events("sandbox.process.exit")) > 30
    differences = [
        f"{test} {installed.get(test, 'passed')}"
        for test in sorted(without.keys() | installed.keys())
        if without.get(test, "").partition(":")[0] != installed.get(test, "").partition(":")[0]
    ]
    assert not differences, "\n".join(differences)
    print(f"{module}: {count} tests, of which {len(without)} fail or are skipped either way")
