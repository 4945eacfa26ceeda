"""Text inside a string, as JSON or `repr` writes it, read as if it had been printed plainly.

So the rules for secrets need to know nothing of escapes, however deep they are nested.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import Final

from otel_sandbox._scanner import Hits
from otel_sandbox._text.private_keys import Span
from otel_sandbox._text.secret_formats import compiled

# An apostrophe neither opens nor closes a string. One that a cut has left open ends with its line.
_STRING: Final = "|".join(
    rf"{q}(?:(?<![\w\\]{q})|(?<=\b[bfru]{q}))([^{q}\\]*(?:(?:\\.?|{q}(?=\w))[^{q}\\]*)*){q}?"
    for q in "\"'"
)
# Outside quotes, as after a cut: a line end that is spelled out, and is not part of a password.
_LINE_END: Final = r"\\n(?:\Z|[\w.#-]{0,80}[\s=:\\])"
_ESCAPE: Final = (
    r"""(\\(?:r\\n|[nrt\\"'/]|(?:x1[bB]|u001[bB]|033)\[[\d;]{0,40}[mK]|u00[2-7][\da-fA-F]))"""
)
_CONTROLS: Final = {rb"\r\n": b"\n", rb"\n": b"\n", rb"\r": b"\n", rb"\t": b"\t"}


def strings_around(
    text: bytes, hits: Hits, matters: Callable[[int, int], object]
) -> Iterator[Span]:
    """The insides of the strings that have escapes, on each line with a hit that `matters`."""
    start = end = -1  # of the next line that has a backslash
    for index, place, _ in hits:
        if place > end:
            if (backslash := text.find(b"\\", text.rfind(b"\n", 0, place) + 1)) < 0:
                return
            start = text.rfind(b"\n", 0, backslash) + 1
            end = text.find(b"\n", backslash) % (len(text) + 1)
        if place >= start and matters(index, place):
            yield from _strings(text, start, end)
            start = end + 1


def _strings(text: bytes, position: int, end: int) -> Iterator[Span]:
    has_escape, has_line_end = compiled(_ESCAPE).search, compiled(_LINE_END).search
    for string in compiled(_STRING).finditer(text, position, end):
        if has_line_end(text, position, string.start()):
            break
        if has_escape(text, *(inside := string.span(string.lastindex or 0))):
            yield inside
        position = string.end()
    if has_line_end(text, position, end):
        yield position, end


def unescaped(string: bytes) -> bytes:
    """With one level of escapes undone, and without the colour codes that they spell."""
    parts = compiled(_ESCAPE).split(string)
    parts[1::2] = map(_meaning, parts[1::2])
    return b"".join(parts)


def where_escaped(spans: list[Span], string: bytes, offset: int) -> list[Span]:
    """Moves spans from `unescaped(string)` to the text that has `string` at `offset`."""
    if not spans:
        return spans
    starts, ends, shifts = [], [], [0]
    for escape in compiled(_ESCAPE).finditer(string):
        starts.append(escape.start() - shifts[-1])
        shifts.append(shifts[-1] + len(escape[0]) - len(_meaning(escape[0])))
        ends.append(escape.end() - shifts[-1])
    return [
        (
            offset + start + shifts[bisect.bisect_right(ends, start)],
            offset + end + shifts[bisect.bisect_left(starts, end)],
        )
        for start, end in spans
    ]


@functools.lru_cache(maxsize=256)
def _meaning(escape: bytes) -> bytes:
    if len(escape) == 2 or escape in _CONTROLS:
        return _CONTROLS.get(escape, escape[1:])
    return b"" if b"[" in escape else bytes([int(escape[2:], 16)])
