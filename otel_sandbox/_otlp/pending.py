"""The next records of one folder, encoded and waiting to be acknowledged."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.length_limits import LengthLimits
from otel_sandbox._journal.folder import segments
from otel_sandbox._journal.memory import MemoryLanes
from otel_sandbox._journal.reader import Damage
from otel_sandbox._otlp.backlog_reader import BacklogReader, Positions
from otel_sandbox._otlp.claims import Source
from otel_sandbox._otlp.encoder import Encoder, Piece
from otel_sandbox._otlp.gaps import SeriesGaps, is_gap
from otel_sandbox._otlp.retry import LARGEST_REQUEST
from otel_sandbox._schema import Record, Span

# Whole pieces make up a request, so a full one is at least three quarters of the limit.
_PIECE_SIZE: Final = LARGEST_REQUEST // 4
# More than one request, to tell a full one from the end of the lane.
_READ_AHEAD: Final = LARGEST_REQUEST + 1


class _Waiting(NamedTuple):
    piece: Piece
    positions: Positions  # from which a later sender would have to read, to send this piece


class PendingRecords:
    def __init__(self, run: Source, positions: Positions, limits: LengthLimits) -> None:
        self._reader = BacklogReader(run, positions)
        self._waiting: deque[_Waiting] = deque()
        self._size = 0
        # A block of empty lines grows 200 times when it is encoded, so that is done by degrees.
        self._rest: Iterator[Piece] = iter(())
        self._rest_positions = positions
        self._series = SeriesGaps()
        self._series_positions = positions
        self._series_time = 0  # when it last grew
        self._series_gap_time = 0  # that the gaps of the last one bear
        self.run = run
        self.encoder = Encoder(self._reader.run_id, limits)
        self.damage: list[Damage] = []  # for the owner to take and report

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def positions(self) -> Positions:
        """All before these positions is done with. A series is not, until its gaps are sent."""
        if self._series:
            return self._series_positions
        return self._waiting[0].positions if self._waiting else self._rest_positions

    def fill(self) -> None:
        self._read()
        if self._series:
            self._add_gaps_when_due()

    def front(self, limit: int) -> list[Piece]:
        """The first pieces, at least one, that make a request of `limit` bytes at most."""
        first = self._waiting[0].piece
        if first.record_count > 1 and len(first.content) + first.group_size > limit:
            self._replace(0, list(self.encoder.pieces(first.record, limit)))
        batch: list[Piece] = []
        last_scopes: dict[bytes, bytes] = {}
        for piece, _ in self._waiting:
            limit -= len(piece.content)
            if (last := last_scopes.get(piece.resource)) != piece.scope:
                last_scopes[piece.resource] = piece.scope
                limit -= piece.group_size - (0 if last is None else len(piece.resource))
            if batch and limit < 0:
                break
            batch.append(piece)
        return batch

    def single(self, index: int) -> Piece:
        """The first record of a piece, which becomes a piece of its own at that index."""
        self._replace(index, self.encoder.split(self._waiting[index].piece, 1))
        return self._waiting[index].piece

    def last_single(self) -> tuple[int, Piece]:
        """The same for the last piece, with its index."""
        index = len(self._waiting) - 1
        return index, self.single(index)

    def stretch(self, count: int) -> dict[int, Piece]:
        """By index, the first records of the first one's resource, `count` at most.

        The last of them is a piece of its own.
        """
        resource = self._waiting[0].piece.resource
        found: dict[int, Piece] = {}
        index = 0
        while count and index < len(self._waiting):
            piece = self._waiting[index].piece
            if piece.resource == resource:
                self._replace(index, self.encoder.split(piece, count))
                found[index] = piece = self._waiting[index].piece
                count -= piece.record_count
            index += 1
        index, last = found.popitem()
        ends = self.encoder.split(last, last.record_count - 1)
        self._replace(index, ends)
        return found | dict(enumerate(ends, index))

    def newest(self) -> Piece | None:
        """The last record in the journal that is to be sent, unless it is waiting already."""
        if isinstance(self.run, MemoryLanes):
            return None
        starts = {
            lane: max([position, *(segment.base for segment in segments(self.run, lane))])
            for lane, position in self._reader.positions.items()
        }
        items = BacklogReader(self.run, starts).read()
        for record in deque((item for item in items if not isinstance(item, Damage)), 1):
            return self.encoder.split(next(self.encoder.pieces(record, _PIECE_SIZE)), 1)[0]
        return None

    def remove(self, count: int, index: int = 0) -> None:
        for _ in range(count):
            self._size -= len(self._waiting[index].piece.content)
            del self._waiting[index]
        if not self._waiting:
            self._take_rest()

    def give_up(self, stretch: dict[int, Piece]) -> None:
        """Removes the pieces. Log records among them are counted in gaps that follow later."""
        self._series_positions, self._series_time = self.positions, time.time_ns()
        for piece in stretch.values():
            if not isinstance(piece.record, Span) and not self.is_series_gap(piece.record):
                self._series.add(piece.record, piece.resource)
        for index in reversed(stretch):
            self.remove(1, index)

    def is_series_gap(self, record: Record) -> bool:
        return is_gap(record) and record.time_ns == self._series_gap_time

    def replace_first(self, record: Record) -> None:
        self._replace(0, list(self.encoder.pieces(record, _PIECE_SIZE)))

    def _read(self) -> None:
        if not self._take_rest():
            return
        with closing(self._reader.read()) as items:
            for item in items:
                if (record := self._owed(item)) is not None:
                    self._rest = self.encoder.pieces(record, _PIECE_SIZE)
                if not self._take_rest():
                    return
        self._rest_positions = self._reader.positions

    def _add_gaps_when_due(self) -> None:
        """They bear the present time, or they would be refused as too old themselves.

        So they wait for all older records, which they could make too old in their turn.
        """
        first = self._waiting[0].piece.record if self._waiting else None
        if first and not isinstance(first, Span) and first.time_ns < self._series_time:
            return
        self._series_gap_time = time.time_ns()
        for gap in reversed(self._series.take(self._series_gap_time)):
            piece = next(self.encoder.pieces(gap, _PIECE_SIZE))
            self._waiting.appendleft(_Waiting(piece, self._series_positions))
            self._size += len(piece.content)

    def _replace(self, index: int, pieces: list[Piece]) -> None:
        old, positions = self._waiting[index]
        del self._waiting[index]
        for piece in reversed(pieces):
            self._waiting.insert(index, _Waiting(piece, positions))
        self._size += sum(len(piece.content) for piece in pieces) - len(old.content)

    def _take_rest(self) -> bool:
        """Whether all of the record last read is now waiting, with room for more."""
        while self._size < _READ_AHEAD:
            if (piece := next(self._rest, None)) is None:
                self._rest_positions = self._reader.positions
                return True
            self._waiting.append(_Waiting(piece, self._rest_positions))
            self._size += len(piece.content)
        return False

    def _owed(self, item: Record | Damage) -> Record | None:
        if isinstance(item, Damage):
            self.damage.append(item)
            return None if item.lane == "spans" else item.gap
        return item
