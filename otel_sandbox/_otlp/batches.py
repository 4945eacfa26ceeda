"""Sends the next pending records, and works out whether a refusal is the fault of a record.

A refused request is halved. A lone record is given up only if it is refused both before and after
another is accepted, and a gap takes its place. If even that gap is refused, it is for its time,
and then what is older still is too old as well.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Final

from otel_sandbox._journal.limits import Losses, is_gap, stream_of
from otel_sandbox._journal.memory import Source
from otel_sandbox._otlp import encoder
from otel_sandbox._otlp.answers import ExportResult, ExportStatus, RequestSize
from otel_sandbox._otlp.encoder import Piece
from otel_sandbox._otlp.endpoint import Endpoint
from otel_sandbox._otlp.notices import Notices
from otel_sandbox._otlp.pending import PendingRecords, Positions
from otel_sandbox._otlp.protocols import Transport, open_transport
from otel_sandbox._schema import NO_SPAN, Attr, Lines, Log, Record, Span, gap_event

# A trial sends records out of order or twice, which a few server errors by chance must not cause.
_ERRORS_BEFORE_TRIAL: Final = 5
_MAY_BE_THE_RECORDS: Final = (ExportStatus.REFUSED, ExportStatus.ERRORED, ExportStatus.DROPPED)

# These gaps are in no journal, so their uids come from what they stand for. The ranges lie on
# either side of those that the journal's reader gives to damage.
_REJECTED_SEQUENCES: Final = range(800_000_000_000, 900_000_000_000)
_SPAN_SEQUENCES: Final = range(990_000_000_000, 1_000_000_000_000)


class BatchExporter:
    """Belongs to one lane's thread. `logs` is where it reports what is lost."""

    def __init__(self, endpoint: Endpoint, logs: Endpoint, notices: Notices) -> None:
        self._endpoint = endpoint
        self._logs = logs
        self._notices = notices
        self._size = RequestSize()
        self._pending: dict[Source, PendingRecords] = {}
        self._thinnings = 0
        self._seeks_too_old = False
        self._last_accepted: Piece | None = None
        self._refused_before: Piece | None = None
        self.transport: Transport = open_transport(endpoint)
        self.accepted_at = 0.0
        self.accepted = 0  # records

    def pending(self, run: Source, positions: Positions) -> PendingRecords:
        """What has been read ahead from these cursors."""
        pending = self._pending.get(run)
        # In memory the writer moves a cursor too, past what it has taken to the disk.
        if pending is None or any(pending.positions[k] < at for k, at in positions.items()):
            pending = self._pending[run] = PendingRecords(run, positions, self._endpoint.limits)
        return pending

    def note_thinnings(self, count: int) -> None:
        if count != self._thinnings:
            self._thinnings = count
            self._pending.clear()  # Or records would arrive that a gap counts as missing.

    def start_over(self) -> None:
        """From the cursors, on a new connection."""
        self._pending.clear()
        self.transport.close()

    def has_full_request(self, pending: PendingRecords) -> bool:
        return len(pending.front(self._size.limit)) < len(pending)

    def report_damage(self, pending: PendingRecords) -> None:
        """Reports what was found wrong in the journal while `pending` was filled."""
        while pending.damage:
            damage = pending.damage.pop(0)
            self._notices.damage(pending.run, damage)
            if damage.lane == "spans":
                self._report(pending, damage.gap)

    def send(self, pending: PendingRecords) -> ExportResult | None:
        """Make some headway, or return the failure that calls for a wait."""
        if self._seeks_too_old and self._last_accepted:
            # The age limit lies somewhere before the last record that was accepted.
            if (index := pending.halfway_to(self._last_accepted.time_ns)) is not None:
                return self._judge(pending, index, *self._export(pending, [pending.single(index)]))
            self._seeks_too_old = False
        batch = pending.front(self._size.limit)
        result, size = self._export(pending, batch)
        if result.status is ExportStatus.ACCEPTED:
            pending.remove(len(batch))
            return None
        if result.timed_out:
            self._size.timed_out(size)
            return result
        if result.throttled:
            self._size.throttled(size)
            return result
        if len(batch) == 1 and batch[0].record_count == 1:
            self._size.explained()
            return self._judge(pending, 0, result, size)
        return None if self._size.shrinks(result.status, size) else result

    def _export(
        self, pending: PendingRecords, batch: Sequence[Piece], is_copy: bool = False
    ) -> tuple[ExportResult, int]:
        """A copy is sent only to try the collector, and is not counted."""
        request = encoder.request(batch)
        result = self.transport.export(request)
        if result.status is ExportStatus.ACCEPTED:
            self._size.accepted(len(request))
            self.accepted_at, self._last_accepted = time.monotonic(), batch[-1]
            if not is_copy:
                self._note_acceptance(pending, batch, result)
        return result, len(request)

    def _note_acceptance(
        self, pending: PendingRecords, batch: Sequence[Piece], result: ExportResult
    ) -> None:
        count = sum(piece.record_count for piece in batch)
        rejected = min(result.rejected, count)
        self.accepted += count - rejected
        if rejected:
            self._notices.rejection(self._endpoint, rejected, result.reason)
            self._report(pending, _gap_for_rejected([piece.record for piece in batch], rejected))
        elif result.reason:
            self._notices.once("warning", f"{self._endpoint.address} warns: {result.reason}")

    def _judge(
        self, pending: PendingRecords, index: int, result: ExportResult, size: int
    ) -> ExportResult | None:
        """Acts on the answer to a lone record.

        A broken collector and a bad record look the same, until another record gets through.
        """
        suspect, status = pending.single(index), result.status
        retrials = self._size.retrials(status, size)
        if status is ExportStatus.ERRORED and suspect is not self._refused_before:
            result = self._repeat(pending, suspect, result, _ERRORS_BEFORE_TRIAL)
        for attempts in retrials:
            if result.status is not status:
                break
            control = self._send_another(pending, suspect, status) or result
            if control.status is not ExportStatus.ACCEPTED:
                self._refused_before = suspect
                return control
            result = self._repeat(pending, suspect, result, attempts)
        if result.status is ExportStatus.ACCEPTED:
            pending.remove(1, index)
        elif retrials and result.status is status:
            self._give_up(pending, index, result.reason)
        else:
            self._seeks_too_old = False
            return result
        return None

    def _repeat(
        self, pending: PendingRecords, suspect: Piece, result: ExportResult, times: int
    ) -> ExportResult:
        """Sends it again, until the answer is of another kind."""
        for _ in range(times):
            if (again := self._try(pending, suspect, result.status)).status is not result.status:
                return again
        return result

    def _try(
        self, pending: PendingRecords, piece: Piece, charge: ExportStatus, is_copy: bool = False
    ) -> ExportResult:
        """One request of a trial, whose suspect has met with `charge`.

        If one collector behind a balancer is down, a trial never gets its answers in a row.
        """
        result, _ = self._export(pending, [piece], is_copy)
        if charge is ExportStatus.REFUSED and result.may_pass_at_once:
            result, _ = self._export(pending, [piece], is_copy)
        return result

    def _send_another(
        self, pending: PendingRecords, suspect: Piece, status: ExportStatus
    ) -> ExportResult | None:
        result = None
        if len(pending) > 1 and not self._seeks_too_old:
            result = self._try(pending, pending.single(1), status)
            if result.status is ExportStatus.ACCEPTED:
                pending.remove(1, 1)
        copies = self._copies(pending, suspect, status)
        while (not result or result.status in _MAY_BE_THE_RECORDS) and (copy := next(copies, None)):
            result = self._try(pending, copy, status, is_copy=True)
        return result

    def _copies(
        self, pending: PendingRecords, suspect: Piece, status: ExportStatus
    ) -> Iterator[Piece]:
        """One that is accepted arrives twice, so a passing fault first gets time to pass."""
        is_again = suspect is self._refused_before
        if self._last_accepted and (len(pending) > 1 or is_again):
            yield pending.encoder.split(self._last_accepted, 1)[0]
        if is_again and len(pending) > 1:  # Bad records come in runs, and so do old ones.
            yield from pending.samples(thorough=status is ExportStatus.REFUSED)

    def _give_up(self, pending: PendingRecords, index: int, reason: str) -> None:
        record = pending.single(index).record
        if is_gap(record):
            # The backend can have nothing against our own few words, so it is their time.
            if count := pending.give_up_to(index):
                self._notices.rejection(self._endpoint, count, reason)
            self._seeks_too_old = True
            return
        self._notices.rejection(self._endpoint, 1, reason)
        if isinstance(record, Span):
            self._report(pending, _gap_for_refused(record))
            pending.remove(1, index)
        else:
            pending.replace(index, _gap_for_refused(record))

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


