"""What a sender has read ahead from the journal, and where a later one would have to begin."""

from __future__ import annotations

import heapq
import itertools
import random
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.length_limits import LengthLimits
from otel_sandbox._journal.folder import Lane, run_id_of
from otel_sandbox._journal.limits import Losses, is_gap
from otel_sandbox._journal.memory import MemoryLanes, MemoryReader, Source
from otel_sandbox._journal.reader import Damage, Entry, LaneReader
from otel_sandbox._otlp.answers import LARGEST_REQUEST
from otel_sandbox._otlp.encoder import Encoder, Piece, split_lines, time_of
from otel_sandbox._schema import Lines, Record, Span

# Whole pieces make up a request, so a full one is at least three quarters of the limit.
_PIECE_SIZE: Final = LARGEST_REQUEST // 4
# More than one request, to tell a full one from the end of the lane.
_READ_AHEAD: Final = LARGEST_REQUEST + 1
# Loki refuses what is an hour behind its newest record, so a sample must not run that far ahead.
_PERIOD_NS: Final = 30 * 60 * 10**9
_SAMPLES: Final = 32
_NEAR: Final = 1000  # frames

Positions = Mapping[Lane, int]  # replaced, and never changed


class _Waiting(NamedTuple):
    piece: Piece
    positions: Positions  # from which a later sender would have to read, to send this piece


