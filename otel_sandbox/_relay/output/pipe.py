"""One pipe from the workload, and the rule that keeps program order across pipes.

A mark is something that happened when the pipe had carried a certain number of bytes: a change of
owner, a diverted write, the start or the end of a child. A child's pipe is not read before the mark
of its start, and is emptied at the mark of its end. Where no such mark will come, it is emptied
before each batch of its parent's. So `a`, a child's `b`, `c` comes out in that order however far
the relay lags.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Final, NamedTuple

from otel_sandbox._mailbox import Mailbox, Meter, unread
from otel_sandbox._protocol import SO_FAR, PipeId, pipe_id
from otel_sandbox._relay.loop import Loop
from otel_sandbox._relay.output.container_logs import Logs
from otel_sandbox._relay.output.owner import Origin, Owner
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._relay.store import Store
from otel_sandbox._schema import Attr, Attributes, Attribution, Stream
from otel_sandbox._settings import KIB, MIB

_USUAL_CAPACITY: Final = 64 * KIB
_BUSY_CAPACITY: Final = 1 * MIB
# The kernel shrinks a user's new pipes once its large ones add up.
MAX_ENLARGED: Final = 4
# Less than the sender encodes in one of its turns, so that it keeps up with a flood.
_BYTES_A_TURN: Final = 192 * KIB
# A pipe's writer cannot be told of a full disk, but only be cut off for good. So one that would
# have ignored the error gets this far, in case the disk soon has room again.
_MAX_REFUSED: Final = 1 * MIB


class Source(NamedTuple):
    """Of bytes that came through the mailbox."""

    owner: Owner | None  # None for whoever owns the pipe
    stream: Stream
    is_recorded: bool


# One source's consecutive writes, and the time of the first.
_Run = tuple[Source, int, list[bytes]]


class Mark(NamedTuple):
    offset: int
    time_ns: int
    action: Callable[[], object]


class Label(NamedTuple):
    log: str | None  # which container log its bytes go to
    outer: str  # the name of the pipe that it is nested in
    ids: tuple[int, ...]
    attribution: Attribution
    key: int
    merged: bool = False


def label(
    outer: Pipe | None, owner: Owner, key: int = 0, merged: bool = False
) -> tuple[object, ...]:
    """What a later relay needs to know of a pipe. Without an `outer`, it has no passthrough."""
    log, name = (outer.log, outer.name) if outer else (None, "")
    return tuple(Label(log, name, tuple(owner.ids), owner.attribution, key, merged))


class Pipes:
    """All of the relay's pipes: which have work to do, and where their bytes go."""

    def __init__(
        self,
        store: Store,
        loop: Loop,
        logs: Logs,
        recorder: Recorder,
        gather_nested: Callable[[], None],
        on_read_error: Callable[[Owner, str, Attributes], None],
    ) -> None:
        """`gather_nested` runs between a read and its output, to nest pipes opened meanwhile."""
        self.store, self.loop, self.logs, self.recorder = store, loop, logs, recorder
        self.gather_nested, self.on_read_error = gather_nested, on_read_error
        self.open: dict[PipeId | None, Pipe] = {}
        self.due: dict[Pipe, None] = {}  # an ordered set
        self.bytes_read = 0  # in this turn
        self._held_back: set[Pipe] = set()

    def serve_due(self) -> None:
        # Where order is in doubt, running children go first: their output is more often the cause
        # of the worker's next line than its effect.
        for pipe in sorted(self.due, key=lambda pipe: pipe.awaited):
            if self.due.pop(pipe, False) is None:
                try:
                    pipe.serve()
                except Exception as error:
                    self.loop.report_fault(error)
                    pipe.run_all_marks()  # A worker's end may be waiting for one.

    def hold_back(self, pipe: Pipe) -> None:
        self.loop.unwatch(pipe.fd)
        self._held_back.add(pipe)

    def on_logs_changed(self) -> None:
        while self._held_back:
            self._held_back.pop().resume()
        for pipe in list(self.open.values()):
            if (log := self.logs.of(pipe.log)) and log.broken:
                pipe.shut()


