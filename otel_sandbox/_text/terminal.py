"""Removes what is meant for a terminal: escape sequences and erased text."""

from __future__ import annotations

import re
from typing import Final

from otel_sandbox._decode import valid_utf8, whole_characters

_BELL: Final = 0x07
_BACKSPACE: Final = 0x08
_RETURN: Final = 0x0D
_SHIFT_IN: Final = 0x0F  # ends `tput sgr0` on some terminal types
_ESCAPE: Final = 0x1B
_BOM: Final = b"\xef\xbb\xbf"
_UP: Final = b"\x1b[A"

# No sequence passes a line end, so a stray ESC cannot swallow the output after it. None passes
# another ESC, so the search is linear.
_SEQUENCE: Final = re.compile(
    rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~]|)"
)
# Nearly all sequences are these, often in pairs, and this pattern removes them in half the time.
_COLOUR: Final = re.compile(rb"\x1b\[[0-9;]*[mK](?:\x1b\[[0-9;]*[mK]|)")
_UNFINISHED: Final = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b]*\x1b?|[ -/]*)\Z")
# Room for a title or a link. A sequence that is still open after this much is taken as text.
_LONGEST_SEQUENCE: Final = 4096
_FIRST_COLUMN: Final = re.compile(rb"\x1b\[[01]?G")
_UP_THEN_DOWN: Final = re.compile(rb"(\x1b\[A(?:\x1b\[A)*)(\n*)")
_BACKSPACES: Final = re.compile("(\b+)")


def without_crlf(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n") if _RETURN in text else text


def without_escapes(data: bytes) -> bytes:
    """Valid text in which only carriage returns and backspaces are left to interpret."""
    if _ESCAPE in data:
        data = b"".join(_COLOUR.split(data))
    if _ESCAPE in data:
        data = _SEQUENCE.sub(b"", _FIRST_COLUMN.sub(b"\r", data))
    if _BELL in data or _SHIFT_IN in data:
        data = data.translate(None, bytes((_BELL, _SHIFT_IN)))
    if _BOM[0] in data:
        data = data.replace(_BOM, b"")
    return valid_utf8(data)


def erased(frame: bytes) -> bytes:
    """`frame` without the characters that were backspaced over and then replaced."""
    if _BACKSPACE not in frame:
        return frame
    shown: list[str] = []
    for part in _BACKSPACES.split(frame.rstrip(b"\b").decode()):
        if part.startswith("\b"):
            del shown[-len(part) :]
        else:
            shown += part
    return "".join(shown).encode()


def join_redrawn(data: bytes) -> bytes:
    """Makes "cursor up, newline" a carriage return, since nested progress bars redraw that way."""
    if _ESCAPE in data and data.rfind(_UP + b"\n") >= 0:  # twice as fast as `in` on coloured text
        return _UP_THEN_DOWN.sub(_cancel_moves, data)
    return data


def _cancel_moves(match: re.Match[bytes]) -> bytes:
    ups, downs = len(match[1]) // len(_UP), len(match[2])
    pairs = min(ups, downs)
    # The length stays the same, so that a long line's windows do not depend on the reads.
    return b"\r" * (len(_UP) + 1) * pairs + _UP * (ups - pairs) + b"\n" * (downs - pairs)


def settled_length(data: bytes) -> int:
    """How much of an unterminated line means the same whatever comes next."""
    earliest = max(len(data) - _LONGEST_SEQUENCE, 0)
    unfinished = _UNFINISHED.search(data, earliest)
    end = unfinished.start() if unfinished else whole_characters(data)
    return max(len(data[:end].rstrip(b"\b")), earliest)
