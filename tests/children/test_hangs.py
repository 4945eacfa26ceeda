"""Snapshots in the telemetry: before a timeout's signal, and for a call that has stalled."""

import json

import pytest

from otel_sandbox._diagnosis import hangs
from tests.children.scenario import child_of, exit_of, scenario
from tests.support.sandbox import CLI, event, until

SNAPSHOT = "sandbox.process.snapshot"
SECRET = "hunter2-is-longer-than-a-process-name"

ran = scenario(
    """
    import asyncio, contextlib, psutil, shutil
    from otel_sandbox._process import snapshots
    snapshots._FIND_TIME = snapshots._WAITS_TIME = 60
    snapshots.has_stack_reader = lambda: False
    sys.modules["otel_sandbox._worker.transport.channel"]._SILENCE_WAIT = 60

    def asleep(pid, name):
        below = psutil.Process(pid).children()
        return [p for p in below if p.name().startswith(name) and p.status() == "sleeping"]

    with sandbox.tool_call("harness"):
        shell = subprocess.Popen(["sh", "-c", "echo working; sleep 600; true"])
        until(lambda: asleep(shell.pid, "sleep"))
        (sleep,) = asleep(shell.pid, "sleep")
        try:
            shell.wait(0.2)
        except subprocess.TimeoutExpired:
            shell.kill()
        shell.wait()
        sleep.kill()
        note("sleep", sleep.pid)

    async def cancel():
        secret, pids = os.environ["DB_PASSWORD"], []
        shutil.copy(shutil.which("cat"), secret)
        os.mkfifo(f"fifo-{secret}")
        argv = ["sh", "-c", f"echo $$; ./{secret} fifo-{secret}; true"]
        heard = lambda _, text: pids.append(int(text))
        task = asyncio.create_task(sandbox.arun(argv, tool="cancelled", on_output=heard))
        while not (pids and asleep(pids[0], secret[:9])):
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
    asyncio.run(cancel())

    with sandbox.tool_call("plain kill"):
        child = subprocess.Popen(["sleep", "600"])
        child.kill()
        child.wait()
    """,
    env={"DB_PASSWORD": SECRET},
)


def test_the_programs_own_timeout_has_a_snapshot_and_names_what_it_left(ran):
    child, sleep = child_of(ran, "harness"), f"sleep (pid {ran.notes['sleep']})"
    attributes = event(child, SNAPSHOT)
    assert attributes == event(ran.call("harness"), SNAPSHOT)
    assert attributes["sandbox.snapshot.trigger"] == "timeout"
    assert 0 <= attributes["sandbox.snapshot.silent_for"] < (child.end_ns - child.start_ns) / 1e9
    assert attributes["sandbox.snapshot.summary"].startswith(f"{sleep} was sleeping")
    assert list(exit_of(ran, child)["survivors"]) == [sleep]
    shown = ran.command("show").stdout.decode()
    assert shown.count(f"Stuck: {sleep} was sleeping") == 1 and "waiting for a child" in shown


def test_a_cancellation_has_one_too_and_it_is_redacted(ran):
    attributes = event(ran.call("cancelled"), SNAPSHOT)
    taken = hangs.parse(attributes)
    assert (taken.trigger, len(taken.processes)) == ("cancelled", 2)
    assert taken.processes[1].wait.target.startswith("fifo-")
    assert SECRET[:7] not in str(attributes)


def test_a_kill_for_no_timeout_has_none(ran):
    assert SNAPSHOT not in [each.name for each in ran.call("plain kill").events]
    assert not ran.events(SNAPSHOT)


@pytest.mark.slow
def test_a_stalled_call_is_reported_once_without_the_workers_help(box):
    code = """
        import subprocess, threading
        def in_call():
            with sandbox.tool_call("outer"), sandbox.tool_call("child"):
                subprocess.run(["cat"], stdin=os.pipe()[0])
        threading.Thread(target=in_call, daemon=True).start()
        with sandbox.tool_call("itself"):
            threading.Event().wait()
    """
    worker = box.start(box.script(code), {"OTEL_SANDBOX_STALL": "1s"})
    until(lambda: len(box.events(SNAPSHOT)) >= 2)
    calls = json.loads(box.command("show", "--json", settle=False).stdout)["calls"]
    worker.kill()
    box.settle()
    said = {e.attributes["gen_ai.tool.name"]: e for e in box.events(SNAPSHOT)}
    assert (len(box.events(SNAPSHOT)), said.keys()) == (2, {"child", "itself"})
    assert said["child"].span_id == box.call("child").span_id
    assert said["child"].attributes["sandbox.snapshot.silent_for"] >= 1
    names = {t: [p.name for p in hangs.parse(e.attributes).processes] for t, e in said.items()}
    assert names["child"] == ["cat"] and len(names["itself"]) == 1
    assert f"(pid {worker.pid}) was waiting" in said["itself"].body
    assert {call["name"] for call in calls if call["stuck"]} == {"child", "itself"}


