import os
import shutil
import time

import pytest

from otel_sandbox import _console
from otel_sandbox._cli import replay
from otel_sandbox._journal.folder import SenderLock
from otel_sandbox._journal.reader import unacknowledged
from tests.otlp.command import command as command
from tests.otlp.journals import TIME, bodies, delivering, event, lines, numbered, span, write_run
from tests.support.receiver import OK, Receiver, Reply


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def test_every_run_is_delivered_and_only_once(tmp_path, command, receiver):
    first = write_run(tmp_path, lines("a", "b"), event(), span())
    write_run(tmp_path, lines("c"))

    ended = command("replay", environ=receiver.environ)
    again = command("replay", tmp_path, environ=receiver.environ)

    assert (ended.status, ended.err) == (0, "")
    assert f"{first.name}: delivered 3 log records and 1 span\n" in ended.out
    assert again == (0, "nothing is left to deliver in 2 runs\n", "")
    assert (sorted(bodies(receiver)), len(receiver.spans)) == (["a", "b", "c"], 1)


def test_a_copy_under_another_name_goes_on_from_the_cursor_with_its_ids(
    tmp_path, command, receiver
):
    with delivering(tmp_path / "runs", receiver.environ, lines("sent")) as run:
        assert run.flush()
        run.sender.stop()
        run.write(lines("left"))
    copy = shutil.copytree(run.writer.directory, tmp_path / "copy")

    assert command("replay", copy, environ=receiver.environ).status == 0

    assert bodies(receiver) == ["sent", "left"]
    assert receiver.logs[1].uid == f"{run.writer.run_id}-000000000002"
    assert receiver.logs[1].time_ns == TIME


def test_an_abandoned_runs_open_spans_arrive_as_errors(tmp_path, command, receiver):
    write_run(tmp_path, span(end_ns=0), lines("last words", stream="stderr"), finished=False)

    ended = command("replay", environ=receiver.environ)

    (closed,) = receiver.spans
    assert (ended.status, closed.status_code) == (0, 2)
    assert closed.attributes["sandbox.reconstructed"] is True
    assert "closed 1 span" in ended.out


@pytest.mark.parametrize("lane", ["lines", "spans"])
@pytest.mark.parametrize("harm", ["flipped", "torn"])
def test_damage_is_reported_and_the_rest_is_delivered(tmp_path, command, receiver, lane, harm):
    names = ["first", "second", "third"]
    folder = write_run(tmp_path, *map(lines, names), *(span(n, i + 1) for i, n in enumerate(names)))
    (segment,) = folder.glob(f"{lane}-*")
    data = segment.read_bytes()
    segment.write_bytes(data[:-2] if harm == "torn" else data.replace(b"second", b"secONd"))

    ended = command("replay", environ=receiver.environ)

    arrived = bodies(receiver) if lane == "lines" else [s.name for s in receiver.spans]
    assert arrived == ["first", "second" if harm == "torn" else "third"]
    assert [log.event_name for log in receiver.logs if log.event_name] == ["sandbox.output.gap"]
    assert ended.status == 0
    assert "damaged bytes could not be read" in ended.err
    assert ("is damaged" in ended.err) == (harm == "flipped")


HOUR = 3600 * 10**9


class Windowed:
    """A backend that refuses a request with a record an hour behind the newest that it has."""

    def __init__(self, newest=0):
        self.newest = newest

    def __call__(self, request):
        newest = self.newest
        for record in request.records():
            if record.time_ns < newest - HOUR:
                return Reply(400, body=b"too far behind")
            newest = max(newest, record.time_ns)
        self.newest = newest
        return OK


def test_lines_and_events_arrive_in_order_of_time(tmp_path, command, receiver):
    records = [lines("a"), event("b"), lines("c", stream="stderr"), lines("d"), event("e")]
    write_run(tmp_path, *(r._replace(time_ns=TIME + 2 * n * HOUR) for n, r in enumerate(records)))
    receiver.always(Windowed(), "logs")

    assert command("replay", environ=receiver.environ).status == 0

    assert [log.body for log in receiver.logs] == list("abcde")
    assert len(receiver.requests) == 1


def test_what_is_too_old_costs_few_requests_and_one_gap_of_the_present(tmp_path, command, receiver):
    began = time.time_ns()
    # More than the sender reads ahead, so nothing within its sight is accepted.
    old = lines(*numbered(1500, width=1000))._replace(time_ns=began - 9 * HOUR)
    recent = lines(*numbered(100))._replace(time_ns=began - 5 * HOUR)
    folder = write_run(tmp_path, old, recent)
    receiver.always(Windowed(newest=began - 5 * HOUR), "logs")

    ended = command("replay", environ=receiver.environ)

    assert set(bodies(receiver)) == set(numbered(100))
    [gap] = [log for log in receiver.logs if log.event_name]
    assert (gap.attributes["sandbox.gap.lines"], gap.time_ns > began) == (1500, True)
    assert gap.attributes["sandbox.gap.bytes"] == len(old.text)
    assert len(receiver.requests) < 150
    assert (ended.status, unacknowledged(folder).logs) == (1, 0)
    assert "rejected 1500 log records in all" in ended.err


