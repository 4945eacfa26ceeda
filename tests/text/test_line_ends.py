"""A partial record says whether it ends its line, so that the lines can be had as printed."""

import pytest

from otel_sandbox._diagnosis.tail import LineJoiner
from otel_sandbox._schema import NO_SPAN, Lines
from tests.text.samples import new_stream

LONG = b"x" * 128 * 1024


def as_printed(*reads):
    """The stream pauses after each read."""
    stream, joiner = new_stream(), LineJoiner()
    blocks = [block for data in reads for block in stream.feed(data, 0.0) + stream.flush()]
    place = ({}, NO_SPAN, "stdout", "worker", 0, 1)
    records = [Lines(*place, *b[:4], line_end=b.line_end) for b in blocks + stream.close()]
    assert all(record.partial == (record.line_end is not None) for record in records)
    outputs = [output for record in records for output in joiner.add(record)] + [*joiner.end()]
    return b"".join(output.text for output in outputs).splitlines()


@pytest.mark.parametrize(
    ("reads", "lines"),
    [
        ([b"test_a ", b"PASSED\ntest_b ", b"FAILED\n"], [b"test_a PASSED", b"test_b FAILED"]),
        ([b"one ", b"\n", b"two ", b"\r\n", b"three "], [b"one ", b"two ", b"three "]),
        ([b"at 1 ", b"\rat 2 ", b"\rat 3 ", b"\rdone\n"], [b"at 1 ", b"at 2 ", b"at 3 ", b"done"]),
        ([LONG + b"\n" + LONG + b"\nnext\n"], [LONG, LONG, b"next"]),
        ([LONG + b" ", b"\n" + LONG], [LONG + b" ", LONG]),
    ],
    ids=["paused", "only the end comes", "progress", "a multiple of the limit", "long and paused"],
)
def test_the_lines_come_back_as_printed(reads, lines):
    assert as_printed(*reads) == lines
