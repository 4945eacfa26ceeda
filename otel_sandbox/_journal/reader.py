"""Reading a journal: one lane from a position, or a whole run in order. Nothing here writes.

A position is a count of bytes from the start of a lane, over all its segments. 0 is the start.
"""

from __future__ import annotations

import heapq
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Final, NamedTuple

from otel_sandbox import _clock
from otel_sandbox._journal import JournalError, frames
from otel_sandbox._journal.folder import (
    LANES,
    Lane,
    Segment,
    acknowledged,
    identify,
    is_live,
    lane_end,
    run_id_of,
    segments,
)
from otel_sandbox._journal.frames import Frame, Reason, Rubble
from otel_sandbox._schema import NO_SPAN, Attributes, Log, Record, Span, gap_event

DAMAGE_WORDS: Final = {
    "journal_corrupt": "damaged",
    "journal_torn": "cut short",
    "journal_removed": "removed",
}

# A run has a resource for each worker. Past this many, they are read again when needed.
_CACHED_RESOURCES: Final = 256
# A gap event for damage gets a uid from its position, in a range that no record reaches.
_DAMAGE_SEQUENCES: Final = 900_000_000_000
_DAMAGE_SEQUENCES_PER_LANE: Final = 3_000_000_000
_DAMAGE_PARTS: Final = 10
# This much of a lane takes milliseconds to count, so a small backlog is always told exactly.
_ALWAYS_COUNTED: Final = 256 * 1024


class Damage(NamedTuple):
    """Bytes of a lane that cannot be read: changed, cut short, or in a segment that is gone."""

    lane: Lane
    reason: Reason
    size: int
    gap: Log  # the same as an event to deliver, with a uid that is the same on every read


class Entry(NamedTuple):
    """An item of a run. Entries sort in the order of writing by their first two fields."""

    sequence: int
    rank: int  # a span has no sequence number, and sorts before the next log record
    lane: Lane
    item: Record | Damage
    position: int  # in the lane, after the item


class Backlog(NamedTuple):
    logs: int = 0
    spans: int = 0
    is_cut_short: bool = False  # counting stopped at its deadline, so there may be more

    @classmethod
    def total(cls, backlogs: Iterable[Backlog]) -> Backlog:
        logs, spans, cuts = zip(cls(), *backlogs, strict=True)
        return cls(sum(logs), sum(spans), any(cuts))


def scan_segment(run: Path, segment: Segment, start: int = 0) -> Iterator[Frame | Rubble]:
    """What a segment holds now, from the offset `start`. One that is gone holds nothing."""
    path = run / segment.name
    try:
        with open(path, "rb", buffering=0) as file:
            fd = file.fileno()
            yield from frames.scan(partial(os.pread, fd), start, os.fstat(fd).st_size)
    except FileNotFoundError:
        return
    except OSError as error:
        raise JournalError(f"cannot read {path}: {error.strerror}") from None


class LaneReader:
    """Reads one lane as it grows. It holds a file only while a `read` is under way.

    `position` is after the last item given. Set it to read from somewhere else.
    It passes over the intact frames that `skips` names, without decoding them.
    """

    def __init__(
        self,
        run: Path,
        lane: Lane,
        position: int = 0,
        *,
        skips: Callable[[Frame], bool] | None = None,
    ) -> None:
        self._skips = skips
        self.run = run
        self.run_id = run_id_of(run)
        self.lane = lane
        self.position = position
        self._resources: dict[int, Attributes] = {}
        self._sequence = 0
        self._part = identify(run).part

    def read(self, until: float = math.inf) -> Iterator[Entry]:
        """Each item written so far. Call again for more."""
        rank = self.lane != "spans"
        for segment, piece in _walk(self.run, self.lane, self.position):
            end = segment.base + piece.end
            if end > until:
                return
            item = self._item(segment, piece)
            self.position = end
            if item is not None:
                yield Entry(self._sequence, rank, self.lane, item, end)

    def _item(self, segment: Segment, piece: Frame | Rubble) -> Record | Damage | None:
        if isinstance(piece, Rubble):
            return self._damage(segment, piece, {})
        if piece.kind == frames.SKIP:
            return None
        self._sequence = piece.sequence or self._sequence  # A resource has none.
        if piece.kind == frames.RESOURCE and piece.payload is not None:
            if piece.resource_key not in self._resources:
                self._remember(piece.resource_key, frames.decode_resource(piece.payload))
            return None
        if self._skips and piece.payload is not None and self._skips(piece):
            return None
        resource = self._resources.get(piece.resource_key)
        if resource is None:
            resource = self._find_resource(segment, piece.resource_key)
            self._remember(piece.resource_key, resource)
        return frames.decode(piece, resource) or self._damage(segment, piece, resource)

    def _remember(self, key: int, resource: Attributes) -> None:
        if len(self._resources) >= _CACHED_RESOURCES:
            self._resources.clear()
        self._resources[key] = resource

    def _find_resource(self, own: Segment, key: int | None) -> Attributes:
        """From its own segment, or from any other if that copy is damaged. None takes any."""
        others = (s for lane in reversed(LANES) for s in segments(self.run, lane) if s != own)
        for segment in (own, *others):
            for piece in scan_segment(self.run, segment):
                if not isinstance(piece, Frame) or piece.kind != frames.RESOURCE:
                    continue
                if piece.payload is not None and key in (None, piece.resource_key):
                    return frames.decode_resource(piece.payload)
        return {}

    def _damage(self, segment: Segment, piece: Frame | Rubble, resource: Attributes) -> Damage:
        reason = piece.reason if isinstance(piece, Rubble) else "journal_corrupt"
        lines = piece.records if isinstance(piece, Frame) and self.lane != "spans" else None
        size = piece.end - piece.start
        try:
            time_ns = os.stat(self.run / segment.name).st_mtime_ns
        except OSError:
            time_ns = 0
        resource = resource or self._find_resource(segment, None)
        gap = gap_event(resource, NO_SPAN, time_ns, reason, lines, size)
        lane_number = self._part % _DAMAGE_PARTS * len(LANES) + LANES.index(self.lane)
        sequence = _DAMAGE_SEQUENCES + lane_number * _DAMAGE_SEQUENCES_PER_LANE
        sequence += (segment.base + piece.end) % _DAMAGE_SEQUENCES_PER_LANE
        return Damage(self.lane, reason, size, gap._replace(sequence=sequence))


