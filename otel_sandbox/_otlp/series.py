"""How far to look ahead in a series of refused records. No I/O.

Proving that one record is at fault takes about ten requests, and a backend that refuses what is
too old may refuse a million in a row. So in a series only one record of each stretch is tried,
and its fate is the stretch's. Stretches double until one is accepted, and then halve.
"""

from __future__ import annotations

from typing import Final

# Records that are refused for their content can have good ones among them, which a stretch
# would take along. So they are tried one by one until this many have come in a row.
_SINGLY: Final = 64


class RefusalSeries:
    def __init__(self) -> None:
        self.stretch = 0  # records; 0 outside a series
        self._in_a_row = 0
        self._end_is_near = False

    def record_refused(self, for_its_content: bool) -> None:
        self._in_a_row += 1
        if not for_its_content or self._in_a_row >= _SINGLY:
            self.stretch = 1

    def stretch_refused(self, size: int) -> None:
        self.stretch = max(size // 2, 1) if self._end_is_near else size * 2
        # Were the next one refused too, what was accepted lay within the series.
        self._end_is_near = self._end_is_near and size > 1

    def stretch_accepted(self, size: int) -> None:
        self.stretch, self._end_is_near = size // 2, True
        if not self.stretch:
            self.end()

    def end(self) -> None:
        self.stretch, self._in_a_row, self._end_is_near = 0, 0, False
