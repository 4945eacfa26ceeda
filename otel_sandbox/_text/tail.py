"""Pieces as the text that a tail holds."""

from __future__ import annotations

from typing import TYPE_CHECKING

from otel_sandbox._settings import Settings
from otel_sandbox._text.pieces import OVERWRITTEN, Block, Failure, Piece

if TYPE_CHECKING:
    from otel_sandbox._text.redact import Redactor


def piece_text(piece: Piece) -> bytes:
    """A piece as lines for a person to read, each with its line end."""
    if isinstance(piece, Block):
        return piece.text
    if isinstance(piece, Failure):
        return piece.text.encode() + b"\n"
    if piece.reason == OVERWRITTEN:  # It is counted at the end, and must not pass for last words.
        return b""
    return f"[{piece.size} bytes of {piece.reason} output]\n".encode()


def finished_pieces(data: bytes, settings: Settings, redactor: Redactor) -> list[Piece]:
    """A stream that has ended, cleaned and redacted."""
    from otel_sandbox._text.stream import TextStream  # the worker needs it only after a failure

    stream = TextStream(settings._replace(severity=False), redactor)
    return stream.feed(data, 0.0) + stream.close()