class Pipe:
    def __init__(
        self, pipes: Pipes, name: str, stream: Stream, owner: Owner, meter: Meter | None = None
    ) -> None:
        """`name` is its entry in the relay's store. Only a worker's own pipe has a `meter`."""
        self._pipes = pipes
        self.name = name
        entry = pipes.store.entries.get(name)
        self.fd = entry.fd if entry else -1
        self.id = pipe_id(self.fd)
        self.stream = stream
        self.merged = False  # it is its writers' fd 1 and fd 2
        self.offered = 0  # where its last bytes end in its container log
        self._refused = 0  # bytes that were read since that log last took any
        self.log: str | None = Label(*entry.label).log if entry and entry.label else stream
        self.default_owner = owner  # `owner` changes with the open call
        self.owner = owner
        self.attribution: Attribution = owner.attribution
        # For a worker's own pipe: reads the mailbox, whose frames may add marks.
        self.gather_marks: Callable[[], None] | None = None
        self.mailbox: Mailbox | None = None
        self.enlarged = False
        self.started = False
        self.urgent = False  # read it even if its container log is full
        self.forced = False  # read it even if that log is brimful
        self._owner_holds: Callable[[], bool] | None = None  # see `reassign`
        self._meter = meter
        self._read = self._emitted = meter.consumed() if meter else 0
        self._framed = 0  # every frame from before this offset has been handled
        self._marks: deque[Mark] = deque()
        self._inner: list[Pipe] = []
        self._batch: list[_Run] = []
        self._batch_mark: Mark | None = None
        if self.fd >= 0:
            os.set_blocking(self.fd, False)
            owner.open_pipes += 1
            pipes.open[self.id] = self

    def start(self) -> None:
        self.started = True
        self.resume()

    def resume(self) -> None:
        if self.started:
            self._pipes.due[self] = None
            if self.fd >= 0:
                self._pipes.loop.watch(self.fd, self.on_readable)

    def on_readable(self) -> None:
        self._pipes.due[self] = None

    def mark(self, offset: int, time_ns: int, action: Callable[[], object]) -> None:
        if offset == SO_FAR:
            offset = self._read + (unread(self.fd) if self.fd >= 0 else 0)
        elif offset > self._framed:
            self._framed = offset
        self._marks.append(Mark(offset, time_ns, action))
        if self.started:
            self._pipes.due[self] = None

    def insert(self, offset: int, time_ns: int, source: Source, data: bytes) -> None:
        """Bytes that came through the mailbox. Those with nothing between them go as one batch."""
        marks = self._marks
        if not (marks and marks[-1] is self._batch_mark and marks[-1].offset == offset):
            batch = self._batch = []
            self.mark(offset, time_ns, lambda: self._write_batch(batch))
            self._batch_mark = marks[-1]
        if self._batch and self._batch[-1][0] == source:
            self._batch[-1][2].append(data)
        else:
            self._batch.append((source, time_ns, [data]))

    def _write_batch(self, batch: list[_Run]) -> None:
        runs = [(source, time_ns, b"".join(pieces)) for source, time_ns, pieces in batch]
        batch.clear()
        self.pass_on(b"".join([data for _, _, data in runs]))
        for (owner, stream, is_recorded), time_ns, data in runs:
            if is_recorded:
                attribution = owner.attribution if owner else self.attribution
                self._record(owner or self.owner, Origin(stream, attribution), data, time_ns)

    def nest(self, inner: Pipe, offset: int, time_ns: int) -> None:
        def begin() -> None:
            self.attach(inner)
            if not inner.awaited:
                inner.pump(deep=True)

        self.mark(offset, time_ns, begin)

    def attach(self, inner: Pipe) -> None:
        self._inner.append(inner)
        inner.start()

    @property
    def awaited(self) -> bool:
        return self.default_owner.awaited

    def pump_children(self, *, awaited_too: bool = True) -> None:
        if self._inner:
            for inner in self._inner:
                if awaited_too or not inner.awaited:
                    inner.pump(deep=True)
            self._inner = [inner for inner in self._inner if not inner._spent]

    def reassign(self, child: Owner, owner: Owner, holds: Callable[[], bool]) -> None:
        """What that child's pipe holds is still the last owner's, and what follows is `owner`'s.

        Once `holds` is false, another call may have used the child, and the bytes are its own.
        """
        for inner in self._inner:
            if inner.default_owner is child:
                inner.pump(deep=True)
                inner._give_to(owner, holds)

    def _give_to(self, owner: Owner, holds: Callable[[], bool] | None = None) -> None:
        if owner is not self.owner:
            self.owner.end_stream(self.stream)
        self.owner, self.attribution, self._owner_holds = owner, owner.attribution, holds

    def serve(self) -> None:
        """Pumps, unless the container log holds this stream back."""
        log = self._pipes.logs.of(self.log)
        if log and log.full and not self.forced and (log.brimful or not self.urgent):
            self._pipes.hold_back(self)
        elif (
            self._marks and self.mailbox is not None and self.mailbox.has_frames and not self.forced
        ):
            self._pump_to_last_frame()
        else:
            self.pump()
        if self._refused > _MAX_REFUSED or (log and log.broken):
            self.shut()

    def shut(self) -> None:
        """Its writers get SIGPIPE, as their writes would have failed without us."""
        if self.fd >= 0 and self.started:
            self.pump()
            self._pipes.store.empty_spare(self.name)
            self.close()

    def _pump_to_last_frame(self) -> None:
        """To read further, we would have to hold the mailbox's whole backlog as marks."""
        size = self._framed - self._read
        data, _ = self._take(size) if size > 0 else (b"", False)
        if data or self._inner:
            self._pipes.gather_nested()
        self.pump_children(awaited_too=False)
        self._emit(data, 0)
        self.urgent = self.urgent and bool(self._marks)
        if self._marks:
            self._pipes.due[self] = None

    def pump(self, *, deep: bool = False) -> None:
        """Emits all that was written so far. With `deep`, so do all the pipes nested in it."""
        self._pipes.due.pop(self, None)
        earlier_marks = len(self._marks)
        data, ended = self._take()
        self.urgent = self.forced = False
        try:
            if self._owner_holds is not None and not self._owner_holds():
                self._give_to(self.default_owner)
            # Marks come second: every mark that lies within `data` was made before it was read.
            if self.gather_marks is not None and (data or deep or ended):
                self.gather_marks()
            if ended or (data and (self._inner or self.gather_marks)):
                self._pipes.gather_nested()
            if data or self._marks or deep:
                self.pump_children(awaited_too=False)
            self._emit(data, earlier_marks)
            if deep:
                self.pump_children()
        finally:
            if ended:
                self.close()

    def _take(self, most: int = sys.maxsize) -> tuple[bytes, bool]:
        """What the pipe holds, and whether it has ended."""
        data = b""
        try:
            # A second read finds the end, so that a last unfinished line precedes the exit event.
            for _ in range(2 if self._meter is None or self.forced else 1):
                if self.fd < 0:
                    break
                if self._meter is None:
                    more = os.read(self.fd, unread(self.fd) or 1)
                else:
                    more = self._meter.read(self.fd, self._read, most)
                if not more:
                    return data, True
                self._read += len(more)
                data += more
        except BlockingIOError:
            pass
        except OSError as error:
            self._report(error)
            return data, True
        self._pipes.bytes_read += len(data)
        # A worker's own pipe need not fill first. Children are many, and most only write briefly.
        busy_from = _USUAL_CAPACITY if self._meter is None else _USUAL_CAPACITY // 4
        if len(data) >= busy_from and not self.enlarged:
            self._enlarge()
        return data, False

    def _enlarge(self) -> None:
        if sum(pipe.enlarged for pipe in self._pipes.open.values()) < MAX_ENLARGED:
            self.enlarged = True
            with contextlib.suppress(AttributeError, OSError):
                fcntl.fcntl(self.fd, fcntl.F_SETPIPE_SZ, _BUSY_CAPACITY)

    def _report(self, error: OSError) -> None:
        name = errno.errorcode.get(error.errno or 0, "unknown")
        attributes = {Attr.IOSTREAM: self.stream, Attr.ERRNO: error.errno or 0}
        self._pipes.on_read_error(self.owner, f"Reading {self.stream} failed ({name}).", attributes)

    def run_all_marks(self) -> None:
        while self._marks:
            self._pipes.loop.guarded(self._marks.popleft().action)

    def _emit(self, data: bytes, earlier_marks: int) -> None:
        start, base, marks = 0, self._emitted, self._marks
        now = time.time_ns()
        while marks and (earlier_marks > 0 or marks[0].offset <= self._read or self.fd < 0):
            earlier_marks -= 1
            offset, time_ns, action = marks.popleft()
            end = min(offset - base, len(data))
            if end > start:
                # A mark is later than the bytes before it, and a better time for them than now.
                self._write(data[start:end], min(now, time_ns))
                start = end
            self._pipes.loop.guarded(action)
        if start < len(data):
            self._write(data[start:], now)
        self._emitted = self._read

    def pass_on(self, data: bytes) -> bool:
        """To the container log. False while that refuses what it is given."""
        if not (log := self._pipes.logs.of(self.log)):
            return True
        log.write(data)
        self.offered = log.offered
        return not log.error

    def _write(self, data: bytes, when: int) -> None:
        self._refused = 0 if self.pass_on(data) else self._refused + len(data)
        self._record(self.owner, Origin(self.stream, self.attribution, self.merged), data, when)

    def _record(self, owner: Owner, origin: Origin, data: bytes, when: int) -> None:
        if len(data) <= _USUAL_CAPACITY:
            self._feed(owner, origin, data, when)
            return
        for start in range(0, len(data), _BYTES_A_TURN):
            with self._pipes.recorder.sender.gil_handoff.take():
                self._feed(owner, origin, data[start : start + _BYTES_A_TURN], when)

    def _feed(self, owner: Owner, origin: Origin, data: bytes, when: int) -> None:
        try:
            owner.feed(origin, data, when)
        except Exception as error:
            self._pipes.loop.report_fault(error)

    @property
    def _spent(self) -> bool:
        return self.fd < 0 and not (self._marks or self._inner or self.gather_marks)

    def outlive_worker(self) -> None:
        self.gather_marks = self.mailbox = self._meter = None
        self.owner, self.attribution = self.default_owner, self.default_owner.attribution

    def close(self) -> None:
        if self.fd < 0:
            return
        self._pipes.loop.unwatch(self.fd)
        self._pipes.store.close_soon(self.name)
        del self._pipes.open[self.id]
        self.fd = -1
        self.resume()  # for marks that wait for bytes which will not come
        self.default_owner.pipe_ended(self.stream)
