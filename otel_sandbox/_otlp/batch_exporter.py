"""Sends the next pending records, and works out whether a refusal is the fault of a record."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from otel_sandbox._otlp import encoder, gaps
from otel_sandbox._otlp.encoder import Piece
from otel_sandbox._otlp.endpoint import Endpoint
from otel_sandbox._otlp.notices import Notices
from otel_sandbox._otlp.pending import PendingRecords
from otel_sandbox._otlp.protocols import open_transport
from otel_sandbox._otlp.retry import RequestSize
from otel_sandbox._otlp.transport import ExportResult, ExportStatus, Transport
from otel_sandbox._schema import Event, Log, Span


class BatchExporter:
    """Belongs to one lane's thread. `logs` is where it reports what is lost."""

    def __init__(self, endpoint: Endpoint, logs: Endpoint, notices: Notices) -> None:
        self._endpoint = endpoint
        self._logs = logs
        self._notices = notices
        self._size = RequestSize()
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
        result, size = self._export(pending, batch)
        if result.status is ExportStatus.ACCEPTED:
            pending.remove(len(batch))
            return None
        if result.timed_out:
            self._size.timed_out(size)
            return result
        if len(batch) == 1 and batch[0].record_count == 1:
            self._size.explained()
            return self._judge_first(pending, result, size)
        return None if self._size.shrinks(result.status, size) else result

    def _export(self, pending: PendingRecords, batch: Sequence[Piece]) -> tuple[ExportResult, int]:
        request = encoder.request(batch)
        result = self.transport.export(request)
        if result.status is ExportStatus.ACCEPTED:
            self._size.accepted(len(request))
            self._note_acceptance(pending, batch, result)
        return result, len(request)

    def _note_acceptance(
        self, pending: PendingRecords, batch: Sequence[Piece], result: ExportResult
    ) -> None:
        count = sum(piece.record_count for piece in batch)
        rejected = min(result.rejected, count)
        self.accepted_at = time.monotonic()
        if batch[0] is self._last_accepted:
            return  # It was sent again only to try the collector.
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
        """A broken collector and a bad record look the same, until another record gets through."""
        status = result.status
        if not (retrials := self._size.retrials(status, size)):
            return result
        suspect = pending.single(0)
        for _ in range(retrials):
            control = self._send_another(pending, suspect) or result
            if control.status is not ExportStatus.ACCEPTED:
                self._refused_before = suspect
                return control
            # Twice in a row: a load balancer may alternate a good and a broken collector.
            for _ in range(2):
                result = self._export(pending, [suspect])[0]
                if result.status is ExportStatus.ACCEPTED:
                    pending.remove(1)
                    return None
                if result.status is not status:
                    return result
        self._notices.rejection(self._endpoint, 1, result.reason)
        self._give_up_first(pending, suspect)
        return None

    def _send_another(self, pending: PendingRecords, suspect: Piece) -> ExportResult | None:
        result = None
        for index, piece in self._controls(pending, suspect):
            result, _ = self._export(pending, [piece])
            if result.status is ExportStatus.ACCEPTED and index is not None:
                pending.remove(1, index)
            if result.status not in (ExportStatus.REFUSED, ExportStatus.DROPPED):
                break
        return result

    def _controls(
        self, pending: PendingRecords, suspect: Piece
    ) -> Iterator[tuple[int | None, Piece]]:
        """Records to try the collector with, each with its index if it is still waiting."""
        if len(pending) > 1:
            yield 1, pending.single(1)
        # Resending an accepted record duplicates it, so first let a brief outage pass.
        if self._last_accepted and (len(pending) > 1 or suspect is self._refused_before):
            self._last_accepted = pending.encoder.first_and_rest(self._last_accepted)[0]
            yield None, self._last_accepted
        if len(pending) > 2:
            # Bad records come in runs. By chance, some later attempt gets past the run.
            index = random.randrange(2, len(pending))
            yield index, pending.single(index)

    def _give_up_first(self, pending: PendingRecords, piece: Piece) -> None:
        record = piece.record
        if isinstance(record, Span):
            self._report(pending, gaps.for_refused(record))
            pending.remove(1)
        elif isinstance(record, Log) and record.event_name == Event.GAP:
            pending.remove(1)
        else:
            pending.replace_first(gaps.for_refused(record))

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
