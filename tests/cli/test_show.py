import io
import json
import os
import pty
import subprocess
import sys
import tracemalloc

import pytest

from otel_sandbox._cli import main
from otel_sandbox._journal.folder import segments
from otel_sandbox._journal.recover import close_abandoned
from otel_sandbox._schema import Attr, Event, SpanEvent, gap_event
from tests.journal.samples import (
    RESOURCE,
    T0,
    call,
    child,
    contents,
    ended,
    event,
    exit_event,
    ids,
    lines,
    open_writer,
    put,
    span,
    write_run,
)

DEATH = "python (pid 41) was killed by signal 11 (SIGSEGV)."
GREP = "grep (pid 50) exited with code 2."
CRASH = exit_event(DEATH, 41, at=2031, signal="SIGSEGV")
CRASH.attributes[Attr.EXIT_OF_WORKER] = True


def on_span(log):
    return SpanEvent(log.event_name, log.time_ns, log.attributes)


STORY = [
    ended(call(1, "read_file")),
    lines("a", "b", on=1),
    call(2, "search", at=12),
    lines("grep: no such file", on=3, stream="stderr"),
    exit_event(f"Tool 'search': {GREP}", 50, on=3, code=2),
    ended(child(3, "grep", 50, parent=2, at=13), 5, GREP),
    ended(call(2, "search", at=12), 1230),
    lines("decoding", on=4),
    event("", "Fatal Python error: Segmentation fault\n\n  File x", {Attr.IOSTREAM: "stderr"}, 4),
    ended(call(4, "parse", at=2000), 31, f"Tool 'parse': {DEATH}", events=(on_span(CRASH),)),
    CRASH,
]


