"""Taking a snapshot, within a deadline, since a signal may be waiting for it.

With the extra `[stacks]`, pystack reads Python's stacks, in a process of its own. Inside the
worker, a crash of that native code would be the worker's, and a hang could not be ended.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import math
import os
import posix  # not `os`, whose functions the worker has hooked to watch the program's children
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis import clients, hangs
from otel_sandbox._diagnosis.exit_report import on_one_line
from otel_sandbox._diagnosis.hangs import Frame, Process, Snapshot, Stack, Trigger, Wait
from otel_sandbox._process import proc
from otel_sandbox._process.proc import Stat
from otel_sandbox._process.programs import bare_environment
from otel_sandbox._process.waits import Sockets, Waits, wait_by_state

# In seconds from the start. They leave room within the 100 ms and the 1 s that are promised.
_FIND_TIME: Final = 0.04
_WAITS_TIME: Final = 0.06
_STACKS_TIME: Final = 0.8
_READER_START: Final = 0.1  # It is seldom ready sooner.
POLL: Final = 0.005

_MAX_PROCESSES: Final = 32
_MAX_THREADS: Final = 32
_TEXT_CHARS: Final = 200
_STATES: Final = {"R": "running", "D": "disk", "T": "stopped", "t": "stopped"}
_NAME_CHARS: Final = 15  # what the kernel keeps of a name

_PROGRAM: Final = os.path.join(os.path.dirname(__file__), "stack_reader.py")
_MAX_PYTHONS: Final = 8
_CAP_SYS_PTRACE: Final = 19
_REAP_TIMEOUT: Final = 0.1
# When a hundred calls time out together, a hundred readers would only starve each other.
_MAX_READERS: Final = 4


class PendingSnapshot:
    """The processes are read at once. Their stacks take longer, and are read in the background."""

    def __init__(
        self,
        trigger: Trigger,
        find: Callable[[float], Sequence[Stat]],
        silent_for: float | None,
        limit: float = math.inf,
    ) -> None:
        """`find` gets a deadline, and gives the live processes. `limit` is in seconds."""
        began = _clock.monotonic()
        self.live = live = find(began + min(_FIND_TIME, limit))
        waits_until = began + min(_WAITS_TIME, limit)
        listed = live[:_MAX_PROCESSES]
        outputs = {proc.link(f"/proc/{stat.pid}/fd/1") for stat in listed}
        sockets = Sockets(waits_until)
        processes = tuple(
            _process(stat, Waits(stat.pid, sockets, outputs), waits_until) for stat in listed
        )
        silent_for = None if silent_for is None else round(silent_for, 3)
        self._snapshot = Snapshot(trigger, processes, silent_for, len(live) - len(listed))
        by_interest = dict.fromkeys(p.pid for p in (*hangs.culprits(self._snapshot), *processes))
        pids = [*by_interest] if limit > _READER_START else []
        self._stacks = _StackReader(pids, began + min(_STACKS_TIME, limit))

    def is_ready(self) -> bool:
        return self._stacks.is_done()

    def wait(self) -> None:
        while not self.is_ready():
            _clock.sleep(POLL)

    def finish(self) -> Snapshot:
        """Not yet redacted. It lacks the stacks that have not come."""
        stacks = self._stacks.finish()
        processes = (p._replace(stacks=stacks.get(p.pid, ())) for p in self._snapshot.processes)
        return self._snapshot._replace(processes=tuple(processes))


def redacted(snapshot: Snapshot, redact: Callable[[str], str]) -> Snapshot:
    return snapshot.with_text(lambda text: fit(text, redact))


def fit(text: str, redact: Callable[[str], str]) -> str:
    """To be stored. It is cut last, so that no secret is cut in two."""
    return on_one_line(redact(text))[-_TEXT_CHARS:]


def _process(stat: Stat, waits: Waits, deadline: float) -> Process:
    main, others = wait_by_state(stat), {}
    if _is_client(stat):
        main = Wait("elsewhere")
    elif _clock.monotonic() < deadline:
        main = waits.of(stat.pid)
        for thread in proc.numbers_in(f"/proc/{stat.pid}/task")[:_MAX_THREADS]:
            if thread != stat.pid and _clock.monotonic() < deadline:
                others[waits.of(thread)] = True
    state = _STATES.get(stat.state, "sleeping")
    other_waits = tuple(wait for wait in others if wait.kind)
    return Process(
        stat.pid, stat.parent, name_of(stat), state, stat.cpu_time, stat.memory, main, other_waits
    )


def _is_client(stat: Stat) -> bool:
    if stat.name not in clients.PROGRAMS or stat.state != "S":
        return False
    words = proc.arguments(stat.pid)
    # Before a script's own name stand its interpreter, and that one's option.
    found = (clients.parse(words[start:]) for start in range(3))
    return any(client and client.runs_command for client in found)


def name_of(stat: Stat) -> str:
    """A name that the kernel has cut short may be the start of a secret, which no rule would
    know. So it is completed from the command line, or else given up for the executable's.
    """
    if len(os.fsencode(stat.name)) < _NAME_CHARS:
        return stat.name
    # Reading the command line waits for a lock that a process in disk sleep may hold.
    words = [] if stat.state == "D" else proc.arguments(stat.pid)
    names = map(os.path.basename, words[:3])
    whole = next((name for name in names if name.startswith(stat.name)), "")
    return whole or os.path.basename(proc.link(f"/proc/{stat.pid}/exe")) or "process"


_readers: Final[set[_StackReader]] = set()
os.register_at_fork(after_in_child=_readers.clear)


class _StackReader:
    def __init__(self, pids: Sequence[int], deadline: float) -> None:
        """Starts reading those of `pids` that are Python, if it can."""
        self._deadline = deadline
        self._output = b""
        self._pid = self._pipe = -1
        pythons = [pid for pid in pids if _is_python(pid)][:_MAX_PYTHONS]
        if (
            pythons
            and len(_readers) < _MAX_READERS
            and has_stack_reader()
            and not are_stacks_forbidden()
        ):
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


def has_stack_reader() -> bool:
    can_start = bool(sys.executable) and not getattr(sys, "frozen", False)
    return can_start and importlib.util.find_spec("pystack") is not None


def are_stacks_forbidden() -> bool:
    """Under Yama, one who is no ancestor of a process needs CAP_SYS_PTRACE to read it."""
    scope = int(proc.read("/proc/sys/kernel/yama/ptrace_scope") or 0)
    (held,) = proc.status_fields("self", "CapEff") or ["0"]
    return scope > 2 or (scope > 0 and not int(held, 16) >> _CAP_SYS_PTRACE & 1)


def _is_python(pid: int) -> bool:
    return os.path.basename(proc.link(f"/proc/{pid}/exe")).startswith("python")
