"""What the worker reads from a child: whose it is, and whether it is recorded, as `PIPED` says."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Iterator
from typing import Final, Literal

from otel_sandbox._schema import STREAMS, Stream
from otel_sandbox._worker import state
from otel_sandbox._worker.calls import Call
from otel_sandbox._worker.children.endpoints import NO_BACKLOG, Backlog
from otel_sandbox._worker.children.raw_output import HeldOutput
from otel_sandbox._worker.children.telemetry import ChildTelemetry
from otel_sandbox._worker.transport.channel import Channel

# Where an integration knows better than `PIPED`. "private": the pipes are not looked at at all.
_Mode = Literal["all", "none", "private"]
_mode: Final = contextvars.ContextVar[_Mode | None]("otel_sandbox.piped", default=None)


@contextlib.contextmanager
def recorded(mode: _Mode) -> Iterator[None]:
    """Overrides `PIPED` for children that start in the block, and for sessions used in it.

    `none` is for output that an integration reports itself. `private` is for pipes that carry a
    protocol: writing to them does not even make the child a session.
    """
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


def are_private() -> bool:
    return _mode.get() == "private"


def _piped() -> str:
    piped = state.settings().piped
    return piped if piped == "none" else (_mode.get() or piped).replace("private", "none")


def _without_verdict(piped: str) -> tuple[Stream, ...]:
    return STREAMS if piped == "all" else ("stderr",)


class _Share:
    """The part of a child's output that one verdict decides on."""

    def __init__(self, telemetry: ChildTelemetry, channel: Channel | None = None) -> None:
        """`channel` leads to the span of a call that uses the child. Without, to the child's."""
        self.channel = channel
        self.ignored = False
        self.wanted: set[Stream] = set()  # these need no verdict
        self._telemetry = telemetry
        self._held: dict[Stream, HeldOutput] = {}
        # Past the call's limit the relay keeps only the end, so the reader need not wait for it.
        self._room = state.settings().call_limit.size or sys.maxsize
        self._fragments: dict[Stream, bytes] = {}

    @property
    def size(self) -> int:
        return sum(held.size for held in list(self._held.values()))

    def holds(self, stream: Stream) -> bool:
        """Whether what comes next is held, and not recorded at once."""
        return stream in self._held or stream not in self.wanted or self._room <= 0

    def take(self, stream: Stream, pieces: list[bytes]) -> None:
        """Moves them out of that list."""
        if self.holds(stream):
            if stream not in self._held:
                self._held[stream] = HeldOutput()
            self._held[stream].take(pieces)
        else:
            # An unbuffered `readline` reads a byte at a time.
            data = b"".join(pieces)
            pieces.clear()
            line = self._fragments.pop(stream, b"") + data
            if len(data) == 1 and data != b"\n" and len(line) < 1024:
                self._fragments[stream] = line
            else:
                self._room -= len(line)
                self._send(stream, line)

    def _send(self, stream: Stream, data: bytes) -> None:
        if self.channel is None:
            self._telemetry.record(stream, data)
        elif data:
            self.channel.collected(stream, data)

    def want(self, *streams: Stream) -> None:
        self.wanted.update(streams)
        self.flush()

    def flush(self) -> None:
        """Records all that is wanted and has not been."""
        for stream in STREAMS:
            if stream not in self.wanted:
                continue
            if stream in self._fragments:
                self._send(stream, self._fragments.pop(stream))
            if (held := self._held.pop(stream, None)) is not None:
                head, missing, rest = held.kept()
                self._send(stream, head)
                if missing and (channel := self.channel or self._telemetry.channel):
                    channel.gap(stream, missing)
                self._send(stream, rest)

    def drop(self) -> None:
        self.flush()
        self._held.clear()


class ChildReads:
    def __init__(self, telemetry: ChildTelemetry) -> None:
        piped = _piped()
        self._is_off = piped == "none" or telemetry.is_beside_command
        self._always = _without_verdict(piped)
        self._telemetry = telemetry
        self._lock = threading.RLock()
        self._own = self._current = _Share(telemetry)
        self._backlogs: dict[Stream, Backlog] = {}
        self._guests: dict[Call, _Share] = {}
        # Outside any call, the worker is most likely reading a value that it needs.
        if telemetry.call is not None or piped == "all":
            self._own.wanted.update(self._always)

    @property
    def size(self) -> int:
        return self._current.size

    def add(self, stream: Stream, data: bytes) -> Backlog:
        """Returns where the next reads may go instead."""
        with self._lock:
            self._take_backlogs()
            self._take(stream, [data])
            if not (self._is_ignored() or self._current.holds(stream)):
                return NO_BACKLOG
            if (backlog := self._backlogs.get(stream)) is None:
                backlog = self._backlogs[stream] = Backlog()
            backlog.open()
            return backlog

    def _is_ignored(self) -> bool:
        return self._is_off or self._current.ignored

    def _take(self, stream: Stream, pieces: list[bytes]) -> None:
        if self._is_ignored():
            pieces.clear()
        else:
            self._telemetry.meaning.note_output(stream, *pieces)
            self._current.take(stream, pieces)

    def _take_backlogs(self) -> None:
        """Before anything that changes whose the output is, or what becomes of it."""
        for stream, backlog in list(self._backlogs.items()):
            backlog.close()
            if backlog.pieces:
                self._take(stream, backlog.pieces)

    def flush(self) -> None:
        with self._lock:
            self._take_backlogs()
            self._current.flush()
            self._telemetry.end_of_late_output(*STREAMS)

    def failed(self) -> None:
        """The child has failed, so what it wrote for its current user is wanted, now and later."""
        with self._lock:
            self._take_backlogs()
            self._current.want(*STREAMS)

    def ended(self, code: int | None, *, failed: bool) -> None:
        """What a child that has not failed wrote is wanted all the same if that shows a failure."""
        with self._lock:
            self._take_backlogs()
            if failed or self._telemetry.meaning.hides_failure(code):
                self._current.wanted.update(STREAMS)
            self.flush()

    def serve(self, call: Call | None) -> None:
        """What follows is `call`'s, or with None the child's own."""
        telemetry = self._telemetry
        with self._lock:
            self._take_backlogs()
            self._current.flush()
            self._own.want(*self._always)
            if call is None or call is telemetry.started_in or telemetry.channel is None:
                self._current = self._own
            else:
                if call not in self._guests:
                    self._guests[call] = _Share(telemetry, telemetry.channel.for_call(call))
                    self._guests[call].want(*self._always, *_without_verdict(_piped()))
                self._current = self._guests[call]
            self._current.ignored |= _piped() == "none"
            telemetry.serve(call, self._current.channel)

    def settle(self, call: Call, *, failed: bool, may_yet_fail: bool) -> None:
        """`call` is closing. `may_yet_fail`: the child runs on, and is no session."""
        telemetry = self._telemetry
        with self._lock:
            self._take_backlogs()
            share = self._own if call is telemetry.started_in else self._guests.pop(call, None)
            if share is None:
                return
            if failed:
                wanted = set(share.wanted)
                share.want(*STREAMS)
                share.wanted = wanted
            share.flush() if may_yet_fail else share.drop()
            if share.channel is not None:
                share.ignored = True
                share.channel.close()
            else:
                telemetry.end_of_late_output(*STREAMS)
