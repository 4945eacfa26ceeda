"""Delivers one run's journal over OTLP, at least once, from background threads.

Every sandbox's relay imports this as it boots. Protobuf, HTTP, TLS and gRPC are imported later,
by the threads.
"""

from __future__ import annotations

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Final, NamedTuple

from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import Cursors, Lane
from otel_sandbox._journal.memory import MemoryLanes, Source
from otel_sandbox._journal.reader import Backlog, unacknowledged
from otel_sandbox._otlp.answers import Backoff, ExportResult, ExportStatus
from otel_sandbox._otlp.claims import Claims
from otel_sandbox._otlp.endpoint import SIGNALS, Endpoint, Signal, load
from otel_sandbox._otlp.notices import Notices, explain, replay_advice

if TYPE_CHECKING:
    from otel_sandbox._otlp.batches import BatchExporter
    from otel_sandbox._otlp.pending import PendingRecords

# A thread that is resolving a name or connecting cannot be interrupted, and is left behind.
_STOP_TIMEOUT: Final = 0.5
# Counting a backlog of small records can take many seconds. It gets this much of an exit's time,
# within the deadline, and the message says "at least" if that was not enough.
_COUNT_TIME: Final = 1.0
_COUNT_SHARE: Final = 0.05
# The lanes that each thread sends.
_APART: Final[Sequence[tuple[Lane, ...]]] = (("spans",), ("events",), ("lines",))
_IN_TIME_ORDER: Final[Sequence[tuple[Lane, ...]]] = (("spans",), ("lines", "events"))

# The least time between requests that are not full: a line waits no longer than this, and a
# chatty stream costs the collector 20 requests a second.
_BATCH_DELAY: Final = 0.05
# Shorter outages mend themselves, and are not worth a line in the workload's log.
_QUIET_OUTAGE: Final = 30.0
# Threads that import a package's circular modules side by side can see them half made.
_IMPORTING: Final = threading.Lock()

# A turn takes a few milliseconds, unless the disk is slow.
_TURN_TIMEOUT: Final = 0.02


class Undelivered(NamedTuple):
    """What is left of the signals that are sent."""

    logs: int = 0
    spans: int = 0
    message: str | None = None  # one line for the user, with the replay command
    why: str = ""  # the last failure, unless `warn` has told of it already
    unreachable: frozenset[Signal] = frozenset()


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
        self.claims = Claims(directories, memory)
        self.notices = Notices(warn)
        self.progress = threading.Condition()
        self.waiters = 0  # flushes and exits, counted under the lock of `progress`
        self.logs, traces = (load(signal, environ) for signal in SIGNALS)
        self._lanes = [
            LaneSender(self, lanes, to)
            for lanes in (_IN_TIME_ORDER if in_time_order else _APART)
            if not (to := traces if "spans" in lanes else self.logs).off
        ]

    def claim(self) -> None:
        """Take the sender lock now, or raise `SenderBusy`. Otherwise the threads wait for it."""
        self.claims.claim()

    def start(self) -> None:
        self.started = True
        for lane in self._lanes:
            for warning in lane.endpoint.warnings:
                self.notices.once(warning, warning)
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
        message = replay_advice(left, why, first)
        return Undelivered(left.logs, left.spans, message, why, unreachable)

    def totals(self) -> Totals:
        accepted = dict.fromkeys(SIGNALS, 0)
        for lane in self._lanes:
            accepted[lane.endpoint.signal] += lane.exporter.accepted if lane.exporter else 0
        lost = (self.notices.damaged_bytes, self.notices.rejected)
        return Totals(accepted["logs"], accepted["traces"], *lost)

    def stop(self) -> None:
        """End the threads and release the journal, without waiting for delivery."""
        for lane in self._lanes:
            lane.stop()
        with self.progress:
            self.progress.notify_all()
        deadline = time.monotonic() + _STOP_TIMEOUT
        for lane in self._lanes:
            if lane.thread is not None:
                lane.thread.join(deadline - time.monotonic())
        self.claims.release()
        self.notices.totals()

    def _wait(self, deadline: float, quiet_timeout: float) -> bool:
        """Starts over if records go from memory to the disk meanwhile, which moves their ends."""
        self.wake()
        memory = self.claims.memory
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
        with self.progress, self._awaiting():
            while True:
                for lane in unmet:
                    address = lane.endpoint.address
                    heard_at[address] = max(heard_at.get(address, 0), lane.accepted_at)
                if not (unmet := [lane for lane in unmet if not lane.has_met(demands[lane])]):
                    return True
                if (left := max(map(gives_up_at, unmet)) - time.monotonic()) <= 0:
                    return False
                self.progress.wait(min(left, threading.TIMEOUT_MAX))

    @contextlib.contextmanager
    def _awaiting(self) -> Iterator[None]:
        self.waiters += 1
        try:
            yield
        finally:
            self.waiters -= 1

    def _backlog(self, until: float) -> tuple[Backlog, Path | None]:
        """What is left, and the first folder that has any of it."""
        backlogs = {}
        for run in self.claims.folders():
            lanes = (lane for sender in self._lanes for lane in sender.lanes)
            positions = {lane: self.claims.position(run, lane) for lane in lanes}
            with contextlib.suppress(JournalError, OSError):
                backlogs[run] = unacknowledged(run, positions, until)
        first = next((run for run, left in backlogs.items() if left.logs or left.spans), None)
        return Backlog.total(backlogs.values()), first

    def _why(self) -> str:
        if self.started and any(lane.thread is None for lane in self._lanes):
            return "the sandbox is at its limit of threads"
        failures = [(lane.endpoint, failure) for lane in self._lanes if (failure := lane.failure)]
        for to, failure in failures:
            if not self.notices.has_told(to, failure):
                return explain(to, failure)
        return "" if failures else "the collector did not acknowledge them in time"


