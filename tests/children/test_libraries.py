"""anyio's and pexpect's own tests of children give the same results with `install` as without."""

import json
import os
import shutil
import sys

import pytest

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
# Two races that make pexpect's tests fail by chance, with or without this package.
WITHOUT_RACES = """
    import pexpect, psutil, signal, time

    def read_and_reap(self, *args, read=pexpect.spawn.read_nonblocking, **kwargs):
        # The tests read `exitstatus` after an EOF, but pexpect reaps at none that it waited for.
        try:
            return read(self, *args, **kwargs)
        except pexpect.EOF:
            self.isalive()
            raise

    def kill_when_asleep(self, number, kill=pexpect.spawn.kill):
        # Bash shows no new prompt for a SIGINT that comes between its prompt and its read.
        while number == signal.SIGINT and self.isalive() and is_running(self.pid):
            time.sleep(0.001)
        kill(self, number)

    def is_running(pid):
        return psutil.Process(pid).status() == psutil.STATUS_RUNNING

    pexpect.spawn.read_nonblocking = read_and_reap
    pexpect.spawn.kill = kill_when_asleep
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
def test_the_results_are_the_same(box, name):
    version, requirements, files = LIBRARIES[name]
    original, site = source(name, version, requirements)
    tree = shutil.copytree(original, box.folder / "source")
    env = {
        "PYTHONPATH": os.pathsep.join([str(site), box.environ.get("PYTHONPATH", "")]),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "OTEL_LOGS_EXPORTER": "none",
        "OTEL_TRACES_EXPORTER": "none",
    }
    code = WITHOUT_RACES + RUNNER if name == "pexpect" else RUNNER
    script, runs = box.script(code, install=False), []
    paths = [f"tests/test_{file}.py" for file in files.split()]
    with loopback_namespace() as inside:
        for install in (False, True):
            result = box.run([*inside, *script, str(install), tree, *paths], env=env, timeout=850)
            assert result.returncode == 0 and b"otel-sandbox:" not in result.stderr, result.stderr
            runs.append(json.loads((tree / "outcomes.json").read_text()))
    without, installed = runs
    passed = sum(outcome == "passed" for outcome, _ in without.values())
    assert without.keys() == installed.keys() and passed > 80, result.stdout.decode()[-3000:]
    differences = [
        f"{test}: {without[test]} without, {installed[test]} with"
        for test in without
        if without[test][0] != installed[test][0]
    ]
    assert not differences, "\n".join(differences)
    assert box.command("show", env=env).stdout.count(b"pid ") > 50
    print(f"{name}: {len(without)} tests, of which {passed} pass either way")