class PendingRecords:
    """The next records of one folder, encoded and waiting to be acknowledged."""

    def __init__(self, run: Source, positions: Positions, limits: LengthLimits) -> None:
        self._readers = _readers(run, positions)
        self._waiting: deque[_Waiting] = deque()
        self._size = 0
        # A block of empty lines grows 200 times when it is encoded, so that is done by degrees.
        self._rest: Iterator[Piece] = iter(())
        self._rest_positions = self._read_to = positions  # before and after the record last read
        self._too_old: dict[bytes, Losses] = defaultdict(lambda: Losses(sys.maxsize))  # by resource
        self._too_old_positions = positions
        self._too_old_time = 0  # when it last grew
        self._gaps_time = 0  # that its last gaps bear
        self.run = run
        self.encoder = Encoder(
            run.run_id if isinstance(run, MemoryLanes) else run_id_of(run), limits
        )
        self.damage: list[Damage] = []  # for the owner to take and report

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def positions(self) -> Positions:
        """All before these positions is done with; what is too old, once it is told of."""
        if self._too_old:
            return self._too_old_positions
        return self._waiting[0].positions if self._waiting else self._rest_positions

    def fill(self) -> None:
        self._read()
        if self._too_old:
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

    def halfway_to(self, time_ns: int) -> int | None:
        """Where the middle one begins, of the first one's resource's records before a time."""
        resource = self._waiting[0].piece.resource
        older = {
            index: piece
            for index, (piece, _) in enumerate(self._waiting)
            if piece.resource == resource and piece.time_ns < time_ns
        }
        left = sum(piece.record_count for piece in older.values()) // 2
        for index, piece in older.items():
            if left < piece.record_count:
                self._replace(index, self.encoder.split(piece, left))
                return index + bool(left)
            left -= piece.record_count
        return None

    def samples(self, *, thorough: bool) -> Iterator[Piece]:
        """Single records of the backlog: the last of each period in turn, and then some by chance.

        Unless `thorough`, they are few and from its start, as befits what is mostly an outage.
        """
        entries = _in_time_order(_readers(self.run, self._waiting[0].positions))
        near = itertools.islice(entries, None if thorough else _NEAR)
        records = enumerate(entry.item for entry in near if not isinstance(entry.item, Damage))
        chosen: dict[int, Record] = {}
        for _, period in itertools.groupby(records, lambda each: time_of(each[1]) // _PERIOD_NS):
            for count, last in period:
                if (slot := count if count < _SAMPLES else random.randint(0, count)) < _SAMPLES:
                    chosen[slot] = last
            yield self._any_line(last)
        if chosen:
            picked = random.choices([*chosen.values()], k=_SAMPLES if thorough else 1)
            yield from map(self._any_line, picked)

    def _any_line(self, record: Record) -> Piece:
        if isinstance(record, Lines):
            record = split_lines(record, random.randrange(record.line_count))[1]
        return next(self.encoder.pieces(record, 0))

    def remove(self, count: int, index: int = 0) -> None:
        for _ in range(count):
            self._size -= len(self._waiting[index].piece.content)
            del self._waiting[index]
        if not self._waiting:
            self._take_rest()

    def give_up_to(self, last: int) -> int:
        """Removes a log record, and those before it that are of its resource and no newer.

        Gaps that follow later count them. Returns how many were not gaps themselves.
        """
        self._too_old_positions, self._too_old_time = self.positions, time.time_ns()
        bound, count = self._waiting[last].piece, 0
        before = enumerate(waiting.piece for waiting in itertools.islice(self._waiting, last + 1))
        too_old = {
            index: piece
            for index, piece in before
            if piece.resource == bound.resource
            and piece.time_ns + piece.record_count - 1 <= bound.time_ns
        }
        for piece in too_old.values():
            record = piece.record
            count += 0 if is_gap(record) else piece.record_count
            # Such gaps that are refused in their turn must not call for more.
            if not isinstance(record, Span) and record.time_ns != self._gaps_time:
                self._too_old[piece.resource].count(record, "refused")
        for index in reversed(too_old):
            self.remove(1, index)
        return count

    def replace(self, index: int, record: Record) -> None:
        self._replace(index, list(self.encoder.pieces(record, _PIECE_SIZE)))

    def _read(self) -> None:
        if not self._take_rest():
            return
        for reader in self._readers:
            reader.position = self._read_to[reader.lane]  # The last merge may have read ahead.
        for _, _, lane, item, end in _in_time_order(self._readers):
            self._read_to = {**self._read_to, lane: end}
            if not isinstance(item, Damage):
                self._rest = self.encoder.pieces(item, _PIECE_SIZE)
            else:
                self.damage.append(item)
                if lane != "spans":
                    self._rest = self.encoder.pieces(item.gap, _PIECE_SIZE)
            if not self._take_rest():
                return
        self._rest_positions = self._read_to = {r.lane: r.position for r in self._readers}

    def _add_gaps_when_due(self) -> None:
        """They bear the present time, or they would be refused as too old themselves.

        So they wait for all older records, which they could make too old in their turn.
        """
        first = self._waiting[0].piece.record if self._waiting else None
        if first and not isinstance(first, Span) and first.time_ns < self._too_old_time:
            return
        self._gaps_time = time.time_ns()
        gaps = [gap for losses in self._too_old.values() for gap in losses.take_all()]
        self._too_old.clear()
        for gap in reversed(gaps):
            piece = next(self.encoder.pieces(gap._replace(time_ns=self._gaps_time), _PIECE_SIZE))
            self._waiting.appendleft(_Waiting(piece, self._too_old_positions))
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
                self._rest_positions = self._read_to
                return True
            self._waiting.append(_Waiting(piece, self._rest_positions))
            self._size += len(piece.content)
        return False


def _readers(run: Source, positions: Positions) -> list[LaneReader | MemoryReader]:
    """They pass over what is not to be sent, such as the start of a span."""
    return [
        MemoryReader(run, lane, position)
        if isinstance(run, MemoryLanes)
        else LaneReader(run, lane, position, skips=lambda frame: not frame.records)
        for lane, position in positions.items()
    ]


def _in_time_order(readers: list[LaneReader | MemoryReader]) -> Iterator[Entry]:
    return heapq.merge(
        *(reader.read() for reader in readers),
        key=lambda entry: 0 if isinstance(entry.item, Damage) else time_of(entry.item),
    )
