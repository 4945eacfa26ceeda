"""Redacts a stream, in which a secret may lie across a cut or across several lines."""

from __future__ import annotations

from typing import Final

from otel_sandbox._decode import character_start
from otel_sandbox._text import private_keys
from otel_sandbox._text.redact import REDACTED, masked
from otel_sandbox._text.secret_finder import REACH, SecretFinder

# Enough of what stands before a secret to hold its label, such as a URL's scheme and user.
_LABEL: Final = 256


class StreamRedactor:
    """Takes a stream's clean text in order: whole lines, or one line's parts and then its rest."""

    __slots__ = ("_context", "_cut_in_secret", "_finder", "_state")

    def __init__(self, finder: SecretFinder | None) -> None:
        self._finder = finder
        self._state = private_keys.OUTSIDE
        self._context = b""  # the end of what was released of the current line, unredacted
        self._cut_in_secret = False

    def lines(self, text: bytes) -> bytes:
        if self._finder is None:
            return text
        spans, self._state = self._finder.find(text, self._state)
        return masked(text, spans) if spans else text

    def safe_length(self, text: bytes) -> int:
        """How much of the current line's unreleased `text` can go before more is known."""
        if self._finder is None:
            return len(text)
        safe = self._finder.safe_length(self._context + text, self._state)
        return max(safe - len(self._context), 0)

    def part(self, text: bytes, length: int) -> bytes:
        """Releases the first `length` bytes of `text`. The others must be given again."""
        return self._release(text, length)[0]

    def rest(self, text: bytes) -> bytes:
        """Releases the end of a line whose start went as parts."""
        released, self._state = self._release(text + b"\n", len(text))
        self._context, self._cut_in_secret = b"", False
        return released

    def snapshot(self, previous: bytes, current: bytes) -> bytes:
        """What is safe of a bar's newest frame, or else the one before. Neither is used up."""
        trial = StreamRedactor(self._finder)
        trial._state = self._state
        finished = trial.lines(previous + b"\n")[:-1]
        newest = trial.part(current, trial.safe_length(current))
        return newest if newest.strip() else finished

    def _release(self, text: bytes, length: int) -> tuple[bytes, int]:
        if self._finder is None:
            return text[:length], self._state
        line = self._context + text
        first, last = len(self._context), len(self._context) + length
        found, state = self._finder.find(line, self._state)
        spans = [(start, end) for start, end in found if end > first and start < last]
        released = masked(
            text[:length], [(max(start - first, 0), end - first) for start, end in spans]
        )
        if spans and spans[0][0] < first and self._cut_in_secret:
            released = released.removeprefix(REDACTED.encode())
        self._cut_in_secret = bool(spans) and spans[-1][1] >= last
        # A token of any length is known by its start, so that is the part to remember.
        if self._cut_in_secret and spans[-1][0] < last - REACH:
            self._context = _slice(line, spans[-1][0] - _LABEL, spans[-1][0] + REACH)
        else:
            context = _slice(line, last - REACH - _LABEL, last)
            # Thousands of calls may be in mid-line at once, and each holds its context.
            self._context = (
                context if self._cut_in_secret else self._finder.needed_end(context, self._state)
            )
        return released, state


def _slice(text: bytes, start: int, end: int) -> bytes:
    return text[character_start(text, max(start, 0)) : character_start(text, end)]
