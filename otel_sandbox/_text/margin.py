"""The prefix that a launcher puts before every line: a rank, a worker's name, a time."""

from __future__ import annotations

import re
from typing import Final

# The part of a prefix that may change from line to line: a time of day, or seconds since a start.
_TIME: Final = (
    rb"(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?|(?<![\d.])\d+\.\d+(?![\d.])"
)


class Margin:
    def __init__(self, prefix: bytes) -> None:
        self._time = re.compile(_TIME)
        self._first, *self._after_times = self._time.split(prefix)

    def end(self, text: bytes, start: int) -> int | None:
        """Where the prefix ends on the line at `start`, or None if that line is another's."""
        if text.startswith(b"\n", start):
            return start  # Some launchers leave an empty line bare.
        constant = self._first
        for following in self._after_times:
            start += len(constant)
            if not (text.endswith(constant, 0, start) and (time := self._time.match(text, start))):
                return None
            start, constant = time.end(), following
        if text.startswith(constant, start):
            return start + len(constant)
        trimmed = constant.rstrip()
        return start + len(trimmed) if text.startswith(trimmed + b"\n", start) else None

    def removed(self, lines: bytes) -> bytes:
        return b"\n".join([x[self.end(x + b"\n", 0) or 0 :] for x in lines.split(b"\n")])
