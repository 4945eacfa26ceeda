import pytest

from otel_sandbox._schema import NO_SPAN, Attr, Event, SpanEvent
from otel_sandbox.host._store.database import reading
from otel_sandbox.host._store.output import Output
from otel_sandbox.host._store.queries import span_row
from otel_sandbox.host._web import details
from tests.host.sending import Sandbox, api, ask


def found(receiver, name, **query):
    return [record["body"] for record in api(receiver, name, **query)["records"]]


@pytest.mark.parametrize(
    ("needle", "expected"),
    [
        ("100%", ["100% done"]),
        ("a_b", ["a_b"]),
        ("\\d", ["c:\\dir"]),
        ("ÜBER [1]*", ["über [1]*"]),
        ("DONE", ["100% done", "1000 done"]),
        ("'; DROP TABLE records; --", ["'; DROP TABLE records; --"]),
        ("after", ["nul \\x00 after"]),
    ],
)
def test_search_takes_its_text_literally_in_any_case(receiver, sandbox, needle, expected):
    lines = ["100% done", "1000 done", "a_b", "axb", "c:\\dir", "über [1]*", "über 1"]
    sandbox.lines(NO_SPAN, *lines, "'; DROP TABLE records; --", "nul \0 after")
    sandbox.send(receiver)
    assert found(receiver, "search", q=needle) == expected
    assert found(receiver, "output", q=needle, worker="w1") == expected


def test_filters_narrow_the_search(receiver):
    for name, tool in (("rollout-1", "build"), ("rollout-10", "test")):
        sandbox = Sandbox(name)
        sandbox.crash(tool, last=f"{name} bad")
        good = sandbox.begin()
        sandbox.lines(good, f"{name} good", stream="stderr")
        sandbox.call(good, tool)
        sandbox.send(receiver)

    def stderr(**only):
        return found(receiver, "search", stream="stderr", **only)

    assert stderr(worker="rollout-1") == ["rollout-1 bad", "rollout-1 good"]
    assert stderr(worker="T-10") == stderr(tool="test") == ["rollout-10 bad", "rollout-10 good"]
    assert stderr(outcome="failed") == ["rollout-1 bad", "rollout-10 bad"]
    assert stderr(outcome="ok", tool="build") == ["rollout-1 good"]


def test_windows_of_an_output_meet_without_overlap(receiver, sandbox):
    for number in range(30):
        sandbox.lines(NO_SPAN, str(number), stream=("stdout", "stderr")[number % 3 == 0])
    sandbox.send(receiver, sandbox.unsent[15:])
    sandbox.send(receiver, sandbox.unsent[:15])
    seen, page = [], {"more": True}
    while page["more"]:
        beyond = {"beyond": seen[-1]["number"]} if seen else {}
        page = api(receiver, "output", worker="w1", backwards=1, limit=7, **beyond)
        seen += page["records"]
    assert [record["body"] for record in seen] == [str(n) for n in reversed(range(30))]


@pytest.mark.slow
def test_a_large_call_takes_no_more_steps_to_open_than_a_small_one(receiver, sandbox, tmp_path):
    for size in (400, 20_000):
        call = sandbox.begin()
        child = sandbox.begin(call)
        sandbox.lines(call, *["out"] * size)
        sandbox.lines(child, *["err"] * size, stream="stderr", attribution="child")
        sandbox.span(child, parent=call)
        sandbox.call(call, error="no")
    sandbox.send(receiver)

    def steps_to_open(call):
        steps = []
        with reading(tmp_path / "view.db") as db:
            db.set_progress_handler(lambda: steps.append(1), 100)
            details.call(db, call.trace_id, call.span_id)
            output = Output.of_span(db, span_row(db, call.trace_id, call.span_id)["id"])
            end = output.page(200, backwards=True).records
            output.page(200, end[-1].number, backwards=True)
            output.page(200)
        return len(steps)

    small, large = map(steps_to_open, receiver.calls())
    assert large < small * 1.3