def _gap_for_refused(record: Record) -> Log:
    """For one line, log record or span. The gap takes a log record's place, and its uid."""
    if isinstance(record, Span):
        return _gap_for_spans([record], 1, "refused")
    losses = Losses()
    losses.count(record, "refused")
    return losses.take(record.ids)[0]


def _gap_for_rejected(request: Sequence[Record], count: int) -> Log:
    """For a partial success, which does not say which records it left out.

    So the gap names a span or a stream only if the whole request was of one.
    """
    logs = [record for record in request if not isinstance(record, Span)]
    if not logs:
        return _gap_for_spans(
            [span for span in request if isinstance(span, Span)], count, "rejected"
        )
    first = logs[0]
    is_output = all(isinstance(log, Lines) or stream_of(log) for log in logs)
    ids = first.ids if is_output and all(log.ids == first.ids for log in logs) else NO_SPAN
    stream = stream_of(first) if len(set(map(stream_of, logs))) == 1 else None
    gap = gap_event(first.resource, ids, first.time_ns, "rejected", count, None, stream)
    return gap._replace(sequence=_REJECTED_SEQUENCES[first.sequence % len(_REJECTED_SEQUENCES)])


def _gap_for_spans(spans: Sequence[Span], count: int, reason: str) -> Log:
    first = spans[0]
    ids = first.ids if len(spans) == 1 else NO_SPAN
    gap = gap_event(first.resource, ids, first.end_ns, reason, None, None)
    return gap._replace(
        body=f"Spans are missing: the collector {reason} {count}.",
        attributes={**gap.attributes, Attr.GAP_SPANS: count},
        sequence=_SPAN_SEQUENCES[first.ids.span_id % len(_SPAN_SEQUENCES)],
    )
