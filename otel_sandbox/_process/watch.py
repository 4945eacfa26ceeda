"""Learning that a process has ended, and how, without reaping it."""

from __future__ import annotations

import os
import sys
from typing import Final, NamedTuple

# From linux/pidfd.h. The first version of `struct pidfd_info` begins with a mask of the fields
# that are wanted or given, and ends with the wait status.
_PIDFD_GET_INFO: Final = 0xC040FF0B
_PIDFD_INFO_SIZE: Final = 64
_PIDFD_INFO_EXIT: Final = 1 << 3
_PF_EXITING: Final = 0x4  # among a task's flags, from linux/sched.h


class _Stat(NamedTuple):
    session: int
    group: int
    ending: bool
    ended: bool
    status: int | None


def open_pidfd(pid: int) -> int | None:
    """A descriptor that becomes readable when the process ends, where the system has them."""
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):
        return None


def has_ended(pid: int) -> bool:
    """Whether the process is gone or a zombie. Without /proc, a stranger's zombie looks alive."""
    if (stat := _read_stat(pid)) is not None:
        return stat.ended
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
    stat = _read_stat(pid)
    return has_ended(pid) if stat is None else stat.ending


def live_groups(session: int) -> set[int]:
    """The process groups of a session that still have a running member.

    Programs such as `timeout` move to a group of their own, and a container without an init keeps
    zombies for ever. Without /proc, only the leader's group is seen, and its zombies count.
    """
    if _read_stat(os.getpid()) is None:
        try:
            os.killpg(session, 0)
        except OSError:
            return set()
        return {session}
    stats = (_read_stat(int(name)) for name in os.listdir("/proc") if name.isdecimal())
    return {stat.group for stat in stats if stat and stat.session == session and not stat.ended}


def status_of_child(pid: int) -> int | None:
    """The wait status of our own child, which stays there for its owner to collect.

    None while it runs, or where there is no `waitid`. Raises ChildProcessError once it is reaped.
    """
    if not hasattr(os, "waitid"):
        return None
    found = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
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
    stat = _read_stat(pid)
    if pidfd is not None and (status := _status_once_reaped(pidfd)) is not None:
        return status
    return stat.status if stat is not None and stat.ended else None


def _status_once_reaped(pidfd: int) -> int | None:
    import fcntl

    info = bytearray(_PIDFD_INFO_EXIT.to_bytes(8, sys.byteorder).ljust(_PIDFD_INFO_SIZE, b"\0"))
    try:
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
    except OSError:
        return None
    if not int.from_bytes(info[:8], sys.byteorder) & _PIDFD_INFO_EXIT:
        return None
    return int.from_bytes(info[-4:], sys.byteorder)


def _read_stat(pid: int) -> _Stat | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            text = file.read()
    except OSError:
        return None
    # Numbered as in proc(5). The second field is the name, which may hold spaces and brackets.
    field = dict(enumerate(text.rpartition(b")")[2].split(), start=3))
    if 20 not in field:
        return None
    # A main thread that has ended shows as a zombie while the other threads still run.
    ended = field[3] in (b"Z", b"X") and int(field[20]) <= 1
    # A reader without the right to trace the process sees 0 as its status, and also 0 as its
    # wait channel, which otherwise reads 1 for a zombie.
    status = int(field.get(52, 0))
    believable = status != 0 or (52 in field and field[35] != b"0")
    ending = ended or bool(int(field[9]) & _PF_EXITING)
    return _Stat(int(field[6]), int(field[5]), ending, ended, status if believable else None)
