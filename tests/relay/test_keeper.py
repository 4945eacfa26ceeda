"""Faults in our own processes stay ours."""

import contextlib
import os
import subprocess

import psutil
import pytest

from otel_sandbox._journal import frames
from otel_sandbox._journal.folder import LANES
from tests.support.receiver import Reply
from tests.support.sandbox import CLI, EXIT, TAIL_WAIT, event, until

GAP = "sandbox.output.gap"
PAUSED_CALL = """
    import subprocess
    with sandbox.tool_call("t") as call:
        child = subprocess.Popen(["sh", "-c", "read x; echo child"], stdin=subprocess.PIPE)
        print("before")
        sys.stdin.readline()
        print("after")
        child.communicate(b"\\n")
        {}
    with sandbox.tool_call("next"):
        print("next")
"""


def kill(*processes):
    for process in processes:
        process.suspend()
    for process in processes:
        process.kill()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            until(lambda process=process: process.status() == psutil.STATUS_ZOMBIE)


def paused(box, argv, env=None):
    worker = box.start(argv, env)
    until(lambda: box.text() == ["before"] and box.command("show", settle=False).stdout)
    return worker


def lines_of(box, span):
    """Without the duplicates that a new relay may send."""
    return list({line.uid: line.body for line in box.lines(span=span)}.values())


@pytest.mark.parametrize("start", [[], [*CLI, "run", "--"]], ids=["alone", "under run"])
def test_a_new_relay_takes_over_in_the_middle_of_a_call(box, start):
    worker = paused(box, [*start, *box.script(PAUSED_CALL.format(""))])
    kill(box.relay())
    stdout, stderr = worker.communicate(b"\n")
    box.settle()
    assert (worker.returncode, stderr) == (0, b"")
    assert stdout in (b"before\nafter\nchild\nnext\n", b"before\nchild\nafter\nnext\n")
    assert lines_of(box, box.call("t")) == ["before", "after"]
    assert lines_of(box, box.span("sh")) == ["child"]
    assert lines_of(box, box.call("next")) == ["next"]
    gaps = {(gap.attributes["sandbox.gap.reason"], gap.span_id) for gap in box.events(GAP)}
    assert ("relay_restart", box.call("t").span_id) in gaps
    assert {span.status_code for span in box.receiver.spans} == {0}


@pytest.mark.parametrize("lane", LANES)
def test_a_write_that_the_kill_cuts_short_is_a_gap_and_no_message(box, lane):
    worker = paused(box, box.script(PAUSED_CALL.format("")))
    relay = box.relay()
    relay.suspend()
    until(lambda: relay.status() == psutil.STATUS_STOPPED)
    # SIGKILL ends a write at the next page, wherever in a frame that is.
    (segment,) = box.journals.glob(f"*/{lane}-*")
    with segment.open("ab") as file:
        file.write(frames.pack(frames.LOG, 1, 1, 0, b"half of it")[:-5])
    kill(relay)
    assert worker.communicate(b"\n")[1] == b""
    box.settle()
    assert lines_of(box, box.call("t")) == ["before", "after"]
    reasons = {gap.attributes["sandbox.gap.reason"] for gap in box.events(GAP)}
    assert reasons == {"relay_restart", "journal_torn"}


@pytest.mark.slow
@pytest.mark.parametrize("start", [[], [*CLI, "run", "--"]], ids=["alone", "under run"])
def test_the_new_relay_closes_the_spans_that_the_old_one_knew(box, start):
    worker = paused(box, [*start, *box.script(PAUSED_CALL.format("os.abort()"))])
    kill(box.relay())
    worker.communicate(b"\n")
    box.settle()
    assert event(box.call("t"), EXIT)["sandbox.exit.signal"] == "SIGABRT"
    assert "Aborted" in event(box.call("t"), "sandbox.output")["sandbox.stderr.tail"]


@pytest.mark.slow
def test_a_secret_learnt_before_a_restart_is_still_redacted(box):
    code = """
        os.environ["LATE_API_KEY"] = secret = "-".join(["horse", "battery", "4711"])
        print("before")
        sys.stdin.readline()
        print(secret)
    """
    worker = paused(box, box.script(code))
    kill(box.relay())
    worker.communicate(b"\n")
    assert "REDACTED" in box.text()[-1]


@pytest.mark.slow
def test_capture_goes_on_without_the_keeper(box):
    worker = paused(box, box.script(PAUSED_CALL.format("")))
    kill(box.keeper())
    assert worker.communicate(b"\n") == (b"before\nafter\nchild\nnext\n", b"")
    assert box.text() == ["before", "after", "child", "next"]


@pytest.mark.slow
def test_when_both_are_killed_the_worker_starts_new_ones(box):
    code = """
        with sandbox.tool_call("t"):
            print("before")
            sys.stdin.readline()
            print("after")
    """
    worker = paused(box, box.script(code))
    kill(box.keeper(), box.relay())
    assert worker.communicate(b"\n") == (b"before\nafter\n", b"")
    assert lines_of(box, box.call("t")) == ["before", "after"]
    assert len(list(box.journals.iterdir())) == 1


@pytest.mark.slow
def test_a_signal_to_every_process_leaves_the_relay_to_record_it(box):
    worker = paused(box, box.script("print('before'); sys.stdin.read()"))
    for process in box.processes():
        process.terminate()
    worker.wait()
    box.settle()
    assert box.events(EXIT)[0].attributes["sandbox.exit.signal"] == "SIGTERM"
    assert box.events(GAP) == []


