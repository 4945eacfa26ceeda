"""Workers in pid namespaces of their own, and a PID 1 that does not outlive the worker."""

import sys

import pytest

from tests.capture.test_worker_death import pid_namespace
from tests.relay.test_keeper import kill, paused
from tests.support.sandbox import CLI, EXIT, WITHOUT_PIDFD, event, until


@pytest.mark.slow
@pytest.mark.parametrize("system", ["", WITHOUT_PIDFD], ids=["pidfd", "no pidfd"])
def test_two_workers_with_one_pid_are_two_workers(box, system):
    code = """
        with sandbox.tool_call(sys.argv[1]):
            print(sys.argv[1], os.getpid())
            while not os.path.exists("go"):
                time.sleep(0.01)
            print("again")
            if sys.argv[1] == "b":
                os._exit(3)
    """
    inner = [*pid_namespace(), *box.script(code, prelude=system)]
    both = '"$@" a & "$@" b; wait'
    run = box.start([*CLI, "run", "--", "sh", "-c", both, "sh", *inner])
    until(lambda: sorted(box.text()) == ["a 1", "b 1"])
    (box.folder / "go").touch()
    assert run.communicate()[1] == b""
    for name, status in (("a", 0), ("b", 2)):
        assert box.text(span=box.call(name)) == [f"{name} 1", "again"]
        assert box.call(name).status_code == status
    assert event(box.call("b"), EXIT).get("process.exit.code") in (3, None)
    assert len(box.events(EXIT)) == 3


@pytest.mark.slow
def test_a_new_relay_still_waits_for_the_supervisor_to_tell_how_its_command_ended(box):
    code = "with sandbox.tool_call('t'): print('before'); input(); os._exit(7)"
    run = paused(box, [*CLI, "run", "--", *box.script(code)])
    kill(box.relay())
    until(lambda: box.events("sandbox.output.gap"))
    run.communicate(b"\n")
    box.settle()
    (exit,) = {e.uid: e for e in box.events(EXIT)}.values()
    assert "sandbox.exit.cpu_time" in exit.attributes  # which only a parent knows


def test_run_as_pid_1_waits_for_the_death_of_a_worker_that_is_not_its_command(box):
    worker = box.script("with sandbox.tool_call('t'): os.abort()", prelude=WITHOUT_PIDFD)
    box.run([*pid_namespace(), *CLI, "run", "--", "sh", "-c", '"$@"; exit 0', "sh", *worker])
    assert box.call("t").status_code == 2


@pytest.mark.slow
def test_a_pid_1_that_ends_with_the_worker_is_named_even_if_the_worker_dies_at_once(box):
    wrapper = [*pid_namespace(), "sh", "-c", '"$@"; exit', "sh"]
    (line,) = box.run([*wrapper, *box.script("os._exit(1)")]).stderr.splitlines()
    assert b"PID 1 is sh" in line and b"otel-sandbox run" in line
    assert b"warn  container: PID 1 is sh" in box.run([*wrapper, *CLI, "doctor"]).stdout


def test_a_pid_1_that_waits_is_not_warned_of(box):
    parent = [sys.executable, "-Sc", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    assert box.run([*pid_namespace(), *parent, *box.script("pass")]).stderr == b""
