import os
import random
import subprocess

import pytest

from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import LANES, Cursors, segments
from otel_sandbox._journal.frames import lane_of
from otel_sandbox._journal.reader import Backlog, Damage, LaneReader, merge, unacknowledged
from otel_sandbox._schema import Attr, Event, Lines, Log
from tests.journal.samples import (
    RESOURCE,
    call,
    contents,
    ended,
    event,
    everything,
    lines,
    open_writer,
    put,
    python,
    texts,
    write_run,
)

RECORDS = [
    call(1, "a"),
    lines("one", "two", on=1),
    event("", "a traceback", on=1),
    event(Event.EXIT, "ended", on=1),
    lines("three", stream="stderr", severities=b"\x11", partial=True, pid=7),
    ended(call(1, "a")),
    event(Event.CLOSED, on=1),
]


def read(run, lane, position=0):
    return [(entry.item, entry.position) for entry in LaneReader(run, lane, position).read()]


def first_file(run, lane):
    return run / segments(run, lane)[0].name


def test_a_run_reads_back_in_the_order_of_writing_with_its_numbers(tmp_path):
    items = everything(write_run(tmp_path, *RECORDS))
    assert [i.sequence for i in items if isinstance(i, Lines | Log)] == [1, 3, 4, 5, 6]
    assert [i._replace(sequence=0) if isinstance(i, Lines | Log) else i for i in items] == RECORDS
    assert texts(items) == ["one", "two", "three"]


@pytest.mark.parametrize("lane", LANES)
def test_each_lane_resumes_from_any_position_that_it_gave(tmp_path, lane):
    run = write_run(tmp_path, *RECORDS)
    items = read(run, lane)
    assert len(items) == sum(lane_of(record) == lane for record in RECORDS)
    for index, (_, position) in enumerate(items):
        assert read(run, lane, position) == items[index + 1 :]


def test_a_half_written_frame_waits_while_the_writer_lives_and_is_damage_after(tmp_path):
    with open_writer(tmp_path) as writer:
        put(writer, lines("a"), lines("b"))
        path = first_file(writer.directory, "lines")
        whole = path.read_bytes()
        (_, after_first), _ = read(writer.directory, "lines")
        reader = LaneReader(writer.directory, "lines", after_first)
        for cut in range(after_first, len(whole)):
            path.write_bytes(whole[:cut])
            assert list(reader.read()) == []
        path.write_bytes(whole)
        assert texts(entry.item for entry in reader.read()) == ["b"]
        path.write_bytes(whole[:-1])
    [(damage, _)] = read(writer.directory, "lines", after_first)
    assert (damage.reason, damage.size) == ("journal_torn", len(whole) - 1 - after_first)


@pytest.mark.parametrize("lane", LANES)
def test_any_cut_keeps_every_whole_record_and_reports_the_rest(tmp_path, lane):
    run = write_run(tmp_path, *RECORDS)
    path, intact = first_file(run, lane), read(run, lane)
    ends = {position for _, position in intact}
    silent_cuts = set()
    for cut in reversed(range(1, path.stat().st_size)):
        os.truncate(path, cut)
        items = read(run, lane)
        kept = [pair for pair in intact if pair[1] <= cut]
        assert items[: len(kept)] == kept
        if len(items) == len(kept):
            silent_cuts.add(cut)
        else:
            [(damage, position)] = items[len(kept) :]
            assert (damage.reason, position) == ("journal_torn", cut)
    assert len(silent_cuts - ends) == 1  # the end of the resource's frame


@pytest.mark.parametrize("lane", LANES)
def test_any_flipped_byte_costs_only_its_own_record_and_is_reported(tmp_path, lane):
    run = write_run(tmp_path, *RECORDS)
    path, intact = first_file(run, lane), read(run, lane)
    whole, rng = path.read_bytes(), random.Random(1)
    resource_end = whole.index(b"\xffSB\xfe", 1)
    with open(path, "r+b", buffering=0) as file:
        for offset, byte in enumerate(whole):
            os.pwrite(file.fileno(), bytes([byte ^ rng.randrange(1, 256)]), offset)
            items = read(run, lane)
            os.pwrite(file.fileno(), bytes([byte]), offset)
            [(damage, end)] = [pair for pair in items if isinstance(pair[0], Damage)]
            assert end - damage.size <= offset < end
            survivors = [pair for pair in items if not isinstance(pair[0], Damage)]
            assert survivors == [pair for pair in intact if pair[1] != end]
            assert len(survivors) == len(intact) - (offset >= resource_end)


