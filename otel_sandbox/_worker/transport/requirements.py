"""What a relay needs of the sandbox's limits.

With less, it is not started at all: once fds 1 and 2 lead to a relay, the workload's output
depends on it.
"""

from __future__ import annotations

import errno
import resource
from typing import Final

from otel_sandbox._console import size
from otel_sandbox._mailbox import SMALLEST_FILE
from otel_sandbox._settings import MIB

# Keeper and relay have eight processes and threads, and must leave the workload a few.
TASKS: Final = 12
# Hard limits, since the keeper raises its soft ones.
_FILES: Final = 48
_MEMORY: Final = {"RLIMIT_AS": 96 * MIB, "RLIMIT_DATA": 48 * MIB}


def check_limits() -> None:
    """Raises OSError, in words for the user, if a relay could not work."""
    if _is_under(files := resource.getrlimit(resource.RLIMIT_NOFILE)[1], _FILES):
        raise OSError(f"RLIMIT_NOFILE is {files}, and the relay needs {_FILES}")
    for name, needed in _MEMORY.items():
        if _is_under(limit := resource.getrlimit(getattr(resource, name))[1], needed):
            raise OSError(f"{name} is {size(limit)}, and the relay needs {size(needed)}")


def largest_file() -> int | None:
    """RLIMIT_FSIZE, which also holds for the mailbox's memory. Raises if that would not fit."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if _is_under(limit, SMALLEST_FILE):
        raise OSError(f"RLIMIT_FSIZE is {size(limit)}, and the relay needs {size(SMALLEST_FILE)}")
    return None if limit < 0 else limit


class NoRoomForTasks(OSError):
    def __init__(self) -> None:
        super().__init__(f"pids.max or RLIMIT_NPROC leaves no room for {TASKS} more tasks")


# The exit status of a keeper's first process that has found so.
NO_ROOM_STATUS: Final = errno.EAGAIN


def _is_under(limit: int, needed: int) -> bool:
    return 0 <= limit < needed  # RLIM_INFINITY is negative on Linux.
