"""Descriptors that we hold inside someone else's process."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat
from collections.abc import Iterator

from otel_sandbox._protocol import PIPE_MODE, pipe_id


class Descriptor:
    """Owns one descriptor, which is never 0, 1 or 2 and is not inherited.

    A program may close every descriptor that it does not know, and then reuse the numbers. So a
    number is closed only while it still names what we opened.
    """

    def __init__(self, fd: int) -> None:
        self.fd = above_stdio(fd)
        self.id = pipe_id(self.fd)

    @classmethod
    def copy_of(cls, fd: int) -> Descriptor:
        return cls(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3))

    @property
    def intact(self) -> bool:
        return self.fd >= 0 and pipe_id(self.fd) == self.id

    def close(self) -> None:
        if self.intact:
            os.close(self.fd)
        self.fd = -1


def above_stdio(fd: int) -> int:
    """Moves a new descriptor away from a closed fd 0, 1 or 2, which must stay closed."""
    if fd > 2:
        return fd
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(fd)


@contextlib.contextmanager
def stdio_plugged() -> Iterator[None]:
    """For code that keeps a descriptor where we cannot move it, as `mmap` does."""
    plugs: list[int] = []
    try:
        while None in map(pipe_id, (0, 1, 2)):
            plugs.append(os.open(os.devnull, os.O_RDONLY))
        yield
    finally:
        for plug in plugs:
            os.close(plug)


def open_pipe() -> tuple[int, int]:
    """The read end and the write end of a new pipe to the relay."""
    read_end, write_end = os.pipe()
    with contextlib.suppress(OSError):  # Not every system lets a pipe have a mode.
        os.fchmod(write_end, PIPE_MODE)
    # gVisor does not, so there is a second mark, which every copy of the descriptor shares. It has
    # no effect: SIGIO is also the signal that O_ASYNC sends when none has been set.
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(write_end, fcntl.F_SETSIG, signal.SIGIO)
    return read_end, write_end


def is_relay_pipe(fd: int) -> bool:
    """Whether `open_pipe` made it, in this process or in an ancestor."""
    mode = os.fstat(fd).st_mode
    if not stat.S_ISFIFO(mode):
        return False
    if stat.S_IMODE(mode) == PIPE_MODE:
        return True
    with contextlib.suppress(AttributeError, OSError):
        return fcntl.fcntl(fd, fcntl.F_GETSIG) == signal.SIGIO
    return False


def is_standard_stream(fd: int) -> bool:
    """False if it is closed, or was closed and its number now belongs to a file of the program."""
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False
