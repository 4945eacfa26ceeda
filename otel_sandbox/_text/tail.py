"""The last lines of a stream, for a failed call's span event and for `explain()`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from otel_sandbox._schema import TAIL_BYTES
from otel_sandbox._settings import Settings
from otel_sandbox._text.pieces import Block, Failure, Piece

if TYPE_CHECKING:
    from otel_sandbox._text.redact import Redactor


class Tail:
    """Keeps the end of the valid UTF-8 that it is given."""

    __slots__ = ("_kept", "_limit")

    def __init__(self, limit: int = TAIL_BYTES) -> None:
        self._limit = limit
        self._kept = b""

    def add(self, text: bytes) -> None:
        room = self._limit + 2  # the line ends before and after the text
        self._kept = text[-room:] if len(text) >= room else (self._kept + text)[-room:]

    def text(self) -> str:
        """The last lines, without the final line end, in `limit` bytes at most."""
        kept = self._kept.removesuffix(b"\n")
        start = len(kept) - self._limit
        if start > 0:
            # A line that lost its start is dropped, unless it is much of what there is to show.
            start = kept.find(b"\n", start - 1, start + self._limit // 4) + 1 or start
        return kept[max(start, 0) :].decode(errors="ignore")


def piece_text(piece: Piece) -> bytes:
    """A piece as lines for a person to read, each with its line end."""
    if isinstance(piece, Block):
        return piece.text
    if isinstance(piece, Failure):
        return piece.text.encode() + b"\n"
    return f"[{piece.size} bytes of {piece.reason} output]\n".encode()


def records_text(data: bytes, settings: Settings, redactor: Redactor) -> str:
    """A finished stream as clean, redacted text, without the final line end."""
    from otel_sandbox._text.stream import TextStream  # the worker needs it only after a failure

    stream = TextStream(settings._replace(group=False, severity=False), redactor)
    pieces = stream.feed(data, 0.0) + stream.close()
    return b"".join(map(piece_text, pieces)).decode().removesuffix("\n")
