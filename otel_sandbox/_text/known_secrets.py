"""Finds secrets whose values are known."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterator
from typing import Final

from ahocorasick_rs import BytesAhoCorasick

from otel_sandbox._text.decode import printable
from otel_sandbox._text.private_keys import Span
from otel_sandbox._text.scanner import scanner
from otel_sandbox._text.secret_names import SHORTEST_SECRET

# A longer value is sought in parts, so that a stream need not hold more to see one whole.
_LONGEST_PART: Final = 256


class KnownSecrets:
    """A fixed set of values. One of several lines is sought line by line."""

    def __init__(self, values: Collection[str]) -> None:
        anywhere: set[bytes] = set()
        self._short_rows: set[bytes] = set()  # these count only at the edge of a line
        for value in values:
            rows = [row.strip() for row in printable(value).encode().splitlines()]
            for row in rows:
                if len(rows) == 1 or (len(row) >= SHORTEST_SECRET and not row.startswith(b"-----")):
                    anywhere.update(_parts(row))
                elif 1 < len(row) < SHORTEST_SECRET and any(map(str.isalnum, row.decode())):
                    self._short_rows.add(row)
            for form in _quoted_forms(value):
                anywhere.update(_parts(form.encode()))
        self._short_rows -= anywhere
        self._words = sorted(anywhere | self._short_rows)
        self._scan = scanner(self._words)

    def find(self, text: bytes) -> list[Span]:
        if not self._scan(text):
            return []
        hits = self._every_occurrence.find_matches_as_indexes(text, overlapping=True)
        return [
            (start, end)
            for index, start, end in hits
            if self._words[index] not in self._short_rows or _is_row(text, start, end)
        ]

    def unfinished(self, text: bytes) -> int:
        """Where the longest ending of `text` that could grow into a secret starts."""
        earliest = len(text)
        for word in self._words:
            start = text.find(word[0], max(len(text) - len(word), 0), earliest)
            while start >= 0 and not word.startswith(text[start:]):
                start = text.find(word[0], start + 1, earliest)
            if start >= 0:
                earliest = start
        return earliest

    @functools.cached_property
    def _every_occurrence(self) -> BytesAhoCorasick:
        # The fast scan passes over a secret that overlaps another.
        return BytesAhoCorasick(self._words)


def _quoted_forms(value: str) -> set[str]:
    """The value as it looks in JSON, in a Python `repr` and in a URL, where that differs."""
    if re.fullmatch(r"[A-Za-z0-9_.~-]*", value):
        return set()
    import json
    from urllib.parse import quote  # milliseconds of the relay's start, and seldom needed

    in_url = quote(value.encode(errors="backslashreplace"), safe="")
    return {json.dumps(value)[1:-1], repr(value)[1:-1], in_url} - {value}


def _parts(value: bytes) -> Iterator[bytes]:
    for start in range(0, len(value) - _LONGEST_PART, _LONGEST_PART):
        yield value[start : start + _LONGEST_PART]
    yield value[-_LONGEST_PART:]


def _is_row(text: bytes, start: int, end: int) -> bool:
    before, after = text[max(start - 1, 0) : start], text[end : end + 1]
    at_edge = before in b"\n" or after in b"\r\n"
    return at_edge and not before.isalnum() and not after.isalnum()
