"""Counting what could not be journalled, until it can be written as gap events. No I/O."""

from __future__ import annotations

import operator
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
_MAX_SPANS: Final = 4096
_GAP_COUNTS: Final = (Attr.GAP_LINES, Attr.GAP_BYTES, Attr.GAP_SPANS, Attr.GAP_FAILED)


class _Tally(NamedTuple):
    resource: Attributes  # These three are of the first record.
    time_ns: int
    sequence: int = 0
    lines: int = 0
    size: int = 0
    spans: int = 0
    failed: int = 0  # calls, whoever exports them: a reader of the journal lacks them


class Losses:
    """Adds up lost records, to one gap for each span, stream and reason."""

    def __init__(self, max_spans: int = _MAX_SPANS) -> None:
        self._max_spans = max_spans
        self.by_span: dict[SpanIds, dict[tuple[Stream | None, str], _Tally]] = {}
        self.has_counted = False  # ever, though the gaps may have been taken since
        self.has_counted_spans = False

    def count(self, record: Record, reason: str) -> None:
        if isinstance(record, Span):
            spans = int(not record.exported_by_application)
            failed = int(has_failed(record) and is_tool_call(record.attributes))
            if record.end_ns and (spans or failed):
                tally = _Tally(record.resource, record.end_ns, spans=spans, failed=failed)
                self._add(NO_SPAN, None, reason, tally)
            return
        if isinstance(record, Lines):
            counts = [record.line_count, len(record.text)]
        elif is_gap(record):
            # A lost gap event passes its counts on, so that the totals stay exact.
            counts = [record.attributes.get(name, 0) for name in _GAP_COUNTS]
            reason = record.attributes[Attr.GAP_REASON]
        else:
            counts = [1, len(record.body.encode(errors="replace")) + 1]
        tally = _Tally(record.resource, record.time_ns, record.sequence, *counts)
        self._add(record.ids, stream_of(record), reason, tally)

    def count_unknown(self, resource: Attributes, time_ns: int, reason: str) -> None:
        self._add(NO_SPAN, None, reason, _Tally(resource, time_ns))

    def _add(self, ids: SpanIds, stream: Stream | None, reason: str, more: _Tally) -> None:
        self.has_counted |= bool(more.lines or more.size or more.spans)
        self.has_counted_spans |= bool(more.spans or more.failed)
        if ids not in self.by_span and len(self.by_span) >= self._max_spans:
            ids = NO_SPAN
        tallies = self.by_span.setdefault(ids, {})
        if old := tallies.get((stream, reason)):
            more = _Tally(*old[:3], *map(operator.add, old[3:], more[3:]))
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
        """One span's losses as gap events. They are counted here no more."""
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
            gaps.append(gap._replace(sequence=tally.sequence))
        return gaps

    def take_all(self) -> list[Log]:
        return [gap for ids in list(self.by_span) for gap in self.take(ids)]


def is_gap(record: Record) -> bool:
    return isinstance(record, Log) and Attr.GAP_REASON in record.attributes


def stream_of(record: Lines | Log) -> Stream | None:
    """The stream whose output it is, or whose missing output it counts."""
    if isinstance(record, Lines):
        return record.stream
    named = record.attributes.get(Attr.IOSTREAM)
    return named if named in STREAMS and (is_gap(record) or not record.event_name) else None
