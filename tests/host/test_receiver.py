"""The driver's side, with real workers."""

import logging
import threading

import psutil
import pytest
from opentelemetry.sdk.trace import TracerProvider

from otel_sandbox.host import Receiver, Tokens
from tests.host.sending import api

CRASH = """
    import ctypes
    with sandbox.tool_call("fine"):
        print("all well")
    with sandbox.tool_call("native"):
        print("about to read address 0", file=sys.stderr)
        ctypes.string_at(0)
"""


def groups(receiver):
    found = api(receiver, "failures")["groups"]
    return [(g["latest"]["tool"] or None, g["latest"]["cause"], g["count"]) for g in found]


def test_a_driver_sees_a_workers_crash_under_its_own_span(box):
    tracer = TracerProvider().get_tracer("driver")
    with Receiver(tokens=Tokens()) as receiver, tracer.start_as_current_span("rollout") as rollout:
        environment = receiver.environment("rollout 7,b")
        box.command("run", "--", *box.script(CRASH), env=environment)
        fine, crashed = receiver.calls(worker="rollout 7,b")
        assert (fine.outcome, receiver.text(fine)) == ("ok", "all well\n")
        assert (crashed.tool, crashed.outcome, crashed.cause) == ("native", "failed", "SIGSEGV")
        assert int(crashed.trace_id, 16) == rollout.get_span_context().trace_id
        assert receiver.text(crashed).startswith("about to read address 0\n")
        assert receiver.completeness(fine).complete
        assert receiver.completeness(crashed).complete
        assert [worker.outcome for worker in receiver.workers()] == ["failed"]


@pytest.mark.parametrize(
    ("words", "failures", "outcome"),
    [
        (["--", "sh", "-c", "echo fine"], [], "ok"),
        (["--", "true"], [], "ok"),
        (["--", "sh", "-c", "echo no >&2; exit 3"], [(None, "exit 3", 1)], "failed"),
        (["--", "false"], [(None, "exit 1", 1)], "failed"),
        (["--", "no-such-program"], [(None, "could not start", 1)], "failed"),
        (["--tool", "t", "--", "sh", "-c", "exit 3"], [("t", "exit 3", 1)], "failed"),
        (["--tool", "t", "--", "sh", "-c", "kill -9 $$"], [("t", "SIGKILL", 1)], "failed"),
    ],
)
@pytest.mark.slow
def test_a_commands_failure_is_counted_once(box, receiver, words, failures, outcome):
    box.command("run", *words, env=receiver.environment())
    assert groups(receiver) == failures
    assert [worker.outcome for worker in receiver.workers()] == [outcome]


@pytest.mark.slow
def test_a_death_among_overlapping_calls_shows_its_last_words_as_unsure(box, receiver):
    code = """
        import os, threading
        all_in = threading.Barrier(3)
        def work(name):
            with sandbox.tool_call(name):
                print(f"from {name}", file=sys.stderr)
                all_in.wait()
                threading.Event().wait()
        for name in "ab":
            threading.Thread(target=work, args=(name,)).start()
        all_in.wait()
        os.write(2, b"from either\\n")
        os.kill(os.getpid(), 9)
    """
    box.command("run", "--", *box.script(code), env=receiver.environment())
    calls = sorted(receiver.calls(outcome="failed"), key=lambda call: call.tool)
    assert [call.tool for call in calls] == ["a", "b"]
    assert [(group.reason, group.count) for group in receiver.failures()] == [("killed", 1)]
    page = api(receiver, "call", trace=calls[0].trace_id, span=calls[0].span_id)
    tails = [(tail["sure"], tail["text"].strip()) for tail in page["tails"]]
    assert tails == [(True, "from a"), (False, "from either")]


@pytest.mark.slow
def test_childrens_ends_are_told_apart(box, receiver):
    code = """
        import subprocess
        subprocess.run(["false"])
        with sandbox.tool_call("grep"):
            subprocess.run(["false"])
        with sandbox.tool_call("crash"):
            subprocess.run(["sh", "-c", "echo last words >&2; kill -ABRT $$"])
        sandbox.run(["sh", "-c", "exit 4"], tool="status")
        sandbox.run(["sleep", "600"], tool="slow", timeout=0.1)
    """
    box.worker(code, env=receiver.environment())
    calls = receiver.calls()
    causes = {"grep": "", "crash": "SIGABRT", "status": "exit 4", "slow": "timeout"}
    assert {call.tool: call.cause for call in calls} == causes
    assert receiver.text(calls[1], stream="stderr") == "last words\n"
    assert len(groups(receiver)) == 3


