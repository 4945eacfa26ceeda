"""How a run's size limit is shared out. No I/O."""

from __future__ import annotations

import enum
from typing import Final, NamedTuple

from otel_sandbox._journal.folder import Lane
from otel_sandbox._journal.payloads import BLOCK_OVERHEAD
from otel_sandbox._schema import STATUS_ERROR, WARN, Attr, Event, Lines, Record, Span, is_rollout
from otel_sandbox._settings import KIB, MIB

# An eighth of a small limit would not hold the tails of a few failed calls.
_LEAST_RESERVE: Final = 256 * KIB
# A segment is the unit of removal, and a reader may have to search one for a resource.
_LARGEST_SEGMENT: Final = 4 * MIB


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
