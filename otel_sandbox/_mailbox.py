"""The memory that a worker shares with its relay.

A socket would fill while the relay boots or is stopped, and a queue inside the worker would die
with it. A frame in this ring is safe once it is put, and putting it takes no system call.
"""

from __future__ import annotations

import functools
import mmap
import operator
import os
import struct
import sys
from array import array
from collections.abc import Callable, Iterator
from fcntl import ioctl
from termios import FIONREAD
from typing import Any, Final
from zlib import crc32

from otel_sandbox._protocol import Hello, decode, encode
from otel_sandbox._schema import STREAMS, Stream

# Cells of 64 bits. The worker moves the first four, clears ASLEEP and READY, and sets the first
# PIPE_CREDIT. The relay writes the rest.
HEAD: Final = 0
PIPES_SENT: Final = 1
# How often the worker went on before the relay had handled a `Reassigned` for that stream.
UNCONFIRMED: Final[dict[Stream, int]] = {"stdout": 2, "stderr": 3}
TAIL: Final = 8  # a cache line apart
ASLEEP: Final = 16  # the relay wants a wake-up for the next frame
READY: Final = 17
PIPE_CREDIT: Final = 18  # how many pipes the worker may have sent in all
OUT_OF_FDS: Final = 22  # more credit will not come by waiting
RELAYS: Final = 21  # how many relays have served this mailbox
STALLED: Final[dict[Stream, int]] = {"stdout": 19, "stderr": 20}
# The relay has closed the stream's pipe, so that its writers get EPIPE.
SHUT: Final[dict[Stream, int]] = {"stdout": 23, "stderr": 24}
# The errno with which the container log has refused the stream's bytes, or 0.
LOG_ERROR: Final[dict[Stream, int]] = {"stdout": 25, "stderr": 26}
# Rises before and after the relay adds a child's secret to the hello, so it is odd meanwhile.
CHILD_SECRETS: Final = 30
_CELLS_SIZE: Final = 256

_METERS_AT: Final = 256
_METER_SIZE: Final = 64
_SWITCH_AT: Final = 512
_HELLO_AT: Final = 1024
_HEADER_SIZE: Final = 256 * 1024  # all that comes before the ring
# About 8,000 tool calls. Pages take memory only once they are used.
RING_SIZE: Final = 4 * 1024 * 1024
LARGEST_FRAME: Final = RING_SIZE // 4
_MFD_CLOEXEC: Final = 1
# RLIMIT_FSIZE may call for a smaller mailbox. A large frame then goes in fragments.
SMALLEST_FILE: Final = 64 * 1024

_SIZE: Final = struct.Struct("<I")
_FRAME: Final = struct.Struct("<II")  # size, checksum
_FRAME_SIZE: Final = _FRAME.size
_WRAP: Final = 0xFFFFFFFF
# A fragment's flags, in the high bits of its size.
_NOT_FIRST: Final = 1 << 29
_NOT_LAST: Final = 1 << 30
_ONE_INT: Final = array("i", [0])


def unread(fd: int) -> int:
    """How many bytes wait in a pipe."""
    count = _ONE_INT[:]  # With bytes in place of a mutable buffer, the call takes twice as long.
    ioctl(fd, FIONREAD, count)
    return count[0]


class Meter:
    """Counts the bytes that have ever entered a pipe, without a lock that could stop the worker.

    The count is what the relay has read plus what the pipe holds. A counter that the relay raised
    after each read would be wrong in between, and for long if the relay were stopped there. So the
    relay announces each read, and has the kernel put the read's first bytes into this memory, over
    a pattern that no text contains. The kernel does that under the pipe's lock, so the pattern is
    gone exactly when the bytes have left the pipe.
    """

    _SLOT: Final = struct.Struct("<QI4s")  # position, size of the announced read, its first bytes
    _UNTOUCHED: Final = b"\xf9\xfb\xfa\xf8"

    def __init__(self, memory: mmap.mmap, start: int) -> None:
        self._memory = memory
        # One byte says which of two slots is current, so a half-written slot is never seen.
        self._start = start
        self._state = slice(start, start + 8 + 2 * self._SLOT.size)
        self._last = (b"", 0)  # a state, and the count that it stands for

    def written(self, fd: int) -> int:
        memory, waiting = self._memory, _ONE_INT[:]
        while True:
            state = memory[self._state]
            ioctl(fd, FIONREAD, waiting)
            if state == memory[self._state]:
                known, consumed = self._last
                if state != known:
                    self._last = _, consumed = state, self._consumed(state)
                return consumed + waiting[0]

    def consumed(self) -> int:
        return self._consumed(self._memory[self._state])

    def _consumed(self, state: bytes) -> int:
        position, size, first = self._SLOT.unpack_from(state, 8 + (state[0] & 1) * self._SLOT.size)
        return int(position if first == self._UNTOUCHED else position + size)

    def read(self, fd: int, position: int, most: int = sys.maxsize) -> bytes:
        """Like `os.read`, when `position` bytes have been read before."""
        size = min(unread(fd), most) or 1
        first_at = self._announce(position, size)
        rest = bytearray(max(size - 4, 0))
        with memoryview(self._memory)[first_at : first_at + min(size, 4)] as first:
            got = os.readv(fd, [first, rest])
            data = first.tobytes() + rest
        if got < size or self._UNTOUCHED.startswith(data[:4]):
            self._announce(position + got, 0)
        return data if got == size else data[:got]

    def _announce(self, position: int, size: int) -> int:
        turn = (self._memory[self._start] + 1) % 256
        slot_at = self._start + 8 + (turn & 1) * self._SLOT.size
        self._SLOT.pack_into(self._memory, slot_at, position, size, self._UNTOUCHED)
        self._memory[self._start] = turn
        return slot_at + self._SLOT.size - 4


