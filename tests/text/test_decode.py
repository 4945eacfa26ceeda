import os

import pytest

from otel_sandbox._decode import cut, printable
from tests.text.samples import bodies, run


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("plain", "plain"),
        ("naïve 日本語 🙂", "naïve 日本語 🙂"),
        ("a\0b", "a\\x00b"),
        (os.fsdecode(b"caf\xe9"), "caf\\xe9"),
        ("half \ud83d", "half \\ud83d"),
    ],
)
def test_any_string_becomes_printable(text, shown):
    assert printable(text) == shown


@pytest.mark.parametrize("clean", [True, False])
def test_bad_bytes_in_a_stream_become_visible_escapes(clean):
    found = run(b"caf\xe9 a\0b\n\xed\xa0\x80\nends \xe6\x97", clean=clean)
    assert bodies(found) == ["caf\\xe9 a\\x00b", "\\xed\\xa0\\x80", "ends \\xe6\\x97"]


def test_cuts_fall_between_characters():
    assert cut("a日本🙂".encode(), 5) == ["a日".encode(), "本".encode(), "🙂".encode()]
