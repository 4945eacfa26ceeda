"""Sends the next pending records, and works out whether a refusal is the fault of a record."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Final

from otel_sandbox._otlp import encoder, gaps
from otel_sandbox._otlp.encoder import Piece
from otel_sandbox._otlp.endpoint import Endpoint
from otel_sandbox._otlp.notices import Notices
from otel_sandbox._otlp.pending import PendingRecords
from otel_sandbox._otlp.protocols import open_transport
from otel_sandbox._otlp.retry import RequestSize
from otel_sandbox._otlp.series import RefusalSeries
from otel_sandbox._otlp.transport import ExportResult, ExportStatus, Transport
from otel_sandbox._schema import Log, Span

# A trial sends records out of order or twice, which a few server errors by chance must not cause.
_ERRORS_BEFORE_TRIAL: Final = 5
_MAY_BE_THE_RECORDS: Final = (ExportStatus.REFUSED, ExportStatus.ERRORED, ExportStatus.DROPPED)


class BatchExporter:
    """Belongs to one lane's thread. `logs` is where it reports what is lost."""

    def __init__(self, endpoint: Endpoint, logs: Endpoint, notices: Notices) -> None:
        self._endpoint = endpoint
        self._logs = logs
        self._notices = notices
        self._size = RequestSize()
        self._series = RefusalSeries()
        self._last_accepted: Piece | None = None
        self._refused_before: Piece | None = None
        self.transport: Transport = open_transport(endpoint)
        self.accepted_at = 0.0
        self.accepted = 0  # records

    def has_full_request(self, pending: PendingRecords) -> bool:
        return len(pending.front(self._size.limit)) < len(pending)

    def report_damage(self, pending: PendingRecords) -> None:
        """Reports what was found wrong in the journal while `pending` was filled."""
        while pending.damage:
            damage = pending.damage.pop(0)
            self._notices.damage(pending.run, damage.size)
            if damage.lane == "spans":
                self._report(pending, damage.gap)

    def send(self, pending: PendingRecords) -> ExportResult | None:
        """Make some headway, or return the failure that calls for a wait."""
        batch = pending.front(self._size.limit)
        if pending.is_series_gap(batch[0].record):
            self._series.end()
        if self._series.stretch:
            return self._try_stretch(pending)
        result, size = self._export(pending, batch)
        if result.status is ExportStatus.ACCEPTED:
            pending.remove(len(batch))
            if not all(gaps.is_gap(piece.record) for piece in batch):
                self._series.end()
            return None
        if result.timed_out:
            self._size.timed_out(size)
            return result
        if len(batch) == 1 and batch[0].record_count == 1:
            self._size.explained()
            return self._judge_first(pending, result, size)
        return None if self._size.shrinks(result.status, size) else result

    def _export(
        self, pending: PendingRecords, batch: Sequence[Piece], is_copy: bool = False
    ) -> tuple[ExportResult, int]:
        """A copy is sent only to try the collector, and is not counted."""
        request = encoder.request(batch)
        result = self.transport.export(request)
        if result.status is ExportStatus.ACCEPTED:
            self._size.accepted(len(request))
            self.accepted_at = time.monotonic()
            if is_copy:
                self._last_accepted = batch[-1]
            else:
                self._note_acceptance(pending, batch, result)
        return result, len(request)

    def _note_acceptance(
        self, pending: PendingRecords, batch: Sequence[Piece], result: ExportResult
    ) -> None:
        count = sum(piece.record_count for piece in batch)
        rejected = min(result.rejected, count)
        self.accepted += count - rejected
        self._last_accepted = batch[-1]
        if rejected:
            self._notices.rejection(self._endpoint, rejected, result.reason)
            self._report(pending, gaps.for_rejected([piece.record for piece in batch], rejected))
        elif result.reason:
            self._notices.once("warning", f"{self._endpoint.address} warns: {result.reason}")

    def _judge_first(
        self, pending: PendingRecords, result: ExportResult, size: int
    ) -> ExportResult | None:
        suspect = pending.single(0)
        is_at_fault, result = self._retry(pending, suspect, result, size)
        if is_at_fault:
            self._give_up_first(pending, suspect, result.reason)
        elif result.status is ExportStatus.ACCEPTED:
            pending.remove(1)
        else:
            return result
        return None

    def _try_stretch(self, pending: PendingRecords) -> ExportResult | None:
        stretch = pending.stretch(self._series.stretch)
        count = sum(piece.record_count for piece in stretch.values())
        last = max(stretch)
        result, size = self._export(pending, [stretch[last]])
        is_at_fault, result = self._retry(pending, stretch[last], result, size)
        if is_at_fault:
            self._give_up_stretch(pending, stretch, result.reason)
            self._series.stretch_refused(count)
        elif result.status is ExportStatus.ACCEPTED:
            pending.remove(1, last)
            self._series.stretch_accepted(count)
        else:
            return result
        return None

    def _retry(
        self, pending: PendingRecords, suspect: Piece, result: ExportResult, size: int
    ) -> tuple[bool, ExportResult]:
        """Whether a lone record is at fault for `result`, and the last answer.

        A broken collector and a bad record look the same, until another record gets through.
        """
        status = result.status
        retrials = self._size.retrials(status, size)
        if status is ExportStatus.ERRORED and suspect is not self._refused_before:
            result = self._repeat(pending, suspect, result, _ERRORS_BEFORE_TRIAL)
        for attempts in retrials:
            if result.status is not status:
                break
            control = self._send_another(pending, suspect, status) or result
            if control.status is not ExportStatus.ACCEPTED:
                self._refused_before = suspect
                return False, control
            result = self._repeat(pending, suspect, result, attempts)
        return bool(retrials) and result.status is status, result

    def _repeat(
        self, pending: PendingRecords, suspect: Piece, result: ExportResult, times: int
    ) -> ExportResult:
        """Sends it again, until the answer is of another kind."""
        for _ in range(times):
            if (again := self._export(pending, [suspect])[0]).status is not result.status:
                return again
        return result

    def _send_another(
        self, pending: PendingRecords, suspect: Piece, status: ExportStatus
    ) -> ExportResult | None:
        result = None
        for index, piece in self._controls(pending, suspect, status):
            result, _ = self._export(pending, [piece], is_copy=index is None)
            if result.status is ExportStatus.ACCEPTED and index is not None:
                pending.remove(1, index)
            if result.status not in _MAY_BE_THE_RECORDS:
                break
        return result

    def _controls(
        self, pending: PendingRecords, suspect: Piece, status: ExportStatus
    ) -> Iterator[tuple[int | None, Piece]]:
        """Records to try the collector with, each with its index unless it is a copy."""
        has_others = len(pending) > 1 and not self._series.stretch
        is_again = suspect is self._refused_before
        if has_others:
            yield 1, pending.single(1)
        # One that was accepted arrives twice, so a passing fault first gets time to pass.
        if self._last_accepted and (len(pending) > 1 or is_again):
            yield None, pending.encoder.split(self._last_accepted, 1)[0]
        if has_others and len(pending) > 2:
            # Bad records come in runs. By chance, some later attempt gets past the run.
            index = random.randrange(2, len(pending))
            yield index, pending.single(index)
        # All but the newest may be too old for the backend.
        if is_again and status is ExportStatus.REFUSED:
            if newest := pending.newest():
                yield None, newest
            elif has_others:
                yield pending.last_single()

    def _give_up_first(self, pending: PendingRecords, piece: Piece, reason: str) -> None:
        record = piece.record
        if gaps.is_gap(record):
            # The backend can have nothing against our own few words, so it is their time.
            self._series.record_refused(for_its_content=False)
            pending.give_up({0: piece})
            return
        self._series.record_refused(for_its_content=True)
        self._notices.rejection(self._endpoint, 1, reason)
        if isinstance(record, Span):
            self._report(pending, gaps.for_refused(record))
            pending.remove(1)
        elif self._series.stretch:  # A gap in its place would be accepted, and end the series.
            pending.give_up({0: piece})
        else:
            pending.replace_first(gaps.for_refused(record))

    def _give_up_stretch(
        self, pending: PendingRecords, stretch: dict[int, Piece], reason: str
    ) -> None:
        lost = [piece for piece in stretch.values() if not gaps.is_gap(piece.record)]
        if lost:
            count = sum(piece.record_count for piece in lost)
            self._notices.rejection(self._endpoint, count, reason)
        if spans := [piece.record for piece in lost if isinstance(piece.record, Span)]:
            gap = gaps.for_spans(spans, len(spans), "refused")
            self._report(pending, gap._replace(time_ns=time.time_ns()))
        pending.give_up(stretch)

    def _report(self, pending: PendingRecords, gap: Log) -> None:
        """One attempt, whatever its answer: spans must go on flowing to a backend that takes no
        logs, and a gap that is rejected must not call for another.
        """
        request = encoder.request(pending.encoder.pieces(gap, 0))
        if self._endpoint is self._logs:
            self.transport.export(request)
        elif not (self._logs.off or self._logs.problem):
            with closing(open_transport(self._logs)) as transport:
                transport.export(request)
