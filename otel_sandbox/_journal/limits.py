"""A run's size limit: how it is shared out, what gives way at it, and how that is counted.

No I/O.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Container, Iterable
from typing import Final, NamedTuple

from otel_sandbox._journal import frames
from otel_sandbox._journal.folder import Lane
from otel_sandbox._journal.frames import BLOCK_OVERHEAD, Frame, Rubble
from otel_sandbox._schema import (
    NO_SPAN,
    STATUS_ERROR,
    STREAMS,
    WARN,
    Attr,
    Attributes,
    Event,
    Lines,
    Log,
    Record,
    Span,
    SpanIds,
    Stream,
    gap_event,
    is_rollout,
    is_tool_call,
)
from otel_sandbox._settings import KIB, MIB

# An eighth of a small limit would not hold the tails of a few failed calls.
_LEAST_RESERVE: Final = 256 * KIB
# A segment is the unit of removal, and a reader may have to search one for a resource.
_LARGEST_SEGMENT: Final = 4 * MIB

# Past this many spans, losses are counted for the run as a whole, so that memory stays flat.
_MAX_SPANS: Final = 4096
_GAP_COUNTS: Final = (Attr.GAP_LINES, Attr.GAP_BYTES, Attr.GAP_SPANS, Attr.GAP_FAILED)


class Worth(enum.IntEnum):
    """At the limit, a record makes room for one that is worth more."""

    ORDINARY = enum.auto()
    FAILURE = enum.auto()  # failed spans with their tails, and events of severity WARN or above
    OUTCOME = enum.auto()  # how a rollout or a worker ended


def worth_of(record: Record) -> Worth:
    if isinstance(record, Span):
        if is_rollout(record.name, record.attributes):
            return Worth.OUTCOME
        return Worth.FAILURE if has_failed(record) else Worth.ORDINARY
    if isinstance(record, Lines) or not record.event_name:
        return Worth.ORDINARY
    is_of_worker = record.event_name in (Event.CAPTURE_END, Event.CGROUP)
    if is_of_worker or record.attributes.get(Attr.EXIT_OF_WORKER):
        return Worth.OUTCOME
    return Worth.FAILURE if record.severity >= WARN else Worth.ORDINARY


def has_failed(span: Span) -> bool:
    return span.status == STATUS_ERROR or bool(span.attributes.get(Attr.HIDDEN))


class Budget(NamedTuple):
    """The size up to which a run takes each sort of record."""

    lines: int
    interim_gaps: int  # repeated gap events, which must leave room for the two below
    ordinary: int  # events and spans
    failures: int  # and outcomes
    segment_size: int

    @classmethod
    def of(cls, limit: int) -> Budget:
        reserve = max(limit // 8, min(limit // 2, _LEAST_RESERVE))
        return cls(
            lines=limit - reserve,
            interim_gaps=limit - reserve * 3 // 4,
            ordinary=limit - reserve // 4,
            failures=limit,
            segment_size=min(limit // 16, _LARGEST_SEGMENT),
        )

    def ceiling(self, record: Record, lane: Lane) -> int:
        if lane == "lines":
            return self.lines
        return self.ordinary if worth_of(record) is Worth.ORDINARY else self.failures


def head_of(block: Lines, room: int) -> tuple[Lines | None, Lines]:
    """Split a block that does not fit into the lines that `room` bytes hold, and the rest."""
    room -= BLOCK_OVERHEAD + len(block.severities)
    cut = block.text.rfind(b"\n", 0, max(0, min(room, len(block.text) - 1))) + 1
    if not cut:
        return None, block
    return block.split(block.text.count(b"\n", 0, cut), cut)


class Thinned(NamedTuple):
    data: bytes
    dropped: list[Record]
    has_damage: bool  # bytes that could not be read, which are left out too


def thin(
    pieces: Iterable[Frame | Rubble],
    keep: Worth,
    delivered: int,
    size: int,
    owed: Container[tuple[int, int]],
) -> Thinned:
    """A segment of `size` bytes, without the records that are worth less than `keep`.

    Those before the offset `delivered` stay, since to count them as missing would be wrong. So do
    the ends of the spans in `owed`, whose starts lie where they are not thinned. What stays keeps
    its position in the lane, so cursors and readers are not disturbed.
    """
    resources: dict[int, Attributes] = {}
    kept: list[Frame] = []
    dropped: list[Record] = []
    has_damage = False
    for piece in pieces:
        if isinstance(piece, Rubble) or piece.payload is None:
            has_damage = True
        elif piece.kind == frames.RESOURCE:
            resources[piece.resource_key] = frames.decode_resource(piece.payload)
            kept.append(piece)
        elif piece.kind != frames.SKIP:
            record = frames.decode(piece, resources.get(piece.resource_key, {}))
            if record is None:
                has_damage = True
            elif isinstance(record, Span) and not record.end_ns:
                pass  # No start may outlive its end. The writer repeats those of open spans.
            elif piece.end <= delivered or _stays(record, keep, owed):
                kept.append(piece)
            else:
                dropped.append(record)
    in_use = {frame.resource_key for frame in kept if frame.kind != frames.RESOURCE}
    data = frames.pack_thinned([frame for frame in kept if frame.resource_key in in_use], size)
    return Thinned(data, dropped, has_damage)


def _stays(record: Record, keep: Worth, owed: Container[tuple[int, int]]) -> bool:
    if isinstance(record, Log) and record.attributes.get(Attr.GAP_REASON) == "journal_limit":
        return False  # Its counts are added to the new ones, so that gaps do not pile up.
    return worth_of(record) >= keep or (isinstance(record, Span) and record.ids[:2] in owed)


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
