"""A turn of the relay costs the same however little it does, so small work is left to gather."""

from __future__ import annotations

import time
from typing import Final

# Short enough for a program that answers requests on its stdout.
_SHORT_PAUSE: Final = 0.001
_LONG_PAUSE: Final = 0.004
# A turn that reads this much has met a steady stream, which nobody waits for line by line.
_STEADY_BYTES: Final = 4096
# Shares of a pipe. Beyond them, its writer might fill it during the pause.
_FULLEST_FOR_SHORT: Final = 1 / 4
_FULLEST_FOR_LONG: Final = 1 / 8


class Turn:
    """What one turn has done."""

    def __init__(self) -> None:
        self.heard = False  # it took frames from a mailbox
        self.asked = False  # one was a question, so that worker goes at our pace
        self._read = 0
        self._fullest = 0.0

    def note_read(self, size: int, capacity: int) -> None:
        self._read += size
        self._fullest = max(self._fullest, size / capacity)

    @property
    def pause(self) -> float:
        """For how long more of the same may gather."""
        if self.asked or self._fullest >= _FULLEST_FOR_SHORT:
            return 0.0
        if not self._read:
            return _LONG_PAUSE if self.heard else 0.0
        is_steady = self._read >= _STEADY_BYTES and self._fullest < _FULLEST_FOR_LONG
        return _LONG_PAUSE if is_steady else _SHORT_PAUSE


class Pace:
    def __init__(self) -> None:
        self.turn = Turn()
        self._busy_at = 0.0

    def end_turn(self, *, may_pause: bool) -> None:
        """Pauses only between turns that follow each other closely."""
        pause, self.turn = self.turn.pause, Turn()
        if pause and may_pause:
            if time.monotonic() < self._busy_at + 2 * _SHORT_PAUSE:
                time.sleep(pause)
            self._busy_at = time.monotonic()
