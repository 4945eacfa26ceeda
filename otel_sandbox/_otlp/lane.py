"""The thread that delivers one lane: when it looks at the journal, and when it waits."""

from __future__ import annotations

import contextlib
import math
import random
import threading
import time
from typing import TYPE_CHECKING, Final, NamedTuple

from otel_sandbox._journal.cursors import Cursors
from otel_sandbox._journal.errors import JournalError
from otel_sandbox._journal.folder import Lane
from otel_sandbox._journal.memory import MemoryLanes
from otel_sandbox._otlp.claims import Claims, Source
from otel_sandbox._otlp.endpoint import Endpoint
from otel_sandbox._otlp.gil_handoff import GilHandoff
from otel_sandbox._otlp.notices import Notices
from otel_sandbox._otlp.retry import Backoff
from otel_sandbox._otlp.transport import ExportResult, ExportStatus

if TYPE_CHECKING:
    from otel_sandbox._otlp.batch_exporter import BatchExporter
    from otel_sandbox._otlp.pending import PendingRecords

# The least time between requests that are not full: a line waits no longer than this, and a
# chatty stream costs the collector 20 requests a second.
_BATCH_DELAY: Final = 0.05
# Shorter outages mend themselves, and are not worth a line in the workload's log.
_QUIET_OUTAGE: Final = 30.0
# Threads that import a package's circular modules side by side can see them half made.
_IMPORTING: Final = threading.Lock()


class Demand(NamedTuple):
    """What one flush waits for."""

    number: int
    ends: dict[tuple[Source, Lane], int]


