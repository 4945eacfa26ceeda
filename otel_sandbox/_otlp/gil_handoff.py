"""Lets the thread that fills the journal and the one that encodes it work in long turns.

Left alone, they pass the GIL back and forth at every scan and checksum, from one core to another,
which costs a fifth of the speed in a flood. Nothing but speed depends on these turns.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Final

# A turn takes a few milliseconds, unless the disk is slow.
_TIMEOUT: Final = 0.02


class GilHandoff:
    def __init__(self) -> None:
        self._working = threading.Lock()
        # Held while waiting, so that whoever has just had a turn cannot take the next.
        self._next = threading.Lock()

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with self._next:
            has_it = self._working.acquire(timeout=_TIMEOUT)
        try:
            yield
        finally:
            if has_it:
                self._working.release()
