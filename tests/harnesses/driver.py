"""Runs one program of a real harness twice, with us and without, where only loopback exists.

A program writes what the harness has handed its model to `seen.json`.
"""

import contextlib
import functools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from otel_sandbox.testing import Capture
from tests.harnesses.environments import python_with
from tests.peers.namespace import loopback_namespace
from tests.support.sandbox import ROOT, Sandbox

PROGRAMS = Path(__file__).parent / "programs"
ROLLOUTS = ("r1", "r2", "r3")
# The first test to ask for an environment may have to build it.
MARKS = [pytest.mark.peer, pytest.mark.timeout(900)]
_JOURNAL_ONLY = SimpleNamespace(
    environ={"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
)
QUIET_MINI = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_SILENT_STARTUP": "1"}
INSTALL = [sys.executable, "-m", "otel_sandbox", "run", "--install", "--"]
_APART = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]
_APART += ['mount -t tmpfs tmpfs /var/tmp && "$@"; exit $?', "sh"]


class Recorded(Capture):
    """The users' fixture, over the journal of a run that has ended."""

    def __init__(self, journals):
        super().__init__(journals)
        self._began = True
        self._journals = journals

    def of(self, rollout):
        return [call for call in self.calls if call.rollout == rollout]

    def summary(self, *flags):
        argv = [sys.executable, "-m", "otel_sandbox", "summary", *flags, self._journals]
        return subprocess.run(argv, capture_output=True, text=True).stdout

    @functools.cached_property
    def verdicts(self):
        return json.loads(self.summary("--json"))["rollouts"]

    def children(self, call):
        return [span for span in self.spans if span.parent_span_id == call.span.span_id]

    def assert_once(self, call, *lines):
        """Each is a line of this call, and is nowhere else in the run."""
        everything = self.stdout + self.stderr
        for line in lines:
            assert line in call.stdout + call.stderr, (call, call.stdout, call.stderr)
            assert everything.count(line) == 1, line


class Run(Recorded):
    def __init__(self, box, result):
        super().__init__(box.journals)
        self.result = result
        self.seen = (box.folder / "seen.json").read_bytes()
        self.notes = json.loads(self.seen)


def _run(folder, argv, env):
    with loopback_namespace() as inside, contextlib.closing(Sandbox(folder, _JOURNAL_ONLY)) as box:
        home = {"HOME": str(folder), "PYTHONPATH": f"{ROOT}:{PROGRAMS}"}
        result = box.run([*inside, *map(str, argv)], home | env, timeout=300)
        assert result.returncode == 0, (result.stdout + result.stderr).decode()[-5000:]
        return box, result


def driven(harness, program, *, env=None, starts_server=False, leaves_daemons=False):
    """A fixture: the run with us. Its `without` is what the model was handed in the other run.

    A program that `starts_server` is a host. It gets the words to put before its server's command.
    One that `leaves_daemons` gets a /var/tmp of its own, and its processes end with it.
    """

    @pytest.fixture(scope="module")
    def ran(tmp_path_factory):
        plain = [python_with(harness), PROGRAMS / program]
        ours = [*plain, *INSTALL] if starts_server else [*INSTALL, *plain]
        if leaves_daemons:
            plain, ours = [*_APART, *plain], [*_APART, *ours]
        folders = [tmp_path_factory.mktemp(name) for name in ("with", "without")]
        with ThreadPoolExecutor() as pool:
            (box, result), (other, _) = pool.map(_run, folders, (ours, plain), [env or {}] * 2)
        run = Run(box, result)
        run.without = (other.folder / "seen.json").read_bytes()
        assert b"otel-sandbox:" not in result.stderr, result.stderr.decode()
        return run

    return ran


def assert_four_ends(ran, rollout, *, crash="SIGSEGV", timeout_has_output=True, children=1):
    """The first four calls of a rollout that has run `scripts.ends`."""
    calls = ran.of(rollout)[:4]
    assert [(call.failed, call.cause) for call in calls] == [
        (False, ""),
        (True, "exit 3"),
        (True, "timeout"),
        (True, crash),
    ]
    ok, nonzero, timeout, crashed = calls
    ran.assert_once(ok, f"fine in {rollout}")
    ran.assert_once(nonzero, f"result in {rollout}", f"complaint in {rollout}")
    ran.assert_once(timeout, *[f"waiting in {rollout}"] * timeout_has_output)
    ran.assert_once(crashed, f"last words in {rollout}")
    assert "exit 3" in nonzero.command
    assert [(len(ran.children(call)), len(call.exits)) for call in calls] == [(children,) * 2] * 4
    (output,) = [event for event in nonzero.span.events if event.name == "sandbox.output"]
    assert f"result in {rollout}" in output.attributes["sandbox.stdout.tail"]
    return calls
