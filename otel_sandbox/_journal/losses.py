"""Counting what could not be journalled, until it can be written as gap events. No I/O."""

from __future__ import annotations

from typing import Final, NamedTuple

from otel_sandbox._journal.limits import has_failed
from otel_sandbox._schema import (
    NO_SPAN,
    STREAMS,
    Attr,
    Attributes,
    Lines,
    Log,
    Record,
    Span,
    SpanIds,
    Stream,
    gap_event,
    is_tool_call,
)

# Past this many spans, losses are counted for the run as a whole, so that memory stays flat.
MAX_SPANS: Final = 4096


class _Tally(NamedTuple):
    resource: Attributes
    time_ns: int
    lines: int = 0
    size: int = 0
    spans: int = 0
    failed: int = 0  # calls, whoever exports them: a reader of the journal lacks them


class Losses:
    def __init__(self) -> None:
        self.by_span: dict[SpanIds, dict[tuple[Stream | None, str], _Tally]] = {}
        self.has_counted = False  # ever, though the gaps may have been taken since
        self.has_counted_spans = False

    def count(self, record: Record, reason: str) -> None:
        if isinstance(record, Lines):
            tally = _Tally(record.resource, record.time_ns, record.line_count, len(record.text))
            self._add(record.ids, record.stream, reason, tally)
        elif isinstance(record, Span):
            spans = int(not record.exported_by_application)
            failed = int(has_failed(record) and is_tool_call(record.attributes))
            if record.end_ns and (spans or failed):
                tally = _Tally(record.resource, record.end_ns, spans=spans, failed=failed)
                self._add(NO_SPAN, None, reason, tally)
        else:
            self._count_log(record, reason)

    def count_unknown(self, resource: Attributes, time_ns: int, reason: str) -> None:
        self._add(NO_SPAN, None, reason, _Tally(resource, time_ns))

    def _count_log(self, log: Log, reason: str) -> None:
        named = log.attributes.get(Attr.IOSTREAM)
        stream = named if named in STREAMS else None
        if Attr.GAP_REASON in log.attributes:
            # A lost gap event passes its counts on, so that the totals stay exact.
            counts = (Attr.GAP_LINES, Attr.GAP_BYTES, Attr.GAP_SPANS, Attr.GAP_FAILED)
            tally = _Tally(log.resource, log.time_ns, *(log.attributes.get(n, 0) for n in counts))
            self._add(log.ids, stream, log.attributes[Attr.GAP_REASON], tally)
        else:
            size = len(log.body.encode(errors="replace")) + 1
            tally = _Tally(log.resource, log.time_ns, 1, size)
            self._add(log.ids, None if log.event_name else stream, reason, tally)

    def _add(self, ids: SpanIds, stream: Stream | None, reason: str, more: _Tally) -> None:
        self.has_counted |= bool(more.lines or more.size or more.spans)
        self.has_counted_spans |= bool(more.spans or more.failed)
        if ids not in self.by_span and len(self.by_span) >= MAX_SPANS:
            ids = NO_SPAN
        tallies = self.by_span.setdefault(ids, {})
        if old := tallies.get((stream, reason)):
            more = old._replace(
                lines=old.lines + more.lines,
                size=old.size + more.size,
                spans=old.spans + more.spans,
                failed=old.failed + more.failed,
            )
        tallies[stream, reason] = more

    def forget_spans(self) -> None:
        """Keep only the totals, which take a few records however many spans lost output."""
        by_span, self.by_span = self.by_span, {}
        for tallies in by_span.values():
            for (stream, reason), tally in tallies.items():
                self._add(NO_SPAN, stream, reason, tally)

    def totals(self) -> tuple[int, int]:
        """Log records and spans."""
        tallies = [tally for by_kind in self.by_span.values() for tally in by_kind.values()]
        return sum(tally.lines for tally in tallies), sum(tally.spans for tally in tallies)

    def take(self, ids: SpanIds) -> list[Log]:
        """One span's losses as gap events. They are no longer counted here."""
        gaps = []
        for (stream, reason), tally in self.by_span.pop(ids, {}).items():
            lines, size = tally.lines or None, tally.size or None
            gap = gap_event(tally.resource, ids, tally.time_ns, reason, lines, size, stream)
            if tally.spans or tally.failed:
                missing = f"{tally.spans} spans, {tally.failed} failed calls, {tally.lines} logs"
                body = f"Records are missing ({reason}): {missing}."
                counts = {Attr.GAP_SPANS: tally.spans, Attr.GAP_FAILED: tally.failed}
                attributes = {**gap.attributes, **{name: n for name, n in counts.items() if n}}
                gap = gap._replace(body=body, attributes=attributes)
            gaps.append(gap)
        return gaps
