"""Reading /proc, where any file may be missing, or gone by the time that it is read."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Final, NamedTuple

from otel_sandbox import _clock

_PF_EXITING: Final = 0x4  # among a task's flags, from linux/sched.h
_TICKS: Final = os.sysconf("SC_CLK_TCK")
_PAGE: Final = os.sysconf("SC_PAGE_SIZE")


class Stat(NamedTuple):
    pid: int
    name: str
    state: str  # the letter that `ps` shows
    parent: int
    group: int
    session: int
    started: int  # in ticks since boot. With the pid, it tells one process from any other
    cpu_time: float  # with that of the children that it has reaped
    memory: int  # resident bytes
    ending: bool
    ended: bool
    status: int | None


def read(path: str, most: int = 4096) -> bytes:
    """Empty if it cannot be read. Without file objects, since every spawn passes here."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, most)
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno is None:
            raise  # a signal handler's TimeoutError
        return b""


def read_again(fd: int, opened: os.stat_result, most: int = 4096) -> bytes:
    """As `read`, of a file that is kept open. Empty if it is gone, or `fd` is now another file."""
    try:
        status = os.fstat(fd)
        return (
            os.pread(fd, most, 0) if status.st_nlink and os.path.samestat(status, opened) else b""
        )
    except OSError as error:
        if error.errno is None:
            raise  # a signal handler's TimeoutError
        return b""


def lines(path: str) -> Iterator[str]:
    try:
        with open(path, "rb") as file:
            yield from (os.fsdecode(line.rstrip(b"\n")) for line in file)
    except OSError:
        return


def link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def numbers_in(folder: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    except OSError:
        return []


def is_ours() -> bool:
    """False without /proc, or with another PID namespace's, whose numbers mean other processes."""
    return link("/proc/self") == str(os.getpid())


def is_unprepared_for(pid: int, number: int) -> bool:
    """Whether it is known not to catch, block or ignore this signal."""
    lines = read(f"/proc/{pid}/status").splitlines() if is_ours() else []
    masks = [
        line.split()[1] for line in lines if line.startswith((b"SigCgt", b"SigBlk", b"SigIgn"))
    ]
    return bool(masks) and not any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def ticks_at(time_ns: int) -> int:
    """A moment by the wall clock, as `Stat.started` counts."""
    ago = (_clock.time_ns() - time_ns) / 1e9
    return int((_clock.clock_gettime(time.CLOCK_BOOTTIME) - ago) * _TICKS)


def stat(pid: int, thread: int | None = None) -> Stat | None:
    text = read(f"/proc/{pid}/stat" if thread is None else f"/proc/{pid}/task/{thread}/stat")
    # Numbered as in proc(5). The second field is the name, which may hold spaces and brackets.
    name, _, rest = text.partition(b"(")[2].rpartition(b")")
    field = [b"", b"", b"", *rest.split()]
    if len(field) <= 24:
        return None
    # A main thread that has ended shows as a zombie while the other threads still run.
    ended = field[3] in (b"Z", b"X") and int(field[20]) <= 1
    # A reader without the right to trace the process sees 0 as its status, and also 0 as its
    # wait channel, which otherwise reads 1 for a zombie.
    status = int(field[52]) if len(field) > 52 else None
    return Stat(
        pid=pid,
        name=os.fsdecode(name),
        state=field[3].decode(),
        parent=int(field[4]),
        group=int(field[5]),
        session=int(field[6]),
        started=int(field[22]),
        cpu_time=sum(map(int, field[14:18])) / _TICKS,
        memory=int(field[24]) * _PAGE,
        ending=ended or bool(int(field[9]) & _PF_EXITING),
        ended=ended,
        status=None if status == 0 and field[35] == b"0" else status,
    )
