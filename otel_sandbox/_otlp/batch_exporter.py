"""Sends the front of an outbox, and works out whether a refusal is the fault of a record."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from otel_sandbox._otlp import encoder, gaps
from otel_sandbox._otlp.encoder import Piece
from otel_sandbox._otlp.endpoint import Endpoint
from otel_sandbox._otlp.notices import Notices
from otel_sandbox._otlp.pending import Outbox
from otel_sandbox._otlp.retry import RequestSize
from otel_sandbox._otlp.transport import Outcome, Transport, Verdict, open_transport
from otel_sandbox._schema import Event, Log, Span


class Courier:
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

    def has_full_request(self, outbox: Outbox) -> bool:
        return len(outbox.front(self._size.limit)) < len(outbox)

    def report_damage(self, outbox: Outbox) -> None:
        """What the journal showed while the outbox was filled."""
        while outbox.damage:
            damage = outbox.damage.pop(0)
            self._notices.damage(outbox.run, damage.size)
            if damage.lane == "spans":
                self._report(outbox, damage.gap)

    def send(self, outbox: Outbox) -> Outcome | None:
        """Make some headway, or return the failure that calls for a wait."""
        batch = outbox.front(self._size.limit)
        outcome, size = self._export(outbox, batch)
        if outcome.verdict is Verdict.ACCEPTED:
            outbox.remove(len(batch))
            return None
        if outcome.timed_out:
            self._size.timed_out(size)
            return outcome
        if len(batch) == 1 and batch[0].record_count == 1:
            self._size.explained()
            return self._judge_first(outbox, outcome, size)
        return None if self._size.shrinks(outcome.verdict, size) else outcome

    def _export(self, outbox: Outbox, batch: Sequence[Piece]) -> tuple[Outcome, int]:
        request = encoder.request(batch)
        outcome = self.transport.export(request)
        if outcome.verdict is Verdict.ACCEPTED:
            self._size.accepted(len(request))
            self._note_acceptance(outbox, batch, outcome)
        return outcome, len(request)

    def _note_acceptance(self, outbox: Outbox, batch: Sequence[Piece], outcome: Outcome) -> None:
        count = sum(piece.record_count for piece in batch)
        rejected = min(outcome.rejected, count)
        self.accepted_at = time.monotonic()
        if batch[0] is self._last_accepted:
            return  # It was sent again only to try the collector.
        self.accepted += count - rejected
        self._last_accepted = batch[-1]
        if rejected:
            self._notices.rejection(self._endpoint, rejected, outcome.reason)
            self._report(outbox, gaps.for_rejected([piece.record for piece in batch], rejected))
        elif outcome.reason:
            self._notices.once("warning", f"{self._endpoint.address} warns: {outcome.reason}")

    def _judge_first(self, outbox: Outbox, outcome: Outcome, size: int) -> Outcome | None:
        """A broken collector and a bad record look the same, until another record gets through."""
        verdict = outcome.verdict
        if not (retrials := self._size.retrials(verdict, size)):
            return outcome
        suspect = outbox.single(0)
        for _ in range(retrials):
            control = self._send_another(outbox, suspect) or outcome
            if control.verdict is not Verdict.ACCEPTED:
                self._refused_before = suspect
                return control
            # Twice running, or a balancer with one broken collector of two would convict it.
            for _ in range(2):
                outcome = self._export(outbox, [suspect])[0]
                if outcome.verdict is Verdict.ACCEPTED:
                    outbox.remove(1)
                    return None
                if outcome.verdict is not verdict:
                    return outcome
        self._notices.rejection(self._endpoint, 1, outcome.reason)
        self._give_up_first(outbox, suspect)
        return None

    def _send_another(self, outbox: Outbox, suspect: Piece) -> Outcome | None:
        outcome = None
        for index, piece in self._controls(outbox, suspect):
            outcome, _ = self._export(outbox, [piece])
            if outcome.verdict is Verdict.ACCEPTED and index is not None:
                outbox.remove(1, index)
            if outcome.verdict not in (Verdict.REFUSED, Verdict.DROPPED):
                break
        return outcome

    def _controls(self, outbox: Outbox, suspect: Piece) -> Iterator[tuple[int | None, Piece]]:
        """Records to try the collector with, each with its index if it is still waiting."""
        if len(outbox) > 1:
            yield 1, outbox.single(1)
        # One that was accepted arrives twice, so a passing fault first gets time to pass.
        if self._last_accepted and (len(outbox) > 1 or suspect is self._refused_before):
            self._last_accepted = outbox.encoder.first_and_rest(self._last_accepted)[0]
            yield None, self._last_accepted
        if len(outbox) > 2:
            # Bad records come in runs. By chance, some later attempt gets past the run.
            index = random.randrange(2, len(outbox))
            yield index, outbox.single(index)

    def _give_up_first(self, outbox: Outbox, piece: Piece) -> None:
        record = piece.record
        if isinstance(record, Span):
            self._report(outbox, gaps.for_refused(record))
            outbox.remove(1)
        elif isinstance(record, Log) and record.event_name == Event.GAP:
            outbox.remove(1)
        else:
            outbox.replace_first(gaps.for_refused(record))

    def _report(self, outbox: Outbox, gap: Log) -> None:
        """One attempt, whatever its answer: spans must go on flowing to a backend that takes no
        logs, and a gap that is rejected must not call for another.
        """
        request = encoder.request(outbox.encoder.pieces(gap, 0))
        if self._endpoint is self._logs:
            self.transport.export(request)
        elif not (self._logs.off or self._logs.problem):
            with closing(open_transport(self._logs)) as transport:
                transport.export(request)
