"""Outages as a whole sandbox meets them, and a mixture of faults as the sender does."""

import shlex
from random import Random

import pytest

from otel_sandbox._journal.reader import unacknowledged
from otel_sandbox._otlp import answers
from tests.otlp.journals import bodies, delivering, lines, numbered, span
from tests.support.receiver import HANG, OK, RESET, Receiver, Reply
from tests.support.sandbox import until


def kill_everything(box):
    processes = box.processes()
    for process in processes:
        process.suspend()
    for process in processes:
        process.kill()
    box.settle()


@pytest.mark.slow
@pytest.mark.parametrize("reply", [Reply(503), RESET, HANG], ids=["503", "reset", "hang"])
def test_calls_go_on_in_an_outage_and_the_advised_replay_delivers_just_their_output(box, reply):
    box.receiver.always(reply)
    worker = box.script("""
        import logging
        logging.basicConfig(level=logging.DEBUG)
        for number in range(3):
            with sandbox.tool_call("t"):
                print(number)
    """)
    env = {"OTEL_SANDBOX_EXIT_TIMEOUT": "300ms", "OTEL_EXPORTER_OTLP_TIMEOUT": "400"}

    ended = box.run(worker, env)

    assert (ended.returncode, ended.stdout) == (0, b"0\n1\n2\n")
    (advice,) = ended.stderr.decode().splitlines()
    box.receiver.recover()
    assert box.command(*shlex.split(advice.partition("run: otel-sandbox ")[2])).returncode == 0
    assert box.text() == ["0", "1", "2"]
    assert len(box.spans("execute_tool t")) == 3


@pytest.mark.slow
def test_after_an_outage_that_fills_the_journal_all_arrives_or_is_counted(box):
    box.receiver.always(Reply(503))
    worker = box.script("""
        for number in range(200):
            with sandbox.rollout(number):
                with sandbox.tool_call("good"):
                    print("fine " * 100)
                with sandbox.tool_call("bad") as call:
                    print("wrong " * 200)
                    call.fail("no")
            if number == 10:
                sandbox.flush(0.5)
        sandbox.flush(0.1)
        open("full", "w").close()
        sys.stdin.read()
    """)
    process = box.start(worker, {"OTEL_SANDBOX_JOURNAL_LIMIT": "512KiB"})
    until((box.folder / "full").exists)
    box.receiver.always(OK)
    process.communicate()
    box.settle()

    def counted(name):
        return sum(gap.attributes.get(name, 0) for gap in box.events("sandbox.output.gap"))

    assert len(box.spans("rollout")) == 200
    assert len(box.spans("execute_tool bad")) + counted("sandbox.gap.failed") == 200
    assert len(box.receiver.spans) + counted("sandbox.gap.spans") == 600
    assert counted("sandbox.gap.spans") > 150


def test_replay_closes_the_call_of_a_worker_that_was_killed_with_its_relay(box):
    worker = box.script("""
        with sandbox.tool_call("t"):
            print("last words")
            sys.stdin.read()
    """)
    box.start(worker, {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"})
    until(
        lambda: any(b"last words" in file.read_bytes() for file in box.journals.glob("*/lines-*"))
    )
    until(lambda: any(file.stat().st_size for file in box.journals.glob("*/spans-*")))
    kill_everything(box)

    assert box.command("replay").returncode == 0

    assert box.call("t").status_code == 2
    assert box.text(span=box.call("t")) == ["last words"]


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(4))
def test_no_mixture_of_passing_faults_loses_a_record(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(answers, "_FIRST_DELAY", 0.001)
    replies = {"logs": Random(seed), "traces": Random(seed)}
    choices = [OK, OK, OK, RESET, Reply(503), Reply(429, {"Retry-After": "0"}), Reply(500)]
    texts = numbered(2000)
    with Receiver(max_body=20_000) as receiver:
        receiver.always(lambda request: replies[request.signal].choice(choices))
        with delivering(tmp_path, receiver.environ) as run:
            for start in range(0, len(texts), 100):
                run.write(lines(*texts[start : start + 100]), span(span_id=start + 1))
            assert run.flush()

    assert bodies(receiver) == texts
    assert len(receiver.spans) == 20
    assert unacknowledged(run.writer.directory) == (0, 0, 0)


@pytest.mark.slow
def test_replay_sends_the_call_that_died_in_the_applications_own_queue(box):
    worker = box.script("""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
        with sandbox.tool_call("done"):
            pass
        with sandbox.tool_call("open"):
            sys.stdin.read()
    """)
    box.start(worker)
    until(lambda: any(b"tool open" in file.read_bytes() for file in box.journals.glob("*/spans-*")))
    kill_everything(box)

    assert box.command("replay").returncode == 0

    assert box.call("done").attributes["sandbox.resent"] is True
    assert box.call("open").status_code == 2
