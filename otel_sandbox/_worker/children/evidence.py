"""What the system knows of a child beyond its wait status: its limits, and where it was stuck."""

from __future__ import annotations

import math
import signal
from collections.abc import Collection, Mapping
from typing import Any, Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis import exit_report, hangs
from otel_sandbox._diagnosis.hangs import Trigger
from otel_sandbox._process import limits, programs, snapshots
from otel_sandbox._process.cgroup import shared_ledger
from otel_sandbox._process.descendants import Descendants, Marks, is_running_on
from otel_sandbox._process.proc import Stat
from otel_sandbox._schema import Event, ProcessExit
from otel_sandbox._worker import state, waiting
from otel_sandbox._worker.calls import new_key
from otel_sandbox._worker.children.environment import redactor_with
from otel_sandbox._worker.children.telemetry import ChildTelemetry
from otel_sandbox._worker.faults import contained

_MAX_SURVIVORS: Final = 32
# Of an event loop's budget, in seconds: what a snapshot leaves, and what it needs to be of use.
_FOR_TAILS: Final = 0.05
_LEAST_TIME: Final = 0.02
# Of the setting STALL: how far the relay's idea of the last output may lag.
_TELL_SHARE: Final = 0.05


class Evidence:
    def __init__(self, telemetry: ChildTelemetry, path: str, env: Mapping[Any, Any] | None) -> None:
        self.stuck = ""  # the sentence of its snapshot
        self.limits = limits.LimitWatch(shared_ledger())
        self.is_alone = True  # no other child has run at the same time
        # Its span's id is in its environment already, as a part of TRACEPARENT.
        self.marks = Marks(telemetry.own_span_id or new_key())
        self._telemetry, self._path, self._env = telemetry, path, env
        self._descendants: Descendants | None = None
        self._pending: snapshots.PendingSnapshot | None = None
        self._seen: Collection[Stat] = ()
        self._stops_all = False
        self._heard_at = self._told_at = _clock.monotonic()

    def note_output(self) -> None:
        """The worker has read some. The relay may never get it, and would take that for a stall."""
        now = self._heard_at = _clock.monotonic()
        if now - self._told_at > state.settings().stall * _TELL_SHARE:
            self._told_at = now
            if (channel := self._telemetry.current_channel) is not None:
                channel.note_activity()

    def begin_snapshot(self, trigger: Trigger, descendants: Descendants) -> None:
        """For a caller that will stop all the `descendants`, once `snapshot_is_taken`."""
        self._stops_all, self._descendants = True, descendants
        with waiting.loop_budget(math.inf, spare=_FOR_TAILS) as seconds:
            # Here the stacks hold nothing up, so they get their time.
            if seconds > _LEAST_TIME and not self._telemetry.is_remote:
                self._begin(trigger, descendants, _clock.monotonic() - self._heard_at)

    def snapshot_is_taken(self, *, at_once: bool = False) -> bool:
        """Never blocks. `at_once` gives up the stacks that have not come."""
        with contained:
            if self._pending is not None:
                if not (self._pending.is_ready() or at_once):
                    return False
                pending, self._pending = self._pending, None
                self._record(pending)
        return True

    def take_snapshot(self, trigger: Trigger, pid: int, *, is_read: bool) -> None:
        """Before the program's own signal. `is_read`: the worker holds a pipe of its output."""
        with waiting.loop_budget(math.inf, spare=_FOR_TAILS) as seconds:
            if seconds <= _LEAST_TIME or self._telemetry.is_remote:
                return
            try:
                with contained:
                    self._descendants = Descendants(pid, self.marks)
                    self._begin(trigger, self._descendants, self._silent_for(is_read), seconds)
                    if self._pending is not None:
                        self._pending.wait()
            finally:
                self.snapshot_is_taken(at_once=True)

    def _silent_for(self, is_read: bool) -> float | None:
        silences = [_clock.monotonic() - self._heard_at] if is_read else []
        if self._telemetry.fds and (channel := self._telemetry.current_channel) is not None:
            if (inherited := channel.silent_for()) is None:
                return None
            silences.append(inherited)
        return min(silences, default=None)

    def _begin(
        self,
        trigger: Trigger,
        descendants: Descendants,
        silent_for: float | None,
        limit: float = math.inf,
    ) -> None:
        with contained:
            self._pending = snapshots.PendingSnapshot(trigger, descendants.find, silent_for, limit)
            self._seen = self._pending.live

    def _record(self, pending: snapshots.PendingSnapshot) -> None:
        snapshot = snapshots.redacted(pending.finish(), redactor_with(self._env).text)
        if snapshot.processes:
            self.stuck = hangs.sentence(snapshot)
            self._telemetry.hang = hangs.gist(snapshot)
            self._telemetry.add_to_span_and_call(Event.SNAPSHOT, hangs.event_attributes(snapshot))

    def failed_start(self, error: BaseException, cwd: object) -> ProcessExit:
        about = ""
        with contained:
            about = programs.what_failed(error, self._path, self._env, cwd)
            about = about and redactor_with(self._env).text(about)
        return exit_report.from_spawn_error(self._telemetry.executable, error, about)

    def added_to(self, exit: ProcessExit, rivals: int) -> ProcessExit:
        with contained:
            exit = self.limits.judge(exit, rivals, alone=self.is_alone)
            if self._descendants is not None or exit.signal is not None:
                exit = exit._replace(cpu_time=self._cpu_time(exit), survivors=self._survivors(exit))
        return exit

    def _cpu_time(self, exit: ProcessExit) -> float | None:
        """A wait status comes with the time of only those descendants that have been reaped."""
        if self._descendants is not None and self._seen:
            return round(max(exit.cpu_time or 0, self._descendants.cpu_time), 6)
        was_stopped = exit.signal in (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP)
        is_partial = self._descendants or (was_stopped and exit_report.is_wrapper(exit.executable))
        return None if is_partial else exit.cpu_time

    def _survivors(self, exit: ProcessExit) -> tuple[str, ...]:
        # A session may have outlived the signal that its snapshot was taken for.
        if self._descendants is None or exit.cause not in ("timeout", "cancelled"):
            return ()
        if self._descendants.are_gone:
            return ()
        left = self._descendants.find() if self._stops_all else [*filter(is_running_on, self._seen)]
        redact = redactor_with(self._env).text
        return tuple(
            f"{snapshots.fit(snapshots.name_of(stat), redact)} (pid {stat.pid})"
            for stat in left[:_MAX_SURVIVORS]
        )