@pytest.fixture
def show(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))

    def run(*flags, records=None, **options):
        if records is not None:
            write_run(tmp_path, *records, **options)
        assert main(["show", str(tmp_path), *flags]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if flags[-1:] == ("--json",) else text

    return run


def outcomes(steps):
    return {step["name"]: step["outcome"] for step in steps}


def test_a_run_is_a_tree_with_each_failure_told_once_beside_its_last_lines(show):
    heading, *body, advice = show(records=STORY).splitlines()
    assert heading.startswith("Run ")
    assert heading.endswith(" · 2.0 s")
    assert body == [
        "",
        "✗ agent                  pid 41",
        "├─ ✓ read_file    10 ms  2 lines",
        "├─ ✓ search       1.2 s",
        "│  └─ ✗ grep       5 ms  1 line · pid 50",
        f"│       {GREP}",
        "│       ┃ grep: no such file",
        "└─ ✗ parse        31 ms  2 lines",
        f"     Tool 'parse': {DEATH}",
        "     Reason: crash (workload)",
        "     ┃ decoding",
        "     ┃ Fatal Python error: Segmentation fault",
        "     ┃",
        "     ┃   File x",
        "",
        "3 calls · 1 failed · 5 lines",
    ]
    assert advice.startswith("Not delivered: 7 log records and 4 spans. To send them: otel-sandbox")


def test_a_later_death_is_shown_as_such_under_a_call_that_keeps_its_outcome(show):
    late = ended(child(2, "server", 41, parent=1), 50, DEATH)
    text = show(records=[ended(call(1, "start")), late, exit_event(DEATH, 41, 2, signal="SIGSEGV")])
    assert "✓ start" in text
    assert "✗ server    50 ms  pid 41 · after its call had ended" in text


def test_json_has_the_same_account(show):
    account = show("--json", records=STORY)
    assert outcomes(account["calls"]) == {"read_file": "ok", "search": "ok", "parse": "failed"}
    [grep], [worker] = account["processes"], account["workers"]
    assert grep["parent_span_id"] == account["calls"][1]["span_id"]
    assert grep["last_lines"] == [{"stream": "stderr", "text": "grep: no such file"}]
    assert (grep["duration_seconds"], worker["exit"][Attr.EXIT_SIGNAL]) == (0.005, "SIGSEGV")
    assert account["undelivered"] == {"logs": 7, "spans": 4}


def test_failed_and_call_narrow_the_tree(show):
    assert list(outcomes(show("--failed", "--json", records=STORY)["calls"])) == ["search", "parse"]
    for wanted in ("search", "0002"):
        text = show("--call", wanted)
        assert "grep" in text
        assert "parse" not in text


def test_output_prints_a_run_or_a_call_in_full(show):
    dump = "decoding\nFatal Python error: Segmentation fault\n\n  File x\n"
    assert show("--output", records=STORY) == "a\nb\ngrep: no such file\n" + dump
    assert show("--output", "--call", "parse") == dump
    assert show("--output", "--call", "search", "--json") == {
        "text": "grep: no such file",
        "stream": "stderr",
        "span_id": "0003000000000000",
    }


@pytest.mark.parametrize(
    "mark", [{"openinference.span.kind": "TOOL"}, {"traceloop.span.kind": "tool"}]
)
@pytest.mark.parametrize(("signal", "outcome"), [("SIGSEGV", "failed"), ("SIGPIPE", "ok")])
def test_a_childs_crash_fails_a_call_that_its_library_called_ok(show, mark, signal, outcome):
    death = exit_event("It died.", 9, on=1, signal=signal)
    theirs = ended(span(1, "theirs", mark), events=(on_span(death),))._replace(status=1)
    account = show("--json", records=[death, theirs])
    assert outcomes(account["calls"]) == {"theirs": outcome}
    assert [process["message"] for process in account["processes"]] == ["It died."]


@pytest.mark.parametrize(
    "attributes",
    [
        {"openinference.span.kind": "TOOL", "tool.name": "grep"},
        {"traceloop.span.kind": "tool", "traceloop.entity.name": "grep"},
    ],
)
def test_another_librarys_call_goes_by_its_tools_name(show, attributes):
    account = show("--call", "grep", "--json", records=[ended(span(1, "grep.tool", attributes))])
    assert outcomes(account["calls"]) == {"grep": "ok"}


def test_a_span_that_comes_again_is_one_call_and_its_failure_stands(show):
    start = call(1, "a")
    resent = ended(start)._replace(attributes={**start.attributes, Attr.RESENT: True})
    account = show("--json", records=[start, ended(start, error="First."), resent, start])
    assert [(c["outcome"], c["message"]) for c in account["calls"]] == [("failed", "First.")]


def test_a_command_stands_for_its_worker(show):
    command = child(1, "make", 7, parent=0)
    records = [lines("no rule", on=1), exit_event("It failed.", 7, on=1, code=2), ended(command)]
    assert show(records=records).splitlines()[2:5] == [
        "✗ make    10 ms  1 line · pid 7",
        "  It failed.",
        "  ┃ no rule",
    ]


def test_workers_are_apart(show):
    other = {Attr.SERVICE_NAME: "helper", Attr.INSTANCE_ID: "two"}
    death = exit_event(DEATH, 41, signal="SIGSEGV")._replace(resource=other)
    done = exit_event("Done.", 7, code=0)
    death.attributes[Attr.EXIT_OF_WORKER] = done.attributes[Attr.EXIT_OF_WORKER] = True
    records = [lines("fine"), done, lines("dying", resource=other), death]
    workers = show("--json", records=records)["workers"]
    assert outcomes(workers) == {"agent": "ok", "helper": "failed"}
    assert [line["text"] for worker in workers for line in worker["last_lines"]] == ["dying"]


def test_a_worker_whose_exit_status_is_unknown_has_ended_all_the_same(show):
    end = exit_event("It ended.", 7, at=5)
    end.attributes.update({Attr.EXIT_CAUSE: "unknown", Attr.EXIT_OF_WORKER: True})
    del end.attributes[Attr.EXIT_CODE]
    text = show(records=[lines("fine"), end])
    assert "exit status unknown" in text
    assert "no end recorded" not in text


def test_a_live_run_shows_what_its_calls_are_doing(show, tmp_path):
    with open_writer(tmp_path) as writer:
        put(writer, call(1, "slow"), lines(*[f"step {n}" for n in range(9)], on=1))
        text = show()
    assert "… slow" in text
    assert "1 running" in text
    assert "step 8" in text
    assert "step 5" not in text
    assert "replay" not in text


def test_an_abandoned_run_reads_the_same_before_and_after_it_is_closed(show, tmp_path):
    records = [call(1, "a"), call(2, "b"), lines("mine", on=1, at=3)]
    run = write_run(tmp_path, *records, lines("whose?", attribution="ambiguous"), finished=False)
    before, text = contents(run), show()
    assert contents(run) == before
    for expected in ("ended abruptly", "cause is unknown", "┃ mine", "overlapped", "as above"):
        assert expected in text
    close_abandoned(run)
    assert show().splitlines()[:-1] == text.splitlines()[:-1]


def test_the_spans_own_tail_is_shown_when_lines_were_dropped(show):
    tail = SpanEvent(Event.OUTPUT, T0, {Attr.TAIL["stderr"]: "the real end"})
    gap = gap_event(RESOURCE, ids(1), T0, "journal_limit", 1500, 3000, "stdout")
    text = show(
        records=[lines("head", on=1), gap, gap, ended(call(1, "a"), 1, "No.", events=(tail,))]
    )
    assert "Output not kept (journal_limit): 3,000 lines, 5.9 KiB" in text
    assert "┃ the real end" in text
    assert "head" not in text


def test_a_long_crash_dump_is_shown_from_its_start_with_the_way_to_the_rest(show):
    dump = ["last words", "Fatal Python error: Aborted", *[f"  frame {n}" for n in range(600)]]
    text = show(records=[lines(*["noise"] * 50, *dump, on=1), ended(call(1, "a"), error="Died.")])
    assert "last words" in text
    assert "frame 0\n" in text
    assert "--output --call 00010000" in text
    assert len(text.splitlines()) < 25


def test_damage_is_reported_beside_all_that_is_intact(show, tmp_path):
    run = write_run(tmp_path, *STORY)
    path = run / segments(run, "lines")[0].name
    path.write_bytes(path.read_bytes().replace(b"a\nb\n", b"a\nB\n") + b"torn")
    text = show()
    assert "Journal damaged: " in text
    assert "Journal cut short: 4 bytes of lines" in text
    assert "┃ decoding" in text


@pytest.mark.parametrize("flags", [[], ["--output"], ["--json"]])
def test_control_characters_never_reach_the_terminal(tmp_path, capsys, flags):
    nasty = "\x1b[2J\x9b\x7f\r\x07\u202e\u2066"
    gap = gap_event(RESOURCE, ids(1), T0, nasty, 1, 1)
    failed = ended(call(1, nasty + "\udc80"), error=nasty)
    failed.attributes[Attr.CALL_ID] = nasty
    write_run(tmp_path, lines(nasty, on=1), gap, failed)
    assert main(["show", str(tmp_path), *flags]) == 0
    text = "".join(capsys.readouterr())
    assert "\\u202e" in text
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_it_is_declined(tmp_path, no_color):
    write_run(tmp_path, *STORY)
    leader, follower = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": no_color, "PYTHONUTF8": "1"}
    command = [sys.executable, "-m", "otel_sandbox", "show", tmp_path]
    with open(leader, "rb") as screen, open(follower, "wb") as terminal:
        subprocess.run(command, stdout=terminal, env=environment, check=True)
        title = screen.readline()
    assert b"Run " in title
    assert (b"\x1b[" in title) == (not no_color)


def test_an_ascii_stream_gets_ascii(tmp_path, monkeypatch):
    write_run(tmp_path, lines("é", on=1), ended(call(1, "a"), error="No."))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["show", str(tmp_path)]) == 0
    assert b"`- x a" in sys.stdout.buffer.getvalue()
    assert b"> \\xe9" in sys.stdout.buffer.getvalue()


