"""Gap events for records that the collector would not take. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from otel_sandbox._journal.losses import Losses, stream_of
from otel_sandbox._schema import NO_SPAN, Attr, Lines, Log, Record, Span, gap_event

# These gaps are in no journal, so their uids come from what they stand for. The ranges lie on
# either side of those that the journal's reader gives to damage.
_REJECTED_SEQUENCES: Final = range(800_000_000_000, 900_000_000_000)
_SPAN_SEQUENCES: Final = range(990_000_000_000, 1_000_000_000_000)


def for_refused(record: Record) -> Log:
    """For one line, log record or span. The gap takes a log record's place, and its uid."""
    if isinstance(record, Span):
        return _for_spans([record], 1, "refused")
    losses = Losses()
    losses.count(record, "refused")
    return losses.take(record.ids)[0]


def for_rejected(request: Sequence[Record], count: int) -> Log:
    """For a partial success, which does not say which records it left out.

    So the gap names a span or a stream only if the whole request was of one.
    """
    logs = [record for record in request if not isinstance(record, Span)]
    if not logs:
        return _for_spans([span for span in request if isinstance(span, Span)], count, "rejected")
    first = logs[0]
    is_output = all(isinstance(log, Lines) or stream_of(log) for log in logs)
    ids = first.ids if is_output and all(log.ids == first.ids for log in logs) else NO_SPAN
    stream = stream_of(first) if len(set(map(stream_of, logs))) == 1 else None
    gap = gap_event(first.resource, ids, first.time_ns, "rejected", count, None, stream)
    return gap._replace(sequence=_REJECTED_SEQUENCES[first.sequence % len(_REJECTED_SEQUENCES)])


def _for_spans(spans: Sequence[Span], count: int, reason: str) -> Log:
    first = spans[0]
    ids = first.ids if len(spans) == 1 else NO_SPAN
    gap = gap_event(first.resource, ids, first.end_ns, reason, None, None)
    return gap._replace(
        body=f"Spans are missing: the collector {reason} {count}.",
        attributes={**gap.attributes, Attr.GAP_SPANS: count},
        sequence=_SPAN_SEQUENCES[first.ids.span_id % len(_SPAN_SEQUENCES)],
    )
