"""Delivers one run's journal over OTLP, at least once, from background threads.

Every sandbox's relay imports this as it boots. Protobuf, HTTP, TLS and gRPC are imported later,
by the threads.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from otel_sandbox._journal.folder import LANES
from otel_sandbox._journal.reader import unacknowledged
from otel_sandbox._journal.runs import JournalError
from otel_sandbox._otlp import endpoint, notices
from otel_sandbox._otlp.claims import Claims
from otel_sandbox._otlp.lane import Demand, LaneSender
from otel_sandbox._otlp.transport import Verdict

# A thread that is resolving a name or connecting cannot be interrupted, and is left behind.
_STOP_TIMEOUT: Final = 0.5


class Undelivered(NamedTuple):
    """What is left of the signals that are sent."""

    logs: int = 0
    spans: int = 0
    message: str | None = None  # one line for the user, with the replay command
    why: str = ""  # the last failure, unless `say` has told of it already
    unreachable: frozenset[endpoint.Signal] = frozenset()


class Totals(NamedTuple):
    """What a sender has done so far."""

    logs: int
    spans: int
    rejected_logs: int
    rejected_spans: int
    damaged_bytes: int


class Sender:
    """`directories` lists the run's folders, and `say` tells the user; any thread may call them."""

    def __init__(
        self,
        directories: Callable[[], Sequence[Path]],
        environ: Mapping[str, str],
        say: Callable[[str], None],
    ) -> None:
        self.started = False
        self._claims = Claims(directories)
        self._notices = notices.Notices(say)
        self._progress = threading.Condition()
        logs, traces = (endpoint.load(signal, environ) for signal in endpoint.SIGNALS)
        self._lanes = [
            LaneSender(lane, to, logs, self._claims, self._notices, self._progress)
            for lane in reversed(LANES)
            if not (to := traces if lane == "spans" else logs).off
        ]

    def claim(self) -> None:
        """Take the sender lock now, or raise `SenderBusy`. Otherwise the threads wait for it."""
        self._claims.claim()

    def start(self) -> None:
        self.started = True
        for lane in self._lanes:
            for warning in lane.endpoint.warnings:
                self._notices.once(warning, warning)
            try:
                lane.thread.start()
            except RuntimeError as error:  # The sandbox is at its limit of threads.
                lane.stop()
                self._notices.once("threads", f"cannot deliver ({error})")

    def wake(self) -> None:
        """Call after each commit to the journal."""
        for lane in self._lanes:
            lane.wake()

    def flush(self, timeout: float) -> bool:
        """Whether all that was committed before the call is acknowledged.

        It returns early when waiting cannot help.
        """
        return self._wait(time.monotonic() + timeout, math.inf)

    def finish(self, deadline: float, exit_timeout: float) -> Undelivered:
        """Flush until `deadline`, or until `exit_timeout` passes without an acknowledgement."""
        if self._wait(deadline, exit_timeout):
            return Undelivered()
        logs = spans = 0
        first = None
        for run in self._claims.folders():
            positions = {one.lane: self._claims.position(run, one.lane) for one in self._lanes}
            with contextlib.suppress(JournalError, OSError):
                backlog = unacknowledged(run, positions)
                logs, spans = logs + backlog.logs, spans + backlog.spans
            if first is None and (logs or spans):
                first = run
        if first is None:
            return Undelivered()
        why = self._why()
        unreachable = frozenset(
            lane.endpoint.signal
            for lane in self._lanes
            if lane.failure and lane.failure.verdict in (Verdict.ABSENT, Verdict.UNAVAILABLE)
        )
        message = notices.replay_advice(logs, spans, why, first)
        return Undelivered(logs, spans, message, why, unreachable)

    def totals(self) -> Totals:
        accepted = dict.fromkeys(endpoint.SIGNALS, 0)
        for lane in self._lanes:
            accepted[lane.endpoint.signal] += lane.courier.accepted if lane.courier else 0
        rejected = self._notices.rejected
        return Totals(
            accepted["logs"],
            accepted["traces"],
            rejected["logs"],
            rejected["traces"],
            self._notices.damaged_bytes,
        )

    def stop(self) -> None:
        """End the threads and release the journal, without waiting for delivery."""
        for lane in self._lanes:
            lane.stop()
        with self._progress:
            self._progress.notify_all()
        deadline = time.monotonic() + _STOP_TIMEOUT
        for lane in self._lanes:
            if lane.thread.is_alive():
                lane.thread.join(deadline - time.monotonic())
        self._claims.release()
        self._notices.totals()

    def _wait(self, deadline: float, patience: float) -> bool:
        began = time.monotonic()
        try:
            demands = {lane: lane.demand() for lane in self._lanes}
        except OSError:
            return False

        def gives_up_at(lane: LaneSender, demand: Demand) -> float:
            accepted_at = lane.courier.accepted_at if lane.courier else began
            limit = min(deadline, max(began, accepted_at) + patience)
            return began if lane.cannot_meet(demand) or lane.not_before > limit else limit

        with self._progress:
            while unmet := [pair for pair in demands.items() if not pair[0].has_met(pair[1])]:
                left = max(gives_up_at(*pair) for pair in unmet) - time.monotonic()
                if left <= 0:
                    return False
                self._progress.wait(min(left, threading.TIMEOUT_MAX))
        return True

    def _why(self) -> str:
        failures = [(lane.endpoint, failure) for lane in self._lanes if (failure := lane.failure)]
        for to, failure in failures:
            if not self._notices.has_told(to, failure):
                return notices.explain(to, failure)
        return "" if failures else "the collector did not acknowledge them in time"
