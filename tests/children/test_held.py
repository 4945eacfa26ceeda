"""What waits for a verdict is bounded, in order, and never holds a part of a secret."""

import pytest

from otel_sandbox._worker.children.held import HeldOutput

ROW = b"MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj\n"
KEY = b"-----BEGIN PRIVATE KEY-----\n" + ROW * 26 + b"-----END PRIVATE KEY-----\n"


def kept(data, step):
    held = HeldOutput()
    for start in range(0, len(data), step):
        held.add(data[start : start + step])
    assert held.size < 1.2 * 2**20
    return held.kept()


@pytest.mark.parametrize("size", [0, 1, 512 * 1024, 700_000])
def test_a_short_output_is_kept_whole(size):
    data = (bytes(range(256)) * 3000)[:size]
    head, missing, rest = kept(data, 4096)
    assert (head + rest, missing) == (data, 0)


@pytest.mark.parametrize("step", [1000, 4096, 65536])
def test_no_key_is_kept_without_the_line_that_begins_it(step):
    head, missing, rest = kept((KEY + b"error: after a key\n") * 2000, step)
    assert missing > 2_000_000 and rest.endswith(b"error: after a key\n")
    for before_end in (head + rest).split(b"-----END")[:-1]:
        assert b"-----BEGIN" in before_end or ROW not in before_end


def test_an_endless_line_is_cut_between_words():
    head, missing, rest = kept(b"token=0123456789 " * 200_000, 4096)
    assert missing > 2_000_000
    assert set(head.split()) == set(rest.split()) == {b"token=0123456789"}