class Mailbox:
    """A ring of frames with one writer and one reader, a few cells, and a meter for each stream."""

    def __init__(self, fd: int) -> None:
        size = os.fstat(fd).st_size
        self._memory = mmap.mmap(fd, size)
        self._ring_at = min(_HEADER_SIZE, size // 32 * 8)
        self._ring_size = (size - self._ring_at) // 8 * 8
        self.largest_put = self._ring_size // 4
        self._fragments: list[bytes] = []
        self.cells = memoryview(self._memory)[:_CELLS_SIZE].cast("Q")
        self._room_until = 0
        self.meters = {
            stream: Meter(self._memory, _METERS_AT + index * _METER_SIZE)
            for index, stream in enumerate(STREAMS)
        }
        state = slice(_METERS_AT, _METERS_AT + len(STREAMS) * _METER_SIZE)
        # Gives bytes that change whenever the relay reads from one of the worker's pipes.
        self.meters_state: Callable[[], Any] = functools.partial(
            operator.getitem, self._memory, state
        )

    @staticmethod
    def create_file(largest: int | None = None) -> int:
        size = min(_HEADER_SIZE + RING_SIZE, largest or sys.maxsize)
        try:
            fd = _memfd_create("otel-sandbox")
        except (AttributeError, ImportError, OSError):
            import tempfile

            with tempfile.TemporaryFile() as file:
                # Writing to a hole in a mapped file is SIGBUS once the disk is full.
                file.write(bytes(size))
                fd = os.dup(file.fileno())
        os.ftruncate(fd, size)
        return fd

    def close(self) -> None:
        self.cells.release()
        self._memory.close()

    def split(self, payload: bytes) -> Iterator[tuple[bytes, int]]:
        """Fragments of a frame over `largest_put`, each with its flags for `put`."""
        for start in range(0, len(payload), self.largest_put):
            end = start + self.largest_put
            yield payload[start:end], _NOT_FIRST * (start > 0) | _NOT_LAST * (end < len(payload))

    def put(self, payload: bytes, reserve: int = 0, flags: int = 0) -> bool:
        """False, with nothing put, if fewer than `reserve` bytes would stay free."""
        cells, length, ring_size = self.cells, len(payload), self._ring_size
        start = head = cells[HEAD]
        size, at = _FRAME_SIZE + (length + 7 & ~7), head % ring_size
        if at + size > ring_size:
            start += ring_size - at
        if start + size + reserve > self._room_until:
            # TAIL is cached, since reading a cell that another core keeps writing is slow.
            self._room_until = cells[TAIL] + ring_size
            if start + size + reserve > self._room_until:
                return False
        if start != head:
            _FRAME.pack_into(self._memory, self._ring_at + at, _WRAP, head & _WRAP)
            at = 0
        at += self._ring_at
        frame = _FRAME.pack(length | flags, crc32(payload, start & _WRAP)) + payload
        self._memory[at : at + _FRAME_SIZE + length] = frame
        cells[HEAD] = start + size
        return True

    def take(self) -> Iterator[bytes]:
        """The frames that were put before this call."""
        head, tail, ring_size = self.cells[HEAD], self.cells[TAIL], self._ring_size
        while tail < head:
            at = self._ring_at + tail % ring_size
            size, checksum = _FRAME.unpack_from(self._memory, at)
            if size == _WRAP and checksum == tail & _WRAP:
                self.cells[TAIL] = tail = tail + ring_size - tail % ring_size
                continue
            flags = size & (_NOT_FIRST | _NOT_LAST)
            size -= flags
            payload = self._memory[at + _FRAME_SIZE : at + _FRAME_SIZE + size]
            # A weakly ordered CPU may show the new head before the frame. It is read next time.
            if not size or crc32(payload, tail & _WRAP) != checksum:
                return
            self.cells[TAIL] = tail = tail + _FRAME_SIZE + (size + 7 & ~7)
            if not flags or (payload := self._join(payload, flags)):
                yield payload

    def _join(self, fragment: bytes, flags: int) -> bytes:
        """The frame, once it is whole. One that lacks its first or its last fragment is dropped."""
        if not flags & _NOT_FIRST:
            self._fragments = [fragment]
        elif self._fragments:
            self._fragments.append(fragment)
        if flags & _NOT_LAST:
            return b""
        fragments, self._fragments = self._fragments, []
        return b"".join(fragments)

    @property
    def has_frames(self) -> bool:
        return self.cells[HEAD] != self.cells[TAIL]

    @property
    def backlog(self) -> int:
        """In bytes."""
        return self.cells[HEAD] - self.cells[TAIL]

    @property
    def hello(self) -> Hello:
        return Hello._make(self._load(_HELLO_AT))

    @hello.setter
    def hello(self, hello: Hello) -> None:
        self._store(_HELLO_AT, self._ring_at, tuple(hello))

    @property
    def last_switch(self) -> Any:
        """The last change of owner, saved for a restarted relay, or None."""
        return self._load(_SWITCH_AT)

    @last_switch.setter
    def last_switch(self, value: Any) -> None:
        self._store(_SWITCH_AT, _HELLO_AT, value)

    def _load(self, start: int) -> Any:
        (size,) = _SIZE.unpack_from(self._memory, start)
        start += _SIZE.size
        return decode(self._memory[start : start + size]) if size else None

    def _store(self, start: int, end: int, value: Any) -> None:
        payload = encode(value)
        data = _SIZE.pack(len(payload)) + payload
        if len(data) > end - start:
            raise ValueError(f"{len(data)} bytes do not fit the mailbox")
        self._memory[start : start + len(data)] = data


def _memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    # A Python that was built for old systems, as conda's is, lacks what this libc may have.
    import ctypes

    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), "cannot create a file in memory")
    return fd