def _walk(run: Path, lane: Lane, position: int) -> Iterator[tuple[Segment, Frame | Rubble]]:
    # A segment is complete once another follows it, so the listing must come before the reading.
    listed = segments(run, lane)
    for index, segment in enumerate(listed):
        is_last = index + 1 == len(listed)
        if not is_last and listed[index + 1].base <= position:
            continue
        if position < segment.base:  # No segment holds these bytes, so their offsets are negative.
            yield segment, Rubble(position - segment.base, 0, "journal_removed")
            position = segment.base
        for piece in scan_segment(run, segment, position - segment.base):
            may_grow = is_last and isinstance(piece, Rubble) and piece.reason == "journal_torn"
            # The writer may also have finished the frame, and gone, since we looked.
            if may_grow and (is_live(run) or lane_end(run, lane) != segment.base + piece.end):
                return
            yield segment, piece
            position = segment.base + piece.end


def merge(readers: Iterable[LaneReader]) -> Iterator[Entry]:
    """What the lanes of one folder hold now, in the order of writing."""
    # The ends are taken against the order of writing, so no exit comes before its lines.
    last_first = sorted(readers, key=lambda reader: -LANES.index(reader.lane))
    lanes = [reader.read(lane_end(reader.run, reader.lane)) for reader in last_first]
    return heapq.merge(*lanes, key=itemgetter(0, 1))


def read_run(run: Path, lanes: Iterable[Lane] = LANES) -> Iterator[Record | Damage]:
    """All that one folder holds, in the order of writing. A span's start may come twice."""
    return (entry.item for entry in merge([LaneReader(run, lane) for lane in lanes]))


def read_records(parts: Iterable[Path], lanes: Iterable[Lane] = LANES) -> Iterator[Record]:
    """All that is intact in these folders of one run."""
    items = (item for part in parts for item in read_run(part, lanes))
    return (item for item in items if not isinstance(item, Damage))


def read_spans(parts: Iterable[Path]) -> Iterator[Span]:
    return (span for span in read_records(parts, ["spans"]) if isinstance(span, Span))


def read_outline(run: Path, *, with_clean_exits: bool) -> Iterator[Record | Damage]:
    """What one folder holds but for its lines, their counts, and the starts of ended calls.

    All damage is told of. The starts of calls and processes that are still open come last.
    """
    starts: set[bytes] = set()

    def is_start(frame: Frame) -> bool:
        key, is_open_step = frames.peek_span(frame)
        (starts.add if is_open_step else starts.discard)(key)
        return is_open_step

    def is_routine(frame: Frame) -> bool:
        return frames.is_routine_event(frame) or (
            not with_clean_exits and frames.is_clean_exit(frame)
        )

    skips = {"lines": lambda _: True, "events": is_routine, "spans": is_start}
    readers = {lane: LaneReader(run, lane, skips=skips[lane]) for lane in LANES}
    yield from (entry.item for entry in merge(readers.values()))
    if starts:
        again = LaneReader(run, "spans", skips=lambda f: frames.peek_span(f)[0] not in starts)
        spans = (entry.item for entry in again.read(readers["spans"].position))
        # A start is repeated as it changes, and the last one says the most.
        yield from {span.ids: span for span in spans if isinstance(span, Span)}.values()


def open_spans(parts: Iterable[Path]) -> list[Span]:
    """The spans that started in these folders of one run and did not end, oldest first."""
    started: dict[tuple[int, int], Span] = {}
    for span in read_spans(parts):
        if span.end_ns:
            started.pop(span.ids[:2], None)
        else:
            started[span.ids[:2]] = span
    return sorted(started.values(), key=lambda span: span.start_ns)


def unacknowledged(
    run: Path, positions: Mapping[Lane, int] | None = None, until: float = math.inf
) -> Backlog:
    """What is undelivered after the cursors, or after `positions` in the lanes named there.

    Once the monotonic clock has passed `until`, it counts only the start of each lane.
    """
    run_id_of(run)
    counts = dict.fromkeys(LANES, 0)
    is_cut_short = False
    for lane, position in (acknowledged(run) if positions is None else positions).items():
        for segment, piece in _walk(run, lane, position):
            is_far = counts[lane] and segment.base + piece.start - position > _ALWAYS_COUNTED
            if is_far and _clock.monotonic() > until:
                is_cut_short = True
                break
            if isinstance(piece, Frame) and piece.payload is not None:
                counts[lane] += piece.records
    return Backlog(counts["lines"] + counts["events"], counts["spans"], is_cut_short)


def is_delivered(run: Path) -> bool:
    """Whether nothing is left to send. It stops at the first undelivered record."""
    return not any(
        not isinstance(piece, Frame) or piece.records
        for lane, position in acknowledged(run).items()
        for _, piece in _walk(run, lane, position)
    )
