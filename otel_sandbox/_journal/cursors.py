"""How far each lane is acknowledged, and the lock that keeps a journal to one sender."""

from __future__ import annotations

import contextlib
import os
import struct
from functools import lru_cache
from pathlib import Path
from typing import Final, Literal
from zlib import crc32

from otel_sandbox._journal.errors import JournalError
from otel_sandbox._journal.folder import CURSORS, LANES, SENDER_LOCK, Lane, lock, run_id_of

Carrier = Literal["sender", "harness"]

_CARRIERS: Final[tuple[Carrier, ...]] = ("sender", "harness")
_SLOT: Final = struct.Struct("<QI")  # a position and its checksum
# The sender and the harness each write two slots a lane in turn: a torn write loses one move.
_SLOTS_PER_LANE: Final = 2 * len(_CARRIERS)
CURSORS_SIZE: Final = _SLOT.size * _SLOTS_PER_LANE * len(LANES)


def acknowledged(run: Path) -> dict[Lane, int]:
    """How far each lane is delivered. After a torn write, this is the position before it."""
    try:
        with open(f"{run}/{CURSORS}", "rb", buffering=0) as file:
            return _positions(file.read(CURSORS_SIZE)).copy()
    except OSError:
        return dict.fromkeys(LANES, 0)


@lru_cache(maxsize=1)  # A writer at its limit asks for each record, and mostly nothing has moved.
def _positions(data: bytes) -> dict[Lane, int]:
    positions = dict.fromkeys(LANES, 0)
    for slot, (position, checksum) in enumerate(_SLOT.iter_unpack(data.ljust(CURSORS_SIZE, b"\0"))):
        lane = LANES[slot // _SLOTS_PER_LANE]
        if checksum == _checksum(position):
            positions[lane] = max(positions[lane], position)
    return positions


def _checksum(position: int) -> int:
    return crc32(position.to_bytes(8, "little"))


class Cursors:
    """Moves a run's cursors, with one small write a move. Each lane may have its own thread.

    Where they cannot be written they move in memory only, and `error` says why.
    """

    def __init__(self, run: Path, carrier: Carrier = "sender") -> None:
        run_id_of(run)
        self.error: OSError | None = None
        self._positions = acknowledged(run)
        first = 2 * _CARRIERS.index(carrier)
        self._slots = {lane: n * _SLOTS_PER_LANE + first for n, lane in enumerate(LANES)}
        self._fd: int | None = None
        try:
            self._fd = os.open(run / CURSORS, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            self.error = error

    def position(self, lane: Lane) -> int:
        return self._positions[lane]

    def move(self, lane: Lane, position: int) -> None:
        """Acknowledge all before `position`. A cursor never moves back."""
        if position <= self._positions[lane]:
            return
        self._positions[lane] = position
        self._slots[lane] ^= 1
        if self._fd is not None:
            slot = _SLOT.pack(position, _checksum(position))
            try:
                os.pwrite(self._fd, slot, self._slots[lane] * _SLOT.size)
            except OSError as error:
                self.error = error

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def __enter__(self) -> Cursors:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SenderBusy(JournalError):
    """Another sender has the journal."""


class SenderLock:
    """Held from construction to `close`. Raises `SenderBusy` at once if it is taken."""

    def __init__(self, run: Path) -> None:
        run_id_of(run)
        self._fd = _open_lock(run / SENDER_LOCK)
        if self._fd is None:
            return
        try:
            if not lock(self._fd):
                holder = os.pread(self._fd, 512, 0).partition(b"\n")[0].decode(errors="replace")
                holder = holder if holder and holder.isprintable() else "a process"
                raise SenderBusy(f"{run} is being delivered by {holder}")
        except BaseException:
            self.close()
            raise
        with contextlib.suppress(OSError):
            os.pwrite(self._fd, os.fsencode(f"pid {os.getpid()} on {os.uname().nodename}\n"), 0)

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def __enter__(self) -> SenderLock:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open_lock(path: Path) -> int | None:
    # A read-only copy can still be locked, if it has the file at all.
    for flags in (os.O_RDWR | os.O_CREAT, os.O_RDONLY):
        with contextlib.suppress(OSError):
            return os.open(path, flags | os.O_NOFOLLOW, 0o600)
    return None
