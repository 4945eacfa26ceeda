"""One child of the worker, from just before it starts until its end has been reported."""

from __future__ import annotations

import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._process import memory, watch
from otel_sandbox._schema import STREAMS, ProcessExit, Stream
from otel_sandbox._worker import state
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.children.evidence import Evidence
from otel_sandbox._worker.children.exit_poller import ExitPoller
from otel_sandbox._worker.children.telemetry import ChildTelemetry
from otel_sandbox._worker.faults import contained

# How long a dead child's owner has to come for it, bringing its resource use and its output.
_OWNER_TIMEOUT: Final = 0.3
# A kill that follows a wait's timeout more slowly than this has some other reason.
_TIMEOUT_REACTION: Final = 1.0
_STOPPING_SIGNALS: Final = frozenset((signal.SIGKILL, signal.SIGTERM, signal.SIGINT))
_CHARS_AT_ONCE: Final = 256 * 1024
_ATTRIBUTE: Final = "_otel_sandbox_child"

# Those that have started and are not yet reported. Hooks that may run in a signal handler or a
# finalizer only read this and leave notes on a child, so it needs no lock.
unreported: Final[dict[int, Child]] = {}
exit_poller: Final = ExitPoller()
_inherited_peak: Final = memory.InheritedPeak()


def _forget_after_fork() -> None:
    unreported.clear()
    exit_poller.reset()


os.register_at_fork(after_in_child=_forget_after_fork)


