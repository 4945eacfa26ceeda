"""Stretches of a text that are secret: finding them again behind escapes, and replacing them."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterable
from typing import Final

from otel_sandbox._decode import character_start

REDACTED: Final = "[REDACTED]"

Span = tuple[int, int]

_CONTROLS: Final = {rb"\r\n": b"\n", rb"\n": b"\n", rb"\r": b"\n", rb"\t": b"\t"}


def masked(text: bytes, spans: Iterable[Span]) -> bytes:
    """`spans` are in order and apart."""
    kept = []
    position = 0
    for start, end in spans:
        kept.append(text[position:start])
        position = end
    return REDACTED.encode().join([*kept, text[position:]])


def merged(spans: list[Span], text: bytes) -> list[Span]:
    """In order, apart, and of whole characters."""
    result: list[Span] = []
    for start, end in sorted(spans):
        start = character_start(text, start)
        while end < len(text) and text[end] & 0xC0 == 0x80:
            end += 1
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        else:
            result.append((start, end))
    return result


def unescaped(text: bytes, escape: re.Pattern[bytes]) -> bytes:
    """With one level of escapes undone. The one group of `escape` is all of it."""
    parts = escape.split(text)
    parts[1::2] = map(_meaning, parts[1::2])
    return b"".join(parts)


def where_escaped(spans: list[Span], text: bytes, escape: re.Pattern[bytes]) -> list[Span]:
    """Moves spans from `unescaped(text, escape)` to `text`."""
    if not spans:
        return spans
    starts, ends, shifts = [], [], [0]
    for found in escape.finditer(text):
        starts.append(found.start() - shifts[-1])
        shifts.append(shifts[-1] + len(found[0]) - len(_meaning(found[0])))
        ends.append(found.end() - shifts[-1])
    return [
        (
            start + shifts[bisect.bisect_right(ends, start)],
            end + shifts[bisect.bisect_left(starts, end)],
        )
        for start, end in spans
    ]


@functools.lru_cache(maxsize=1024)
def _meaning(escape: bytes) -> bytes:
    """Of a string's escape or a URL's. A colour code that is spelled out means nothing."""
    if len(escape) == 2 or escape in _CONTROLS:
        return _CONTROLS.get(escape, escape[1:])
    return b"" if b"[" in escape else bytes([int(escape[-2:], 16)])
