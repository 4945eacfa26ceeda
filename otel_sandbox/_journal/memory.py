"""The journal in memory, for while no folder can be written."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

from otel_sandbox._journal import frames
from otel_sandbox._journal.folder import LANES, Lane
from otel_sandbox._journal.limits import Budget
from otel_sandbox._journal.reader import Entry
from otel_sandbox._journal.store import Packed
from otel_sandbox._schema import Record, Span
from otel_sandbox._settings import MIB

_MEMORY_BUDGET: Final = Budget.of(4 * MIB)
_MAX_SETTLED_SPANS: Final = 256


class MemoryLanes:
    """Where records wait while no folder can be written: the sender delivers them from here.

    The writer's thread adds, and the sender's threads read and move the cursors. A position counts
    the bytes that have ever been added to a lane. A record leaves when it is acknowledged, or when
    the disk has room for it again.
    """

    error: OSError | None = None  # as for `Cursors`, whose place it takes

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.size = 0
        self.transfers = 0  # how often records have gone on to the disk
        self.thinnings = 0  # how often the disk has dropped some that a sender may have read ahead
        self._lock = threading.Lock()
        self._waiting: dict[Lane, deque[tuple[int, Packed]]] = {lane: deque() for lane in LANES}
        self._ends = dict.fromkeys(LANES, 0)
        self._cursors = dict.fromkeys(LANES, 0)
        # No longer to be sent. The disk needs them still, or a span begun there would stay open.
        self._settled_spans: deque[Span] = deque(maxlen=_MAX_SETTLED_SPANS)

    @property
    def is_empty(self) -> bool:
        return not (self.size or self._settled_spans)

    @property
    def has_room_for_gaps(self) -> bool:
        return self.size < _MEMORY_BUDGET.interim_gaps

    def add(self, lane: Lane, packed: Packed) -> bool:
        """False if there is no room. Lines leave some for failures, as they do on disk."""
        with self._lock:
            if self.size + len(packed.frame) > _MEMORY_BUDGET.ceiling(packed.record, lane):
                return False
            self.size += len(packed.frame)
            self._ends[lane] += len(packed.frame)
            self._waiting[lane].append((self._ends[lane], packed))
            return True

    def waiting(self, lane: Lane) -> list[tuple[int, Packed]]:
        """Each record that is not acknowledged, with the position after it."""
        with self._lock:
            return list(self._waiting[lane])

    def end(self, lane: Lane) -> int:
        return self._ends[lane]

    def position(self, lane: Lane) -> int:
        return self._cursors[lane]

    def move(self, lane: Lane, position: int) -> None:
        """Acknowledge all before `position`."""
        if position > self._cursors[lane]:
            with self._lock:
                spans = (r for r in self._remove(lane, position) if isinstance(r, Span))
                # That flag is what keeps a sender from sending a span.
                self._settled_spans += (s._replace(exported_by_application=True) for s in spans)

    def transfer(
        self, lane: Lane, pack: Callable[[Span], Packed], write: Callable[[list[Packed]], None]
    ) -> None:
        """Hands the lane to `write`, which leaves in its list whatever it could not write."""
        with self._lock:
            settled = [*map(pack, self._settled_spans)] if lane == "spans" else []
            waiting = list(self._waiting[lane])
            batch = settled + [packed for _, packed in waiting]
            try:
                write(batch)
            finally:
                written = len(settled) + len(waiting) - len(batch)
                for _ in range(min(written, len(settled))):
                    self._settled_spans.popleft()
                if written > len(settled):
                    self.transfers += 1
                    self._remove(lane, waiting[written - len(settled) - 1][0])

    def _remove(self, lane: Lane, position: int) -> list[Record]:
        waiting, removed = self._waiting[lane], []
        while waiting and waiting[0][0] <= position:
            packed = waiting.popleft()[1]
            self.size -= len(packed.frame)
            removed.append(packed.record)
        self._cursors[lane] = max(self._cursors[lane], position)
        return removed


Source = Path | MemoryLanes  # where a sender reads


class MemoryReader:
    """As a `LaneReader` that skips what is not to be sent."""

    def __init__(self, memory: MemoryLanes, lane: Lane, position: int) -> None:
        self._memory = memory
        self.lane = lane
        self.position = position

    def read(self) -> Iterator[Entry]:
        for end, packed in self._memory.waiting(self.lane):
            if end > self.position:
                self.position = end
                frame = frames.unpack(packed.frame)  # Only the frame has its sequence number.
                if frame.records and (owed := frames.decode(frame, packed.record.resource)):
                    yield Entry(frame.sequence, 0, self.lane, owed, end)
