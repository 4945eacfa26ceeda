"""What a stream of bytes becomes."""

from __future__ import annotations

from typing import Final, NamedTuple

OVERWRITTEN: Final = "overwritten"  # the reason of frames that were counted and not kept


class Block(NamedTuple):
    """Plain lines; each becomes one record."""

    text: bytes  # valid UTF-8, with "\n" after every line, the last one too
    line_count: int
    severities: bytes = b""  # one severity number per line, or empty when all are INFO
    partial: bool = False  # holds for every line of the block
    line_end: bool | None = None  # whether a partial record ends its line

    def split(self, cut: int) -> tuple[Block, Block]:
        """`cut` is just after a line's end."""
        count = self.text.count(b"\n", 0, cut)
        return (
            Block(self.text[:cut], count, self.severities[:count], *self[3:]),
            Block(self.text[cut:], self.line_count - count, self.severities[count:], *self[3:]),
        )


class Failure(NamedTuple):
    """A traceback, panic or dump, as one record."""

    text: str  # its lines, joined with "\n"
    severity: int
    attributes: dict[str, str]


class Skipped(NamedTuple):
    """Output that was counted and not kept."""

    reason: str
    lines: int
    size: int


Piece = Block | Failure | Skipped


def piece_text(piece: Piece) -> bytes:
    """A piece as lines for a person to read, each with its line end."""
    if isinstance(piece, Block):
        return piece.text
    if isinstance(piece, Failure):
        return piece.text.encode() + b"\n"
    if piece.reason == OVERWRITTEN:  # It is counted at the end, and must not pass for last words.
        return b""
    return f"[{piece.size} bytes of {piece.reason} output]\n".encode()
