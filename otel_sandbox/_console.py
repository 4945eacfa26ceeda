"""Words for a person to read: warnings, progress, colour, safe text, durations and sizes."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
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
# Seconds between reports of progress, on a terminal and in a log.
_REDRAW_INTERVAL: Final = 0.25
_LOG_INTERVAL: Final = 2.0
_progress_is_drawn: Final = threading.Event()


def escaped(text: str) -> str:
    """Text that cannot move the cursor, change colours or reorder what is shown."""
    if text.isprintable():
        return text
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def warn(message: str) -> None:
    """A command's own word on stderr, if there is one."""
    _to_stderr(f"otel-sandbox: {message}\n")


@contextlib.contextmanager
def progress(words: Callable[[], str], *, also_in_log: bool = False) -> Iterator[None]:
    """Says on stderr how the work goes, once it has taken a moment.

    A terminal gets one line that is redrawn, and that `warn` writes over.
    """
    import shutil

    ended = threading.Event()

    def redraw() -> None:
        seconds = 0.0
        while not ended.wait(_REDRAW_INTERVAL):
            seconds += _REDRAW_INTERVAL
            line = f"{escaped(words())} ({seconds:.0f} s)"
            _progress_is_drawn.set()
            _to_stderr(line[: shutil.get_terminal_size().columns - 1])
        _to_stderr("")
        _progress_is_drawn.clear()

    def log() -> None:
        shown = None
        while also_in_log and not ended.wait(_LOG_INTERVAL):
            if (line := words()) != shown:
                _to_stderr(f"{escaped(line)}\n")
            shown = line

    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    reporter = threading.Thread(target=redraw if on_terminal else log)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()


def _to_stderr(text: str) -> None:
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            sys.stderr.write(ERASE_LINE * _progress_is_drawn.is_set() + text)
            sys.stderr.flush()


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
