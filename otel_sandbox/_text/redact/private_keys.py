"""Finds the body of a PEM private key a line at a time, so that no line has to wait."""

from __future__ import annotations

import re
from typing import Final

from otel_sandbox._text.redact.masking import Span

CLUE: Final = b"PRIVATE KEY"

# The state between lines is how many more may pass without key material before the key counts as
# over. That allows for its headers and for another writer's lines, while a BEGIN line that `grep`
# printed does not hide the rest of the stream.
OUTSIDE: Final = 0
_AFTER_BEGIN: Final = 8
_AFTER_MATERIAL: Final = _AFTER_BEGIN + 1

_BEGIN: Final = re.compile(rb"BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)? ?----+")
_END: Final = re.compile(rb"-{4,5} ?END ")
# Keys are wrapped at 64 or 70 columns. They may be quoted, or follow a prefix such as "web-1 | ".
_FULL_ROW: Final = re.compile(rb"[A-Za-z0-9+/]{32}")
_BASE64: Final = re.compile(rb"[A-Za-z0-9+/=]+")
_QUOTING: Final = b" \t\r\"',;+\\"


def find(text: bytes, state: int) -> tuple[list[Span], int]:
    """Where key material is in `text`, and the state after its last line."""
    spans = []
    position = 0
    line_end = -1
    while position < len(text):
        if begins := state == OUTSIDE:
            if not (begin := _BEGIN.search(text, position)):
                break
            position, state = begin.end(), _AFTER_BEGIN
        if line_end < position:
            line_end = text.find(b"\n", position) % (len(text) + 1)
        closing = _END.search(text, position, line_end)
        end = closing.start() if closing else line_end
        if row := _FULL_ROW.search(text, position, end):
            spans.append((position if begins else row.start(), end))
            state = _AFTER_MATERIAL
        elif not begins and (short := _short_row(text, position, end, state)):
            spans.append(short)
            state = _AFTER_BEGIN
        else:
            state = _AFTER_BEGIN if _BEGIN.search(text, position, end) else state - 1
        position, state = (closing.end(), OUTSIDE) if closing else (line_end + 1, state)
    return spans, state


def _short_row(text: bytes, start: int, end: int, state: int) -> Span | None:
    line = text[start:end]
    if not line.strip(_QUOTING):
        return None
    if _BASE64.fullmatch(row := line.strip()) and (len(row) >= 16 or state == _AFTER_MATERIAL):
        return start, end
    if state != _AFTER_MATERIAL:
        return None
    # The last row of a key is short, but still whole groups of four.
    backwards = line.rstrip(_QUOTING).removesuffix(b"\\n")[::-1]
    last = _BASE64.match(backwards)
    if last and (last.end() % 4 == 0 or last.end() >= 16 or last[0].endswith(b"+")):
        return start + len(backwards) - last.end(), end
    return None