class Child:
    def __init__(
        self,
        executable: str,
        argv: Sequence[Any] = (),
        fds: Sequence[int] = (1, 2),
        *,
        env: Mapping[Any, Any] | None = None,
        pooled: bool = False,
    ) -> None:
        """`fds` are those that it would inherit, and `env` is the caller's, if it gave one.

        A `pooled` child serves more than one call.
        """
        self.env = env
        self.pid = 0
        self.piped = False  # its owner may yet collect output that is to be recorded
        self.collecting = False  # and is doing so now
        self._worker_pid = os.getpid()
        self.ending: ProcessExit | None = None
        self._reported: ProcessExit | None = None
        self._noticed_at: float | None = None
        self._ask_owner: Callable[[], object] | None = None
        self._signals_sent: set[int] = set()
        self._expired_waits: list[tuple[float, float]] = []  # when, and the limit
        self._time_limit: float | None = None
        self._held_stdout: list[bytes | str] = []
        self._lock = threading.RLock()
        self.telemetry = ChildTelemetry(executable, argv, env, fds, pooled)
        self.executable = self.telemetry.executable
        self.evidence = Evidence(self.telemetry, executable, env)

    def attach_to(self, owner: object) -> None:
        setattr(owner, _ATTRIBUTE, self)

    @staticmethod
    def of(owner: object) -> Child | None:
        child: Child | None = getattr(owner, _ATTRIBUTE, None)
        return child if child is not None and child._worker_pid == os.getpid() else None

    @property
    def is_reported(self) -> bool:
        """And wholly so: another thread may still be marking the spans."""
        return self.telemetry.closed

    def environment(self) -> Any:
        return environment.with_trace(self.env, self.telemetry.trace_variables())

    def started(
        self, pid: int, *, attended: bool = False, ask: Callable[[], object] | None = None
    ) -> None:
        """`attended`: its owner waits from now on. `ask`: for a child that a server has forked for
        us, which only the server can reap; it calls `note_returncode` if the child has ended.
        """
        self.pid = pid
        self._ask_owner = ask
        for other in list(unreported.values())[:1]:  # Any others know it already.
            other.evidence.is_alone = self.evidence.is_alone = False
        unreported[pid] = self
        self.telemetry.started(pid)
        if not attended:
            self.unattended()

    def unattended(self) -> None:
        if self._reported is None:
            exit_poller.add(self._check)

    def failed_to_start(self, error: BaseException, cwd: object = None) -> ProcessExit:
        return self.report(self.evidence.failed_start(error, cwd))

    def describe(
        self, status: int | None, usage: resource.struct_rusage | None = None
    ) -> ProcessExit:
        inherited = 0 if usage is None else _inherited_peak.compared_with(usage)
        return exit_report.from_wait_status(self.pid, self.executable, status, usage, inherited)

    def note_status(self, status: int, usage: resource.struct_rusage | None = None) -> None:
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self.ending = self.describe(status, usage)

    def note_returncode(self, returncode: int) -> None:
        self.ending = exit_report.from_returncode(self.pid, self.executable, returncode)

    def note_signal(self, number: int) -> None:
        """To be called before the worker sends it."""
        if not number or self.ending is not None or watch.is_ending(self.pid):
            return
        # A loop of short waits is polling, and its limit is not the child's.
        if not self._signals_sent and len(self._expired_waits) == 1:
            when, limit = self._expired_waits[0]
            if time.monotonic() - when < _TIMEOUT_REACTION and number in _STOPPING_SIGNALS:
                self._time_limit = limit
                self.evidence.take_snapshot("timeout", self.pid)
        self._signals_sent.add(number)

    def note_expired_wait(self, limit: float) -> None:
        self._expired_waits = [*self._expired_waits[:1], (time.monotonic(), limit)]

    def collected(self, stream: Stream, pieces: Sequence[bytes | str]) -> None:
        """Output that the owner has read. Unless all is wanted, stdout waits for a failure.

        It may be most of the worker's memory, so the pieces are never copied as a whole.
        """
        with self._lock:
            if stream == "stderr" or state.settings().piped == "all":
                self._record(stream, pieces)
            elif self._reported is None:
                self._held_stdout += pieces
            elif exit_report.is_abnormal(self._reported):
                self._record(stream, pieces)

    def _record(self, stream: Stream, pieces: Sequence[bytes | str]) -> None:
        for piece in pieces:
            if isinstance(piece, bytes):
                self.telemetry.record(stream, piece)
                continue
            for start in range(0, len(piece), _CHARS_AT_ONCE):
                text = piece[start : start + _CHARS_AT_ONCE]
                self.telemetry.record(stream, text.encode(errors="backslashreplace"))

    def waited(self) -> None:
        """Its owner is about to learn that it has ended."""
        if self.collecting:
            return
        with contained:
            self.telemetry.end_of_late_output(*STREAMS)
            if self.ending is not None:
                self.report(self.ending)
            else:
                self.unattended()  # Another thread has reaped it, and may be about to say how.

    def report(self, exit: ProcessExit) -> ProcessExit:
        """Once. Whoever comes second waits until the first has finished."""
        with self._lock:
            if self._reported is None:
                self._reported = exit  # a signal handler that comes in here must find it taken
                self._reported = exit = self._with_evidence(exit)
                self._forget()
                held, self._held_stdout = self._held_stdout, []
                with contained:
                    if held and exit_report.is_abnormal(exit):
                        self._record("stdout", held)
                    self._reported = self.telemetry.ended(exit)
            return self._reported

    def release(self) -> None:
        """Capture ends, whether the child has or not."""
        if (exit := self._look()) is not None:
            self.report(exit)
            return
        with self._lock:
            if self._reported is None:
                self._reported = ProcessExit(self.pid, self.executable, "unknown")
                self._forget()
                self.telemetry.close()

    def _forget(self) -> None:
        if unreported.get(self.pid) is self:
            del unreported[self.pid]
        exit_poller.discard(self._check)

    def _with_evidence(self, exit: ProcessExit) -> ProcessExit:
        if exit.signal in self._signals_sent:
            exit = exit._replace(killed_by_worker=True)
        if self._time_limit is not None and (exit.killed_by_worker or exit.cause == "exited"):
            exit = exit._replace(cause="timeout", detail=f"{self._time_limit:g}s")
        rivals = 0
        if exit.signal == signal.SIGKILL and not exit.killed_by_worker:
            others = [other for other in list(unreported.values()) if other is not self]
            rivals = sum(other._was_killed_from_outside() for other in others)
        return self.evidence.added_to(exit, rivals)

    def _was_killed_from_outside(self) -> bool:
        exit = self._look() if self._ask_owner is None else self.ending
        killed = exit is not None and exit.signal == signal.SIGKILL
        return killed and signal.SIGKILL not in self._signals_sent

    def _look(self) -> ProcessExit | None:
        """How it has ended, if it has. The status stays for its owner to collect."""
        if self.ending is not None:
            return self.ending
        if self._ask_owner is not None:
            self._ask_owner()
            return self.ending
        try:
            status = watch.status_of_child(self.pid)
        except ChildProcessError:
            return self.ending or ProcessExit(self.pid, self.executable, "unknown")
        if status is None:
            return None
        self.evidence.limits.look_at(self.pid)
        return self.describe(status)

    def _check(self) -> None:
        if self._reported is not None:
            self._forget()
        elif (exit := self._look()) is not None:
            self._noticed_at = self._noticed_at or time.monotonic()
            if time.monotonic() - self._noticed_at >= _OWNER_TIMEOUT:
                self.report(exit)


def release_all() -> None:
    for child in list(unreported.values()):
        with contained:
            child.release()
