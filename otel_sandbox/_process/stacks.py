"""Python stacks, with the extra `[stacks]`. pystack reads them, in a process of its own.

Inside the worker, a crash of that native code would be the worker's, and a hang could not be ended.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import posix  # not `os`, whose functions the worker has hooked to watch the program's children
import signal
import sys
from collections.abc import Sequence
from typing import Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis.snapshot import Frame, Stack
from otel_sandbox._process import proc
from otel_sandbox._process.interpreter import bare_environment

_PROGRAM: Final = os.path.join(os.path.dirname(__file__), "stack_reader.py")
_MAX_PROCESSES: Final = 8
_CAP_SYS_PTRACE: Final = 19
_REAP_TIMEOUT: Final = 0.1
# When a hundred calls time out together, a hundred readers would only starve each other.
_MAX_READERS: Final = 4
_readers: Final[set[StackReader]] = set()
os.register_at_fork(after_in_child=_readers.clear)


class StackReader:
    def __init__(self, pids: Sequence[int], deadline: float) -> None:
        """Starts reading those of `pids` that are Python, if it can."""
        self._deadline = deadline
        self._output = b""
        self._pid = self._pipe = -1
        pythons = [pid for pid in pids if _is_python(pid)][:_MAX_PROCESSES]
        if pythons and len(_readers) < _MAX_READERS and is_installed() and not is_forbidden():
            with contextlib.suppress(OSError):  # no descriptor or process to spare
                self._start(pythons)

    def _start(self, pids: list[int]) -> None:
        path = os.pathsep.join(str(entry) for entry in sys.path[1:] + sys.path[:1] if entry)
        seconds = max(self._deadline - _clock.monotonic(), 0) + 1
        argv = [sys.executable, "-S", _PROGRAM, path, str(seconds), *map(str, pids)]
        needs = bare_environment()
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
        read_end, write_end = os.pipe()
        try:
            actions.insert(0, (os.POSIX_SPAWN_DUP2, write_end, 1))
            self._pid = posix.posix_spawn(argv[0], argv, needs, file_actions=actions)
        except OSError:
            os.close(read_end)
            raise
        finally:
            os.close(write_end)
        self._pipe = read_end
        os.set_blocking(read_end, False)
        _readers.add(self)

    def is_done(self) -> bool:
        """Never blocks."""
        try:
            while self._pipe >= 0 and (data := posix.read(self._pipe, 65536)):
                self._output += data
        except BlockingIOError:
            return _clock.monotonic() > self._deadline
        return True

    def finish(self) -> dict[int, tuple[Stack, ...]]:
        """Ends the reader, and gives what it has found so far, by pid."""
        if self._pipe >= 0:
            _readers.discard(self)
            os.close(self._pipe)
            self._pipe = -1
            # The program may have reaped it, and then its pid is no longer ours to signal.
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                if not posix.waitpid(self._pid, os.WNOHANG)[0]:
                    posix.kill(self._pid, signal.SIGKILL)
                    _reap(self._pid)
        found = map(json.loads, self._output.split(b"\n")[:-1])
        return {
            pid: tuple(Stack(thread, tuple(map(Frame._make, frames))) for thread, frames in stacks)
            for pid, stacks in found
        }


def _reap(pid: int) -> None:
    """A reader that is stuck in the kernel is left as a zombie, and does not hold the worker."""
    deadline = _clock.monotonic() + _REAP_TIMEOUT
    while not posix.waitpid(pid, os.WNOHANG)[0] and _clock.monotonic() < deadline:
        _clock.sleep(0.001)


def is_installed() -> bool:
    can_start = bool(sys.executable) and not getattr(sys, "frozen", False)
    return can_start and importlib.util.find_spec("pystack") is not None


def is_forbidden() -> bool:
    """Under Yama, one who is no ancestor of a process needs CAP_SYS_PTRACE to read it."""
    scope = int(proc.read("/proc/sys/kernel/yama/ptrace_scope") or 0)
    sets = (line.split()[1] for line in proc.lines("/proc/self/status") if "CapEff" in line)
    return scope > 2 or (scope > 0 and not int(next(sets, "0"), 16) >> _CAP_SYS_PTRACE & 1)


def _is_python(pid: int) -> bool:
    return os.path.basename(proc.link(f"/proc/{pid}/exe")).startswith("python")
