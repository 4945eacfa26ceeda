"""Gap events for records that the collector would not take. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, TypeGuard

from otel_sandbox._schema import NO_SPAN, Attr, Event, Lines, Log, Record, Span, Stream, gap_event

# These gaps are in no journal, so their uids come from what they stand for. The ranges lie on
# either side of those that the journal's reader gives to damage.
_REJECTED_SEQUENCES: Final = range(800_000_000_000, 900_000_000_000)
_SPAN_SEQUENCES: Final = range(990_000_000_000, 1_000_000_000_000)


def for_refused(record: Record) -> Log:
    """For one line, log record or span. The gap takes a log record's place, and its uid."""
    if isinstance(record, Span):
        return _for_spans([record], 1, "refused")
    lines, size = _amount(record)
    gap = gap_event(
        record.resource, record.ids, record.time_ns, "refused", lines, size, _stream(record)
    )
    return gap._replace(sequence=record.sequence)


def is_gap(record: Record) -> TypeGuard[Log]:
    return isinstance(record, Log) and record.event_name == Event.GAP


class TooOld:
    """Adds up log records that are refused for their age, to one gap for each span and stream."""

    def __init__(self) -> None:
        self._totals: dict[object, tuple[Lines | Log, Stream | None, int, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._totals)

    def add(self, record: Lines | Log, resource_key: bytes) -> None:
        stream = record.attributes.get(Attr.IOSTREAM) if is_gap(record) else _stream(record)
        key = (resource_key, record.ids, stream)
        # The text is not kept: there may be a whole journal of it.
        bare = record._replace(text=b"") if isinstance(record, Lines) else record._replace(body="")
        first, _, lines, size = self._totals.get(key, (bare, stream, 0, 0))
        more_lines, more_size = _amount(record)
        self._totals[key] = (first, stream, lines + more_lines, size + more_size)

    def take(self, time_ns: int) -> list[Log]:
        """Each has the uid of the first record that it stands for."""
        totals, self._totals = self._totals, {}
        return [
            gap_event(first.resource, first.ids, time_ns, "refused", lines, size, stream)._replace(
                sequence=first.sequence
            )
            for first, stream, lines, size in totals.values()
        ]


def for_rejected(request: Sequence[Record], count: int) -> Log:
    """For a partial success, which does not say which records it left out.

    So the gap names a span or a stream only if the whole request was of one.
    """
    logs = [record for record in request if not isinstance(record, Span)]
    if not logs:
        return _for_spans([span for span in request if isinstance(span, Span)], count, "rejected")
    first = logs[0]
    is_output = all(isinstance(log, Lines) or _stream(log) for log in logs)
    ids = first.ids if is_output and all(log.ids == first.ids for log in logs) else NO_SPAN
    stream = _stream(first) if len(set(map(_stream, logs))) == 1 else None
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


def _amount(record: Lines | Log) -> tuple[int, int]:
    """Lines and bytes. A gap that is lost passes on what it counted."""
    if isinstance(record, Lines):
        return record.line_count, len(record.text)
    if record.event_name == Event.GAP:
        return record.attributes.get(Attr.GAP_LINES, 0), record.attributes.get(Attr.GAP_BYTES, 0)
    return 1, len(record.body.encode(errors="replace")) + 1


def _stream(record: Lines | Log) -> Stream | None:
    if isinstance(record, Lines):
        return record.stream
    return None if record.event_name else record.attributes.get(Attr.IOSTREAM)
