import os
import random
import subprocess
import sys
from collections import Counter

import pytest

from otel_sandbox._journal import JournalError, store
from otel_sandbox._journal.folder import LANES, Cursors, lane_end, segments, state_of
from otel_sandbox._journal.reader import Damage, LaneReader, open_spans
from otel_sandbox._schema import Attr, Event, Lines, Log, Span, SpanEvent
from tests.journal.samples import (
    call,
    contents,
    ended,
    event,
    everything,
    exit_event,
    gaps,
    ids,
    lines,
    open_writer,
    output,
    put,
    python,
    size_of,
    texts,
    write_run,
)

LIMIT = 128 * 1024


def deliver(run):
    with Cursors(run) as cursors:
        for lane in LANES:
            cursors.move(lane, lane_end(run, lane))


def test_a_run_is_live_then_finished_and_nothing_shows_before_a_commit(tmp_path):
    with open_writer(tmp_path) as writer:
        writer.append(lines("a"))
        assert (state_of(writer.directory), everything(writer.directory)) == ("live", [])
    assert (state_of(writer.directory), texts(everything(writer.directory))) == ("finished", ["a"])
    with pytest.raises(ValueError, match="closed"):
        writer.append(lines("b"))


def test_a_run_has_one_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LOCK_WAIT", 0.01)
    with open_writer(tmp_path) as writer, pytest.raises(JournalError, match="another process"):
        open_writer(tmp_path, writer.run_id)


def test_a_resource_is_stored_once_a_segment_and_each_record_keeps_its_own(tmp_path):
    resources = [{"name": f"worker-{n % 2}"} for n in range(600)]
    run = write_run(tmp_path, *(lines("a", resource=resource) for resource in resources))
    assert [item.resource for item in everything(run)] == resources
    assert b"".join(contents(run).values()).count(b"worker-0") == 1


