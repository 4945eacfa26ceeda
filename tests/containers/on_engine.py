"""Harnesses and the entry-point recipe on a real Docker daemon. `engine.py` runs this file."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest

from tests.containers import engine
from tests.harnesses.driver import _JOURNAL_ONLY, INSTALL, QUIET_MINI, Recorded
from tests.harnesses.environments import python_with
from tests.peers.namespace import loopback_namespace
from tests.platforms.qemu import compile_python
from tests.support.sandbox import ROOT, TAIL_WAIT, Sandbox

if engine.VARIABLE not in os.environ:
    pytest.exit("These tests need their own daemon: run `make test-docker`.")

pytestmark = pytest.mark.timeout(1800)
FOLDER = Path(os.environ[engine.VARIABLE])
PROGRAMS = Path(__file__).parent / "programs"
OF_CLIENT = {
    *("process.pid", "sandbox.exit.cpu_time", "sandbox.exit.peak_memory", "sandbox.exit.signal"),
    *("sandbox.exit.killed_by_worker", "sandbox.snapshot.summary"),
}
QUIET = QUIET_MINI | {"HARBOR_TELEMETRY": "off"}


@pytest.fixture(scope="module", params=["inspect", "mini-swe-agent", "harbor", "docker-py"])
def harness(request):
    return request.param


@pytest.fixture(scope="module")
def ran(harness, tmp_path_factory):
    folder = tmp_path_factory.mktemp(harness)
    program = [python_with(harness), PROGRAMS / f"with_{harness.replace('-', '_')}.py"]
    env = engine.environment(FOLDER) | QUIET | {"HOME": str(folder), "PYTHONPATH": str(ROOT)}
    with loopback_namespace() as inside, contextlib.closing(Sandbox(folder, _JOURNAL_ONLY)) as box:
        argv = [*inside, *INSTALL, *map(str, program)]
        result = box.run(argv, env | {TAIL_WAIT: "120"}, timeout=1500, settle=False)
        box.settle(timeout=300)  # A harness may leave its containers to be stopped after it.
    assert result.returncode == 0, (result.stdout + result.stderr).decode()[-5000:]
    assert b"otel-sandbox:" not in result.stderr, result.stderr.decode()
    return Recorded(box.journals)


def judged(ran, name):
    (rollout,) = [each for each in ran.rollouts if each.id == name]
    return rollout.verdict, rollout.reason


def commands(ran, call):
    return [span for span in ran.children(call) if "sandbox.helper" not in span.attributes]


def test_a_crash_and_a_timeout_that_are_mended(ran):
    crash, timeout, fine = ran.of("mends")
    assert [call.reason for call in (crash, timeout, fine)] == ["crash", "timeout", ""]
    assert [call.stdout[0] for call in (crash, timeout, fine)] == ["last words", "waiting", "fine"]
    assert judged(ran, "mends") == ("valid", None)


def test_an_oom_kill_is_told_from_a_later_sigkill(ran):
    oom, killed, fine = ran.of("oom")
    assert [call.reason for call in (oom, killed, fine)] == ["out_of_memory", "killed", ""]
    assert "memory limit is 48" in oom.error
    assert judged(ran, "oom") == ("suspect", "out_of_memory")


def test_a_container_that_dies(ran, harness):
    assert [call.reason for call in ran.of("dies")] == ["sandbox_unavailable"] * 2
    verdict = "suspect" if harness == "mini-swe-agent" else "invalid"  # It raises nothing.
    assert judged(ran, "dies") == (verdict, "sandbox_unavailable")


def test_an_image_that_is_missing(ran):
    assert not ran.of("missing")
    assert judged(ran, "missing") == ("invalid", "sandbox_unavailable")


def test_a_command_is_one_child_and_has_nothing_of_its_client(ran):
    for call in ran.calls:
        (child,) = commands(ran, call)
        assert child.name in ("bash", "sh", "timeout", "dd"), call
        records = [child, *child.events, *call.span.events]
        records += [log for log in call.logs if log.span_id == child.span_id]
        assert not OF_CLIENT & {name for record in records for name in record.attributes}, call


def test_the_providers_own_commands_are_marked(ran):
    assert all("sandbox.helper" in span.attributes for span in ran.spans if span.name == "docker")


@pytest.mark.parametrize("harness", ["docker-py"], indirect=True)
def test_a_stream_and_a_container_in_the_foreground(ran):
    (streamed,), (whole,) = ran.of("streams"), ran.of("runs")
    assert (streamed.cause, streamed.stdout, streamed.stderr) == ("exit 3", ["out"], ["err"])
    assert whole.reason == "out_of_memory"


WORKER = """
import os, subprocess
import otel_sandbox as sandbox

sandbox.install()
with sandbox.tool_call("hungry"):
    subprocess.run("dd if=/dev/zero of=/dev/null bs=900M count=1; exit $?", shell=True)
with sandbox.tool_call("crash"):
    os.write(2, b"last words\\n")
    os.abort()
"""


def test_the_entry_point_recipe(tmp_path):
    """The image borrows this machine's Python, which the guest has too."""
    compile_python()
    recipe = re.search(r"```dockerfile\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.S)
    (tmp_path / "image").mkdir()
    (tmp_path / "image/worker.py").write_text(WORKER)
    (tmp_path / "image/Dockerfile").write_text(f"FROM {engine.IMAGE}\nCOPY . .\n{recipe[1]}")
    engine.docker(FOLDER, "build", "--network=none", "--tag=worker", tmp_path / "image")
    borrowed = {"/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix, str(ROOT)}
    env = {"PATH": f"{sys.prefix}/bin:/usr/bin", TAIL_WAIT: "120", **_JOURNAL_ONLY.environ}
    options = [f"--volume={path}:{path}:ro" for path in borrowed]
    options += [f"--env={name}={value}" for name, value in env.items()]
    name = engine.docker(FOLDER, "run", "-d", "--network=none", "-m=256m", *options, "worker")

    assert engine.docker(FOLDER, "wait", name) == "134"
    engine.docker(FOLDER, "cp", f"{name}:/journal", tmp_path)
    hungry, crash = Recorded(tmp_path / "journal").calls
    assert (hungry.failed, hungry.reason) == (True, "out_of_memory")
    assert (crash.cause, crash.stderr[0]) == ("SIGABRT", "last words")
