import json
import math
import shutil
import subprocess

import pytest

from otel_sandbox._diagnosis.spans import ABANDONED
from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import segments
from otel_sandbox._journal.follow import follow
from otel_sandbox._journal.reader import Backlog, unacknowledged
from otel_sandbox._journal.recover import close_abandoned
from otel_sandbox._schema import Attr, Event, SpanEvent
from tests.journal.samples import (
    RESOURCE,
    T0,
    call,
    ended,
    event,
    lines,
    open_writer,
    put,
    python,
    write_run,
)


def words(items):
    return [item.body if item.type == "log" else item.name for item in items]


def test_each_line_event_and_ended_span_is_one_item(tmp_path):
    block = lines("a\u2028\r", "b", on=1, stream="stderr", severities=b"\x09\x11", pid=7)
    tail = SpanEvent(Event.OUTPUT, 5, {"nan": math.nan, "bytes": b"\xff"})
    failed = ended(call(1, "t", parent=2), error="It died.", events=(tail,))
    run = write_run(tmp_path, call(1, "t"), block, event(Event.EXIT, "gone"), failed)
    first, second, exit, span = follow(run)
    assert first.body == "a\u2028\r"
    assert json.loads(second.to_json()) == {
        "type": "log",
        "body": "b",
        "uid": f"{run.name}-000000000002",
        "scope": "otel_sandbox.stderr",
        "time_ns": T0 + 1,
        "severity": 17,
        "severity_text": "ERROR",
        "attributes": {
            Attr.IOSTREAM: "stderr",
            Attr.ATTRIBUTION: "sole_call",
            Attr.PID: 7,
            Attr.UID: second.uid,
        },
        "trace_id": "0000abc0000000000000000000000000",
        "span_id": "0001000000000000",
        "trace_flags": 1,
        "event_name": "",
        "resource": RESOURCE,
        "cursor": second.cursor,
    }
    assert (exit.event_name, exit.trace_id, exit.uid[-2:]) == (Event.EXIT, "", "03")
    assert (span.status, span.parent_span_id) == ("error", "0002000000000000")
    assert json.loads(span.to_json())["events"][0]["attributes"] == {"nan": "NaN", "bytes": "/w=="}


def test_every_cursor_resumes_exactly_inside_blocks_and_across_runs(tmp_path):
    for _ in range(2):
        records = [call(1, "a"), lines("1", "2", "3"), event("e", "4"), ended(call(1, "a"))]
        records += [call(2, "b"), call(3, "c"), lines("5"), lines("6", "7")]
        write_run(tmp_path, *records, finished=False)
    items = list(follow(tmp_path))
    assert len(items) == 20
    for index, item in enumerate(items):
        assert list(follow(tmp_path, item.cursor)) == items[index + 1 :]


def test_it_waits_for_a_run_follows_it_live_and_ends_with_it(tmp_path):
    code = """
        with open_writer(sys.argv[1]) as writer:
            put(writer, lines("first"))
            put(writer, lines(sys.stdin.read()))
    """
    items = follow(tmp_path / "not yet")
    with subprocess.Popen(python(code, tmp_path / "not yet"), stdin=subprocess.PIPE) as process:
        assert next(items).body == "first"
        process.communicate(b"second")
        assert words(items) == ["second"]
    assert items.ended


@pytest.mark.parametrize("wait", [False, 0.01])
def test_without_waiting_it_gives_what_is_there_and_can_be_asked_again(tmp_path, wait):
    items = follow(tmp_path, wait=wait)
    assert (list(items), items.ended) == ([], False)
    with open_writer(tmp_path) as writer:
        put(writer, lines("a"))
        assert (words(items), items.ended) == (["a"], False)
        put(writer, lines("b"))
    assert (words(items), items.ended) == (["b"], True)


