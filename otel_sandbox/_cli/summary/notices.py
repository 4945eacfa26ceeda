"""What `summary` says on stderr: problems with its sources, and its progress."""

from __future__ import annotations

import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from otel_sandbox._console import ERASE_LINE, escaped

_REDRAW_INTERVAL: Final = 0.25


class Notices:
    def __init__(self) -> None:
        self.problems = 0
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()

    def problem(self, message: str) -> None:
        """Something could not be read, so the exit status will say so."""
        self.problems += 1
        self.note(message)

    def note(self, message: str) -> None:
        self._write(f"otel-sandbox: {escaped(message)}\n")

    @contextmanager
    def progress(self, words: Callable[[], str]) -> Iterator[None]:
        """Only on a terminal, and only once the work has taken a moment."""
        ended = threading.Event()

        def redraw() -> None:
            seconds = 0.0
            while self._on_terminal and not ended.wait(_REDRAW_INTERVAL):
                seconds += _REDRAW_INTERVAL
                line = f"{escaped(words())} ({seconds:.0f} s)"
                self._write(line[: shutil.get_terminal_size().columns - 1])
            if seconds:
                self._write("")

        thread = threading.Thread(target=redraw)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _write(self, text: str) -> None:
        if sys.stderr is not None:
            sys.stderr.write(ERASE_LINE * self._on_terminal + text)
            sys.stderr.flush()
