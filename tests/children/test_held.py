"""What waits for a verdict is bounded, in order, and never holds a part of a secret."""

import itertools
import sys

import pytest

from otel_sandbox._worker.children.raw_output import HeldOutput

ROW = b"MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj\n"
KEY = b"-----BEGIN PRIVATE KEY-----\n" + ROW * 26 + b"-----END PRIVATE KEY-----\n"
# The size of a read, and how many are passed on at once.
STEPS = [(1000, 1), (4096, 1), (65536, 1), (100, 5000), (4096, 128)]


def kept(data, step, together=1):
    held = HeldOutput()
    pieces = [data[start : start + step] for start in range(0, len(data), step)]
    for first in range(0, len(pieces), together):
        held.take(pieces[first : first + together])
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


def take_but_raise(held, pieces, at):
    """Raises where a signal handler can: as a function begins, or as a built-in one returns."""
    points = itertools.count()

    def interrupt(frame, event, _):
        is_ours = frame.f_code.co_filename == HeldOutput.take.__code__.co_filename
        if is_ours and event in ("call", "c_return") and next(points) == at:
            raise TimeoutError

    sys.setprofile(interrupt)
    try:
        held.take(pieces)
    except TimeoutError:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("count", [400, 9000])
def test_an_interruption_at_any_point_loses_no_byte_uncounted_and_cuts_no_line(count):
    lines = [b"%079d\n" % number for number in range(count)]
    data, whole = b"".join(lines), set(lines)
    for at in itertools.count():
        held, pieces = HeldOutput(), [data[n : n + 4096] for n in range(0, len(data), 4096)]
        if not take_but_raise(held, pieces, at):
            break
        held.take(pieces)
        head, missing, rest = held.kept()
        assert len(head) + missing + len(rest) == len(data), at
        assert data.startswith(head) and (head + rest).endswith(data[-100_000:]), at
        assert whole.issuperset((head + rest).splitlines(keepends=True)), at
    assert at > 5


def test_an_endless_line_is_cut_between_words():
    head, missing, rest = kept(b"token=0123456789 " * 200_000, 4096)
    assert missing > 2_000_000
    assert set(head.split()) == set(rest.split()) == {b"token=0123456789"}