class Demand(NamedTuple):
    """What one flush waits for."""

    number: int
    ends: dict[tuple[Source, Lane], int]


class LaneSender:
    """The thread that delivers one lane: when it looks at the journal, and when it waits.

    It works in rounds. A round sends what the lane holds, and ends early at a failure. Several
    `lanes` are sent as one, in order of time.
    """

    def __init__(self, sender: Sender, lanes: tuple[Lane, ...], endpoint: Endpoint) -> None:
        self.lanes = lanes
        self.endpoint = endpoint
        self.failure: ExportResult | None = None  # of the last round
        self.not_before = 0.0  # as the collector demands
        self.ready_at = math.inf  # when it had loaded what it needs for a first request
        self.exporter: BatchExporter | None = None
        self.thread: threading.Thread | None = None
        self._has_no_thread = False  # it was refused one
        self._sender = sender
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
            with self._sender.progress, contextlib.suppress(RuntimeError):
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
        with self._sender.progress:
            ends = self._sender.claims.ends(self.lanes)
            demand = self._demand = Demand(self._demand.number + 1, ends)
        self._hurried.set()
        self._written.set()
        return demand

    def has_met(self, demand: Demand) -> bool:
        return self._drained >= demand.number or all(
            self._sender.claims.position(*place) >= end for place, end in demand.ends.items()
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
                if self.exporter is not None:
                    self.exporter.start_over()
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
        claimed = self._sender.claims.claim()
        exporter = self.exporter = self.exporter or self._new_exporter()
        if memory := self._sender.claims.memory:
            exporter.note_thinnings(memory.thinnings)
        for run, cursors in claimed.items():
            pending = exporter.pending(run, {lane: cursors.position(lane) for lane in self.lanes})
            failure = self._send(exporter, pending, cursors)
            if len(pending):
                self._written.set()
                return failure
        self.failure = None
        self._drained = number
        return None

    def _new_exporter(self) -> BatchExporter:
        with _IMPORTING:
            from otel_sandbox._otlp.batches import BatchExporter

            exporter = BatchExporter(self.endpoint, self._sender.logs, self._sender.notices)
        self.ready_at = time.monotonic()
        return exporter

    def _send(
        self, exporter: BatchExporter, pending: PendingRecords, cursors: Cursors | MemoryLanes
    ) -> ExportResult | None:
        """Send all but a last small request, which is left to grow until the next round."""
        is_due = True
        while not self._stopped.is_set():
            with (
                self._sender.gil_handoff.take()
                if "lines" in self.lanes
                else contextlib.nullcontext()
            ):
                pending.fill()
            exporter.report_damage(pending)
            for lane, position in pending.positions.items():
                cursors.move(lane, position)
                is_due = is_due or position < self._demand.ends.get((pending.run, lane), 0)
            if cursors.error is not None:
                message = f"cannot note what is delivered in {pending.run}"
                why = cursors.error.strerror
                self._sender.notices.once(message, f"{message} ({why}); a later replay repeats it")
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
            self._sender.notices.failure(self.endpoint, failure)
        delay = self._backoff.after(failure, is_awaited=self._sender.waiters > 0)
        self._next_round, self.not_before = now + delay.backoff, now + delay.demanded
        self.failure = failure
        if is_denied or is_unwanted:
            self._despaired = number
        self._written.set()

    def _announce(self) -> None:
        with self._sender.progress:
            self._sender.progress.notify_all()


class GilHandoff:
    """Lets the thread that fills the journal and the one that encodes it work in long turns.

    Left alone, they pass the GIL back and forth at every scan and checksum, from one core to
    another, which costs a fifth of the speed in a flood. Nothing but speed depends on these turns.
    """

    def __init__(self) -> None:
        self._working = threading.Lock()
        # Held while waiting, so that whoever has just had a turn cannot take the next.
        self._next = threading.Lock()

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with self._next:
            has_it = self._working.acquire(timeout=_TURN_TIMEOUT)
        try:
            yield
        finally:
            if has_it:
                self._working.release()
