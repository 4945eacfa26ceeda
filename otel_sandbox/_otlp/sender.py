"""Delivers one run's journal over OTLP, at least once, from background threads.

Every sandbox's relay imports this as it boots. Protobuf, HTTP, TLS and gRPC are imported later,
by the threads.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from otel_sandbox._journal.errors import JournalError
from otel_sandbox._journal.folder import Lane
from otel_sandbox._journal.memory import MemoryLanes
from otel_sandbox._journal.reader import Backlog, unacknowledged
from otel_sandbox._otlp import endpoint, notices
from otel_sandbox._otlp.claims import Claims
from otel_sandbox._otlp.gil_handoff import GilHandoff
from otel_sandbox._otlp.lane import LaneSender
from otel_sandbox._otlp.transport import ExportStatus

# A thread that is resolving a name or connecting cannot be interrupted, and is left behind.
_STOP_TIMEOUT: Final = 0.5
# Counting a backlog of small records can take many seconds. It gets this much of an exit's time,
# within the deadline, and the message says "at least" if that was not enough.
_COUNT_TIME: Final = 1.0
_COUNT_SHARE: Final = 0.05
# The lanes that each thread sends.
_APART: Final[Sequence[tuple[Lane, ...]]] = (("spans",), ("events",), ("lines",))
_IN_TIME_ORDER: Final[Sequence[tuple[Lane, ...]]] = (("spans",), ("lines", "events"))


class Undelivered(NamedTuple):
    """What is left of the signals that are sent."""

    logs: int = 0
    spans: int = 0
    message: str | None = None  # one line for the user, with the replay command
    why: str = ""  # the last failure, unless `warn` has told of it already
    unreachable: frozenset[endpoint.Signal] = frozenset()


class Totals(NamedTuple):
    """What a sender has done so far."""

    logs: int
    spans: int
    damaged_bytes: int
    given_up: int  # records that the collector refused or rejected


class Sender:
    """`directories` lists the run's folders. Any thread may call it, or `warn`.

    `in_time_order` makes events wait for the lines before them, where they would go first. Some
    backends refuse what lies far behind the newest record that they have.
    """

    def __init__(
        self,
        directories: Callable[[], Sequence[Path]],
        environ: Mapping[str, str],
        warn: Callable[[str], None],
        in_time_order: bool = False,
        memory: MemoryLanes | None = None,
    ) -> None:
        self.started = False
        self.gil_handoff = GilHandoff()
        self._claims = Claims(directories, memory)
        self._notices = notices.Notices(warn)
        self._progress = threading.Condition()
        logs, traces = (endpoint.load(signal, environ) for signal in endpoint.SIGNALS)
        self._lanes = [
            LaneSender(
                lanes, to, logs, self._claims, self._notices, self._progress, self.gil_handoff
            )
            for lanes in (_IN_TIME_ORDER if in_time_order else _APART)
            if not (to := traces if "spans" in lanes else logs).off
        ]

    def claim(self) -> None:
        """Take the sender lock now, or raise `SenderBusy`. Otherwise the threads wait for it."""
        self._claims.claim()

    def start(self) -> None:
        self.started = True
        for lane in self._lanes:
            for warning in lane.endpoint.warnings:
                self._notices.once(warning, warning)
        self.wake()

    def wake(self) -> None:
        """Call after each commit to the journal."""
        for lane in self._lanes:
            lane.wake()
            if self.started:
                lane.start()

    def flush(self, timeout: float) -> bool:
        """Whether all that was committed before the call is acknowledged.

        It returns early when waiting cannot help.
        """
        return self._wait(time.monotonic() + timeout, math.inf)

    def finish(self, deadline: float, exit_timeout: float) -> Undelivered:
        """Flush until `deadline`, or until `exit_timeout` passes without an acknowledgement."""
        counting = min(_COUNT_TIME, max(deadline - time.monotonic(), 0) * _COUNT_SHARE)
        if self._wait(deadline - counting, exit_timeout):
            return Undelivered()
        left, first = self._backlog(
            deadline if deadline == math.inf else time.monotonic() + counting
        )
        if first is None:
            return Undelivered()
        why = self._why()
        unreachable = frozenset(
            lane.endpoint.signal
            for lane in self._lanes
            if lane.failure
            and lane.failure.status in (ExportStatus.ABSENT, ExportStatus.UNAVAILABLE)
        )
        message = notices.replay_advice(left, why, first)
        return Undelivered(left.logs, left.spans, message, why, unreachable)

    def totals(self) -> Totals:
        accepted = dict.fromkeys(endpoint.SIGNALS, 0)
        for lane in self._lanes:
            accepted[lane.endpoint.signal] += lane.exporter.accepted if lane.exporter else 0
        lost = (self._notices.damaged_bytes, self._notices.rejected)
        return Totals(accepted["logs"], accepted["traces"], *lost)

    def stop(self) -> None:
        """End the threads and release the journal, without waiting for delivery."""
        for lane in self._lanes:
            lane.stop()
        with self._progress:
            self._progress.notify_all()
        deadline = time.monotonic() + _STOP_TIMEOUT
        for lane in self._lanes:
            if lane.thread is not None:
                lane.thread.join(deadline - time.monotonic())
        self._claims.release()
        self._notices.totals()

    def _wait(self, deadline: float, quiet_timeout: float) -> bool:
        """Starts over if records go from memory to the disk meanwhile, which moves their ends."""
        self.wake()
        memory = self._claims.memory
        while True:
            transfers = memory and memory.transfers
            is_met = self._wait_once(deadline, quiet_timeout)
            if not is_met or transfers == (memory and memory.transfers):
                return is_met

    def _wait_once(self, deadline: float, quiet_timeout: float) -> bool:
        began = time.monotonic()
        try:
            demands = {lane: lane.demand() for lane in self._lanes}
        except OSError:
            return False

        def gives_up_at(lane: LaneSender) -> float:
            # On a crowded machine our own start takes seconds, which are not the collector's.
            asked_at = min(max(began, lane.ready_at), began + quiet_timeout)
            limit = min(
                deadline, max(asked_at, heard_at.get(lane.endpoint.address, 0)) + quiet_timeout
            )
            return began if lane.cannot_meet(demands[lane]) or lane.not_before > limit else limit

        # A busy collector serves the lanes in turn, and an answer to one extends the wait for all.
        heard_at: dict[str, float] = {}
        unmet = self._lanes
        with self._progress, self._awaiting():
            while True:
                for lane in unmet:
                    address = lane.endpoint.address
                    heard_at[address] = max(heard_at.get(address, 0), lane.accepted_at)
                if not (unmet := [lane for lane in unmet if not lane.has_met(demands[lane])]):
                    return True
                if (left := max(map(gives_up_at, unmet)) - time.monotonic()) <= 0:
                    return False
                self._progress.wait(min(left, threading.TIMEOUT_MAX))

    @contextlib.contextmanager
    def _awaiting(self) -> Iterator[None]:
        for lane in self._lanes:
            lane.waiters += 1
        try:
            yield
        finally:
            for lane in self._lanes:
                lane.waiters -= 1

    def _backlog(self, until: float) -> tuple[Backlog, Path | None]:
        """What is left, and the first folder that has any of it."""
        backlogs = {}
        for run in self._claims.folders():
            lanes = (lane for sender in self._lanes for lane in sender.lanes)
            positions = {lane: self._claims.position(run, lane) for lane in lanes}
            with contextlib.suppress(JournalError, OSError):
                backlogs[run] = unacknowledged(run, positions, until)
        first = next((run for run, left in backlogs.items() if left.logs or left.spans), None)
        return Backlog.total(backlogs.values()), first

    def _why(self) -> str:
        if self.started and any(lane.thread is None for lane in self._lanes):
            return "the sandbox is at its limit of threads"
        failures = [(lane.endpoint, failure) for lane in self._lanes if (failure := lane.failure)]
        for to, failure in failures:
            if not self._notices.has_told(to, failure):
                return notices.explain(to, failure)
        return "" if failures else "the collector did not acknowledge them in time"
