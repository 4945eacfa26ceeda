"""Whose output it is: a worker, a tool call or a child. An owner turns its bytes into records."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Final, NamedTuple

from otel_sandbox._diagnosis.output_sample import Kept
from otel_sandbox._diagnosis.tail import TAIL_BYTES, Tail, output_attributes
from otel_sandbox._relay.loop import Loop
from otel_sandbox._relay.output.budgets import CallBudget, LastLines, SampleBudget, Text, measure
from otel_sandbox._relay.output.last_words import LastWords, Written
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._schema import (
    INFO,
    SCOPE,
    STREAM_SCOPE,
    STREAMS,
    Attr,
    Attributes,
    Attribution,
    Event,
    Lines,
    Log,
    SpanIds,
    Stream,
    gap_event,
    line_attributes,
    rollout_attributes,
)
from otel_sandbox._text.pieces import Block, Failure, Piece, Skipped, piece_text

if TYPE_CHECKING:
    from otel_sandbox._text.stream import TextStream

# A traceback explains an exit only if little came after it.
_LINES_AFTER_FAILURE: Final = 20
_BUSY: Final = 0.4
# Each owner's unfinished text is bounded. This bounds the sum, when there are many.
_CROWD: Final = 32
MAX_HELD: Final = 4 * 1024 * 1024
_TURN_TIMEOUT: Final = 3.0
_HELD_EXITS: Final = 32
# A writer that goes on with its other stream this long after a traceback has finished that.
_MOVED_ON_NS: Final = 100_000_000


class Origin(NamedTuple):
    """What is known of where bytes came from."""

    stream: Stream
    attribution: Attribution
    merged: bool = False  # they may have been written to either stream


class OwnerContext:
    """What the owners of one worker share."""

    def __init__(self, recorder: Recorder, loop: Loop, resource: Attributes) -> None:
        self.recorder = recorder
        self.resource = resource
        self._loop = loop
        self._unfinished: dict[Owner, int] = {}  # with about how many bytes each holds
        # Starts of lines that are recorded, and go into the tails once their ends have come.
        self.paused_lines: dict[tuple[Owner, Stream], tuple[bytes, int]] = {}
        self.samples = SampleBudget()
        self._wake_at: float | None = None
        self._busy_until = 0.0
        self.fed_at = 0.0

    def expect(self, owner: Owner, deadline: float) -> None:
        """Has the owner's unfinished text looked at again. One timer serves all owners."""
        self._unfinished.setdefault(owner, 0)
        deadline = max(deadline, self._busy_until)
        if self._wake_at is None or deadline < self._wake_at:
            self._wake_at = deadline
            self._loop.later(deadline - time.monotonic(), self._wake)

    def is_crowded(self, owner: Owner, size: int) -> bool:
        """Whether the owner, now fed `size` more unfinished bytes, holds more than its share."""
        held = self._unfinished[owner] = self._unfinished.get(owner, 0) + size
        owners = len(self._unfinished)
        if owners < _CROWD or held * owners < MAX_HELD:
            return False
        self._unfinished[owner] = 0
        return True

    def _wake(self) -> None:
        now = time.monotonic()
        if self._wake_at is not None and now >= self._wake_at:
            owners, self._unfinished, self._wake_at = self._unfinished, {}, None
            # While others write, a call that pauses in mid-line is most likely waiting its turn.
            busy = now < self.fed_at + _BUSY
            self._busy_until = now + _BUSY if busy else 0.0
            for owner in owners:
                owner.release(lambda text: text.idle(now - _TURN_TIMEOUT if busy else now))

    def flush(self) -> None:
        for owner in list(self._unfinished):
            owner.flush()


