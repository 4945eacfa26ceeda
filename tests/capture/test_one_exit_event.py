"""An attached worker is seen to die by the relay and by its parent, in either order."""

import os
import time

import pytest

from otel_sandbox._mailbox import Mailbox
from tests.support.sandbox import CLI, EXIT, TAIL_WAIT, event, until

ATTACHED = """
    print(os.getpid(), flush=True)
    sys.stdin.readline()
    sandbox.install()
    with sandbox.tool_call("t"):
        print("last words")
        os.kill(os.getpid(), 15)
"""
PARENT = """
    import subprocess
    subprocess.run({})
    open("reported", "w").close()
"""


def assert_one_death(box):
    exits = [e for e in box.events(EXIT) if e.attributes.get("sandbox.exit.signal") == "SIGTERM"]
    assert len(exits) == 1
    call = box.call("t")
    assert box.text("stdout", call) == ["last words"]
    assert event(call, EXIT)["sandbox.exit.signal"] == "SIGTERM"


def suspended_when_idle(box):
    """When it goes on, it accepts the new worker before it looks at any mailbox."""
    relay = box.relay()

    def is_idle():
        before = relay.num_ctx_switches()
        time.sleep(0.1)
        return relay.num_ctx_switches() == before

    until(is_idle)
    relay.suspend()
    return relay


def has_frames(process):
    files = (f"/proc/{process.pid}/fd/{fd}" for fd in range(3, 64))
    memory = next(f for f in files if "memfd:" in os.path.realpath(f))
    with open(memory, "r+b") as file:
        mailbox = Mailbox(file.fileno())
    try:
        return mailbox.has_frames
    finally:
        mailbox.close()


@pytest.mark.slow
def test_the_supervisors_report_is_read_while_the_dead_worker_is_accepted(box):
    supervisor = box.start([*CLI, "run", "--", *box.script(ATTACHED, install=False)])
    supervisor.stdout.readline()
    relay = suspended_when_idle(box)
    supervisor.stdin.write(b"\n")
    supervisor.stdin.flush()
    until(lambda: has_frames(supervisor), "the supervisor's shutdown")
    relay.resume()
    assert supervisor.wait() == 143
    box.settle()
    assert_one_death(box)
    assert box.events(EXIT)[0].span_id == box.call("t").span_id


@pytest.mark.slow
def test_the_parents_report_is_read_while_the_dead_worker_is_accepted(box):
    script = box.script(PARENT.format(box.script(ATTACHED, install=False)))
    parent = box.start(script, {TAIL_WAIT: ""})
    parent.stdout.readline()
    relay = suspended_when_idle(box)
    parent.stdin.write(b"\n")
    parent.stdin.flush()
    until((box.folder / "reported").exists)
    relay.resume()
    parent.wait()
    box.settle()
    assert_one_death(box)


@pytest.mark.slow
def test_the_parent_is_held_up_until_the_relay_has_told_of_the_death(box):
    code = f"""
        import subprocess
        class HeldUp(subprocess.Popen):
            def _close_pipe_fds(self, *fds):  # just after the fork
                super()._close_pipe_fds(*fds)
                sys.stdin.readline()
        HeldUp({box.script(ATTACHED, install=False)}, stdin=subprocess.DEVNULL).wait()
    """
    parent = box.start(box.script(code))
    until(lambda: box.events(EXIT))
    parent.communicate(b"\n")
    box.settle()
    assert_one_death(box)


@pytest.mark.slow
def test_a_worker_that_joins_while_children_hold_all_the_pipes(box):
    code = f"""
        import subprocess
        others = [subprocess.Popen(["cat"], stdin=subprocess.PIPE) for _ in range(45)]
        subprocess.run({box.script(ATTACHED, install=False)}, stdin=subprocess.DEVNULL)
        sandbox.flush(30)
        for other in others:
            other.communicate()
        sys.stdin.readline()
    """
    # The others would take the descriptors that the relay needs for it.
    parent = box.start(["sh", "-c", 'ulimit -n 128; exec "$@"', "sh", *box.script(code)])
    until(lambda: box.spans("execute_tool t"))
    parent.communicate(b"\n")
    box.settle()
    assert_one_death(box)