class LaneSender:
    """Works in rounds. A round sends what the lane holds, and ends early at a failure.

    Several `lanes` are sent as one, in order of time.
    """

    def __init__(
        self,
        lanes: tuple[Lane, ...],
        endpoint: Endpoint,
        logs: Endpoint,
        claims: Claims,
        notices: Notices,
        progress: threading.Condition,
        gil_handoff: GilHandoff,
    ) -> None:
        self.lanes = lanes
        self.endpoint = endpoint
        self.failure: ExportResult | None = None  # of the last round
        self.not_before = 0.0  # as the collector demands
        self.ready_at = math.inf  # when it had loaded what it needs for a first request
        self.waiters = 0  # flushes and exits, counted under the lock of `progress`
        self.exporter: BatchExporter | None = None
        self.thread: threading.Thread | None = None
        self._has_no_thread = False  # it was refused one
        self._logs = logs
        self._claims = claims
        self._notices = notices
        self._progress = progress
        self._gil_handoff = gil_handoff
        self._pending_by_run: dict[Source, PendingRecords] = {}
        self._thinnings = 0
        self._backoff = Backoff(random.random)
        self._next_round = 0.0
        self._failing_since = 0.0
        self._demand = Demand(0, {})
        # The last flush request that a round has met, or has failed for good.
        self._drained = self._despaired = 0
        self._written = threading.Event()
        self._hurried = threading.Event()
        self._stopped = threading.Event()
        self._written.set()

    @property
    def accepted_at(self) -> float:
        return self.exporter.accepted_at if self.exporter else 0.0

    def start(self) -> None:
        """Does nothing while the sandbox is at its limit of threads, so call it again."""
        if self.thread is None:
            with self._progress, contextlib.suppress(RuntimeError):
                if self.thread is None:
                    name = f"otlp-{self.lanes[0]}"
                    thread = threading.Thread(target=self._run, name=name, daemon=True)
                    thread.start()
                    self.thread = thread
            self._has_no_thread = self.thread is None

    def wake(self) -> None:
        if not self._written.is_set():
            self._written.set()

    def demand(self) -> Demand:
        """Ask for all that is in the journal now to go without delay."""
        with self._progress:
            ends = self._claims.ends(self.lanes)
            demand = self._demand = Demand(self._demand.number + 1, ends)
        self._hurried.set()
        self._written.set()
        return demand

    def has_met(self, demand: Demand) -> bool:
        return self._drained >= demand.number or all(
            self._claims.position(*place) >= end for place, end in demand.ends.items()
        )

    def cannot_meet(self, demand: Demand) -> bool:
        return self._has_no_thread or self._stopped.is_set() or self._despaired >= demand.number

    def stop(self) -> None:
        for event in (self._stopped, self._hurried, self._written):
            event.set()
        if self.exporter is not None:
            self.exporter.transport.interrupt()

    def _run(self) -> None:
        while self._wait_for_round():
            number = self._demand.number
            try:
                failure = self._round(number)
            except (JournalError, OSError) as error:
                failure = ExportResult(ExportStatus.UNAVAILABLE, str(error))
            except Exception as error:
                fault = self.endpoint.without_secrets(f"{type(error).__name__}: {error}")
                failure = ExportResult(ExportStatus.DENIED, f"the sender failed with {fault}")
                self._pending_by_run.clear()  # They start again from the cursors.
                if self.exporter is not None:
                    self.exporter.transport.close()
            if failure is not None and not self._stopped.is_set():
                self._fail(failure, number)
            self._announce()
        if self.exporter is not None:
            self.exporter.transport.close()

    def _wait_for_round(self) -> bool:
        self._written.wait()
        self._hurried.wait(self._next_round - time.monotonic())
        self._stopped.wait(self.not_before - time.monotonic())
        if self._hurried.is_set():
            self._hurried.clear()
            self._backoff.reset()  # Someone is waiting, so the next attempts come soon too.
        self._written.clear()
        self._next_round = time.monotonic() + _BATCH_DELAY
        return not self._stopped.is_set()

    def _round(self, number: int) -> ExportResult | None:
        claimed = self._claims.claim()
        exporter = self.exporter = self.exporter or self._new_exporter()
        if (memory := self._claims.memory) and memory.thinnings != self._thinnings:
            self._thinnings = memory.thinnings
            self._pending_by_run.clear()  # Or records would arrive that a gap counts as missing.
        for run, cursors in claimed.items():
            positions = {lane: cursors.position(lane) for lane in self.lanes}
            pending = self._pending_by_run.get(run)
            # In memory the writer moves a cursor too, past what it has taken to the disk.
            if pending is None or any(pending.positions[k] < at for k, at in positions.items()):
                from otel_sandbox._otlp.pending import PendingRecords  # loaded by now.

                pending = PendingRecords(run, positions, self.endpoint.limits)
                self._pending_by_run[run] = pending
            failure = self._send(exporter, pending, cursors)
            if len(pending):
                self._written.set()
                return failure
        self.failure = None
        self._drained = number
        return None

    def _new_exporter(self) -> BatchExporter:
        with _IMPORTING:
            from otel_sandbox._otlp.batch_exporter import BatchExporter

            exporter = BatchExporter(self.endpoint, self._logs, self._notices)
        self.ready_at = time.monotonic()
        return exporter

    def _send(
        self, exporter: BatchExporter, pending: PendingRecords, cursors: Cursors | MemoryLanes
    ) -> ExportResult | None:
        """Send all but a last small request, which is left to grow until the next round."""
        is_due = True
        while not self._stopped.is_set():
            with self._gil_handoff.take() if "lines" in self.lanes else contextlib.nullcontext():
                pending.fill()
            exporter.report_damage(pending)
            for lane, position in pending.positions.items():
                cursors.move(lane, position)
                is_due = is_due or position < self._demand.ends.get((pending.run, lane), 0)
            if cursors.error is not None:
                message = f"cannot note what is delivered in {pending.run}"
                why = cursors.error.strerror
                self._notices.once(message, f"{message} ({why}); a later replay repeats it")
            self._announce()
            if not len(pending) or not (is_due or exporter.has_full_request(pending)):
                break
            if self.endpoint.problem:
                return ExportResult(ExportStatus.DENIED, self.endpoint.problem)
            before = exporter.accepted_at
            failure = exporter.send(pending)
            if exporter.accepted_at > before:
                self.failure = None
                self._backoff.reset()
                is_due = False
            if failure is not None:
                return failure
        return None

    def _fail(self, failure: ExportResult, number: int) -> None:
        now = time.monotonic()
        self.ready_at = min(self.ready_at, now)
        if self.failure is None:
            self._failing_since = now
        # With no endpoint set and no collector there, the user means to keep a journal only.
        is_unwanted = failure.status is ExportStatus.ABSENT and self.endpoint.is_default
        is_denied = failure.status is ExportStatus.DENIED
        if is_denied or (not is_unwanted and now - self._failing_since >= _QUIET_OUTAGE):
            self._notices.failure(self.endpoint, failure)
        delay = self._backoff.after(failure, is_awaited=self.waiters > 0)
        self._next_round, self.not_before = now + delay.backoff, now + delay.demanded
        self.failure = failure
        if is_denied or is_unwanted:
            self._despaired = number
        self._written.set()

    def _announce(self) -> None:
        with self._progress:
            self._progress.notify_all()
