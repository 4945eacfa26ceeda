from otel_sandbox._journal.reader import unacknowledged
from tests.otlp.command import command as command
from tests.otlp.journals import event, lines, span, write_run
from tests.peers.records import read_logs, read_spans


def export(command, root):
    return command("export", "--out", root / "out", environ={})


def logs_of(folder):
    return list(read_logs(folder.parent / "out" / f"{folder.name}-logs.jsonl"))


def spans_of(folder):
    return list(read_spans(folder.parent / "out" / f"{folder.name}-traces.jsonl"))


def test_each_run_gets_a_private_file_for_each_signal_that_it_has(tmp_path, command):
    first = write_run(tmp_path, span(end_ns=0), lines("a", "b"), event(), span())
    second = write_run(tmp_path, lines("c"))

    export(command, tmp_path)
    ended = export(command, tmp_path)

    assert (ended.status, ended.err) == (0, "")
    assert f"{first.name}: wrote 3 log records and 1 span to " in ended.out
    assert [log.body for log in logs_of(first)] == ["a", "b", "it exited"]
    assert [log.body for log in logs_of(second)] == ["c"]
    assert [ended.span_id for ended in spans_of(first)] == [logs_of(first)[0].span_id]
    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "out").iterdir()] == [0o600] * 3


def test_open_spans_are_closed_in_the_files_and_the_journal_is_unchanged(tmp_path, command):
    folder = write_run(tmp_path, span(end_ns=0), lines("a"), finished=False)
    before = {path: path.read_bytes() for path in folder.iterdir()}

    export(command, tmp_path)

    assert [ended.failed for ended in spans_of(folder)] == [True]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert unacknowledged(folder).logs == 1


def test_the_applications_spans_are_written_once(tmp_path, command):
    resent = span(attributes={"sandbox.resent": True})
    folder = write_run(tmp_path, span(exported_by_application=True), resent)

    export(command, tmp_path)

    assert len(spans_of(folder)) == 1


def test_damage_becomes_a_gap_record(tmp_path, command):
    folder = write_run(tmp_path, lines("first"), lines("second"))
    (segment,) = folder.glob("lines-*")
    segment.write_bytes(segment.read_bytes().replace(b"first", b"FIRST"))

    ended = export(command, tmp_path)

    assert [log.event_name or log.body for log in logs_of(folder)] == [
        "sandbox.output.gap",
        "second",
    ]
    assert "damaged" in ended.err


def test_a_record_too_long_for_a_line_is_written_whole_and_alone_with_a_warning(tmp_path, command):
    folder = write_run(tmp_path, lines("a", "\0" * 200_000, "b"))

    ended = export(command, tmp_path)

    assert [len(log.body) for log in logs_of(folder)] == [1, 200_000, 1]
    assert "1 of the lines" in ended.err


def test_a_folder_that_cannot_be_made_gets_one_line(tmp_path, command):
    write_run(tmp_path, lines("a"))
    (tmp_path / "out").touch()

    ended = export(command, tmp_path)

    assert ended == (1, "", f"otel-sandbox: cannot write in {tmp_path / 'out'}: File exists\n")
