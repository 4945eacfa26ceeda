"""Lines that came in fragments are whole in text, searches and counts."""

import random

import pytest

from otel_sandbox._schema import NO_SPAN
from otel_sandbox.host._store import ingest as joining
from tests.host.sending import api


def shown(receiver, name="search", **query):
    return [record["body"] for record in api(receiver, name, **query)["records"]]


@pytest.mark.slow
def test_a_real_workers_paused_lines_are_as_printed_everywhere(box, receiver):
    code = """
        with sandbox.tool_call("t"):
            for name, result in ("one", "PASSED"), ("two", "FAILED"), ("three", ""):
                print(f"test_{name} ", end="", flush=True)
                sandbox.flush(60)
                print(result)
            print("x" * 128 * 1024)
            print("next")
        with sandbox.tool_call("tests") as call:
            for text in "test_four ", "FAILED\\ntest_five ":
                print(text, end="", flush=True)
                sandbox.flush(60)
            call.fail("stuck")
    """
    box.worker(code, env=receiver.environment())
    printed = ["test_one PASSED", "test_two FAILED", "test_three ", "x" * 128 * 1024, "next"]
    call, failed = receiver.calls()
    assert failed.key_lines == "test_four FAILED\ntest_five "
    assert len([*receiver.output(call)]) == 9
    assert receiver.text(call).splitlines() == printed
    assert box.command("show", "--output", "--call", "t").stdout.decode().splitlines() == printed
    assert shown(receiver, q="test_two FAILED") == shown(receiver, q="test_two") == [printed[1]]
    counts = receiver.completeness(call)
    assert (counts.lines, counts.complete) == (5, True)


@pytest.mark.parametrize("seed", range(6))
def test_fragments_may_come_in_any_order(receiver, sandbox, seed):
    sandbox.lines(NO_SPAN, "a", "b", line_end=False)
    sandbox.lines(NO_SPAN, "warning", stream="stderr")
    sandbox.lines(NO_SPAN, "c", "snapshot", line_end=True)
    sandbox.lines(NO_SPAN, "d", line_end=False)
    sandbox.lines(NO_SPAN, "e", line_end=True)
    sandbox.lines(NO_SPAN, "cut off", line_end=False)
    sandbox.gap(NO_SPAN, 3)
    sandbox.lines(NO_SPAN, "f", line_end=False)
    sandbox.lines(NO_SPAN, "", line_end=True)
    records = sandbox.unsent * 2
    for record in random.Random(seed).sample(records, len(records)):
        sandbox.send(receiver, [record])
    [worker] = receiver.workers()
    assert receiver.text(worker, stream="stdout") == "abc\nsnapshot\nde\ncut off\nf\n"
    assert receiver.completeness(worker).lines == 6


def test_a_line_too_long_for_one_row_is_still_one_line(receiver, sandbox, monkeypatch):
    monkeypatch.setattr(joining, "_ROW_CHARS", 4)
    for letter in "abcdefghij":
        sandbox.lines(NO_SPAN, letter, line_end=letter == "j")
        sandbox.send(receiver)
    [worker] = receiver.workers()
    assert shown(receiver) == ["abcd", "efgh", "ij"]
    assert (receiver.text(worker), receiver.completeness(worker).lines) == ("abcdefghij\n", 1)
