"""Puts a run's records back in the order of their counters. No I/O.

A sandbox sends lines and other records in separate requests, so either can overtake the other.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import Final

from otel_sandbox.host._model import Record
from otel_sandbox.host._store.batch import split_uid

# How long a run may stand still at a hole: longer than a sender's first retry. A record that
# is later still is given when it comes.
TIMEOUT: Final = 2.0
# Beyond this, memory matters more than order.
MAX_HELD: Final = 50_000
_FIRST_COUNTER: Final = 1


class Reorderer:
    def __init__(self) -> None:
        self._next: dict[str, int] = {}
        self._held: dict[str, list[tuple[int, int, Record]]] = {}
        self._moved: dict[str, float] = {}
        self._count = 0

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def resume(self, run: str, counter: int) -> None:
        """Nothing up to this counter is to be waited for."""
        self._next[run] = counter + 1

    def add(self, record: Record, now: float) -> Iterator[Record]:
        if (counted := split_uid(record.uid or "")) is None:
            yield record
            return
        run, counter = counted
        heapq.heappush(self._held.setdefault(run, []), (counter, record.number, record))
        self._moved.setdefault(run, now)
        self._count += 1
        yield from self._release(run, now, skip_hole=self._count > MAX_HELD)

    def overdue(self, now: float) -> Iterator[Record]:
        """All that the runs hold which have stood still for too long."""
        for run in [run for run, moved in self._moved.items() if now >= moved + TIMEOUT]:
            while run in self._held:
                yield from self._release(run, now, skip_hole=True)

    def _release(self, run: str, now: float, skip_hole: bool) -> Iterator[Record]:
        held = self._held[run]
        expected = max(self._next.get(run, _FIRST_COUNTER), held[0][0] if skip_hole else 0)
        while held and held[0][0] <= expected:
            counter, _, record = heapq.heappop(held)
            self._next[run] = expected = max(expected, counter + 1)
            self._moved[run] = now
            self._count -= 1
            yield record
        if not held:
            del self._held[run], self._moved[run]
