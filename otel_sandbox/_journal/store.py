"""Where a run is written: its own folder first, and temporary ones when that fails.

The disk's faults are raised, for the writer to act on.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Final, NamedTuple

from otel_sandbox._journal import JournalError, frames
from otel_sandbox._journal.folder import (
    CURSORS,
    CURSORS_SIZE,
    DRAFT,
    FINISHED,
    LANES,
    Identity,
    Lane,
    Segment,
    acknowledged,
    identify,
    is_run,
    lock,
    run_id_of,
    segments,
    size_of,
)
from otel_sandbox._journal.reader import scan_segment
from otel_sandbox._journal.runs import fallback_parts, fallback_roots, is_private
from otel_sandbox._schema import Record

# Readers hold the lock for an instant to see whether the run is live.
_LOCK_WAIT: Final = 2.0

# With less free, a fallback would fail at once: it is probably on the disk that just filled up.
_LEAST_FREE: Final = 128 * 1024
# Limits of the process, which are the same in every folder.
_NOT_THE_FOLDER: Final = (errno.EFBIG, errno.EMFILE, errno.ENFILE)


class Packed(NamedTuple):
    """A record that is ready to be written."""

    record: Record
    frame: bytes
    resource_frame: bytes  # written first, if the segment does not have it yet
    numbers: int  # how many sequence numbers it takes

    @property
    def size(self) -> int:
        return len(self.frame) + len(self.resource_frame)


class LaneFile:
    """Appends to one lane. After a fault or a restart it always goes on in a new segment."""

    def __init__(self, run: Path, lane: Lane, floor: int) -> None:
        self._run = run
        self._lane = lane
        self._fd: int | None = None
        self._resources: set[bytes] = set()
        self.segments = deque(segments(run, lane))
        last = self.segments[-1] if self.segments else None
        # A power cut can leave a cursor beyond the data, and new records must not hide behind it.
        self.end = max(floor, last.base + size_of(run, last) if last else 0)
        self._measure()

    @property
    def size(self) -> int:
        return self.end - self._absent

    def _measure(self) -> None:
        """How many of the lane's bytes have been removed or thinned out."""
        self._absent = self.end - sum(size_of(self._run, segment) for segment in self.segments)

    def start_segment(self, sequence: int) -> int:
        self.close()
        reuse = bool(self.segments) and self.segments[-1].base == self.end
        segment = self.segments[-1] if reuse else Segment(self._lane, self.end, sequence)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        self._fd = os.open(self._run / segment.name, flags, 0o600)
        if not reuse:
            self.segments.append(segment)
        return self._fd

    def write(self, batch: list[Packed], sequence: int, segment_size: int) -> None:
        """Write the batch, as a rule with one call. A fault leaves in it what was not written."""
        while batch:
            self._write_some(batch, sequence, segment_size)

    def _write_some(self, batch: list[Packed], sequence: int, segment_size: int) -> None:
        fd = self._fd
        if fd is None or self.end - self.segments[-1].base >= segment_size:
            fd = self.start_segment(sequence)
        chunks = []
        for _, frame, resource_frame, _ in batch:
            if resource_frame not in self._resources:
                self._resources.add(resource_frame)
                chunks.append(resource_frame)
            chunks.append(frame)
        data = b"".join(chunks)
        written = 0
        try:
            while written < len(data):
                written += os.write(fd, data[written:])
        except OSError as error:
            was_empty = self.end == self.segments[-1].base
            kept = self._keep_whole(fd, chunks, written)
            del batch[:kept]
            # The relay inherits RLIMIT_FSIZE. Reaching it only calls for a new segment.
            if error.errno != errno.EFBIG or (was_empty and not kept):
                raise
        else:
            self.end += written
            batch.clear()

    def _keep_whole(self, fd: int, chunks: list[bytes], written: int) -> int:
        """Cuts off a half-written frame, and counts the records that stay.

        Whole frames stay, for a reader may have seen them.
        """
        kept = 0
        for frame in chunks:
            if written < len(frame):
                break
            written -= len(frame)
            self.end += len(frame)
            kept += frame not in self._resources
        try:
            os.ftruncate(fd, self.end - self.segments[-1].base)
        except OSError:
            self.end += written
        self.close()
        return kept

    def end_of(self, segment: Segment) -> int:
        return next((later.base for later in self.segments if later.base > segment.base), self.end)

    def oldest_end(self) -> int:
        return self.segments[1].base if len(self.segments) > 1 else self.end

    def seal(self, position: int, sequence: int) -> None:
        """Write no more to the segments before a position."""
        if self.segments[-1].base < position:
            self.start_segment(sequence)  # Its name keeps the position and the sequence number.

    def remove_oldest(self) -> None:
        """It must be sealed."""
        (self._run / self.segments[0].name).unlink(missing_ok=True)
        self.segments.popleft()
        self._measure()

    def replace(self, sealed: Segment, data: bytes) -> None:
        """In one step: a reader sees all of the old file, or all of the new."""
        draft = self._run / DRAFT
        try:
            with open(draft, "wb", opener=_private) as file:
                file.write(data)
            draft.replace(self._run / sealed.name)
        finally:
            draft.unlink(missing_ok=True)
        self._measure()

    def close(self) -> None:
        fd, self._fd = self._fd, None
        self._resources.clear()
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)


