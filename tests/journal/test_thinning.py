"""A journal at its limit: what succeeded goes first, then failures, and verdicts stay."""

import errno

import pytest

import otel_sandbox as sandbox
from otel_sandbox._journal.folder import LANES, Cursors
from otel_sandbox._journal.reader import Damage, LaneReader, open_spans
from otel_sandbox._journal.store import LaneFile
from otel_sandbox._schema import Attr, Event, Lines, Log, Span, SpanEvent, is_tool_call
from tests.journal.samples import (
    call,
    ended,
    event,
    everything,
    gaps,
    lines,
    open_writer,
    put,
    size_of,
    span,
    texts,
)

LIMIT = 256 * 1024
TAIL = (SpanEvent(Event.OUTPUT, 1, {Attr.TAIL["stderr"]: "x" * 1500}),)


def rollout(number):
    return span(10 * number, "rollout", {Attr.ROLLOUT: str(number)})


def attempt(number):
    """Three calls with five lines each. The last fails, in every other rollout behind a pipe."""
    first = 10 * number
    yield rollout(number)
    for on in range(first + 1, first + 4):
        yield (start := call(on, "t", parent=first))
        yield lines(*["y" * 99] * 5, on=on)
        if on < first + 3:
            yield ended(start)
        elif number % 2:
            yield ended(start, error="bad", events=TAIL)
        else:
            yield ended(start, attributes={**start.attributes, Attr.HIDDEN: True}, events=TAIL)
        yield event(Event.CLOSED, on=on)
    yield ended(rollout(number))


def write(writer, numbers):
    for number in numbers:
        for record in attempt(number):
            writer.append(record)
        writer.commit()


def ends(items):
    return [item for item in items if isinstance(item, Span) and item.end_ns]


def counted(items, name):
    return sum(gap.attributes.get(name, 0) for gap in gaps(items))


@pytest.mark.parametrize(("count", "keeps_failures"), [(80, True), (400, False)])
def test_verdicts_stay_and_all_else_is_kept_or_counted_while_the_run_is_live(
    tmp_path, count, keeps_failures
):
    with open_writer(tmp_path, journal_limit=LIMIT) as writer:
        put(writer, long := call(1, "long"), early := call(2, "early"))
        write(writer, range(1, count // 2))
        put(writer, ended(early))
        write(writer, range(count // 2, count + 1))
        writer.commit(losses=True)
        items = everything(writer.directory)

    assert size_of(writer.directory) <= LIMIT
    verdicts = [item for item in ends(items) if item.name == "rollout"]
    assert verdicts == [ended(rollout(number)) for number in range(1, count + 1)]
    failed = sum(bool(item.events) for item in ends(items) if is_tool_call(item.attributes))
    assert failed + counted(items, Attr.GAP_FAILED) == count
    assert (failed == count) == keeps_failures
    assert len(ends(items)) + counted(items, Attr.GAP_SPANS) == 4 * count + 1
    closed = sum(isinstance(item, Log) and item.event_name == Event.CLOSED for item in items)
    assert len(texts(items)) + closed + counted(items, Attr.GAP_LINES) == 18 * count
    assert open_spans([writer.directory]) == [long]
    assert not any(isinstance(item, Damage) for item in items)
    numbers = [item.sequence for item in items if isinstance(item, Lines | Log)]
    assert numbers == sorted(set(numbers))


def test_a_cursor_from_before_the_thinning_goes_on_with_the_next_item_that_is_left(tmp_path):
    with open_writer(tmp_path, journal_limit=LIMIT) as writer:
        write(writer, range(1, 10))
        before = list(sandbox.follow(tmp_path, wait=False))
        write(writer, range(10, 100))
    left = [item._replace(cursor="") for item in sandbox.follow(tmp_path)]

    for index in range(1, len(before), 37):
        seen = [item._replace(cursor="") for item in before[: index + 1]]
        rest = sandbox.follow(tmp_path, before[index].cursor)
        assert [item._replace(cursor="") for item in rest] == [i for i in left if i not in seen]


def test_what_is_delivered_is_not_counted_as_missing(tmp_path):
    with open_writer(tmp_path, journal_limit=LIMIT) as writer:
        write(writer, range(1, 4))
        readers = [LaneReader(writer.directory, lane) for lane in LANES]
        sent = [entry.item for reader in readers for entry in reader.read()]
        with Cursors(writer.directory) as cursors:
            for reader in readers:
                cursors.move(reader.lane, reader.position)
        write(writer, range(4, 101))
    sent += [entry.item for reader in readers for entry in reader.read()]

    assert len(ends(sent)) + counted(sent, Attr.GAP_SPANS) == 400


def test_a_span_that_began_in_a_folder_that_failed_keeps_its_end(tmp_path, monkeypatch):
    def fail(*_):
        monkeypatch.setattr(LaneFile, "write", working)
        raise OSError(errno.EIO, "Input/output error")

    working = LaneFile.write
    with open_writer(tmp_path, journal_limit=LIMIT) as writer:
        put(writer, early := call(1, "early"))
        monkeypatch.setattr(LaneFile, "write", fail)
        put(writer, ended(early))
        put(writer, later := call(2, "later"))
        write(writer, range(1, 100))

    assert len(writer.directories) == 2
    assert open_spans(writer.directories) == [later]


def test_a_relay_that_takes_over_a_thinned_journal_goes_on_within_the_limit(tmp_path):
    for numbers in (range(1, 80), range(80, 160)):
        with open_writer(tmp_path, "run", journal_limit=LIMIT) as writer:
            write(writer, numbers)

    assert sum(item.name == "rollout" for item in ends(everything(writer.directory))) == 159
    assert LIMIT * 0.8 < size_of(writer.directory) <= LIMIT
