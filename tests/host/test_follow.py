import asyncio
import logging
import threading

import pytest
from opentelemetry import trace

from otel_sandbox._schema import DEBUG, NO_SPAN, WARN, Attr
from otel_sandbox.host import Receiver, Record
from otel_sandbox.host._follow import HOLE_SECONDS, Reorderer


def numbered(counter):
    uid = f"run-{counter:012d}"
    return Record(counter, "w", 1, 9, str(counter), "stdout", "", None, uid, None, None, 0, {})


def test_a_hole_is_waited_for_only_while_the_run_moves():
    order = Reorderer()

    def add(counter, now):
        return [int(record.body) for record in order.add(numbered(counter), now)]

    assert [add(3, 0), add(9, 0), add(1, 1)] == [[], [], [1]]
    assert list(order.overdue(HOLE_SECONDS)) == []
    assert add(2, 2) == [2, 3]
    assert list(order.overdue(2 + HOLE_SECONDS)) == [numbered(9)]
    assert [add(5, 9), add(10, 9)] == [[5], [10]]


def test_records_that_overtook_others_are_followed_in_order(receiver, sandbox, monkeypatch):
    monkeypatch.setattr("otel_sandbox.host._follow.HOLE_SECONDS", 600)
    first, second = sandbox.lines(NO_SPAN, "first"), sandbox.log(NO_SPAN, "second")
    sandbox.send(receiver, [second])
    follower = receiver.follow()
    sender = threading.Thread(target=sandbox.send, args=(receiver, [first, second, first]))
    sender.start()
    assert [next(follower).body, next(follower).body] == ["first", "second"]
    sender.join()
    follower.close()
    assert list(follower) == []


def test_following_can_skip_the_history_and_end_when_idle(receiver, sandbox):
    sandbox.lines(NO_SPAN, "old")
    sandbox.send(receiver)
    follower = receiver.follow(history=False, timeout=0)
    sandbox.lines(NO_SPAN, "new")
    sandbox.send(receiver)
    assert [record.body for record in follower] == ["new"]


def test_an_async_follower_gets_everything_and_ends_with_the_receiver(sandbox):
    async def collect(follower):
        return [record.body async for record in follower]

    async def drive():
        with Receiver() as receiver:
            collecting = asyncio.create_task(collect(receiver.follow()))
            sandbox.lines(NO_SPAN, *map(str, range(5000)))
            await asyncio.to_thread(sandbox.send, receiver)
        return await collecting

    assert asyncio.run(drive()) == list(map(str, range(5000)))


def test_forwarded_records_keep_their_logger_time_and_span(sandbox, caplog):
    caplog.set_level(logging.INFO)
    current = []
    caplog.handler.addFilter(lambda _: not current.append(trace.get_current_span()))
    sandbox.now = 1_700_000_000_250_000_000
    ids = sandbox.begin()
    sandbox.lines(ids, "100%s \x1b[2J")
    sandbox.log(ids, "slow", "made.up", WARN, attributes={Attr.EXCEPTION_STACKTRACE: "Trace\n"})
    sandbox.log(ids, "too quiet", severity=DEBUG)
    sandbox.lines(NO_SPAN, "oops", stream="stderr")
    death = sandbox.exit(cause="signaled", signal=9).body
    sandbox.closed(ids, 1)
    with Receiver() as receiver:
        receiver.forward_to_logging("box")
        with pytest.raises(RuntimeError, match="already"):
            receiver.forward_to_logging()
        sandbox.send(receiver, sandbox.unsent * 2)
    caplog.handler.filters.clear()
    assert caplog.record_tuples == [
        ("box.stdout", logging.INFO, "100%s \\x1b[2J"),
        ("made.up", logging.WARNING, "slow"),
        ("box.stderr", logging.INFO, "oops"),
        ("box.events", logging.ERROR, death),
    ]
    line, structured = caplog.records[:2]
    assert (line.created, line.msecs, line.worker) == (1_700_000_000.25, 250, "w1")
    assert (line.trace_id, line.span_id) == (f"{ids.trace_id:032x}", f"{ids.span_id:016x}")
    assert current[0].get_span_context().span_id == ids.span_id
    assert logging.Formatter().format(structured) == "slow\nTrace"
    assert "made.up" not in logging.root.manager.loggerDict