def test_the_newest_run_is_shown(show, tmp_path):
    for run_id in ("b", "c", "a"):
        open_writer(tmp_path, run_id).close()
    assert show().splitlines() == ["Run c", "", "no failures · 0 lines"]


@pytest.mark.slow
def test_spans_that_are_each_others_parents_or_very_deep_are_still_shown(show):
    records = [ended(call(1, "a", parent=2)), ended(call(2, "b", parent=1))]
    records += [ended(call(n, "deep", parent=n - 1)) for n in range(3, 1100)]
    assert "1,099 calls" in show(records=records)


@pytest.mark.slow
def test_memory_is_flat_on_a_million_lines(show, tmp_path):
    block = lines(*["x" * 39] * 1000, on=1)
    write_run(tmp_path, *[block] * 1000, ended(call(1, "a"), error="No."))
    tracemalloc.start()
    try:
        assert "1,000,000 lines" in show()
        assert tracemalloc.get_traced_memory()[1] < 6 * 2**20
    finally:
        tracemalloc.stop()


def test_what_cannot_be_shown_gets_one_line(tmp_path, capsys):
    def complaint(*flags):
        assert main(["show", str(tmp_path), *flags]) == 1
        [line] = capsys.readouterr().err.splitlines()
        return line

    assert complaint() == f"otel-sandbox: there is no journal in {tmp_path}"
    [marker] = write_run(tmp_path, *STORY).glob("*.v3")
    assert "has no call 'missing'" in complaint("--call", "missing")
    marker.rename(marker.with_suffix(".v4"))
    assert "format version 4" in complaint()