def test_it_rides_out_a_restart_of_the_relay(tmp_path, monkeypatch):
    monkeypatch.setattr("otel_sandbox._journal.follow._RESTART_GRACE", 3600)
    writer = open_writer(tmp_path)
    put(writer, call(1, "a"), lines("before"))
    items = follow(tmp_path, wait=False)
    assert words(items) == ["before"]
    writer.close(finished=False)
    assert (list(items), items.ended) == ([], False)
    with open_writer(tmp_path, writer.run_id) as writer:
        put(writer, ended(call(1, "a")))
    assert [item.status for item in items] == ["unset"]


def test_spans_of_an_abandoned_run_come_once_even_if_replay_then_writes_them(tmp_path):
    run = write_run(tmp_path, call(1, "a"), call(2, "b", at=1), finished=False)
    first, second = follow(run)
    assert first.attributes[Attr.RECONSTRUCTED]
    close_abandoned(run)
    assert sorted(words(follow(run, first.cursor))) == [ABANDONED, second.name]
    assert words(follow(run, second.cursor)) == [ABANDONED]


def test_it_follows_a_run_into_its_fallback_folder(tmp_path):
    with open_writer(tmp_path) as writer:
        put(writer, lines("a"))
        [marker] = writer.directory.glob("*.v3")
        marker.unlink()
        writer.commit(losses=True)
        marker.touch()
        put(writer, lines("b"))
    first, gap, last = follow(tmp_path)
    assert (first.body, gap.event_name, last.body) == ("a", Event.GAP, "b")
    assert words(follow(tmp_path, gap.cursor)) == ["b"]


def test_a_cursor_works_on_a_copy_under_another_name(tmp_path):
    run = write_run(tmp_path, lines("a", "b"))
    cursor = next(follow(run)).cursor
    assert words(follow(shutil.copytree(run, tmp_path / "copy"), cursor)) == ["b"]


def test_damage_comes_as_a_gap_event(tmp_path):
    run = write_run(tmp_path, lines("a", "b"), lines("c", "d"))
    cursor = next(follow(run)).cursor
    path = run / segments(run, "lines")[0].name
    path.write_bytes(path.read_bytes().replace(b"a\nb\n", b"a\nB\n"))
    gap, *rest = follow(run, cursor)
    assert (gap.attributes[Attr.GAP_REASON], words(rest)) == ("journal_corrupt", ["c", "d"])


def test_acknowledging_lets_a_run_pass_far_more_than_its_limit(tmp_path):
    seen = []
    with open_writer(tmp_path, journal_limit=65536) as writer:
        items = follow(tmp_path, wait=False)
        for n in range(60):
            put(writer, lines(*[f"{n} " + "x" * 999] * 10))
            seen += items
            items.acknowledge(seen[-1].cursor)
    assert [int(item.body.split()[0]) for item in seen] == sorted(list(range(60)) * 10)
    assert unacknowledged(writer.directory) == Backlog()


def test_a_block_is_not_acknowledged_until_its_last_line_is(tmp_path):
    run = write_run(tmp_path, lines("a", "b"))
    items = follow(run)
    items.acknowledge(next(items).cursor)
    assert unacknowledged(run).logs == 2


def test_another_follower_can_acknowledge_though_an_earlier_run_is_gone(tmp_path):
    runs = [write_run(tmp_path, lines("a"), event("e")) for _ in range(2)]
    reading = follow(tmp_path)
    *_, last = reading
    shutil.rmtree(runs[0])
    follow(tmp_path).acknowledge(last.cursor)
    assert unacknowledged(runs[1]) == Backlog()
    reading.acknowledge(last.cursor)


def test_bad_arguments_are_refused_at_once(tmp_path):
    run = write_run(tmp_path, lines("a"))
    for cursor in ("nonsense", "1", "1/run.1:-1:0:0:0:0", "2/run.1:0:0:0:0:0", 5):
        with pytest.raises(ValueError, match="not the cursor"):
            follow(run, cursor)
    with pytest.raises(ValueError, match="wait"):
        follow(run, wait=-1)
    with pytest.raises(JournalError, match="is a file"):
        follow(run / "cursors")
    with pytest.raises(JournalError, match="beyond the end"):
        follow(run).acknowledge(f"1/{run.name}.1:99999:0:0:0:0")
