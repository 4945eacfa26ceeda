"""Looking at a process without reaping it: its state, its pid namespace, and how it has ended.

Any file in /proc may be missing, or gone by the time that it is read.
"""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Final, NamedTuple
from zlib import crc32

from otel_sandbox import _clock
from otel_sandbox._diagnosis.exit_report import SHELLS

_LONG_FILE: Final = 64 * 1024
_PF_EXITING: Final = 0x4  # among a task's flags, from linux/sched.h
_TICKS: Final = os.sysconf("SC_CLK_TCK")
_PAGE: Final = os.sysconf("SC_PAGE_SIZE")

# From linux/pidfd.h. The first version of `struct pidfd_info` begins with a mask of the fields
# that are wanted or given, and ends with the wait status.
_PIDFD_GET_INFO: Final = 0xC040FF0B
_PIDFD_INFO_SIZE: Final = 64
_PIDFD_INFO_EXIT: Final = 1 << 3
_SYS_PIDFD_OPEN: Final = 434

_FIRST_NAMESPACE: Final = 0xE000_0000  # Linux numbers them from a little above this.
# Each of these runs one command, and ends when that does.
_WRAPPERS: Final = frozenset(
    {"tini", "tini-static", "docker-init", "dumb-init", "catatonit", "podman-init"}
    | {"timeout", "time", "su", "sudo", "runuser", "uv", "xvfb-run"}
)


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


def read_again(fd: int) -> bytes:
    """As `read`, of a file that is kept open."""
    try:
        return os.pread(fd, 4096, 0)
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
    masks = status_fields(pid, "SigCgt", "SigBlk", "SigIgn") if is_ours() else []
    return bool(masks) and not any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def status_fields(pid: int | str, *names: str) -> list[str]:
    """The first word of each of those lines of its `status` file."""
    text = os.fsdecode(read(f"/proc/{pid}/status", _LONG_FILE))
    return re.findall(rf"\n(?:{'|'.join(names)}):\s*(\S+)", text)


def arguments(pid: int) -> list[str]:
    return os.fsdecode(read(f"/proc/{pid}/cmdline", _LONG_FILE)).split("\0")[:-1]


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


def open_pidfd(pid: int) -> int | None:
    """A descriptor that becomes readable when the process ends, where the system has them."""
    try:
        if hasattr(os, "pidfd_open") or sys.platform != "linux":
            return os.pidfd_open(pid)
        # A Python that was built for old systems, as conda's is, lacks what this kernel may have.
        import ctypes

        pidfd: int = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, pid, 0)
    except (AttributeError, ImportError, OSError):
        return None
    return pidfd if pidfd >= 0 else None


def has_ended(pid: int) -> bool:
    """Whether the process is gone or a zombie. Without /proc, a stranger's zombie looks alive."""
    if (found := stat(pid)) is not None:
        return found.ended
    try:
        if status_of_child(pid) is not None:
            return True
    except ChildProcessError:
        pass
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def is_ending(pid: int) -> bool:
    """Whether it is too late for a signal to be what ends the process."""
    found = stat(pid)
    return has_ended(pid) if found is None else found.ending


def status_of_child(pid: int) -> int | None:
    """The wait status of our own child, which stays there for its owner to collect.

    None while it runs, or where there is no `waitid`. Raises ChildProcessError once it is reaped.
    """
    if not hasattr(os, "waitid"):
        return None
    return wait_status(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))


def wait_status(found: os.waitid_result | None) -> int | None:
    if found is None:
        return None
    if found.si_code == os.CLD_EXITED:
        return (found.si_status & 0xFF) << 8
    if found.si_code in (os.CLD_KILLED, os.CLD_DUMPED):
        return found.si_status | (0x80 if found.si_code == os.CLD_DUMPED else 0)
    return None  # a stop of a child that the program traces


def status_of_stranger(pid: int, pidfd: int | None) -> int | None:
    """The wait status of a process that is not our child, or None when the OS does not tell."""
    # /proc knows until the process is reaped and the pidfd from then on, so this order leaves no
    # moment between them. The pidfd's answer wins: by then the pid may be another process's.
    found = stat(pid)
    if pidfd is not None and (status := _status_once_reaped(pidfd)) is not None:
        return status
    return found.status if found is not None and found.ended else None


def _status_once_reaped(pidfd: int) -> int | None:
    import fcntl  # Windows has none, and `tool_call` imports this module there too.

    info = bytearray(_PIDFD_INFO_EXIT.to_bytes(8, sys.byteorder).ljust(_PIDFD_INFO_SIZE, b"\0"))
    try:
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
    except OSError:
        return None
    if not int.from_bytes(info[:8], sys.byteorder) & _PIDFD_INFO_EXIT:
        return None
    return int.from_bytes(info[-4:], sys.byteorder)


def pid_namespace() -> str:
    """A name that is the same for all processes that see the same pids. Empty without /proc."""
    try:
        if (number := os.stat("/proc/self/ns/pid").st_ino) >= _FIRST_NAMESPACE:
            return str(number)
        # gVisor makes up a small number for each process, so there we go by what PID 1 runs.
        return f"{crc32(read('/proc/1/cmdline')):x}" if is_ours() else "nested"
    except OSError:
        return ""


def init_warning() -> str | None:
    """If PID 1 ends when this process does: the kernel then kills the relay too."""
    if os.getpid() == 1:
        subject = "this worker is PID 1, so its crash would end"
    elif wrapper := _wrapping_init():
        subject = f"PID 1 is {wrapper}, and if it ends with this worker, a crash would end"
    else:
        return None
    return (
        f"{subject} the relay too and lose the last lines; "
        "make `otel-sandbox run --` the entry point"
    )


def _wrapping_init() -> str | None:
    """The name of PID 1, if it and each ancestor on the way there end with their child."""
    if not is_ours():
        return None
    pid, argv = os.getpid(), [""]
    while pid != 1:
        found = stat(pid)
        if found is None or not _ends_with_its_child(argv := arguments(found.parent) or [""]):
            return None
        pid = found.parent
    return os.path.basename(argv[0])


def _ends_with_its_child(argv: list[str]) -> bool:
    program, words = os.path.basename(argv[0]), argv[1:]
    if program == "bwrap":  # Otherwise its PID 1 waits for every process.
        return "--die-with-parent" in words
    if program in SHELLS:  # With no script or command, it is interactive.
        return "-i" not in words and any(not word.startswith("-") for word in words)
    return program in _WRAPPERS