@pytest.mark.slow
def test_a_rollout_that_stalls_outside_a_call_says_what_it_waits_for(box):
    code = """
        import socket, subprocess, threading, time
        def grading():
            with sandbox.rollout("grading"):
                subprocess.run(["cat"], stdin=os.pipe()[0])
        def in_call():
            with sandbox.rollout("in call"), sandbox.tool_call("t"):
                threading.Event().wait()
        def busy():
            with sandbox.rollout("busy"):
                while True:
                    with sandbox.tool_call("quick"):
                        print("on")
                    time.sleep(0.05)
        with sandbox.rollout("done"):
            pass
        for target in (grading, in_call, busy):
            threading.Thread(target=target, daemon=True).start()
        server = socket.create_server(("127.0.0.1", 0))
        with sandbox.rollout("model"):
            sandbox.run(["true"], tool="bash")
            socket.create_connection(server.getsockname()).recv(1)
    """
    worker = box.start(box.script(code), {"OTEL_SANDBOX_STALL": "2s"})
    until(lambda: len(box.events(SNAPSHOT)) >= 3)
    worker.kill()
    box.settle()
    said = {e.attributes["sandbox.rollout.id"]: e for e in box.events(SNAPSHOT)}
    spans = {s.attributes["sandbox.rollout.id"]: s.span_id for s in box.spans("rollout")}
    assert (len(box.events(SNAPSHOT)), said.keys()) == (3, {"model", "grading", "in call"})
    assert said["in call"].span_id == box.call("t").span_id
    assert [said[name].span_id for name in ("model", "grading")] == [
        spans["model"],
        spans["grading"],
    ]
    assert "waiting on a socket to 127.0.0.1:" in said["model"].body
    assert "cat (pid " in said["grading"].body


@pytest.mark.slow
def test_a_session_stalls_in_the_call_that_uses_it_counting_from_its_last_output(box):
    code = """
        import subprocess
        shell = subprocess.Popen(["sh"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        with sandbox.tool_call("t"):
            shell.stdin.write(b"sleep .3; date +%s%N >at; echo; cat\\n")
            list(shell.stdout)
    """
    worker = box.start(box.script(code), {"OTEL_SANDBOX_STALL": "2s"})
    (stall,) = until(lambda: box.events(SNAPSHOT))
    worker.kill()
    assert "cat (pid " in stall.body and "on stdin" in stall.body
    silent_since = stall.time_ns / 1e9 - stall.attributes["sandbox.snapshot.silent_for"]
    assert silent_since > int((box.folder / "at").read_text()) / 1e9


@pytest.mark.slow
def test_a_child_that_writes_whole_blocks_is_silent_only_from_its_last(box):
    code = """
        import subprocess
        block = "head -c 4096 /dev/zero"
        script = f"{block}; read _; sleep .3; date +%s%N >at; {block}; cat"
        with sandbox.tool_call("t"):
            theirs, ours = os.pipe()
            child = subprocess.Popen(["sh", "-c", script], stdin=theirs, stdout=subprocess.PIPE)
            child.stdout.peek()
            os.write(ours, b"go on\\n")
            list(child.stdout)
    """
    worker = box.start(box.script(code), {"OTEL_SANDBOX_STALL": "2s"})
    (stall,) = until(lambda: box.events(SNAPSHOT))
    worker.kill()
    silent_since = stall.time_ns / 1e9 - stall.attributes["sandbox.snapshot.silent_for"]
    assert silent_since > int((box.folder / "at").read_text()) / 1e9


def test_a_command_that_is_a_call_stalls_too(box):
    command = box.start([*CLI, "run", "--tool", "t", "--stall", "300ms", "--", "cat"])
    (stall,) = until(lambda: box.events(SNAPSHOT))
    assert stall.body.startswith("Tool 't' has stalled. ")
    command.communicate()