def test_huge_records_are_cut_on_the_page_and_whole_in_the_download(receiver, sandbox):
    lines = [f"{n}{'x' * 300_000}end" for n in range(10)]
    sandbox.lines(NO_SPAN, *lines)
    sandbox.send(receiver)
    page = api(receiver, "output", worker="w1")
    assert page["more"]
    assert all(len(r["body"]) < 17_000 and r["body"].endswith("end") for r in page["records"])
    assert ask(receiver, "/api/download?worker=w1").body.decode().splitlines() == lines


def test_a_download_is_plain_text_that_cannot_steer_a_terminal(receiver):
    sandbox = Sandbox('a"\r\nb')
    sandbox.lines(NO_SPAN, "<script>\x1b]0;title\x07\u202e")
    sandbox.lines(NO_SPAN, "one long ", "line", partial=True)
    sandbox.lines(NO_SPAN, "unfinished", partial=True)
    sandbox.lines(NO_SPAN, "whole")
    sandbox.lines(NO_SPAN, "prompt> ", partial=True)
    sandbox.gap(NO_SPAN, 3)
    sandbox.send(receiver)
    answer = ask(receiver, "/api/download?worker=a%22%0D%0Ab")
    assert answer.headers["Content-Type"] == "text/plain; charset=utf-8"
    assert answer.headers["Content-Disposition"] == 'attachment; filename="output-a___b.txt"'
    assert answer.body.decode().splitlines() == [
        "<script>\\x1b]0;title\\x07\\u202e",
        "one long line",
        "unfinished",
        "whole",
        "prompt> ",
        "──── [sandbox.output.gap] Output is missing (call_limit): 3 lines. ────",
    ]


def test_key_lines_come_from_a_traceback_or_else_from_the_spans_tail(receiver, sandbox):
    raised, silent = sandbox.begin(), sandbox.begin()
    sandbox.traceback(raised)
    sandbox.lines(raised, "", stream="stderr")
    sandbox.call(raised, "a", error="failed")
    tail = SpanEvent(Event.OUTPUT, sandbox.now, {Attr.TAIL["stderr"]: "only here\n"})
    sandbox.call(silent, "b", error="failed", events=[tail])
    sandbox.send(receiver)
    assert {group.example for group in receiver.failures()} == {"ValueError: bad input", "failed"}
    assert receiver.calls(tool="b")[0].key_lines == "only here"


def test_a_warning_on_stderr_does_not_hide_the_failure_on_stdout(receiver, sandbox):
    ids = sandbox.begin()
    sandbox.lines(ids, "old API", stream="stderr")
    sandbox.now += 5 * 10**9
    sandbox.lines(ids, "1 failed")
    sandbox.call(ids, error="failed")
    sandbox.send(receiver)
    assert receiver.calls()[0].key_lines == "old API\n1 failed"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("call?trace=1&span=2", 404),
        ("worker?worker=x", 404),
        ("download", 404),
        ("calls?outcome=bad", 400),
        ("search?limit=-1", 400),
        (f"search?beyond={10**30}", 400),
    ],
)
def test_a_bad_query_gets_a_sentence(receiver, path, status):
    answer = ask(receiver, f"/api/{path}")
    assert answer.status == status
    assert b'"message"' in answer.body


@pytest.mark.parametrize("backwards", [{}, {"backwards": 1}])
def test_pages_of_all_output_have_each_exit_once_and_after_its_lines(receiver, sandbox, backwards):
    other = Sandbox("other")
    other.send(receiver, [other.lines(NO_SPAN, "elsewhere")])
    early, late = sandbox.lines(NO_SPAN, *"abc"), sandbox.lines(NO_SPAN, *"def")
    ends = [sandbox.closed(NO_SPAN, 6), sandbox.own_exit(code=3)]
    for records in ([early], ends, [late]):
        sandbox.send(receiver, records)
    other.send(receiver, [other.lines(NO_SPAN, "last")])
    seen, page = [], {"more": True}
    while page["more"]:
        beyond = {"beyond": seen[-1]["number"]} if seen else {}
        page = api(receiver, "search", limit=2, **backwards, **beyond)
        seen += page["records"]
    bodies = [record["body"] for record in (reversed(seen) if backwards else seen)]
    assert bodies == ["elsewhere", *"abcdef", ends[1].body, "last"]
