"""What waits for a verdict is bounded, in order, and never holds a part of a secret."""

import pytest

from otel_sandbox._worker.children.held import HeldOutput

ROW = b"MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj\n"
KEY = b"-----BEGIN PRIVATE KEY-----\n" + ROW * 26 + b"-----END PRIVATE KEY-----\n"
# The size of a read, and how many are passed on at once.
STEPS = [(1000, 1), (4096, 1), (65536, 1), (100, 5000), (4096, 128)]


def kept(data, step, together=1):
    held = HeldOutput()
    pieces = [data[start : start + step] for start in range(0, len(data), step)]
    for first in range(0, len(pieces), together):
        held.add(*pieces[first : first + together])
    assert held.size < 1.2 * 2**20
    return held.kept()


@pytest.mark.parametrize("together", [1, 100])
@pytest.mark.parametrize("size", [0, 1, 512 * 1024, 700_000])
def test_a_short_output_is_kept_whole(size, together):
    data = (bytes(range(256)) * 3000)[:size]
    head, missing, rest = kept(data, 4096, together)
    assert (head + rest, missing) == (data, 0)


@pytest.mark.parametrize(("step", "together"), STEPS)
def test_a_long_output_keeps_its_ends_and_its_key_line_and_counts_the_rest(step, together):
    lines = [b"compiling part %d\n" % number for number in range(120_000)]
    lines[60_000] = b"main.c:7: error: expected a name\n"
    data = b"".join(lines)
    head, missing, rest = kept(data, step, together)
    assert data.startswith(head) and len(head) > 500 * 1024
    assert rest.endswith(data[-128 * 1024 :]) and lines[60_000] in rest
    assert len(head) + missing + len(rest) == len(data)
    whole = set(lines)
    assert all(line in whole for line in (head + rest).splitlines(keepends=True))


@pytest.mark.parametrize(("step", "together"), STEPS)
def test_no_key_is_kept_without_the_line_that_begins_it(step, together):
    head, missing, rest = kept((KEY + b"error: after a key\n") * 2000, step, together)
    assert missing > 2_000_000 and rest.endswith(b"error: after a key\n")
    for before_end in (head + rest).split(b"-----END")[:-1]:
        assert b"-----BEGIN" in before_end or ROW not in before_end


def test_an_endless_line_is_cut_between_words():
    head, missing, rest = kept(b"token=0123456789 " * 200_000, 4096)
    assert missing > 2_000_000
    assert set(head.split()) == set(rest.split()) == {b"token=0123456789"}
