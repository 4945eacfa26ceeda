import random
import re

import pytest

from otel_sandbox._diagnosis.tail import without_call_machinery
from otel_sandbox._worker.children.raw_output import HeldOutput, RawOutput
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


@pytest.mark.parametrize(
    "unit",
    [
        b"Bearer eyJ" + b"Zq7Xw" * 400 + b".eyJZq7XwZq7Xw.Zq7XwZq7Xw ",
        b"password=" + b"Zq7Xw" * 40 + b" ",
        b"\x1b[31m" * 40 + b"ghp_" + b"Zq7Xw" * 8 + b" ",
    ],
    ids=["tokens", "passwords", "colours"],
)
def test_a_cut_line_that_cleaning_makes_short_keeps_no_half_of_a_secret(unit):
    for shift in range(0, 245, 6):
        output = RawOutput()
        output.add("stdout", b"x" * shift + b" " + unit * (60_000 // len(unit)) + b"y" * shift)
        assert "Zq7Xw" not in output.last_lines("stdout", 64 * 1024)


def test_a_held_line_is_not_cut_within_a_token():
    token = b"ghp_" + b"Zq7Xw" * 8
    for shift in range(0, 45, 5):
        line = b"error: " + b"x" * shift + (b" " + token) * 200 + b"\n"
        held = HeldOutput()
        for piece in (*[b"fine\n" * 10_000] * 14, line, *[b"fine\n" * 10_000] * 14):
            held.take([piece])
        rest = held.kept()[2]
        assert token in rest and b"ghp_" not in rest.replace(token, b"")


def test_a_dump_is_tidied_wherever_the_reads_cut_it():
    lines = [
        *(b"Fatal Python error: Aborted\n", b"\n", b"Stack (most recent call first):\n"),
        b'  File "tool.py", line 3 in work\n',
        b'  File "function_child.py", line 9 in _answer\n',
        b'  File "process.py", line 1 in run\n',
        *(b"\n", b"Current thread's C stack trace (most recent call first):\n"),
        *[b'  Binary file "python", at +0x1\n'] * 3,
    ]
    for cut in range(len(lines)):
        output = RawOutput(tidy=without_call_machinery)
        output.add("stderr", b"".join(lines[:cut]))
        output.add("stderr", b"".join(lines[cut:]))
        assert output.last_lines("stderr", 4096).endswith("line 3 in work"), cut
