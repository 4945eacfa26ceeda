"""Finds the matches of `REDACT_PATTERNS`, and cannot hang on any of them.

A linear scan picks the lines that hold a match. Only those reach the engine that says where the
match lies, which backtracks and so gets a time limit.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from otel_sandbox import _clock, _re2
from otel_sandbox._scanner import prefilter
from otel_sandbox._text.redact.masking import Span

# CPU time for one pattern on one block. When it is used up, lines with a match are secret whole.
_SECONDS: Final = 0.05
_SECONDS_PER_LINE: Final = 50e-6
_SECONDS_PER_BYTE: Final = 2e-6
# Together these turn each character that is not ASCII into one byte.
_LEADING_BYTES: Final = bytes(range(128)) + bytes([_re2.NOT_ASCII]) * 128
_FOLLOWING_BYTES: Final = bytes(range(0x80, 0xC0))


class UserPattern:
    def __init__(self, pattern: str) -> None:
        self._exact, outline, self.crosses_words = _re2.parse(pattern)
        self._scan = prefilter(outline)

    def find(self, text: bytes) -> list[Span]:
        spans: list[Span] = []
        lines = list(self._candidates(text))
        if not lines:
            return spans
        allowed = _SECONDS + _SECONDS_PER_LINE * len(lines) + _SECONDS_PER_BYTE * len(text)
        deadline = _clock.thread_time() + allowed
        for start, end in lines:
            try:
                spans += self._matches(text[start:end], start, deadline - _clock.thread_time())
            except TimeoutError:
                spans.append((start, end))
        return spans

    def _candidates(self, text: bytes) -> Iterator[Span]:
        """The lines that may hold a match."""
        numbers = None
        if self._scan is not None:
            narrow = text if text.isascii() else text.translate(_LEADING_BYTES, _FOLLOWING_BYTES)
            numbers = set()
            number = counted = 0
            for _, _, end in self._scan(narrow):
                if end > counted:
                    number += narrow.count(b"\n", counted, end)
                    counted = end
                    numbers.add(number)
            if not numbers:
                return
        start = 0
        for number, line in enumerate(text.split(b"\n")):
            if line and (numbers is None or number in numbers):
                yield start, start + len(line)
            start += len(line) + 1

    def _matches(self, line: bytes, offset: int, timeout: float) -> list[Span]:
        if timeout <= 0:
            raise TimeoutError
        spans = []
        characters = line.decode(errors="surrogateescape")
        position = 0
        for match in self._exact.finditer(characters, concurrent=False, timeout=timeout):
            if match[0]:
                start = offset + _size(characters[position : match.start()])
                offset, position = start + _size(match[0]), match.end()
                spans.append((start, offset))
        return spans


def _size(characters: str) -> int:
    return len(characters.encode(errors="surrogateescape"))
