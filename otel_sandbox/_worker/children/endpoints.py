"""The worker's ends of its children's pipes and terminals, and the taps that see what passes.

An end is known by what it is open on, and not by its number. So a copy of a descriptor counts
too, and a number that has been closed and reused does not.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import posix
import select
import stat
import sys
import weakref
from typing import Any, Final, Protocol

from otel_sandbox._clock import monotonic
from otel_sandbox._mailbox import unread
from otel_sandbox._schema import STREAM_FD, STREAMS, Stream
from otel_sandbox._worker import waiting
from otel_sandbox._worker.faults import raise_if_the_programs, report_fault

STREAM_OF: Final = {STREAM_FD[stream]: stream for stream in STREAMS}

# The device and inode of a pipe or socket, or `_TERMINAL` and the number of a PTY.
Identity = tuple[int, int]
_TERMINAL: Final = -1
# From Linux's list of devices, and asm-generic/ioctls.h.
_MASTER_DEVICE: Final = os.makedev(5, 2)
_SLAVE_MAJOR: Final = 136
_TIOCGPTN: Final = 0x80045430
_PIPE_CAPACITY: Final = 64 * 1024
_BACKLOG_SIZE: Final = 512 * 1024
_BACKLOG_TIME: Final = 0.005  # A read in the backlog does not count as a sign of life.
_read_into: Final = io.FileIO.readinto


class Backlog:
    """Reads of a held stream that follow each other closely, to be passed on together.

    Iterating a file reads 4 KiB at a time, and the whole way to `HeldOutput` for each read would
    cost more than the read does. The reader appends without a lock.
    """

    __slots__ = ("closes_at", "pieces", "room")

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.room = 0
        self.closes_at = 0.0

    def open(self) -> None:
        self.room, self.closes_at = _BACKLOG_SIZE, monotonic() + _BACKLOG_TIME

    def close(self) -> None:
        self.room = 0

    def accepts(self, data: bytes) -> bool:
        """Keeps `data` if it is open and has room."""
        size = len(data)
        # The room comes last: another thread, which might close it, gets its turn after a call.
        if not (monotonic() < self.closes_at and 0 < size < self.room):
            return False
        self.room -= size
        self.pieces.append(data)
        return True


NO_BACKLOG: Final = Backlog()  # never opened


class Peer(Protocol):
    """The child at the other end."""

    def note_read(self, stream: Stream, data: bytes) -> Backlog:
        """Empty at the end of the stream."""

    def note_write(self) -> None: ...

    def time_unwatched(self) -> float | None: ...


class Endpoint:
    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self.writer: Peer | None = None  # whose `stream` it is
        self.stream: Stream = "stdout"
        self.reader: Peer | None = None  # whose stdin it is
        self.ignored = False
        self.at_end = False
        self.backlog = NO_BACKLOG
        self.fd = -1  # known only where the worker holds no other end of it

    @property
    def is_terminal(self) -> bool:
        return self.identity[0] == _TERMINAL

    def was_read(self, data: bytes) -> None:
        self.at_end = not data
        try:
            if self.backlog.accepts(data):
                return
            if (writer := self.writer) is not None and not self.ignored:
                backlog = writer.note_read(self.stream, data)
                if self.writer is writer:  # Another thread may have given it to a new child.
                    self.backlog = backlog
        except Exception as error:
            report_fault(error)

    def will_be_written(self) -> None:
        try:
            if (reader := self.reader) is not None:
                reader.note_write()
        except Exception as error:
            report_fault(error)

    def may_have_unread(self) -> bool:
        if self.fd == -1:
            return not self.at_end
        try:
            return self._is_open() and unread(self.fd) > 0
        except OSError as error:
            raise_if_the_programs(error)
            return False

    def is_held_open(self) -> bool:
        """Whether some process can still write to it."""
        if not self._is_open():
            return False
        poller = waiting.poll()
        poller.register(self.fd, select.POLLIN)
        return not any(events & select.POLLHUP for _, events in poller.poll(0)) and self._is_open()

    def _is_open(self) -> bool:
        """The descriptor is the program's, so another thread may close it a moment later."""
        return identify(self.fd) == self.identity

    def is_hung_up(self) -> bool:
        """Whether it is a terminal whose master has been closed."""
        replaced = known.get(self.identity) is not self  # a new terminal has its number
        return self.is_terminal and (replaced or not os.path.exists(f"/dev/pts/{self.identity[1]}"))


# Each lives as long as a file object over it, or a child that may still use it.
known: Final[weakref.WeakValueDictionary[Identity, Endpoint]] = weakref.WeakValueDictionary()