@pytest.mark.slow
def test_looking_for_the_age_limit_costs_nothing_that_is_within_it(tmp_path, command, receiver):
    # Ten minutes apart. The backend takes all from the 24th on, if they come in order.
    texts = [f"{'poison' if 30 <= n < 50 else 'line'} {n}" for n in range(90)]
    write_run(
        tmp_path, *(lines(t)._replace(time_ns=TIME + n * HOUR // 6) for n, t in enumerate(texts))
    )
    window = Windowed(newest=TIME + 5 * HOUR)
    receiver.always(lambda sent: Reply(400) if b"poison" in sent.body else window(sent), "logs")

    assert command("replay", environ=receiver.environ).status == 1

    assert set(bodies(receiver)) == {*texts[24:30], *texts[50:]}
    counts = {log.uid: log.attributes.get("sandbox.gap.lines", 0) for log in receiver.logs}
    assert sum(counts.values()) == 44


def test_a_collector_that_is_down_is_waited_for_once_and_loses_nothing(tmp_path, command):
    folders = [write_run(tmp_path, lines("a"), span()) for _ in range(2)]
    with Receiver(listening=False) as receiver:
        ended = command("replay", "--timeout", "2s", environ=receiver.environ)

    assert ended.status == 1
    assert all(f"1 log record and 1 span left in {folder}: " in ended.err for folder in folders)
    assert "refused the connection" in ended.err
    assert "not tried" in ended.err
    assert [unacknowledged(folder) for folder in folders] == [(1, 1, 0)] * 2


def test_the_spans_of_every_run_reach_a_backend_that_takes_no_logs(tmp_path, command, receiver):
    for _ in range(2):
        write_run(tmp_path, lines("a"), span())
    receiver.always(Reply(405), "logs")

    ended = command("replay", environ=receiver.environ)

    assert (ended.status, len(receiver.spans)) == (1, 2)
    assert ended.err.count("it takes no logs") == 1


def test_a_signal_that_is_off_counts_as_left(tmp_path, command, receiver):
    folder = write_run(tmp_path, lines("a"), span())

    ended = command("replay", environ=receiver.environ | {"OTEL_LOGS_EXPORTER": "none"})

    assert (ended.status, len(receiver.spans)) == (1, 1)
    assert ended.err == f"otel-sandbox: 1 log record left in {folder}: OTEL_LOGS_EXPORTER=none\n"


def test_the_holder_of_a_journal_is_named_and_other_runs_go_on(tmp_path, command, receiver):
    held = write_run(tmp_path, lines("held"))
    write_run(tmp_path, lines("free"))

    with SenderLock(held):
        ended = command("replay", environ=receiver.environ)

    assert (ended.status, bodies(receiver)) == (1, ["free"])
    assert f"is being delivered by pid {os.getpid()} on " in ended.err


def test_a_newer_format_is_refused_and_left_as_it_is(tmp_path, command, receiver):
    folder = write_run(tmp_path, lines("a"))
    (marker,) = folder.glob("otel-sandbox-*")
    marker.rename(folder / marker.name.replace(".v3", ".v99"))
    before = {path: path.read_bytes() for path in folder.iterdir()}

    ended = command("replay", environ=receiver.environ)

    assert (ended.status, receiver.requests) == (1, [])
    assert "version 99" in ended.err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_progress_is_shown_while_the_collector_works(tmp_path, command, receiver, monkeypatch):
    reports = []

    def answer_after_a_report(_):
        while len(reports) < 2:
            time.sleep(0.01)
        return OK

    totals = replay.Sender.totals
    monkeypatch.setattr(replay.Sender, "totals", lambda self: reports.append(1) or totals(self))
    monkeypatch.setattr(_console, "_LOG_INTERVAL", 0.01)
    write_run(tmp_path, lines("a", "b"))
    receiver.always(answer_after_a_report)

    assert "0 of 2 records sent\n" in command("replay", environ=receiver.environ).err


def test_bad_arguments_get_one_line(tmp_path, command, receiver):
    missing = command("replay", tmp_path / "none", environ=receiver.environ)
    timeout = command("replay", "--timeout", "soon", environ=receiver.environ)

    assert missing == (1, "", f"otel-sandbox: there is no journal in {tmp_path / 'none'}\n")
    assert timeout.status == 2
    assert timeout.err.startswith("otel-sandbox: --timeout cannot be 'soon'")


def test_runs_that_never_reached_their_folder_are_pointed_to(tmp_path, command, receiver):
    fallback = tmp_path / "tmp" / f"otel-sandbox-{os.geteuid()}"
    fallback.mkdir(0o700, parents=True)
    write_run(fallback, lines("a"))

    ended = command("replay", environ=receiver.environ | {"TMPDIR": str(fallback.parent)})

    assert (ended.status, receiver.requests) == (1, [])
    assert ended.err.endswith(f"may be in {fallback}\n")
