"""The files of one run's folder: what their names and locks say, and how far it is acknowledged."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import struct
from functools import lru_cache
from pathlib import Path
from typing import Final, Literal, NamedTuple, TypeVar
from zlib import crc32

from otel_sandbox import _clock
from otel_sandbox._journal import JournalError

VERSION: Final = 3

Lane = Literal["lines", "events", "spans"]
State = Literal["live", "finished", "abandoned"]
# In the order of writing: whoever sees an exit can also see the lines that came before it.
LANES: Final[tuple[Lane, Lane, Lane]] = ("lines", "events", "spans")

CURSORS: Final = "cursors"
DRAFT: Final = "draft"  # a thinned segment, until it is whole
FINISHED: Final = "finished"
SENDER_LOCK: Final = "sender.lock"
# By signal: an empty file, which says that the run had no exporter for it.
_OFF: Final = {"logs": "logs.off", "traces": "traces.off"}

# The id and the version are in an empty file's name, where no torn write can reach them.
_MARKER: Final = re.compile(r"otel-sandbox-(.+)\.v([0-9]+)(?:\.([0-9]+))?")
_SEGMENT: Final = re.compile(rf"({'|'.join(LANES)})-([0-9]{{16}})-([0-9]{{12}})\.seg")

Carrier = Literal["sender", "harness"]
_Self = TypeVar("_Self")

_CARRIERS: Final[tuple[Carrier, ...]] = ("sender", "harness")
_SLOT: Final = struct.Struct("<QI")  # a position and its checksum
# The sender and the harness each write two slots a lane in turn: a torn write loses one move.
_SLOTS_PER_LANE: Final = 2 * len(_CARRIERS)
CURSORS_SIZE: Final = _SLOT.size * _SLOTS_PER_LANE * len(LANES)


class Identity(NamedTuple):
    run_id: str
    version: int = VERSION
    part: int = 1  # rises each time that the run falls back to another folder

    @property
    def marker(self) -> str:
        return f"otel-sandbox-{self.run_id}.v{self.version}" + f".{self.part}" * (self.part > 1)


class Segment(NamedTuple):
    lane: Lane
    base: int  # the position of its first byte in the lane
    sequence: int  # the next unused sequence number when the segment was made

    @property
    def name(self) -> str:
        return f"{self.lane}-{self.base:016d}-{self.sequence:012d}.seg"


def identify(run: Path) -> Identity:
    """Whose folder this is, whatever its version."""
    try:
        matches = map(_MARKER.fullmatch, os.listdir(run))
        found = [Identity(m[1], int(m[2]), int(m[3] or 1)) for m in matches if m]
    except OSError as error:
        raise JournalError(f"cannot read {run}: {error.strerror}") from None
    if not found:
        raise JournalError(f"there is no journal in {run}")
    return max(found, key=lambda identity: identity.version)


def run_id_of(run: Path) -> str:
    """The id of a run that this release can read."""
    run_id, version, _ = identify(run)
    if version > VERSION:
        raise JournalError(
            f"{run} has journal format version {version}, and this release reads up to "
            f"version {VERSION}: upgrade otel-sandbox"
        )
    return run_id


def is_run(path: Path) -> bool:
    try:
        identify(path)
    except JournalError:
        return False
    return True


def is_ours(name: str) -> bool:
    """Whether a run's folder would have a file of this name."""
    return name in (CURSORS, DRAFT, FINISHED, SENDER_LOCK, *_OFF.values()) or any(
        pattern.fullmatch(name) for pattern in (_SEGMENT, _MARKER)
    )


def note_exporter(run: Path, signal: str, *, is_off: bool) -> None:
    with contextlib.suppress(OSError):  # It only spares a reader some needless advice.
        if is_off:
            (run / _OFF[signal]).touch(0o600, exist_ok=False)
        else:
            (run / _OFF[signal]).unlink()


def was_exporter_off(run: Path, signal: str) -> bool:
    return os.path.exists(run / _OFF[signal])


def runs_in(place: Path) -> list[Path]:
    """The place itself if it is a run, or else the runs that it holds."""
    if is_run(place):
        return [place]
    try:
        return [place / name for name in sorted(os.listdir(place)) if is_run(place / name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def segments(run: Path, lane: Lane) -> list[Segment]:
    try:
        names = os.listdir(run)
    except FileNotFoundError:
        return []
    matches = (_SEGMENT.fullmatch(name) for name in names if name.startswith(lane))
    return sorted(Segment(lane, int(m[2]), int(m[3])) for m in matches if m)


def size_of(run: Path, segment: Segment) -> int:
    try:
        return os.stat(run / segment.name).st_size
    except FileNotFoundError:
        return 0


def lane_end(run: Path, lane: Lane) -> int:
    """The position after the last byte written so far."""
    found = segments(run, lane)
    return found[-1].base + size_of(run, found[-1]) if found else 0


def lock(fd: int, timeout: float = 0.0, kind: int = fcntl.LOCK_EX) -> bool:
    """Take an flock. False means that someone else holds it."""
    deadline = _clock.monotonic() + timeout
    while True:
        try:
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if _clock.monotonic() >= deadline:
                return False
            _clock.sleep(0.005)
            continue
        except OSError:
            pass  # A file system without locks is still better than no journal.
        return True


def is_live(run: Path) -> bool:
    """Whether a writer has the run open."""
    try:
        fd = os.open(run / identify(run).marker, os.O_RDONLY)
    except (OSError, JournalError):
        return False
    try:
        return not lock(fd, kind=fcntl.LOCK_SH)
    finally:
        os.close(fd)


def state_of(run: Path) -> State:
    if is_live(run):
        return "live"
    return "finished" if os.path.exists(run / FINISHED) else "abandoned"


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


class _OpenFile:
    _fd: int | None = None

    def close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Cursors(_OpenFile):
    """Moves a run's cursors, with one small write a move. Each lane may have its own thread.

    Where they cannot be written they move in memory only, and `error` says why.
    """

    def __init__(self, run: Path, carrier: Carrier = "sender") -> None:
        run_id_of(run)
        self.error: OSError | None = None
        self._positions = acknowledged(run)
        first = 2 * _CARRIERS.index(carrier)
        self._slots = {lane: n * _SLOTS_PER_LANE + first for n, lane in enumerate(LANES)}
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


class SenderBusy(JournalError):
    """Another sender has the journal."""


class SenderLock(_OpenFile):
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


def _open_lock(path: Path) -> int | None:
    # A read-only copy can still be locked, if it has the file at all.
    for flags in (os.O_RDWR | os.O_CREAT, os.O_RDONLY):
        with contextlib.suppress(OSError):
            return os.open(path, flags | os.O_NOFOLLOW, 0o600)
    return None