class Store:
    """Makes or reopens a run's folder, and holds the lock that says that the run is live."""

    def __init__(self, run: Path, identity: Identity) -> None:
        self.run = run
        self.lanes: dict[Lane, LaneFile] = {}
        exists = is_run(run)
        self.identity = identify(run) if exists else identity
        self._marker = run / self.identity.marker
        self._lock = self._reopen() if exists else self._create()
        try:
            cursors = acknowledged(run)
            self.lanes = {lane: LaneFile(run, lane, cursors[lane]) for lane in LANES}
            (run / FINISHED).unlink(missing_ok=True)
        except OSError:
            self.close(finished=False)
            raise

    def _reopen(self) -> int:
        run_id_of(self.run)
        fd = os.open(self._marker, os.O_RDWR)
        if not lock(fd, _LOCK_WAIT):
            os.close(fd)
            raise JournalError(f"{self.run} is being written by another process")
        return fd

    def _create(self) -> int:
        for folder in (*reversed(self.run.parents), self.run):
            if not os.path.isdir(folder):
                folder.mkdir(0o700, exist_ok=True)
        draft = self.run / "starting"
        fd = None
        try:
            # The cursors get their room now, so that they still move when the disk is full.
            with open(self.run / CURSORS, "wb", opener=_private) as cursors:
                cursors.write(bytes(CURSORS_SIZE))
            # Locked before it has its name, or the run could be seen as abandoned and be pruned.
            fd = _private(str(draft), os.O_RDWR | os.O_CREAT)
            lock(fd)
            os.rename(draft, self._marker)
        except OSError:
            if fd is not None:
                os.close(fd)
            with contextlib.suppress(OSError):
                draft.unlink(missing_ok=True)
                (self.run / CURSORS).unlink(missing_ok=True)
                self.run.rmdir()
            raise
        return fd

    @property
    def size(self) -> int:
        return sum(lane.size for lane in self.lanes.values())

    @property
    def written(self) -> int:
        return sum(lane.end for lane in self.lanes.values())

    def was_deleted(self) -> bool:
        return not os.path.exists(self._marker)

    def close(self, finished: bool) -> None:
        for lane in self.lanes.values():
            lane.close()
        with contextlib.suppress(OSError):
            if finished:
                os.close(_private(str(self.run / FINISHED), os.O_WRONLY | os.O_CREAT))
        os.close(self._lock)