def forget_all() -> None:
    for endpoint in list(known.values()):
        endpoint.writer = endpoint.reader = None
    known.clear()


os.register_at_fork(after_in_child=forget_all)


def identify(fd: int, *, of_child: bool = False) -> Identity | None:
    """`of_child`: it is the end that a child gets, which of a terminal is the slave."""
    try:
        status = posix.fstat(fd)
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            return status.st_dev, status.st_ino
        if not stat.S_ISCHR(status.st_mode):
            return None
        if of_child and os.major(status.st_rdev) == _SLAVE_MAJOR:
            return _TERMINAL, os.minor(status.st_rdev)
        if not of_child and status.st_rdev == _MASTER_DEVICE:
            return _TERMINAL, int.from_bytes(fcntl.ioctl(fd, _TIOCGPTN, bytes(4)), sys.byteorder)
    except (OSError, TypeError, OverflowError) as error:
        if fd != -1:
            raise_if_the_programs(error)
    return None


def find(fd: int) -> Endpoint | None:
    identity = identify(fd)
    return identity and known.get(identity)


def at(fd: int, *, of_child: bool = False) -> Endpoint | None:
    """None for what is neither a pipe, a socket nor a terminal."""
    identity = identify(fd, of_child=of_child)
    return identity and known.setdefault(identity, Endpoint(identity))


def new_terminal(master: int) -> Endpoint | None:
    """It may have the number of one that has been closed."""
    if (identity := identify(master)) is not None:
        known.pop(identity, None)
    return at(master)


def tap(file: Any) -> Endpoint | None:
    """Sees what a file object reads and writes, at its lowest layer. It stays the same object."""
    raw = getattr(file, "buffer", file)
    raw = getattr(raw, "raw", raw)
    if type(raw) is not io.FileIO or raw.closed or (endpoint := at(raw.fileno())) is None:
        return None
    file_tap = _FileTap(raw, endpoint)
    names = ["read", "readall", "readinto"] * raw.readable() + ["write"] * raw.writable()
    for name in names:
        vars(raw).setdefault(name, getattr(file_tap, name))
    return endpoint


class _FileTap:
    def __init__(self, raw: io.FileIO, endpoint: Endpoint) -> None:
        # In a cycle, a file that the program drops would stay open, and its child see no EOF.
        self._raw: Any = weakref.ref(raw)
        self._fd = raw.fileno()
        self._endpoint = endpoint

    def _file(self) -> io.FileIO:
        raw: io.FileIO | None = self._raw()
        if raw is None:
            raise ValueError("I/O operation on closed file")
        return raw

    def readinto(self, buffer: Any, /) -> int | None:
        size = _read_into(self._raw() or self._file(), buffer)
        if size:
            if type(buffer) is memoryview and buffer.ndim == buffer.itemsize == 1:
                data = (buffer if size == len(buffer) else buffer[:size]).tobytes()
            else:  # A view with a name would live on in a traceback, and lock the buffer.
                data = memoryview(buffer).cast("B")[:size].tobytes()
            # `Backlog.accepts`, written out: iterating a file comes here for each 4 KiB.
            backlog = self._endpoint.backlog
            if monotonic() < backlog.closes_at and size < backlog.room:
                backlog.room -= size
                backlog.pieces.append(data)
            else:
                self._endpoint.was_read(data)
        elif size == 0 and memoryview(buffer).nbytes:
            self._endpoint.was_read(b"")
        return size

    def read(self, size: Any = -1, /) -> bytes | None:
        if size is None or (isinstance(size, int) and size < 0):
            return self.readall()
        data = io.FileIO.read(self._file(), size)
        if data is not None and size:
            self._endpoint.was_read(data)
        return data

    def readall(self) -> bytes | None:
        """In pieces, or nothing would be seen of a child that hangs."""
        everything = io.BytesIO()
        while data := self._read_when_ready():
            everything.write(data)
        return everything.getvalue() or data

    def _read_when_ready(self) -> bytes | None:
        writer = self._endpoint.writer
        while writer is not None and (seconds := writer.time_unwatched()) is not None:
            if waiting.wait_ready({self._file().fileno(): select.POLLIN}, seconds):
                break
        return self.read(_PIPE_CAPACITY)

    def write(self, data: Any, /) -> int | None:
        self._endpoint.will_be_written()
        if (raw := self._raw()) is not None:
            return type(raw).write(raw, data)  # type: ignore[no-any-return]
        # The collector has cleared weak references, and now flushes the buffer above the file.
        with contextlib.suppress(BlockingIOError):
            return posix.write(self._fd, data)
        return None
