"""How long an exit waits for the collector, and what it says is left."""

import math
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from otel_sandbox._journal.reader import unacknowledged
from otel_sandbox._otlp import answers, batches, endpoint, sender
from otel_sandbox._otlp.sender import Sender, Undelivered
from tests.otlp.journals import (
    FOR_EVER,
    TIMEOUT,
    bodies,
    delivering,
    event,
    lines,
    numbered,
    span,
)
from tests.support.receiver import HANG, OK, RESET, TRICKLE, Receiver, Reply
from tests.support.sandbox import until


@pytest.mark.parametrize("reply", [Reply(503), Reply(500), RESET, HANG, TRICKLE], ids=str)
@pytest.mark.parametrize("limit", ["exit_timeout", "within"])
def test_a_failing_collector_cannot_hold_the_exit_and_a_later_sender_delivers(
    tmp_path, receiver, reply, limit
):
    receiver.always(reply)
    environ = receiver.environ | {"OTEL_EXPORTER_OTLP_TIMEOUT": str(FOR_EVER)}
    with delivering(tmp_path / "my runs", environ, lines("a", "b"), event(), span()) as run:
        receiver.wait_for(lambda: len(receiver.requests) >= 3)
        left = run.finish(**{"exit_timeout": FOR_EVER, "within": FOR_EVER, limit: 0.05})

    folder = run.writer.directory
    assert (left.logs, left.spans) == (3, 1)
    assert left.message.startswith("3 log records and 1 span not delivered (")
    assert shlex.split(left.message.partition("run: ")[2]) == [
        "otel-sandbox",
        "replay",
        str(folder),
    ]

    with Receiver() as healthy:
        later = Sender(lambda: [folder], healthy.environ, print)
        later.start()
        assert later.flush(TIMEOUT)
        later.stop()
    assert (bodies(healthy), len(healthy.spans)) == (["a", "b"], 1)


def test_an_exit_keeps_trying_however_long_the_backoff_has_grown(tmp_path, receiver, monkeypatch):
    monkeypatch.setattr(answers, "_FIRST_DELAY", FOR_EVER)
    monkeypatch.setattr(answers, "_LONGEST_DELAY", FOR_EVER)
    monkeypatch.setattr(answers, "_LONGEST_AWAITED_DELAY", 0.01)
    receiver.script(*[Reply(503)] * 5)
    with delivering(tmp_path, receiver.environ, lines("a")) as run:
        assert run.finish() == Undelivered()


@pytest.fixture
def clock(monkeypatch):
    """The clock of delivery, which a test can put forward by adding to `skipped`."""
    fake = SimpleNamespace(skipped=0, monotonic=lambda: time.monotonic() + fake.skipped)
    for module in (sender, batches):
        monkeypatch.setattr(module, "time", fake)
    return fake


def until_awaited(run):
    until(lambda: run.sender.waiters)


def test_the_senders_own_slow_start_does_not_use_up_the_exit_timeout(tmp_path, receiver, clock):
    def answer_late(_):
        clock.skipped = 1.5 * FOR_EVER
        return OK if len(receiver.requests) > 1 else Reply(503)

    receiver.always(answer_late)
    environ = receiver.environ | {"OTEL_TRACES_EXPORTER": "none"}
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        with sender._IMPORTING:
            run = stack.enter_context(delivering(tmp_path, environ, lines("a")))
            left = pool.submit(run.finish, FOR_EVER, 9 * FOR_EVER)
            until_awaited(run)
            clock.skipped = 0.9 * FOR_EVER

        assert left.result() == Undelivered()


def test_an_answer_to_one_lane_renews_the_timeout_for_the_others(tmp_path, receiver, clock):
    def take_lines(_):
        spans = run.sender._lanes[0]
        receiver.wait_for(lambda: run.sender.waiters and spans.failure)  # lets other requests in
        clock.skipped = 0.9 * FOR_EVER
        return OK

    after_lines = iter([Reply(503), OK])

    def take_spans(_):
        if unacknowledged(run.writer.directory).logs:
            return Reply(503)
        clock.skipped = 1.5 * FOR_EVER
        return next(after_lines)

    receiver.always(take_lines, "logs")
    receiver.always(take_spans, "traces")
    environ = receiver.environ | {"OTEL_EXPORTER_OTLP_TIMEOUT": str(FOR_EVER)}
    with delivering(tmp_path, environ) as run:
        run.write(lines("a"), span())

        assert run.finish(FOR_EVER, 9 * FOR_EVER) == Undelivered()


def test_an_exit_that_is_out_of_time_does_not_count_a_long_backlog_to_its_end(tmp_path):
    records = [*map(lines, numbered(5000)), span()]
    with (
        Receiver(listening=False) as receiver,
        delivering(tmp_path, receiver.environ, *records) as run,
    ):
        hurried = run.finish(within=0)
        exact = run.finish(exit_timeout=0, within=math.inf)

    assert 0 < hurried.logs < 5000
    assert hurried.message.startswith(f"at least {hurried.logs} log records and 1 span not ")
    assert exact.message.startswith("5000 log records and 1 span not ")


def test_exit_does_not_wait_for_a_retry_after_beyond_its_deadline(tmp_path, receiver):
    receiver.always(Reply(429, {"Retry-After": str(2 * FOR_EVER)}))
    with delivering(tmp_path, receiver.environ, lines("a")) as run:
        assert run.finish(FOR_EVER, FOR_EVER).logs == 1

    assert len(receiver.requests) == 1


def test_exit_does_not_wait_when_no_endpoint_is_set_and_the_default_refuses(tmp_path, monkeypatch):
    with Receiver(listening=False) as absent:
        monkeypatch.setitem(endpoint.DEFAULT_URLS, "http/protobuf", absent.endpoint)
        with delivering(tmp_path, {}, span()) as run:
            left = run.finish(FOR_EVER, FOR_EVER)

    assert "no OTEL_EXPORTER_OTLP_ENDPOINT is set" in left.message
    assert run.warned == []
