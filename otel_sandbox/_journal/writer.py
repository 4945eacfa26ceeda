"""The journal's writer: it numbers records, keeps to the limit and outlives the disk's faults."""

from __future__ import annotations

import contextlib
import errno
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Final

from otel_sandbox._journal import JournalError, frames
from otel_sandbox._journal.folder import LANES, VERSION, Lane, Segment, acknowledged
from otel_sandbox._journal.limits import Budget, Losses, Worth, head_of, thin, worth_of
from otel_sandbox._journal.memory import MemoryLanes
from otel_sandbox._journal.reader import open_spans, scan_segment
from otel_sandbox._journal.runs import default_root
from otel_sandbox._journal.store import LaneFile, Packed, Places, Store, next_sequence
from otel_sandbox._schema import NO_SPAN, Attributes, Lines, Record, Span, SpanIds
from otel_sandbox._settings import Settings

# How often losses are written down, and a failed disk is tried again.
_UPKEEP_INTERVAL: Final = 1.0
_CACHED_RESOURCES: Final = 256
_UNWRITTEN: Final = -1
_ROOM_FOR_TOTALS: Final = 2048


class JournalWriter:
    """Writes one run, new or existing, from one thread.

    A disk fault is never raised. Opening raises `JournalError` if the run has a newer format
    or another writer. `directory` writes to that folder whatever its name.
    """

    def __init__(
        self,
        settings: Settings,
        run_id: str,
        warn: Callable[[str], None],
        *,
        directory: Path | None = None,
    ) -> None:
        self.run_id = run_id
        self.memory = MemoryLanes(run_id)
        self._limit = settings.journal_limit
        largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        self._largest_file = sys.maxsize if largest_file < 0 else largest_file
        self._batches: dict[Lane, list[Packed]] = {lane: [] for lane in LANES}
        self._resources: dict[int, tuple[Attributes, int, bytes]] = {}
        self._losses = Losses()
        self._last_resource: Attributes = {}
        self._fault: OSError | None = None
        self._upkeep_at = time.monotonic() + _UPKEEP_INTERVAL
        self._closed = False
        self.buffered = 0  # bytes appended since the last commit
        self._places = Places(
            directory or Path(settings.dir or default_root(), run_id), run_id, warn
        )
        self._sequence = 1
        # Each open span, with a lower bound on its start record's position, or `_UNWRITTEN`.
        self._open: dict[tuple[int, int], tuple[Span, int]] = {}
        self._begun_earlier: set[tuple[int, int]] = set()  # spans, in a folder that failed
        self._deleted: Store | None = None
        earlier = self._places.directories
        fault = None
        try:
            self._places.open()
        except OSError as error:
            fault = error
        except JournalError:
            self._places.close(finished=False)
            raise
        with contextlib.suppress(OSError, JournalError):
            self._sequence = max(map(next_sequence, earlier), default=1)
            self._open = {span.ids[:2]: (span, 0) for span in open_spans(earlier)}
        self._begin_folder()
        if fault is not None:
            self._recover(fault)

    @property
    def directories(self) -> list[Path]:
        """Every folder that the run has used, in order. Empty while none could be made."""
        return self._places.directories

    @property
    def directory(self) -> Path:
        """The folder being written."""
        return (self.directories or [self._places.home])[-1]

    @property
    def has_unwritten(self) -> bool:
        """Whether losses or records wait for a `commit` in a second or so, even with no append."""
        return bool(self._losses.by_span) or any(self._batches.values()) or not self.memory.is_empty

    @property
    def has_dropped(self) -> bool:
        return self._losses.has_counted

    def open_spans(self) -> list[Span]:
        """The spans that have started and not ended, oldest first."""
        return sorted((span for span, _ in self._open.values()), key=lambda span: span.start_ns)

    def append(self, record: Record) -> None:
        """Number the record and buffer it, or count it as lost if there is no room."""
        if self._closed:
            raise ValueError("the journal is closed")
        lane = frames.lane_of(record)
        if lane != "lines" and record.ids in self._losses.by_span:
            # Before the event that calls the output complete, or the end of the span.
            self._report_losses(record.ids, self._budget.ordinary)
        packed = self._pack(record)
        if (size := packed.size) > self._largest_file:
            self._append_in_parts(record, self._largest_file - len(packed.resource_frame))
            return
        ceiling = self._budget.lines
        if not (fits := self._used + size <= ceiling):
            # Without its end, a span would seem to have died. So that is kept even past the limit.
            is_owed = lane == "spans" and self._has_written_start(record.ids)
            ceiling = self._budget.failures if is_owed else self._budget.ceiling(record, lane)
            worth = Worth.OUTCOME if is_owed else worth_of(record)
            sequence = self._sequence
            fits = self._used + size <= ceiling or self._make_room(size, ceiling, worth) or is_owed
            if self._sequence != sequence:  # Gap events have taken its number.
                packed = self._pack(record)
        if isinstance(record, Span):
            self._track(record, fits)
        if not fits:
            self._drop(record, ceiling - self._used - len(packed.resource_frame))
            return
        self._buffer(lane, packed)
        if lane == "lines" and record.ids in self._losses.by_span:
            self._report_losses(record.ids, self._budget.interim_gaps)

    def _append_in_parts(self, record: Record, room: int) -> None:
        """For a record that is over RLIMIT_FSIZE, and so fits no segment."""
        if isinstance(record, Lines):
            head, record = head_of(record, room)
            if head is not None:
                self.append(head)
                self.append(record)
                return
        elif isinstance(record, Span):
            self._track(record, fits=False)
        self._losses.count(record, "journal_unwritable")

    def commit(self, *, losses: bool = False) -> None:
        """Write what is buffered. Losses are written each second, or now if `losses` is set."""
        if losses or time.monotonic() >= self._upkeep_at:
            self._upkeep()
        self._write()
        self.buffered = 0

    def close(self, *, finished: bool = True) -> None:
        """Write all that is left, and mark the run as finished."""
        if self._closed:
            return
        self.commit(losses=True)
        for ids in list(self._losses.by_span):
            self._report_losses(ids, self._budget.failures)
        # The totals are written even past the limit: a few records, and nothing else would tell.
        self._losses.forget_spans()
        for gap in self._losses.take(NO_SPAN):
            self._buffer("events", self._pack(gap))
        self._write()
        self._closed = True
        self._places.close(finished)
        if self._fault is not None:
            for _, packed in (each for lane in LANES for each in self.memory.waiting(lane)):
                self._losses.count(packed.record, "journal_unwritable")
            lines, spans = self._losses.totals()
            if lines or spans:
                message = f"{lines} log records and {spans} spans could not be journalled"
                self._places.warn_once("lost", f"{message} ({self._fault.strerror})")

    def __enter__(self) -> JournalWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pack(self, record: Record) -> Packed:
        known = self._resources.get(id(record.resource))
        if known is None:
            if len(self._resources) >= _CACHED_RESOURCES:
                self._resources.clear()
            key, payload = frames.encode_resource(record.resource)
            # The entry keeps the mapping alive, so that Python cannot reuse its `id()`.
            known = (record.resource, key, frames.pack(frames.RESOURCE, 0, 0, key, payload))
            self._resources[id(record.resource)] = known
            self._last_resource = record.resource
        kind, count, payload = frames.encode(record)
        frame = frames.pack(kind, self._sequence, count, known[1], payload)
        return Packed(record, frame, known[2], 0 if kind == frames.SPAN else count)

    def _buffer(self, lane: Lane, packed: Packed) -> None:
        size = packed.size
        self._batches[lane].append(packed)
        self._used += size
        self.buffered += size
        self._sequence += packed.numbers

    def _has_written_start(self, ids: SpanIds) -> bool:
        return ids[:2] in self._open and self._open[ids[:2]][1] != _UNWRITTEN

    def _track(self, span: Span, fits: bool) -> None:
        if span.end_ns:
            self._open.pop(span.ids[:2], None)
        else:
            position = self._places.store.lanes["spans"].end if self._places.store else 0
            self._open[span.ids[:2]] = (span, position if fits else _UNWRITTEN)

    def _drop(self, record: Record, room: int) -> None:
        if isinstance(record, Lines):
            head, record = head_of(record, room)
            if head is not None:
                self._buffer("lines", self._pack(head))
        self._count_over_limit([record])

    def _count_over_limit(self, records: list[Record]) -> None:
        for record in records:
            self._losses.count(record, "journal_limit")
        self._places.warn_once(
            "limit",
            f"the journal in {self.directory} has reached its limit with undelivered records; "
            "what matters least is dropped and counted",
        )

    def _report_losses(self, ids: SpanIds, ceiling: int) -> None:
        if self.memory.has_room_for_gaps:
            for gap in self._losses.take(ids):
                packed = self._pack(gap)
                if self._used + packed.size <= ceiling:
                    self._buffer("events", packed)
                else:
                    self._losses.count(gap, "journal_limit")

    def _report_totals(self) -> None:
        """For when there is no room to say which spans lost what."""
        self._losses.forget_spans()
        self._report_losses(NO_SPAN, self._budget.failures)

    def _make_room(self, size: int, ceiling: int, worth: Worth = Worth.ORDINARY) -> bool:
        """Remove delivered segments, oldest first, and then records that are worth less."""
        self._write()
        if (store := self._places.store) is not None:
            self._remove_delivered(store, ceiling - size)
            may_thin = self._fault is None and store.identity.version == VERSION
            if self._used + size > ceiling and may_thin and worth > Worth.ORDINARY:
                self._thin(store, ceiling - size - self._budget.segment_size, worth)
        return self._used + size <= ceiling

    def _remove_delivered(self, store: Store, target: int) -> None:
        delivered = acknowledged(store.run)
        with contextlib.suppress(OSError):
            for lane, file in store.lanes.items():
                while file.size and file.oldest_end() <= delivered[lane] and store.size > target:
                    self._seal(store, lane, file.oldest_end())
                    file.remove_oldest()
        self._used = store.size

    def _thin(self, store: Store, target: int, worth: Worth) -> None:
        """Oldest first, so that a span's start is always gone before its end."""
        if store.written < self._thin_again_at[worth]:
            return
        with contextlib.suppress(OSError, JournalError):
            for keep in (keep for keep in (Worth.FAILURE, Worth.OUTCOME) if keep <= worth):
                done, files = self._thinned[keep], store.lanes.values()
                left = [s for file in files for s in file.segments if s.base >= done[s.lane]]
                for segment in sorted(left, key=lambda segment: segment.sequence):
                    end = store.lanes[segment.lane].end_of(segment)
                    if store.size > target and end > segment.base:
                        self._thin_segment(store, segment, end, keep)
                        done[segment.lane] = end
        if store.size > target:  # Only new records can change that.
            self._thin_again_at[worth] = store.written + self._budget.segment_size
        self._used = store.size
        self._report_totals()

    def _thin_segment(self, store: Store, segment: Segment, end: int, keep: Worth) -> None:
        self._seal(store, segment.lane, end)
        delivered = acknowledged(store.run)[segment.lane] - segment.base
        pieces = scan_segment(store.run, segment)
        thinned = thin(pieces, keep, delivered, end - segment.base, self._begun_earlier)
        store.lanes[segment.lane].replace(segment, thinned.data)
        if thinned.dropped:
            self.memory.thinnings += 1
            self._count_over_limit(thinned.dropped)
        if thinned.has_damage:
            self._losses.count_unknown(self._last_resource, time.time_ns(), "journal_corrupt")

    def _seal(self, store: Store, lane: Lane, before: int) -> None:
        """Be done with the segments before a position. Open spans' starts are written again."""
        file = store.lanes[lane]
        file.seal(before, self._sequence)
        spans = [span for span, at in self._open.values() if _UNWRITTEN < at < before]
        if lane == "spans" and spans:
            position = file.end
            self._write_to(file, [*map(self._pack, spans)])
            self._open.update((span.ids[:2], (span, position)) for span in spans)

    def _begin_folder(self) -> None:
        store = self._places.store
        self._budget = Budget.of(self._places.room(self._limit))
        self._used = store.size if store else 0
        # By the least worth that was kept: how far each lane is thinned, and when to try again.
        self._thinned = {worth: dict.fromkeys(LANES, 0) for worth in Worth}
        self._thin_again_at = dict.fromkeys(Worth, 0)
        # Now, and not at the first write: the relay may be out of fds by then, and readers wait
        # at a torn tail while the run is live, unless another segment follows it.
        for file in store.lanes.values() if store else ():
            with contextlib.suppress(OSError):
                file.start_segment(self._sequence)

    def _write(self) -> None:
        while self._fault is None and (store := self._places.store) is not None:
            try:
                used = 0
                for lane, file in store.lanes.items():
                    if not self.memory.is_empty:
                        self.memory.transfer(lane, self._pack, partial(self._write_to, file))
                    if batch := self._batches[lane]:
                        self._write_to(file, batch)
                    used += file.size
                self._used = used
                return
            except OSError as error:
                self._recover(error)
        self._hold_in_memory()

    def _write_to(self, file: LaneFile, batch: list[Packed]) -> None:
        file.write(batch, self._sequence, self._budget.segment_size)

    def _recover(self, fault: OSError) -> None:
        """Find somewhere to go on, or else set `_fault` until the next upkeep."""
        store = self._places.store
        if self._places.fall_back(fault):
            self._begin_folder()
            waiting = self._batches["spans"]
            self._begun_earlier.update(self._open, (packed.record.ids[:2] for packed in waiting))
            # So that the new folder, read alone, still says which spans are open.
            self._open = {ids: (span, 0) for ids, (span, _) in self._open.items()}
            waiting.extend(map(self._pack, self.open_spans()))
            return
        if store is not None and fault.errno in (errno.ENOSPC, errno.EDQUOT):
            size = store.size
            self._remove_delivered(store, size // 2)
            if store.size < size:
                return
        self._fault = fault
        self._places.warn_once(
            "stopped",
            f"cannot write the journal in {self.directory} ({fault.strerror}) or in a temporary "
            "folder; until there is room, records are sent from memory or counted as lost",
        )

    def _hold_in_memory(self) -> None:
        for lane, batch in self._batches.items():
            for packed in batch:
                if not self.memory.add(lane, packed):
                    self._losses.count(packed.record, "journal_unwritable")
            batch.clear()
        self._used = self._places.store.size if self._places.store else 0

    def _upkeep(self) -> None:
        self._upkeep_at = time.monotonic() + _UPKEEP_INTERVAL
        self._fault = None
        store = self._places.store
        if store is None:
            try:
                self._places.open()
                self._begin_folder()
            except OSError as error:
                self._recover(error)
            except JournalError as error:
                self._recover(OSError(errno.EBUSY, str(error)))
        elif store.was_deleted():  # Writes to a deleted file succeed, so nothing else would tell.
            if self._deleted is not store:
                self._deleted = store
                self._losses.count_unknown(self._last_resource, time.time_ns(), "journal_removed")
            self._recover(FileNotFoundError(errno.ENOENT, "it was deleted"))
        if self._losses.by_span:
            self._make_room(0, self._budget.lines)
        for ids in list(self._losses.by_span):
            self._report_losses(ids, self._budget.interim_gaps)
        if self._losses.by_span and self._losses.has_counted_spans:
            # Or a run that is live, or is then killed, would seem to have had no more failures.
            self._make_room(_ROOM_FOR_TOTALS, self._budget.failures, Worth.OUTCOME)
            self._report_totals()
