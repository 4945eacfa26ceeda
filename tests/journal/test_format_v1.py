"""`format-v1/` was written by the first release. Every later one must read it, so it never changes.

It holds `RECORDS`, from a writer that died. The first block of lines is acknowledged.
"""

import math
import shutil
from pathlib import Path

from otel_sandbox._journal.folder import state_of
from otel_sandbox._journal.follow import follow
from otel_sandbox._journal.reader import Backlog, read_run, unacknowledged
from otel_sandbox._journal.recover import close_abandoned
from otel_sandbox._schema import Lines, Log, Span, SpanEvent, SpanIds, SpanLink

FIXTURE = Path(__file__).with_name("format-v1")
RESOURCE = {"service.name": "fixture", "service.instance.id": "one"}
OTHER = {"service.name": "fixture", "service.instance.id": "two", "tags": ("a", "b")}
IDS = SpanIds(2**128 - 2, 2**64 - 2, 1)
OPEN = SpanIds(5, 6, 0)
T = 1_800_000_000 * 10**9
VALUES = {
    "nan": math.nan,
    "infinite": -math.inf,
    "bytes": b"\x00\xff",
    "nested": {"float": (1, 2.5, None, {"yes": True})},
    "text": "é\n😀",
}
RECORDS = [
    Span(RESOURCE, OPEN, 0, "execute_tool open", 0, T, {"gen_ai.operation.name": "execute_tool"}),
    Lines(RESOURCE, IDS, "stdout", "child", 41, T, "one\ntwö\n".encode(), 2, b"", False, 1),
    Lines(OTHER, OPEN, "stderr", "context", 0, T + 2, b"three\n", 1, b"\x11", True, 3),
    Lines(RESOURCE, OPEN, "stdout", "sole_call", 0, T + 3, b"\n", 1, b"", False, 4),
    Lines(RESOURCE, SpanIds(), "stdout", "ambiguous", 0, T + 4, b"five\n", 1, b"", False, 5),
    Lines(RESOURCE, SpanIds(), "stderr", "worker", 0, T + 5, b"six\n", 1, b"", False, 6),
    Log(RESOURCE, IDS, "app", T + 6, 17, "a\nb", VALUES, "", 7),
    Log(RESOURCE, IDS, "otel_sandbox", T + 7, 13, "Gone.", {"n": 1}, "sandbox.process.exit", 8),
    Span(
        *(RESOURCE, IDS, 7, "cc", 2, T, VALUES, T + 9, 2, "It died."),
        (SpanEvent("sandbox.output", T + 8, {"sandbox.stdout.tail": "one"}),),
        (SpanLink(OPEN, {"why": "retry"}),),
        *("library", "1.0", "a=b", False),
    ),
    Span(RESOURCE, SpanIds(5, 8, 1), 6, "theirs", 0, T, {}, T + 1, exported_by_application=True),
]


def test_it_reads_as_it_was_written():
    assert repr(list(read_run(FIXTURE))) == repr(RECORDS)  # NaN is not equal to itself
    assert unacknowledged(FIXTURE) == Backlog(logs=6, spans=1)
    assert state_of(FIXTURE) == "abandoned"


def test_a_cursor_of_the_first_release_resumes():
    item = next(follow(FIXTURE, "1/fixture.1:0:0:0:1:0"))
    assert (item.body, item.uid) == ("twö", "fixture-000000000002")


def test_its_open_span_can_be_closed(tmp_path):
    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    assert [span.ids for span in close_abandoned(copy)] == [OPEN]