def next_sequence(run: Path) -> int:
    """A number above every one that the folder has used, even in bytes that are now lost."""
    highest, hidden = 1, 0
    for lane, cursor in acknowledged(run).items():
        for last in segments(run, lane)[-1:]:
            taken, readable = _last_frame(run, last)
            highest = max(highest, last.sequence, taken)
            # A log record takes at least a byte, so no more numbers than this can be hidden.
            if lane != "spans":
                hidden += max(size_of(run, last), cursor - last.base) - readable
    return highest + hidden


def _last_frame(run: Path, segment: Segment) -> tuple[int, int]:
    """The sequence number and the offset that follow the last frame with a good header."""
    taken = end = 0
    with contextlib.suppress(JournalError):
        for piece in scan_segment(run, segment):
            if isinstance(piece, frames.Rubble):
                taken = max(taken, piece.sequence_end)
            elif piece.kind != frames.RESOURCE:
                taken = piece.sequence + (0 if piece.kind == frames.SPAN else piece.records)
                end = piece.end
    return taken, end


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


class Places:
    """Owns every folder of one run. All stay locked, so each of them shows the run as live."""

    def __init__(self, home: Path, run_id: str, warn: Callable[[str], None]) -> None:
        self.home = home
        self._run_id = run_id
        self._warn = warn
        self._warned: set[str] = set()
        self._stores: dict[Path, Store] = {}
        self.store: Store | None = None  # the one being written
        earlier = {identify(run): run for run in filter(is_run, [*fallback_parts(run_id), home])}
        self._last_part = max((identity.part for identity in earlier), default=0)
        # Replaced and never changed, because another thread reads it.
        self.directories = [earlier[identity] for identity in sorted(earlier)]

    def open(self) -> None:
        """Take up the run where it was last written, or start it."""
        *earlier, last = self.directories or [self.home]
        for run in earlier:
            if run not in self._stores:
                with contextlib.suppress(OSError):
                    self._hold(run)
        self.store = self._hold(last)

    def fall_back(self, fault: OSError) -> bool:
        """Go on in a temporary folder, if there is one that could do better."""
        if fault.errno in _NOT_THE_FOLDER:
            return False
        failed = self.directories[-1] if self.directories else self.home
        for root in fallback_roots():
            run = root / self._run_id
            with contextlib.suppress(OSError):
                if run in self.directories or _free(root.parent) < _LEAST_FREE:
                    continue
                store = self._hold(run)
                for lane in self.store.lanes.values() if self.store else ():
                    lane.close()
                self.store = store
                self.warn_once(
                    "moved",
                    f"cannot write the journal in {failed} ({fault.strerror}); it goes on in {run}",
                )
                return True
        return False

    def _hold(self, run: Path) -> Store:
        if run.parent in fallback_roots():
            if not os.path.lexists(run.parent):
                run.parent.mkdir(0o700, exist_ok=True)
            if not is_private(run.parent):
                raise PermissionError(errno.EACCES, "the folder is not private")
        store = Store(run, Identity(self._run_id, part=self._last_part + 1))
        self._last_part = max(self._last_part, store.identity.part)
        self._stores[run] = store
        if run not in self.directories:
            self.directories = [*self.directories, run]
        return store

    def room(self, limit: int) -> int:
        """How much the current folder may hold, of a limit that is for the whole run."""
        if self.store is None or self.store.run == self.home:
            return limit
        earlier = sum(store.size for store in self._stores.values() if store is not self.store)
        # Whatever the earlier folders hold, there must be room to say what happened.
        limit = max(limit - earlier, limit // 4)
        with contextlib.suppress(OSError):
            # The workload needs its temporary folder too.
            return min(limit, (self.store.size + _free(self.store.run)) // 2)
        return limit

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(message)

    def close(self, finished: bool) -> None:
        stores, self._stores, self.store = self._stores, {}, None
        for store in stores.values():
            store.close(finished)


def _free(folder: Path) -> int:
    disk = os.statvfs(folder)
    # A file system that has no limit reports no blocks at all.
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize
