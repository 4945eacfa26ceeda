"""A program that prints the Python stacks of the pids in its arguments, a process to a line.

It reads their memory and never stops them, so they lose nothing if it crashes or is killed.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import sys
from typing import Final

_MAX_THREADS: Final = 8
_MAX_FRAMES: Final = 24
# Of a deeper stack, this many are its outermost, where the program's own code usually is.
_OUTER_FRAMES: Final = 6
_MAX_MEMORY: Final = 2**30


def main(seconds: float, pids: list[int]) -> None:
    _confine_self(seconds)
    from pystack.engine import get_process_threads

    for pid in pids:
        # A stack that changes while it is read can fail in any way. The next process may not.
        with contextlib.suppress(Exception):
            main_thread, stacks = _pid_in_own_namespace(pid), []
            for thread in get_process_threads(pid, stop_process=False):
                codes = [frame.code for frame in thread.frames][::-1]
                del codes[_MAX_FRAMES - _OUTER_FRAMES : -_OUTER_FRAMES]
                frames = [(code.scope, code.filename, code.location.lineno) for code in codes]
                if frames:
                    stacks.append((pid if thread.tid == main_thread else thread.tid, frames))
            stacks.sort(key=lambda stack: (stack[0] != pid, stack[0]))
            print(json.dumps([pid, stacks[:_MAX_THREADS]]), flush=True)
    os._exit(0)


def _confine_self(seconds: float) -> None:
    """It ends even if its parent has died, and is the first to go if memory runs out."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")


def _pid_in_own_namespace(pid: int) -> int:
    with open(f"/proc/{pid}/status", "rb") as status:
        return next((int(line.split()[-1]) for line in status if line.startswith(b"NSpid:")), pid)


if __name__ == "__main__":
    sys.path[:] = [*sys.path[1:], *sys.argv[1].split(os.pathsep)]  # without this file's folder
    main(float(sys.argv[2]), [*map(int, sys.argv[3:])])
