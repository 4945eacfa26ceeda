"""The next records of one lane of one folder, encoded and waiting to be acknowledged."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Final, NamedTuple

from otel_sandbox._journal.folder import Lane
from otel_sandbox._journal.reader import Damage, LaneReader
from otel_sandbox._otlp.encoder import Encoder, Piece
from otel_sandbox._otlp.retry import LARGEST_REQUEST
from otel_sandbox._schema import Record

# Whole pieces make up a request, so a full one is at least three quarters of the limit.
_PIECE_SIZE: Final = LARGEST_REQUEST // 4
# More than one request, to tell a full one from the end of the lane.
_READ_AHEAD: Final = LARGEST_REQUEST + 1


class _Waiting(NamedTuple):
    piece: Piece
    position: int  # where a later sender must start reading to send this piece


class PendingRecords:
    def __init__(self, run: Path, lane: Lane, position: int) -> None:
        self._reader = LaneReader(run, lane, position, owed_only=True)
        self._waiting: deque[_Waiting] = deque()
        self._size = 0
        # A block of empty lines grows 200 times when it is encoded, so that is done by degrees.
        self._rest: Iterator[Piece] = iter(())
        self._rest_position = position
        self.run = run
        self.encoder = Encoder(self._reader.run_id)
        self.damage: list[Damage] = []  # for the owner to take and report

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def position(self) -> int:
        """All before this position is delivered or given up."""
        return self._waiting[0].position if self._waiting else self._rest_position

    def fill(self) -> None:
        if not self._take_rest():
            return
        with closing(self._reader.read()) as items:
            for item, _ in items:
                if (record := self._owed(item)) is not None:
                    self._rest = self.encoder.pieces(record, _PIECE_SIZE)
                if not self._take_rest():
                    return
        self._rest_position = self._reader.position

    def front(self, limit: int) -> list[Piece]:
        """The first pieces, at least one, that make a request of `limit` bytes at most."""
        first = self._waiting[0].piece
        if first.record_count > 1 and len(first.content) + first.group_size > limit:
            self._replace(0, list(self.encoder.pieces(first.record, limit)))
        batch: list[Piece] = []
        groups = set()
        for piece, _ in self._waiting:
            limit -= len(piece.content)
            if (group := (piece.resource, piece.scope)) not in groups:
                groups.add(group)
                limit -= piece.group_size
            if batch and limit < 0:
                break
            batch.append(piece)
        return batch

    def single(self, index: int) -> Piece:
        """The first record of a piece, which becomes a piece of its own at that index."""
        piece = self._waiting[index].piece
        if piece.record_count > 1:
            self._replace(index, self.encoder.first_and_rest(piece))
        return self._waiting[index].piece

    def remove(self, count: int, index: int = 0) -> None:
        for _ in range(count):
            self._size -= len(self._waiting[index].piece.content)
            del self._waiting[index]
        if not self._waiting:
            self._take_rest()

    def replace_first(self, record: Record) -> None:
        self._replace(0, list(self.encoder.pieces(record, _PIECE_SIZE)))

    def _replace(self, index: int, pieces: list[Piece]) -> None:
        old, position = self._waiting[index]
        del self._waiting[index]
        for piece in reversed(pieces):
            self._waiting.insert(index, _Waiting(piece, position))
        self._size += sum(len(piece.content) for piece in pieces) - len(old.content)

    def _take_rest(self) -> bool:
        """Whether all of the record last read is now waiting, with room for more."""
        while self._size < _READ_AHEAD:
            if (piece := next(self._rest, None)) is None:
                self._rest_position = self._reader.position
                return True
            self._waiting.append(_Waiting(piece, self._rest_position))
            self._size += len(piece.content)
        return False

    def _owed(self, item: Record | Damage) -> Record | None:
        if isinstance(item, Damage):
            self.damage.append(item)
            return None if item.lane == "spans" else item.gap
        return item
