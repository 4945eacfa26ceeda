"""The worker's ends of a tool's pipes: opening them, and what becomes of them afterwards."""

from __future__ import annotations

import _thread
import contextlib
import io
import os
import select
import weakref
from collections.abc import Callable
from typing import Final

from otel_sandbox import _clock
from otel_sandbox._worker import green_threads
from otel_sandbox._worker.streams.descriptor import above_stdio
from otel_sandbox._worker.tools.supervision import READ_SIZE

# A fork that kept one of these open would keep another tool from seeing the end of its input.
_worker_ends: Final[weakref.WeakSet[io.FileIO]] = weakref.WeakSet()
# Held while a tool starts. A fork in the middle of another thread's start would inherit that
# child's ends, and among them the pipe whose closing `subprocess` waits for.
starting = _thread.RLock()


def _after_fork() -> None:
    global starting
    starting = _thread.RLock()
    for end in list(_worker_ends):
        close(end)


os.register_at_fork(after_in_child=_after_fork)


def worker_end(fd: int, mode: str) -> io.FileIO:
    end = io.FileIO(above_stdio(fd), mode)
    _worker_ends.add(end)
    return end


def from_child() -> tuple[io.FileIO, io.FileIO]:
    """The worker's end and the child's."""
    read_end, write_end = os.pipe()
    # Lets a child that changes its user open /dev/stderr. A relay's pipes have another mode.
    with contextlib.suppress(OSError):
        os.fchmod(write_end, 0o602)
    return worker_end(read_end, "r"), io.FileIO(above_stdio(write_end), "w")


def to_child() -> tuple[io.FileIO, io.FileIO]:
    """The worker's end and the child's."""
    read_end, write_end = os.pipe()
    return worker_end(write_end, "w"), io.FileIO(above_stdio(read_end), "r")


def close(end: io.FileIO) -> None:
    with contextlib.suppress(OSError):
        end.close()


def pass_on(fd: int, data: bytes, seconds: float) -> None:
    """Writes what `fd` takes within the time. A stalled log must not keep a timeout from firing."""
    deadline = _clock.monotonic() + seconds
    poller = green_threads.poll()
    poller.register(fd, select.POLLOUT)
    rest = memoryview(data)
    with contextlib.suppress(OSError):
        while rest and poller.poll(max(deadline - _clock.monotonic(), 0) * 1000):
            rest = rest[os.write(fd, rest[: select.PIPE_BUF]) :]


def drain_in_background(pipe: io.FileIO, receive: Callable[[bytes], None]) -> None:
    """Reads for as long as a background process writes, lest it get SIGPIPE. `b""` ends it."""

    def drain() -> None:
        with contextlib.suppress(OSError, ValueError), pipe:
            os.set_blocking(pipe.fileno(), True)
            while data := pipe.read(READ_SIZE):
                receive(data)
        receive(b"")

    try:
        green_threads.unpatched("_thread", "start_new_thread")(drain, ())
    except RuntimeError:
        close(pipe)
