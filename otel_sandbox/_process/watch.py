"""Learning that a process has ended, and how, without reaping it."""

from __future__ import annotations

import os
import sys
from typing import Final

from otel_sandbox._process import proc

# From linux/pidfd.h. The first version of `struct pidfd_info` begins with a mask of the fields
# that are wanted or given, and ends with the wait status.
_PIDFD_GET_INFO: Final = 0xC040FF0B
_PIDFD_INFO_SIZE: Final = 64
_PIDFD_INFO_EXIT: Final = 1 << 3
_SYS_PIDFD_OPEN: Final = 434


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
    if (stat := proc.stat(pid)) is not None:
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
    stat = proc.stat(pid)
    return has_ended(pid) if stat is None else stat.ending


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
    stat = proc.stat(pid)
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
