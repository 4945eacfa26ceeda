"""anyio's and pexpect's own tests of children give the same results with `install` as without."""

import json
import os
import shutil
import sys

import pytest

from tests.children.suites import assert_as_without
from tests.peers.namespace import loopback_namespace
from tests.peers.sources import source

pytestmark = [pytest.mark.peer, pytest.mark.timeout(1800)]

# Only the files on subprocesses and terminals. None of them uses the network or ssh.
PEXPECT_FILES = """async ctrl_chars delay dotall env expect isalive log misc missing_command
    popen_spawn repr run timeout_pattern unicode winsize"""
LIBRARIES = {
    "anyio": ("4.16.0", ["pytest>=9", "pytest-mock", "trio"], "subprocesses to_process"),
    "pexpect": ("4.9.0", [], PEXPECT_FILES),
}
# These fail by chance, with or without this package.
RACY = [
    # pexpect: it reads `exitstatus` after an EOF, at which the child may not have been reaped.
    "tests/test_env.py::TestCaseEnv::test_spawn_uses_env",
    # pexpect: bash shows no new prompt for a SIGINT that comes between its prompt and its read.
    "tests/test_async.py::AsyncTests::test_async_replwrap_multiline",
]
# After each signal, `terminate` gives a child 0.1 s to die, which a busy machine does not keep.
PATIENT_PEXPECT = """
    import pexpect, ptyprocess

    for kind in (pexpect.spawn, ptyprocess.PtyProcess):
        kind.delayafterterminate = property(lambda _: 1.5, lambda *_: None)
"""
# Each test is a tool call, so that what it reads is recorded.
RUNNER = """
    import json, pytest
    import otel_sandbox

    outcomes = {}

    class Plugin:
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_call(self, item):
            with otel_sandbox.tool_call(item.name):
                return (yield)

        def pytest_runtest_logreport(self, report):
            if report.when == "call" or not report.passed:
                outcomes[report.nodeid] = [report.outcome, report.longreprtext[-2000:]]

    if __name__ == "__main__":
        if sys.argv[1] == "True":
            otel_sandbox.install()
        os.chdir(sys.argv[2])
        pytest.main(["-q", "--capture=sys", "--timeout=120", *sys.argv[3:]], [Plugin()])
        with open("outcomes.json", "w") as file:
            json.dump(outcomes, file)
"""


@pytest.mark.parametrize("name", LIBRARIES)
def test_the_results_are_the_same(box, pytestconfig, name):
    version, requirements, files = LIBRARIES[name]
    original, site = source(name, version, requirements)
    tree = shutil.copytree(original, box.folder / "source")
    env = {
        "PYTHONPATH": os.pathsep.join([str(site), box.environ.get("PYTHONPATH", "")]),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "OTEL_LOGS_EXPORTER": "none",
        "OTEL_TRACES_EXPORTER": "none",
    }
    script = box.script(PATIENT_PEXPECT + RUNNER if name == "pexpect" else RUNNER, install=False)
    words = [f"tests/test_{file}.py" for file in files.split()]
    words += [f"--deselect={test}" for test in RACY]

    def run(install=False):
        with loopback_namespace() as inside:
            result = box.run([*inside, *script, str(install), tree, *words], env=env, timeout=850)
        assert result.returncode == 0 and b"otel-sandbox:" not in result.stderr, result.stderr
        outcomes = json.loads((tree / "outcomes.json").read_text())
        passed = sum(outcome == "passed" for outcome, _ in outcomes.values())
        assert passed > 80, result.stdout.decode()[-3000:]
        return outcomes

    assert_as_without(pytestconfig, f"{name}-{version}", run(install=True), run)
    assert box.command("show", env=env).stdout.count(b"pid ") > 50