def test_a_writer_carries_on_after_one_that_was_killed_in_the_middle_of_writing(tmp_path):
    code = """
        writer = open_writer(sys.argv[1], "run")
        put(writer, call(1, "open"), call(2, "done"), ended(call(2, "done")), lines("0"))
        print(flush=True)
        for n in range(1, 20_000):
            put(writer, lines(str(n)))
        sys.stdin.read()
    """
    pipe = subprocess.PIPE
    with subprocess.Popen(python(code, tmp_path), stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        process.kill()
    run = tmp_path / "run"
    assert state_of(run) == "abandoned"
    with open(run / segments(run, "lines")[-1].name, "ab") as file:
        file.write(b"\xffSB\xfe torn")
    with open_writer(tmp_path, "run") as writer:
        assert writer.open_spans() == [call(1, "open")]
        assert [i.reason for i in everything(run) if isinstance(i, Damage)] == ["journal_torn"]
        put(writer, lines("after"))
    *before, after = [item for item in everything(run) if isinstance(item, Lines)]
    assert texts(before) == [str(n) for n in range(len(before))]
    assert after.sequence > before[-1].sequence


@pytest.mark.parametrize("loss", ["none", "header", "cut", "delivered then cut"])
def test_no_number_is_used_twice_when_the_last_records_are_lost(tmp_path, loss):
    run = write_run(tmp_path, event("e"), lines("a"), lines(*[""] * 500))
    path = run / segments(run, "lines")[0].name
    data = path.read_bytes()
    last = data.rindex(b"\xffSB\xfe")
    if loss == "delivered then cut":
        deliver(run)
    damaged = {"header": data[:last] + b"?" + data[last + 1 :], "cut": data[:-400], "none": data}
    path.write_bytes(damaged.get(loss, data[:last]))
    with open_writer(tmp_path, run.name) as writer:
        put(writer, lines("new"))
    with Cursors(run) as cursors:
        new = [*LaneReader(run, "lines", cursors.position("lines")).read()][-1].item
    assert new.text == b"new\n"
    assert new.sequence == 503 if loss == "none" else new.sequence >= 503


def test_delivered_segments_go_only_when_the_limit_needs_it(tmp_path):
    with open_writer(tmp_path, journal_limit=LIMIT) as writer:
        for n in range(400):
            put(writer, lines(f"{n} " + "x" * 1000))
            deliver(writer.directory)
            assert size_of(writer.directory) <= LIMIT
            if n == 40:
                assert len(texts(everything(writer.directory))) == 41
    items = everything(writer.directory)
    kept = [int(text.split()[0]) for text in texts(items)]
    assert kept == list(range(400 - len(kept), 400))
    assert len(kept) > 40
    assert gaps(items) == []


def test_open_spans_and_the_numbering_outlive_their_segments(tmp_path):
    with open_writer(tmp_path, journal_limit=LIMIT) as writer:
        put(writer, call(1, "long"), lines("a", "b"))
        for n in range(2, 600):
            put(writer, call(n, "short"), ended(call(n, "short")))
            deliver(writer.directory)
    assert segments(writer.directory, "spans")[0].base > 0
    assert texts(everything(writer.directory)) == []
    with open_writer(tmp_path, writer.run_id) as writer:
        assert writer.open_spans() == [call(1, "long")]
        put(writer, lines("c"))
    assert everything(writer.directory)[-1].sequence == 3


@pytest.mark.parametrize("seed", range(4))
def test_every_line_is_delivered_or_counted_for_its_span_and_stream(tmp_path, seed):
    rng, warned = random.Random(seed), []
    written, accounted, numbers = Counter(), Counter(), []
    writer = open_writer(tmp_path, warned=warned, journal_limit=LIMIT)
    readers = [LaneReader(writer.directory, lane) for lane in LANES]

    def tally(counter, key, count, size):
        counter.update({(*key, "lines"): count, (*key, "bytes"): size})

    def send():
        for item in (entry.item for reader in readers for entry in reader.read()):
            count = item.line_count if isinstance(item, Lines) else 1
            numbers.extend(range(item.sequence, item.sequence + count))
            if isinstance(item, Lines):
                tally(accounted, (item.ids, item.stream), count, len(item.text))
            else:
                told = item.attributes
                key = (item.ids, told[Attr.IOSTREAM])
                tally(accounted, key, told[Attr.GAP_LINES], told[Attr.GAP_BYTES])
        deliver(writer.directory)

    for _ in range(300):
        block = ["é" * rng.randrange(200) for _ in range(rng.choice([1, 5, 50, 400]))]
        record = lines(*block, on=rng.randrange(4), stream=rng.choice(["stdout", "stderr"]))
        tally(written, (record.ids, record.stream), len(block), len(record.text))
        put(writer, record)
        assert size_of(writer.directory) <= LIMIT
        if rng.random() < 0.1:
            send()
    writer.close()
    send()
    assert accounted == written
    assert sorted(numbers) == list(range(1, len(numbers) + 1))
    assert len(warned) == 1


def test_the_head_of_a_block_is_kept_with_its_severities(tmp_path):
    block = lines(*["x" * 99] * 2000, severities=b"\x11" * 2000)
    head, gap = everything(write_run(tmp_path, block, journal_limit=LIMIT))
    assert 0 < head.line_count == len(head.severities) == head.text.count(b"\n")
    assert gap.attributes[Attr.GAP_LINES] == 2000 - head.line_count


def test_a_failure_is_kept_after_lines_and_other_spans_have_filled_the_journal(tmp_path):
    tail = SpanEvent(Event.OUTPUT, 1, {Attr.TAIL["stderr"]: "x" * 4096})
    failed = ended(call(1, "a"), error="died", events=(tail,))
    with open_writer(tmp_path, journal_limit=LIMIT) as writer:
        put(writer, call(1, "a"), *[lines("y" * 999, on=1)] * 200, event(Event.CLOSED, on=1))
        for n in range(2, 502):
            put(writer, call(n, "b"), ended(call(n, "b")))
        put(writer, failed, exit_event("died", 7, signal="SIGSEGV"))
    items = everything(writer.directory)
    assert failed in items
    names = [item.event_name for item in items if isinstance(item, Log)]
    assert names[:2] == [Event.GAP, Event.CLOSED]
    assert Event.EXIT in names
    assert gaps(items)[0].ids == ids(1)
    kept = sum(isinstance(item, Span) and item.end_ns > 0 for item in items)
    assert kept + sum(gap.attributes.get(Attr.GAP_SPANS, 0) for gap in gaps(items)) == 501 > kept
    assert open_spans([writer.directory]) == []
    assert size_of(writer.directory) <= LIMIT


@pytest.mark.slow
def test_losses_on_more_spans_than_there_is_room_to_name_keep_their_total(tmp_path):
    flood = [lines("x" * 50, on=n) for n in range(1, 6001)]
    run = write_run(tmp_path, *flood, journal_limit=LIMIT)
    items = everything(run)
    assert len(texts(items)) + sum(g.attributes[Attr.GAP_LINES] for g in gaps(items)) == 6000
    assert size_of(run) <= LIMIT + 1024


def test_losses_can_be_written_before_the_run_ends(tmp_path):
    with open_writer(tmp_path, journal_limit=LIMIT) as writer:
        writer.append(lines("x" * LIMIT))
        assert writer.has_unwritten
        writer.commit(losses=True)
        assert not writer.has_unwritten
        assert len(gaps(everything(writer.directory))) == 1


def test_a_long_flood_does_not_spend_the_reserve_on_its_own_gap_events(tmp_path):
    with open_writer(tmp_path, journal_limit=LIMIT) as writer:
        for _ in range(1000):
            writer.append(lines("x" * 999))
            writer.commit(losses=True)
        put(writer, ended(call(1, "a")), exit_event("Done.", 7, code=0))
    items = everything(writer.directory)
    assert ended(call(1, "a")) in items
    assert "Done." in [item.body for item in items if isinstance(item, Log)]
    assert len(texts(items)) + sum(g.attributes[Attr.GAP_LINES] for g in gaps(items)) == 1000


def test_a_commit_is_one_write_for_each_lane_that_has_records(tmp_path, monkeypatch):
    writes, write = [], os.write
    with open_writer(tmp_path) as writer:
        monkeypatch.setattr(os, "write", lambda fd, data: writes.append(fd) or write(fd, data))
        for record in [lines("a"), event("e")] * 50:
            writer.append(record)
        writer.commit()
    assert len(writes) == 2


def test_the_writer_imports_no_third_party_package():
    code = (
        "import sys, otel_sandbox; before = set(sys.modules); import otel_sandbox._journal.writer\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    imported = set(output([sys.executable, "-c", code]).split())
    assert imported - set(sys.stdlib_module_names) == {"otel_sandbox"}
