import random
import re

from otel_sandbox._worker.children.raw_output import RawOutput
from otel_sandbox._worker.tools.command import _Excerpt


def excerpt_of(data, limit, piece=7):
    excerpt = _Excerpt(limit)
    for start in range(0, len(data), piece):
        excerpt.add(data[start : start + piece])
    return excerpt


def test_what_fits_is_kept_whole():
    excerpt = excerpt_of(b"0123456789", 10)
    assert (excerpt.content(), excerpt.truncated) == (b"0123456789", False)


def test_a_cut_falls_between_characters_and_counts_every_byte():
    rng = random.Random(1)
    for _ in range(300):
        text = "".join(rng.choices("aé€\U0001f600", k=60))
        limit = rng.randint(1, 59)
        content = excerpt_of(text.encode(), limit, rng.randint(1, 90)).content().decode()
        head, omitted, tail = re.split(r"\n\[\.\.\. (\d+) bytes omitted \.\.\.\]\n", content)
        assert text.startswith(head) and text.endswith(tail)
        kept = len((head + tail).encode())
        assert limit - 6 <= kept <= limit
        assert kept + int(omitted) == len(text.encode())


def test_last_lines_never_hold_the_rest_of_a_word_that_was_cut():
    output = RawOutput()
    output.add("stdout", b"key-" + b"x" * 200_000 + b"y" * 100 + b" the end")
    text = output.last_lines("stdout", 64 * 1024)
    assert text.startswith("key-x") and text.endswith("x[...]the end")
