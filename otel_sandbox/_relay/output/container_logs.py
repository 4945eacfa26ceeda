"""The container log: the workload's bytes, unchanged, to where they went before.

A log is named for its stream, and our own messages go to `stderr`. Where an attached worker had
pointed a stream elsewhere, that place is a log too, named `<stream>.<worker>`.
"""

from __future__ import annotations

import errno
import functools
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Final

from otel_sandbox._protocol import pipe_id
from otel_sandbox._relay.loop import Flow, Loop
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._relay.store import Store
from otel_sandbox._schema import CONTAINER_LOG, NO_SPAN, STREAMS, Attributes, gap_event
from otel_sandbox._settings import MIB

# With this much queued, we stop reading the stream and its writers wait, as they would without us.
_FULL: Final = 1 * MIB
# Up to here we still read when a tail or an exit report needs what the pipes hold.
_BRIMFUL: Final = 4 * MIB
# With `drop`, a log that is merely slower than a burst should lose nothing.
_DROP_ABOVE: Final = 8 * MIB
_WRITE_SIZE: Final = 64 * 1024
_BURST: Final = 10
_SECONDS_A_MESSAGE: Final = 30.0
_TURN_OF_A_LOG: Final = 0.1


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


class Logs:
    """All of the relay's container logs, by name."""

    def __init__(self, store: Store, loop: Loop, mode: str, on_change: Callable[[], None]) -> None:
        self._store = store
        self._loop = loop
        self._mode, self._on_change = mode, on_change
        self._by_name: dict[str, ContainerLog] = {}
        self._quiet_until = 0.0
        self.has_redirections = False  # whether there ever was one
        self.open(name.removeprefix("log.") for name in store.entries if name.startswith("log."))

    def open(self, names: Iterable[str]) -> None:
        """Their descriptors are in the store."""
        by_file: dict[object, ContainerLog] = {}
        for name in names:
            fd = self._store.entries[f"log.{name}"].fd
            # Two threads writing to one terminal or pipe would cut into each other's lines.
            if (file := pipe_id(fd)) not in by_file:
                by_file[file] = ContainerLog(
                    fd, self._mode, lambda: self._loop.from_thread(self._on_change)
                )
            self._by_name[name] = by_file[file]
            self.has_redirections |= name not in STREAMS

    def of(self, name: str | None) -> ContainerLog | None:
        return self._by_name.get(name) if name else None

    def each(self) -> dict[ContainerLog, list[str]]:
        names: dict[ContainerLog, list[str]] = {}
        for name, log in list(self._by_name.items()):
            names.setdefault(log, []).append(name)
        return names

    def redirections(self, worker: str = "") -> set[ContainerLog]:
        """The logs of one attached worker, or of all."""
        own = {self.of(stream) for stream in STREAMS}
        named = self._by_name.items()
        return {log for name, log in named if log not in own and name.endswith(worker)}

    @property
    def any_full(self) -> bool:
        return any(log.full for log in self._by_name.values())

    def warn(self, message: str, *, always: bool = False) -> None:
        """Any thread may call this. After a burst, messages are let through slowly."""
        now = time.monotonic()
        quiet_until = max(self._quiet_until, now) + _SECONDS_A_MESSAGE
        log = self._by_name.get("stderr")
        if log and (always or quiet_until <= now + _BURST * _SECONDS_A_MESSAGE):
            self._quiet_until = quiet_until
            log.warn(message)

    def drained(self, deadline: float) -> bool:
        """Blocks. A list, so that the second log gets its time even if the first is stalled."""
        return all([log.drain(deadline) for log in self.each()])  # noqa: C419

    def drain(self, deadline: float, logs: Iterable[ContainerLog] | None = None) -> Flow:
        """The deadline ends only the wait. What is left stays queued."""
        for log in self.each() if logs is None else logs:
            if not log.empty:
                yield self._loop.in_thread(functools.partial(log.drain, deadline))

    def write_off(self, *, relay_may_end: bool = False) -> None:
        """Counts what is queued as lost, unless `outlast_readers` will see it written."""
        if relay_may_end or self._mode != "block":
            for log in self.each():
                log.write_off()

    def let_go_of_empty(self) -> None:
        for log in self.each():
            if log.empty:
                self.let_go(log)

    def outlast_readers(self) -> None:
        """Blocks for as long as a reader pauses, as the workload's own writes would have."""
        while self._mode == "block" and self._by_name:
            self.drained(time.monotonic() + _TURN_OF_A_LOG)
            self.let_go_of_empty()

    def let_go(self, log: ContainerLog) -> None:
        """Closes the log, so that its reader gets end of file."""
        log.let_go()
        for name in self.each().get(log, ()):
            del self._by_name[name]
            self._store.close(f"log.{name}")

    def report_skipped(self, recorder: Recorder, resource: Attributes) -> None:
        """What did not reach the container log is in the journal all the same, and is counted."""
        for log, names in self.each().items():
            streams = [s for s in STREAMS if any(name.startswith(s) for name in names)]
            lines, size = log.take_skipped()
            if size:
                stream = streams[0] if len(streams) == 1 else None
                now = time.time_ns()
                gap = gap_event(resource, NO_SPAN, now, CONTAINER_LOG, lines, size, stream)
                body = f"The container log did not take {lines} lines ({size} bytes)"
                recorder.append(gap._replace(body=f"{body}; they were recorded."))
                self.warn(f"{body.lower()} of {' and '.join(streams)}")