class Owner:
    def __init__(
        self,
        context: OwnerContext,
        ids: SpanIds,
        attribution: Attribution,
        pid: int = 0,
        outer: Owner | None = None,
        tool: str = "",
        rollout: str = "",
    ) -> None:
        """`outer` also gets this owner's output in its tail. An owner with a `tool` is a call."""
        self.context = context
        self.ids = ids
        self.attribution = attribution
        self.pid = pid
        self.is_client = False  # its lines are those of a command elsewhere
        self.tool = tool
        self.rollout: str = rollout or (outer.rollout if outer else "")
        self.opened_ns = 0
        self.active_at = time.monotonic()  # of its last output, or that of an owner below it
        self.open_pipes = 0
        self.closed = False
        self.lost_tail = False  # an earlier relay had its first lines
        self.awaited = False  # a running child, whose end the worker will mark
        self.last_words: LastWords | None = None  # of a worker
        self._outer = outer
        self._outer_call: Owner | None = outer._call if outer and not tool else None
        self._budget: CallBudget | None = None
        self._last_lines: dict[Stream, LastLines[tuple[Owner, Origin]]] = {}
        self._has_held_lines = False  # among its call's last ones
        self._held_exits: list[Log] = []  # of children, which must follow their last lines
        self._texts: dict[Stream, _TimedText] = {}
        self._tail = Tail()
        self._counts: dict[Stream, tuple[int, int]] = {}
        self._exception: str | None = None
        self._lines_after_exception = 0

    @property
    def _writer(self) -> int:
        return 0 if self.is_client else self.pid

    @property
    def _call(self) -> Owner | None:
        """The call whose limit this owner is under. As a field it would be a reference cycle."""
        return self if self.tool else self._outer_call

    def feed(self, origin: Origin, data: bytes, time_ns: int) -> None:
        stream, recorder = origin.stream, self.context.recorder
        timed = self._texts.get(stream)
        if timed is None:
            if recorder.new_text_stream is None:
                return
            timed = self._texts[stream] = _TimedText(recorder.new_text_stream(), origin, recorder)
        for other in self._texts.values():
            if other is not timed and other.is_holding and time_ns > other.fed_ns + _MOVED_ON_NS:
                self._take(other, other.text.release_failure())
        self.note_activity()
        text = timed.text
        timed.will_be_fed(origin, time_ns)
        try:
            self.context.fed_at = time.monotonic()
            pieces = text.feed(data, self.context.fed_at)
        except Exception:
            del self._texts[stream]
            self._take(timed, [Skipped("fault", data.count(b"\n"), len(data))])
            raise
        self._take(timed, pieces)
        if text.deadline is not None:
            timed.reserve_times()
            if self.context.is_crowded(self, len(data)):
                self.flush()
            if text.deadline is not None:
                self.context.expect(self, text.deadline)

    def release(self, how: Callable[[TextStream], list[Piece]]) -> None:
        for timed in self._oldest_first():
            self._take(timed, how(timed.text))
            if timed.text.deadline is not None:
                self.context.expect(self, timed.text.deadline)

    def _oldest_first(self) -> list[_TimedText]:
        return sorted(self._texts.values(), key=lambda timed: timed.fed_ns)

    def flush(self) -> None:
        self.release(lambda text: text.flush())

    def end_stream(self, stream: Stream) -> None:
        if timed := self._texts.pop(stream, None):
            self._take(timed, timed.text.close())
        self._end_paused_line(stream)

    def end_streams(self) -> None:
        for timed in self._oldest_first():
            self.end_stream(timed.origin.stream)

    def _take(self, timed: _TimedText, pieces: list[Piece]) -> None:
        origin, call = timed.origin, self._call
        for piece, time_ns in timed.with_times(pieces):
            if isinstance(piece, Skipped):
                self._count(origin.stream, piece.lines, piece.size)
                self._gap(origin.stream, piece.reason, piece.lines, piece.size, time_ns)
                continue
            self._count(origin.stream, *measure(piece))
            self._add_whole_lines_to_tails(origin, piece, time_ns)
            within, beyond = (piece, None) if call is None else call._allow(piece)
            if within is not None:
                self._record(origin, within, time_ns)
                time_ns += measure(within)[0] if beyond else 0
            if beyond is not None and call is not None:
                last = call._last_lines.setdefault(origin.stream, LastLines())
                last.add((self, origin), beyond, time_ns)
                self._has_held_lines = True

    def _allow(self, text: Text) -> tuple[Text | None, Text | None]:
        if self._budget is None:
            self._budget = CallBudget(self.context.recorder.settings.call_limit)
        return self._budget.take(text)

    def _count(self, stream: Stream, lines: int, size: int) -> None:
        lines_before, size_before = self._counts.get(stream, (0, 0))
        self._counts[stream] = (lines_before + lines, size_before + size)

    def lineage(self) -> Iterator[Owner]:
        owner: Owner | None = self
        while owner is not None:
            yield owner
            owner = owner._outer

    def note_activity(self) -> None:
        now = time.monotonic()
        for owner in self.lineage():
            owner.active_at = now

    def _add_whole_lines_to_tails(self, origin: Origin, text: Text, time_ns: int) -> None:
        """Or key lines would have a test's name in one line, and its result in another."""
        stream, paused_lines = origin.stream, self.context.paused_lines
        if isinstance(text, Failure) or not text.partial:
            self._end_paused_line(stream)
            self._add_to_tails(Written(time_ns, stream, text, origin.merged))
            return
        data = paused_lines.pop((self, stream), (b"", 0))[0] + text.text
        if text.line_end or text.line_count > 1 or len(data) > TAIL_BYTES:
            self._add_to_tails(Written(time_ns, stream, Block(data, text.line_count)))
        else:
            paused_lines[self, stream] = data[:-1], time_ns

    def _end_paused_line(self, stream: Stream) -> None:
        line, time_ns = self.context.paused_lines.pop((self, stream), (b"", 0))
        if line:
            self._add_to_tails(Written(time_ns, stream, Block(line + b"\n", 1)))

    def _current_tail(self) -> Tail:
        """With the unfinished lines of this owner and of those below it, such as a prompt."""
        for owner, stream in list(self.context.paused_lines):
            if self in owner.lineage():
                owner._end_paused_line(stream)
        return self._tail

    def add_to_tails(self, stream: Stream, text: Text) -> None:
        """For text that is recorded in another way."""
        self._add_to_tails(Written(self.context.recorder.stamp(stream, 0, 1), stream, text))

    def add_logged_error(self, text: bytes, time_ns: int) -> None:
        self._add_to_tails(Written(time_ns, None, Block(text, 1)))

    def _add_to_tails(self, written: Written) -> None:
        _, stream, text, merged = written
        data, is_grouped = piece_text(text), isinstance(text, Failure)
        call: SpanIds | None = None
        for owner in self.lineage():
            if owner.last_words is not None:
                owner.last_words.add(written, call)
            if stream is None:
                owner._tail.add_logged_error(data)
            else:  # What a call wrote explains the worker's end only as its last words.
                owner._tail.add(stream, data, is_grouped, call is not None and not owner.tool)
            owner._count_sample()
            call = owner.ids if owner.tool else call
            if isinstance(text, Failure):
                owner._exception = text.attributes.get(Attr.EXCEPTION_TYPE)
                owner._lines_after_exception = 0
            elif merged or stream == "stderr":
                owner._lines_after_exception += text.line_count

    def _count_sample(self) -> None:
        """The primary worker's own sample is left whole, and a finished owner's goes with it."""
        if self._outer and self._tail.sample and (self.open_pipes or not self.closed):
            self.context.samples.count(self._tail.sample)

    def _record(self, origin: Origin, text: Text, time_ns: int) -> None:
        recorder, resource = self.context.recorder, self.context.resource
        stream, attribution, merged = origin
        if isinstance(text, Block):
            place = (resource, self.ids, stream, attribution, self._writer, time_ns)
            recorder.append(Lines(*place, *text[:4], line_end=text.line_end, merged=merged))
            return
        attributes = line_attributes(stream, attribution, self._writer, False, None, merged)
        attributes |= text.attributes
        scope, level = STREAM_SCOPE[stream], text.severity
        recorder.append(Log(resource, self.ids, scope, time_ns, level, text.text, attributes))

    def _gap(self, stream: Stream, reason: str, lines: int, size: int, when: int) -> None:
        self.log(gap_event(self.context.resource, self.ids, when, reason, lines, size, stream))

    def event(
        self, name: str, severity: int, body: str, attributes: Attributes, time_ns: int = 0
    ) -> None:
        resource, when = self.context.resource, time_ns or time.time_ns()
        self.log(Log(resource, self.ids, SCOPE, when, severity, body, attributes, name))

    def log(self, event: Log) -> None:
        attributes = {**rollout_attributes(self.rollout), **event.attributes}
        event, call = event._replace(attributes=attributes), self._outer_call
        is_early = event.event_name == Event.EXIT and self._has_held_lines
        if is_early and call and not call.closed and not call.open_pipes:
            call._held_exits.append(event)
            if len(call._held_exits) <= _HELD_EXITS:
                return
            event = call._held_exits.pop(0)
        self.context.recorder.log(event)

    @property
    def exception_type(self) -> str | None:
        """Of the traceback or panic that this owner's output ends with."""
        return self._exception if self._lines_after_exception <= _LINES_AFTER_FAILURE else None

    def tail(self, ambiguous: Owner | None = None) -> Attributes:
        """The attributes of a `sandbox.output` event."""
        tails = output_attributes(
            self._current_tail(), ambiguous._current_tail() if ambiguous else None
        )
        return {**tails, Attr.TAIL_MISSING: True} if self.lost_tail else tails

    def kept(self) -> Kept:
        """The sample of the whole output, from which a failure is explained."""
        return self._current_tail().kept()

    def with_only_last_words(self, open_calls: Collection[SpanIds]) -> Owner:
        """A stand-in for a worker that has ended, whose tail is what may explain that."""
        if self.last_words is None or not self.last_words.has_rollouts:
            return self
        self._current_tail()
        stand_in = Owner(self.context, self.ids, self.attribution)
        stand_in.lost_tail = self.lost_tail
        for written in self.last_words.chosen(open_calls):
            stand_in._add_to_tails(written)
        return stand_in

    def forget_tail(self, stream: Stream) -> None:
        self.context.paused_lines.pop((self, stream), None)
        self._tail.forget(stream)

    def close(self) -> None:
        """The worker is done with this owner. A background process may still hold its pipes."""
        self.closed, self.awaited = True, False
        # Nobody asks for a closed owner's tail, and calls that each start the next would chain up.
        while self._outer and self._outer.closed and self._outer._outer:
            self._outer = self._outer._outer
        if not self.open_pipes:
            self.finish()

    def pipe_ended(self, stream: Stream) -> None:
        self.open_pipes -= 1
        self.end_stream(stream)
        if self.closed and not self.open_pipes:
            self.finish()

    def finish(self) -> None:
        """Records all that is held back, and the totals since this was last called."""
        self.end_streams()
        if self._tail.sample:
            self.context.samples.forget(self._tail.sample)
        if self._call is not None and self._call.closed:
            self._call._release_last_lines()
        counts, self._counts = self._counts, {}
        if not counts:
            return
        totals = {stream: counts.get(stream, (0, 0)) for stream in STREAMS}
        attributes = {Attr.LINES[stream]: lines for stream, (lines, _) in totals.items()}
        attributes |= {Attr.BYTES[stream]: size for stream, (_, size) in totals.items()}
        body = f"Output ended at line {sum(lines for lines, _ in totals.values())}."
        self.event(Event.CLOSED, INFO, body, attributes)

    def _release_last_lines(self) -> None:
        while self._last_lines:
            stream, last = self._last_lines.popitem()
            last.trim()
            for (owner, _), (lines, size) in last.dropped.items():
                owner._gap(stream, "call_limit", lines, size, last.start_ns - 1)
            for (owner, origin), text, time_ns in last.kept():
                owner._record(origin, text, time_ns)
        while self._held_exits:
            self.context.recorder.log(self._held_exits.pop(0))


class _TimedText:
    """One owner's stream, with a timestamp set aside for each line that it holds.

    So text is timed when it was written, however long it is then held back.
    """

    __slots__ = ("_recorder", "_reserved", "fed_ns", "origin", "text")

    def __init__(self, text: TextStream, origin: Origin, recorder: Recorder) -> None:
        self.text, self.origin, self._recorder = text, origin, recorder
        self.fed_ns = 0
        self._reserved: deque[int] | None = None  # the last is for an unfinished line

    @property
    def is_holding(self) -> bool:
        return bool(self._reserved)

    def will_be_fed(self, origin: Origin, time_ns: int) -> None:
        if self._reserved:
            self._reserved.pop()  # An unfinished line takes the time of its last bytes.
            if self.origin.merged and self.text.deadline is not None:
                origin = origin._replace(merged=True)  # as the text is that it holds
        self.origin, self.fed_ns = origin, time_ns
        self.text.set_merged(origin.merged)

    def reserve_times(self) -> None:
        """For what the last bytes have added to the text that is held."""
        reserved = self._reserved = self._reserved or deque()
        new = self.text.held_lines - len(reserved)
        for _ in range(-new):
            reserved.popleft()
        count = max(new, 0) + 1
        reserved.extend(range(first := self._stamp(count), first + count))

    def with_times(self, pieces: list[Piece]) -> Iterator[tuple[Piece, int]]:
        """Each piece with the timestamp of its first record."""
        reserved = self._reserved
        for piece in pieces:
            if isinstance(piece, Block):
                while reserved and piece.line_count:
                    line, piece = piece.split(piece.text.index(b"\n") + 1)
                    yield line, reserved.popleft()
                if piece.line_count:
                    yield piece, self._stamp(piece.line_count)
            elif isinstance(piece, Failure) and reserved:
                yield piece, reserved[0]
                for _ in range(min(piece.text.count("\n") + 1, len(reserved))):
                    reserved.popleft()
            else:
                yield piece, self._stamp(1)

    def _stamp(self, count: int) -> int:
        return self._recorder.stamp(self.origin.stream, self.fed_ns, count)