def test_a_workers_output_reaches_the_drivers_logging_in_order(box, caplog):
    caplog.set_level(logging.INFO)
    code = """
        import logging
        logging.getLogger("agent").addHandler(logging.NullHandler())
        for n in range(50):
            print(n)
        logging.getLogger("agent").warning("done")
    """
    with Receiver() as receiver:
        receiver.forward_to_logging()
        box.worker(code, env=receiver.environment())
    seen = [(name, text) for name, _, text in caplog.record_tuples]
    assert [text for name, text in seen if name == "sandbox.stdout"] == list(map(str, range(50)))
    assert seen.count(("agent", "done")) == 1


def test_closing_leaves_nothing_behind(tmp_path, sandbox, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = (set(threading.enumerate()), psutil.Process().num_fds())
    with Receiver() as receiver:
        receiver.forward_to_logging()
        sandbox.crash()
        sandbox.send(receiver)
        [call] = receiver.calls()
        assert receiver.url(call) == f"{receiver.endpoint}/#/call/{call.trace_id}/{call.span_id}"
        assert api(receiver, "status")["workers"] == 1
    receiver.close()
    assert set(threading.enumerate()) <= before[0]
    assert psutil.Process().num_fds() <= before[1]
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(RuntimeError, match="closed"):
        receiver.calls()


def test_a_wrong_filter_is_an_error_and_not_an_empty_list(receiver):
    with pytest.raises(ValueError, match="use running, ok, failed, unknown"):
        receiver.calls(outcome="error")


@pytest.mark.slow
@pytest.mark.parametrize("in_rollouts", [False, True])
def test_a_crash_is_told_by_its_own_words_and_not_by_what_came_before(box, receiver, in_rollouts):
    code = f"""
        import contextlib, ctypes, subprocess
        rollout = sandbox.rollout if {in_rollouts} else contextlib.nullcontext
        print("outside any call")
        with rollout("a"):
            with sandbox.tool_call("fine"):
                pass
            subprocess.run("no-such-grader", shell=True)
        with rollout("b"), sandbox.tool_call("dies"):
            ctypes.string_at(0)
    """
    box.command("run", "--", *box.script(code), env=receiver.environment())
    (worker,) = receiver.workers()
    assert "SIGSEGV" in worker.explanation
    lines = box.command("summary").stdout.decode().splitlines()
    (invalid,) = [n for n, line in enumerate(lines) if line.startswith("1 invalid")]
    assert lines[invalid + 1].endswith("Fatal Python error: Segmentation fault")


@pytest.mark.slow
def test_a_silent_death_in_a_call_quotes_no_earlier_line(box):
    code = """
        with sandbox.rollout("a"):
            print("error: of another rollout", file=sys.stderr)
        with sandbox.rollout("b"), sandbox.tool_call("dies"):
            os._exit(1)
    """
    box.worker(code)
    printed = box.command("summary").stdout.decode()
    assert "To rerun: b" in printed and "another rollout" not in printed


@pytest.mark.parametrize("writes_first", [False, True])
def test_a_late_provider_with_its_own_id_leaves_no_worker_running(box, receiver, writes_first):
    code = f"""
        from opentelemetry import trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        import contextlib
        with sandbox.rollout("a") if {writes_first} else contextlib.nullcontext():
            if {writes_first}:
                print("starting")
                sandbox.flush()
            resource = Resource({{"service.instance.id": "own"}})
            trace.set_tracer_provider(TracerProvider(resource=resource))
            with sandbox.tool_call("dies"):
                os._exit(1)
    """
    box.worker(code, env=receiver.environment("first"))
    ends = {worker.id: worker.outcome for worker in receiver.workers()}
    assert ends == {"own": "failed"} | ({"first": "ok"} if writes_first else {})
    shown = box.command("show").stdout.decode()
    assert "running" not in shown and "dies" in shown.partition("✗ worker")[2]