@pytest.mark.slow
def test_replay_closes_the_spans_when_worker_and_relay_die_together(box):
    box.receiver.always(Reply(503))
    worker = box.start(box.script("with sandbox.tool_call('t'): print('last'); sys.stdin.read()"))
    until(lambda: b"last" in box.command("show", "--output", settle=False).stdout)
    kill(box.keeper(), box.relay(), psutil.Process(worker.pid))
    box.receiver.recover()
    assert box.command("replay").returncode == 0
    call = box.call("t")
    assert (call.status_code, box.text(span=call)) == (2, ["last"])
    assert event(call, EXIT)["sandbox.exit.cause"] == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize("start", [[], [*CLI, "run", "--"]], ids=["alone", "under run"])
def test_a_relay_that_cannot_run_still_passes_output_through(box, start):
    (box.folder / "broken").mkdir()
    (box.folder / "broken/hyperscan.py").write_text("raise ImportError('a broken wheel')")
    code = "with sandbox.tool_call('t'): print('x' * 1_000_000); os.system('echo child')"
    done = box.run([*start, *box.script(code)], {"PYTHONPATH": str(box.folder / "broken")})
    assert (done.returncode, done.stdout) == (0, b"x" * 1_000_000 + b"\nchild\n")
    assert done.stderr.startswith(b"otel-sandbox: the relay cannot run (ImportError: a broken")


@pytest.mark.soak
def test_calls_go_on_while_the_relay_is_stopped_and_what_is_lost_is_said(box):
    code = """
        print("before")
        sys.stdin.readline()
        for number in range(300):
            with sandbox.tool_call("t", call_id=str(number)) as call:
                call.span.set_attribute("padding", "x" * 20_000)
                print(number)
                call.fail("no")
        open("done", "w").close()
    """
    worker = paused(box, box.script(code), {TAIL_WAIT: ""})
    relay = box.relay()
    relay.suspend()
    try:
        worker.stdin.write(b"\n")
        worker.stdin.flush()
        until((box.folder / "done").exists)
    finally:
        relay.resume()
    assert worker.communicate()[0].decode().split() == ["before", *map(str, range(300))]
    box.settle()
    calls = {s.span_id: s.attributes["gen_ai.tool.call.id"] for s in box.spans("execute_tool t")}
    unsure = [line for line in box.lines()[1:] if calls.get(line.span_id) != line.body]
    assert unsure and {line.attributes["sandbox.attribution"] for line in unsure} == {"ambiguous"}
    assert box.events(GAP)[0].attributes["sandbox.gap.reason"] == "mailbox_full"


@pytest.mark.slow
def test_an_idle_relay_does_not_poll(box):
    worker = paused(
        box, box.script("with sandbox.tool_call('t'): print('before')\nsys.stdin.read()")
    )
    relay = box.relay()

    def slept_for_a_second():
        def switches():
            return [psutil.Process(t.id).num_ctx_switches() for t in relay.threads()]

        before = switches()
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(1)
        return switches() == before

    until(slept_for_a_second, timeout=10)
    worker.communicate()


@pytest.mark.slow
@pytest.mark.parametrize("kills", [3, pytest.param(40, marks=pytest.mark.soak)])
def test_no_child_dies_of_a_relay_that_is_killed_as_it_starts(box, kills):
    code = """
        import subprocess, threading
        statuses = set()
        def spawn():
            while not os.path.exists("stop"):
                statuses.add(subprocess.run(["sh", "-c", "sleep 0.02; echo hi"]).returncode)
        threads = [threading.Thread(target=spawn) for _ in range(4)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        print(statuses, file=sys.stderr)
    """
    worker = box.start(box.script(code), stdout=subprocess.DEVNULL)
    for _ in range(kills):
        enough = len(box.lines()) + 8
        until(lambda enough=enough: len(box.lines()) >= enough)
        kill(box.relay())
    (box.folder / "stop").touch()
    assert worker.communicate()[1] == b"{0}\n"


@pytest.mark.slow
def test_the_new_relay_knows_another_librarys_call_as_a_call(box):
    code = """
        from opentelemetry.sdk.trace import TracerProvider
        sandbox.install(tracer_provider=(provider := TracerProvider()))
        marker = {"openinference.span.kind": "TOOL"}
        with provider.get_tracer("library").start_as_current_span("grep", attributes=marker):
            print("before")
            sys.stdin.readline()
            os.abort()
    """
    worker = paused(box, box.script(code, install=False))
    kill(box.relay())
    worker.communicate(b"\n")
    box.settle()
    assert event(box.span("grep"), EXIT)["gen_ai.tool.name"] == "grep"
    assert event(box.span("grep"), "sandbox.output")["sandbox.tail.missing"]


@pytest.mark.slow
def test_a_child_keeps_its_span_when_the_relay_dies_in_the_turn_that_learnt_of_it(box):
    code = """
        import fcntl, subprocess
        fcntl.fcntl(2, fcntl.F_SETPIPE_SZ, 1 << 20)
        print("before")
        input()
        with sandbox.tool_call("t"):
            os.write(2, b"\\x1b[m" * 300_000 + b"\\n")  # for a long turn
            child = subprocess.Popen(["sh", "-c", "read x; echo late"], stdin=subprocess.PIPE)
            open("started", "w").close()
            input()
            child.communicate(b"\\n")
    """
    worker = paused(box, box.script(code))
    relay = box.relay()
    relay.suspend()
    os.write(worker.stdin.fileno(), b"\n")
    until((box.folder / "started").exists)
    relay.resume()
    os.read(worker.stderr.fileno(), 1)
    kill(relay)
    worker.communicate(b"\n")
    box.settle()
    (late,) = {line.span_id for line in box.lines("stdout") if line.body == "late"}
    assert late == box.span("sh").span_id
