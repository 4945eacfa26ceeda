"""The container log: the workload's bytes, unchanged, to where they went before."""

from __future__ import annotations

import errno
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Final

from otel_sandbox._settings import MIB

# With this much queued, we stop reading the stream and its writers wait, as they would without us.
_FULL: Final = 1 * MIB
# Up to here we still read when a tail or an exit report needs what the pipes hold.
_BRIMFUL: Final = 4 * MIB
# With `drop`, a log that is merely slower than a burst should lose nothing.
_DROP_ABOVE: Final = 8 * MIB
_WRITE_SIZE: Final = 64 * 1024


class ContainerLog:
    """One destination, with a bounded queue and a thread that may block on it.

    A thread, because O_NONBLOCK would also change the descriptor for whoever shares it.
    """

    def __init__(self, fd: int, mode: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called, from the thread, when the log has room again or has failed."""
        self.broken = False
        self.error = 0  # the errno of the last write, if that failed
        self.lost = 0  # the errno with which it last refused bytes of the workload's
        self.offered = 0  # a position in the queue: the end of the workload's last bytes
        self.taken = 0  # the end of the last write that succeeded
        self._fd = fd
        self._mode = mode
        self._on_change = on_change
        self._changed = threading.Condition()
        self._chunks: deque[bytes] = deque()
        self._writing = b""
        self._queued = 0  # bytes ever queued
        self._settled = 0  # of those, written or given up
        self._written_off = 0
        self._mid_line = False
        self._skipped_lines = self._skipped_bytes = 0
        self._has_thread = False
        self._without_thread = threading.Lock()
        self._start_or_write()

    def _start_or_write(self) -> None:
        """While the sandbox is at its limit of threads, the caller writes, and may block."""
        with self._without_thread:
            if self._has_thread:
                return
            try:
                threading.Thread(target=self._run, name="passthrough", daemon=True).start()
                self._has_thread = True
            except RuntimeError:
                while self._chunks and not self.broken:
                    self._write_batch(self._next_batch())

    @property
    def full(self) -> bool:
        return self._holds_back(_FULL)

    @property
    def brimful(self) -> bool:
        return self._holds_back(_BRIMFUL)

    def _holds_back(self, limit: int) -> bool:
        return self._queued - self._settled >= limit and self._mode == "block"

    @property
    def empty(self) -> bool:
        return self._queued == self._settled

    def write(self, data: bytes) -> None:
        if self._mode == "off" or not data:
            return
        with self._changed:
            if self.broken:
                self.offered, self.lost = self.taken + 1, self.error
            elif self._mode == "drop" and self._queued - self._settled >= _DROP_ABOVE:
                self._skip(data)
            else:
                self._queue(data)
                self.offered = self._queued
        if not self._has_thread:
            self._start_or_write()

    def warn(self, message: str) -> None:
        """A whole line of our own. Any thread may call this."""
        line = f"otel-sandbox: {' '.join(message.splitlines())}\n".encode(errors="backslashreplace")
        with self._changed:
            if not self.broken:
                self._queue(b"\n" + line if self._mid_line else line)
        self._start_or_write()

    def _queue(self, data: bytes) -> None:
        self._chunks.extend(data[at : at + _WRITE_SIZE] for at in range(0, len(data), _WRITE_SIZE))
        self._queued += len(data)
        self._mid_line = data[-1] != ord("\n")
        self._changed.notify_all()

    def _skip(self, data: bytes) -> None:
        self._skipped_lines += data.count(b"\n")
        self._skipped_bytes += len(data)

    def take_skipped(self) -> tuple[int, int]:
        """The lines and bytes that did not reach the log since this was last called."""
        with self._changed:
            counts = self._skipped_lines, self._skipped_bytes
            self._skipped_lines = self._skipped_bytes = 0
        return counts

    def drain(self, deadline: float) -> bool:
        """Blocks until all that is queued now has been written."""
        with self._changed:
            target = self._queued
            timeout = min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
            self._changed.wait_for(lambda: self._settled >= target, timeout)
            return self._settled >= target

    def write_off(self) -> None:
        """Counts what is queued as skipped, since we may not live to write it. We still try."""
        with self._changed:
            if self.offered > max(self._settled, self._written_off):
                queued = b"".join((self._writing, *self._chunks))
                self._skip(queued[max(self._written_off - self._settled, 0) :])
                self._written_off = self._queued
                if self._mode == "block":
                    self.lost = errno.ETIMEDOUT

    def let_go(self) -> None:
        """Writes no more, so that the descriptor can be closed."""
        with self._changed:
            self.broken = True
            self._changed.notify_all()

    def _run(self) -> None:
        while data := self._next_batch():
            self._write_batch(data)

    def _write_batch(self, data: bytes) -> None:
        rest, error = self._write_all(data)
        with self._changed:
            before = self.full, self.error
            if error and self.offered > self._settled:  # or else it was a message of our own
                self.lost = error
            self._settled += len(data)
            self.error = error
            if error == errno.EPIPE:
                self.broken = True
                self._chunks.clear()
                self._settled = self._queued
            elif not error:
                self.taken = self._settled
            elif self._settled > self._written_off:
                self._skip(rest)
            self._writing = b""
            self._changed.notify_all()
        if before != (self.full, error):
            self._on_change()

    def _next_batch(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._chunks or self.broken)
            batch, size = [], 0
            while self._chunks and size + len(self._chunks[0]) <= _WRITE_SIZE and not self.broken:
                batch.append(self._chunks.popleft())
                size += len(batch[-1])
            self._writing = b"".join(batch)
            return self._writing

    def _write_all(self, data: bytes) -> tuple[bytes, int]:
        """What could not be written, and the errno."""
        rest = memoryview(data)
        while rest and not self.broken:
            try:
                rest = rest[os.write(self._fd, rest) :]
            except BlockingIOError:
                poller = select.poll()
                poller.register(self._fd, select.POLLOUT)
                poller.poll()
            except ConnectionError:
                return bytes(rest), errno.EPIPE
            except OSError as error:  # A full disk may have room again for the next batch.
                return bytes(rest), error.errno or errno.EIO
        return b"", 0
