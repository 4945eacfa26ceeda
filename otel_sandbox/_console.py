"""Words for a person to read: colour, safe text, durations and sizes."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import Final, TextIO

from otel_sandbox._schema import UNSAFE_CHARACTERS

BOLD: Final = "1"
DIM: Final = "2"
RED: Final = "31"
GREEN: Final = "32"
YELLOW: Final = "33"
CYAN: Final = "36"
ERASE_LINE: Final = "\r\x1b[K"

_UNSAFE: Final = re.compile(rf"[{UNSAFE_CHARACTERS}\n\ud800-\udfff]")
_ASCII: Final = str.maketrans("✓✗…·│├└─┃", "+x~-||`->")


def escaped(text: str) -> str:
    """Text that cannot move the cursor, change colours or reorder what is shown."""
    if text.isprintable():
        return text
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def warn(message: str) -> None:
    """A command's own word on stderr, if there is one."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(f"otel-sandbox: {message}", file=sys.stderr)


class Terminal:
    """Writes lines, in colour only to a terminal, and in ASCII where that is all it takes."""

    def __init__(self, out: TextIO) -> None:
        self._out = out
        self._encoding = out.encoding or "utf-8"
        self._is_unicode = self._encoding.lower().startswith("utf")
        self._has_colour = (
            out.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )

    def paint(self, text: str, *styles: str) -> str:
        if not (self._has_colour and text and styles):
            return text
        return f"\x1b[{';'.join(styles)}m{text}\x1b[0m"

    def glyphs(self, text: str, *styles: str) -> str:
        """Our own marks and rules."""
        return self.paint(text if self._is_unicode else text.translate(_ASCII), *styles)

    def line(self, text: str = "") -> None:
        if not self._is_unicode:
            text = text.encode(self._encoding, "backslashreplace").decode(self._encoding)
        self._out.write(text + "\n")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(nanoseconds: int) -> str:
    seconds = max(nanoseconds, 0) / 1e9
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02d}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02d}m"


def size(count: int) -> str:
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return counted(count, "byte")