def test_reading_finds_its_way_past_a_long_stretch_of_noise(tmp_path):
    run = write_run(tmp_path, lines("before"), lines("x" * 300_000), lines("after"))
    (_, start), (_, end), _ = read(run, "lines")
    with open(first_file(run, "lines"), "r+b") as file:
        file.seek(start)
        file.write((b"\xffSB\xfe" + random.Random(2).randbytes(end - start))[: end - start])
    before, damage, after = everything(run)
    assert texts([before, after]) == ["before", "after"]
    assert (damage.reason, damage.size) == ("journal_corrupt", end - start)


def test_damage_is_a_gap_event_with_a_uid_of_its_own_that_does_not_change(tmp_path):
    run = write_run(tmp_path, lines("a", "b", "c"), event("e", "c"))
    for lane in ("lines", "events"):
        path = first_file(run, lane)
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    first, second = everything(run)
    assert first.gap.attributes[Attr.GAP_LINES] == 3
    assert (first.gap.event_name, first.gap.resource) == (Event.GAP, RESOURCE)
    assert 10**11 < first.gap.sequence != second.gap.sequence < 10**12
    assert everything(run) == [first, second]


def test_missing_segments_are_reported_with_their_size(tmp_path):
    blocks = [lines(str(n) * 5000) for n in range(4)]
    run = write_run(tmp_path, *blocks, journal_limit=65536)
    paths = [run / segment.name for segment in segments(run, "lines")]
    sizes = [paths[n].stat().st_size for n in (0, 2)]
    paths[0].unlink()
    paths[2].unlink()
    items = everything(run)
    assert [(d.reason, d.size) for d in items[::2]] == [("journal_removed", n) for n in sizes]
    assert texts(items) == ["1" * 5000, "3" * 5000]
    assert items[1].resource == RESOURCE


def test_the_backlog_counts_only_what_a_sender_would_send(tmp_path):
    theirs = ended(call(2, "b"), exported_by_application=True)
    run = write_run(tmp_path, *RECORDS, theirs)
    assert unacknowledged(run) == Backlog(logs=6, spans=1)
    with Cursors(run) as cursors:
        cursors.move("lines", read(run, "lines")[0][1])
        cursors.move("spans", read(run, "spans")[1][1])
    assert unacknowledged(run) == Backlog(logs=4, spans=0)
    assert unacknowledged(run, {"events": 0}) == Backlog(logs=2)


def test_a_newer_format_is_refused_by_readers_and_writers_and_left_alone(tmp_path):
    run = write_run(tmp_path, *RECORDS)
    [marker] = run.glob("*.v3")
    marker.rename(marker.with_suffix(".v4"))
    before = contents(run)
    for use in (everything, unacknowledged, Cursors, lambda _: open_writer(tmp_path, run.name)):
        with pytest.raises(JournalError, match=r"version 4.*upgrade"):
            use(run)
    assert contents(run) == before


def test_a_reader_racing_a_writer_gets_every_line_once_and_before_the_event_after_it(tmp_path):
    code = """
        with open_writer(sys.argv[1], "run", journal_limit=2**22) as writer:
            print(flush=True)
            for n in range(3000):
                writer.append(lines(f"{n} " + "x" * 500))
                put(writer, event("e", str(n)))
    """
    seen, events = [], 0
    with subprocess.Popen(python(code, tmp_path), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        readers = [LaneReader(tmp_path / "run", lane) for lane in LANES]
        is_running = True
        while is_running:
            is_running = process.poll() is None
            for entry in merge(readers):
                assert not isinstance(entry.item, Damage)
                seen += texts([entry.item])
                events += isinstance(entry.item, Log)
                assert events <= len(seen)
    assert [int(text.split()[0]) for text in seen] == list(range(3000))
    assert len(segments(tmp_path / "run", "lines")) > 3
