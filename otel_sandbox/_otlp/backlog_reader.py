"""Reads what is still to be sent of one lane, or of several lanes as one in order of time."""

from __future__ import annotations

import heapq
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from otel_sandbox._journal.folder import Lane, run_id_of
from otel_sandbox._journal.frames import Frame
from otel_sandbox._journal.memory import MemoryLanes, MemoryReader
from otel_sandbox._journal.reader import Damage, LaneReader
from otel_sandbox._schema import Lines, Log, Record

Positions = Mapping[Lane, int]
_Read = tuple[Lane, Record | Damage, int]


class BacklogReader:
    """`positions` is after the last item given. It is replaced, and never changed."""

    def __init__(self, run: Path | MemoryLanes, positions: Positions) -> None:
        self.positions = positions
        self._readers: list[LaneReader | MemoryReader]
        if isinstance(run, MemoryLanes):
            self.run_id = run.run_id
            self._readers = [MemoryReader(run, lane) for lane in positions]
        else:
            self.run_id = run_id_of(run)
            self._readers = [LaneReader(run, lane, skips=_is_not_owed) for lane in positions]

    def read(self) -> Generator[Record | Damage]:
        """Each item written so far. Call again for more."""
        with ExitStack() as files:
            lanes = [files.enter_context(closing(self._read_lane(r))) for r in self._readers]
            for lane, item, end in heapq.merge(*lanes, key=_time):
                self.positions = {**self.positions, lane: end}
                yield item
        self.positions = {reader.lane: reader.position for reader in self._readers}

    def _read_lane(self, reader: LaneReader | MemoryReader) -> Generator[_Read]:
        reader.position = self.positions[reader.lane]  # The last merge may have read ahead.
        with closing(reader.read()) as items:
            for item, end in items:
                yield reader.lane, item, end


def _time(read: _Read) -> int:
    return read[1].time_ns if isinstance(read[1], Lines | Log) else 0


def _is_not_owed(frame: Frame) -> bool:
    return not frame.records
