"""Keeps a process of ours out of the way of what is aimed at the workload."""

from __future__ import annotations

import contextlib
from typing import Final

_PR_SET_NAME: Final = 15
# Not -1000, which would forbid the kill: a relay that leaked could then take the workload down.
_LAST_CHOICE: Final = -999


def rename(name: str) -> None:
    """So that `ps` tells us apart, and a tool's `pkill python` misses us."""
    with contextlib.suppress(OSError):
        with open("/proc/self/comm", "w") as file:
            file.write(name)
        with open("/proc/self/comm") as file:
            if file.read().strip() == name:
                return
    # gVisor ignores that write. This way comes second, because ctypes is slow to import.
    with contextlib.suppress(ImportError, AttributeError, OSError, MemoryError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def be_last_for_oom_killer() -> None:
    """It takes CAP_SYS_RESOURCE, and does nothing without. Later children inherit it."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "r+b", buffering=0) as file:
        if int(file.read()) > _LAST_CHOICE:
            file.seek(0)
            file.write(b"%d" % _LAST_CHOICE)
