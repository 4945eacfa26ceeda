"""A child's own pipes to the relay, and what the worker tells the relay about that child."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Sequence
from typing import ClassVar, Final, NamedTuple

from opentelemetry.trace import Span

from otel_sandbox import _clock
from otel_sandbox._diagnosis.output_sample import Kept
from otel_sandbox._diagnosis.reasons import UNKNOWN
from otel_sandbox._protocol import (
    WORKER,
    Active,
    AskSilence,
    AskTail,
    ChildStarted,
    Closed,
    Ids,
    Logged,
    Opened,
    ProcessEnded,
    Quoted,
    Write,
)
from otel_sandbox._schema import (
    STREAM_FD,
    STREAMS,
    Attr,
    Attributes,
    Attribution,
    ProcessExit,
    SpanIds,
    Stream,
    gap_event,
    rollout_attributes,
)
from otel_sandbox._worker import waiting
from otel_sandbox._worker.calls import Call, new_key
from otel_sandbox._worker.descriptor import Descriptor, open_pipe
from otel_sandbox._worker.faults import raise_if_the_programs
from otel_sandbox._worker.transport.attachment import Attachment
from otel_sandbox._worker.transport.link import Link

_SILENCE_WAIT: Final = 0.015  # a signal is waiting
_PIECE: Final = 256 * 1024


class OutputTail(NamedTuple):
    attributes: Attributes  # of the `sandbox.output` event
    exception_type: str | None
    kept: Kept = Kept()  # the sample of the whole output, if it was asked for


def ask_tail(link: Link, key: int, *, last: bool = False, failed: bool = False) -> OutputTail:
    """`last` says that the owner will write no more, so an unfinished line is whole."""
    question = AskTail(key, last, failed)
    if (reply := link.ask_briefly(question, waiting.PATIENCE)) is None:
        link.send(question)
        return OutputTail({Attr.TAIL_MISSING: True}, None)
    attributes, exception_type, kept = reply
    return OutputTail(attributes, exception_type, Kept(*kept))


class Channel:
    # Channels whose child is being started, perhaps by another thread. A fork must close their
    # write ends, or the relay would never see the end of those pipes.
    _starting: ClassVar[set[Channel]] = set()

    def __init__(
        self,
        attachment: Attachment,
        count_strays: Callable[[int], None],
        announce: Callable[[Span, ChildStarted], None],
        ids: Ids,
        call: Call | None,
        fds: Sequence[int],
        *,
        pooled: bool = False,
        rollout: str = "",
    ) -> None:
        """A `pooled` child serves many calls, so its output is attributed to the worker."""
        self._link = attachment.link
        self._stream_of = attachment.stream_of
        self._count_strays = count_strays
        self._announce = announce
        # The key is the child's span id. A plain fork has only its call's span, so it gets another.
        self.key = ids[1] if ids[1] and not (call and call.ids == ids) else new_key()
        self._write_ends: dict[Stream, Descriptor] = {}
        self._closed = False
        self._pid = 0
        self.was_collected = False
        self._lacks_tail = False
        ours, merged = attachment.streams_of(fds)
        streams = tuple(stream for stream in STREAMS if stream in ours.values())
        self._stray = bool(streams) and not self._open_pipes(streams)
        attribution: Attribution = "child" if ids[1] and not pooled else "worker"
        parent = call.key if call else WORKER
        self._opened = Opened(
            self.key, ids, parent, attribution, 0, "", rollout, (*self._write_ends,), True, merged
        )
        if not self._link.send(self._opened) and self._write_ends:
            self.close_write_ends()
            self._stray = True
        if self._stray:
            count_strays(+1)
        # For each of the caller's descriptors that is ours, the write end to give the child.
        self.fds = {fd: self._write_ends[s].fd for fd, s in ours.items() if not self._stray}

    def _open_pipes(self, streams: Sequence[Stream]) -> bool:
        read_ends: dict[Stream, int] = {}
        self._starting.add(self)
        try:
            for stream in streams:
                read_ends[stream], write_end = open_pipe()
                self._write_ends[stream] = Descriptor(write_end)
            sent = self._link.send_pipes(self.key, read_ends)
        except OSError as error:
            raise_if_the_programs(error)
            sent = False
        finally:
            for fd in read_ends.values():
                os.close(fd)
        if not sent:
            self.close_write_ends()
        return sent

    @classmethod
    def close_all_write_ends(cls) -> None:
        for channel in list(cls._starting):
            channel.close_write_ends()

    def close_write_ends(self) -> None:
        self._starting.discard(self)
        while self._write_ends:
            self._write_ends.popitem()[1].close()

    def started(self, pid: int, span: Span, *, is_client: bool = False) -> None:
        """From now on the relay leaves this process's exit event to `close`."""
        self.close_write_ends()
        self._pid = 0 if is_client else pid
        self._announce(span, ChildStarted(self.key, pid, is_client))

    def collected(self, stream: Stream, data: bytes) -> None:
        """Records bytes that the caller has read from the child, without passing them through."""
        self.was_collected = True
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            self._link.send(Write(self.key, stream, piece, passthrough=False), placed=False)

    def sequel(self, *, in_call: bool = True) -> Channel:
        """A channel on the same span, without pipes, for bytes collected after `close`."""
        sequel = copy.copy(self)
        sequel.key, sequel._closed, sequel._stray = new_key(), False, False
        parent = self._opened.parent if in_call else WORKER
        opened = self._opened._replace(key=sequel.key, parent=parent, streams=())
        self._link.send(opened, placed=False)
        return sequel

    def for_call(self, call: Call) -> Channel:
        """A channel without pipes, on the span of a call that uses this child as a session."""
        guest = copy.copy(self)
        guest.key, guest._closed, guest._stray, guest._write_ends = new_key(), False, False, {}
        guest._opened = self._opened._replace(ids=call.ids, streams=(), rollout=call.rollout)
        self._link.send(Opened(guest.key, call.ids, call.key, "child", self._pid))
        return guest

    def reassign(self, guest: Channel | None, *, wait: bool) -> None:
        """What the child writes to its inherited streams goes to `guest`, or with None to us."""
        for stream in () if self._closed else self._opened.streams:
            self._link.reassign(self.key, (guest or self).key, stream, wait=wait)

    def note_activity(self) -> None:
        self._link.send(Active(self.key))

    def silent_for(self) -> float | None:
        """Seconds since the relay had output of this child's, if it answers at once."""
        answer: float | None = self._link.ask(AskSilence(self.key), _SILENCE_WAIT)
        return answer

    def gap(self, stream: Stream, size: int) -> None:
        ids = SpanIds._make(self._opened.ids)
        gap = gap_event({}, ids, _clock.time_ns(), "piped", None, size, stream)
        attributes = {**gap.attributes, **rollout_attributes(self._opened.rollout)}
        self._link.send(Logged(self._opened.ids, *gap._replace(attributes=attributes)[2:8]))

    def quote(self, tail: Attributes, call: Call) -> None:
        """Adds the child's `tail` to that of a call that it did not run in."""
        texts = [(stream, str(tail.get(Attr.TAIL[stream], ""))) for stream in STREAMS]
        self._link.send(*(Quoted(call.key, stream, text) for stream, text in texts if text))

    def hand_over(self, stream: Stream, read_end: int, *, passthrough: bool) -> bool:
        """Has the relay read a pipe that a descendant still holds, even after we have gone."""
        target = self._stream_of(STREAM_FD[stream]) if passthrough else stream
        key = new_key()
        if target is None or not self._link.send_pipes(key, {target: read_end}, passthrough):
            return False
        opened = self._opened._replace(key=key, streams=(target,), passthrough=passthrough)
        return self._link.send(opened, Closed(key))

    def tail(self, *, failed: bool = False) -> OutputTail:
        # Collected bytes have no end of file to say that their last line is whole.
        tail = ask_tail(self._link, self.key, last=self.was_collected, failed=failed)
        self._lacks_tail = Attr.TAIL_MISSING in tail.attributes
        return tail._replace(kept=tail.kept._replace(in_order=not self.was_collected))

    def close(
        self,
        exit: ProcessExit | None = None,
        tool: str = "",
        failure: dict[str, str] | None = None,
        guest: Channel | None = None,
    ) -> None:
        """Has the event of `exit` emitted, after the child's output: on its span, or on `guest`'s.

        The relay goes on reading the pipes for as long as a descendant holds them.
        """
        if self._closed:
            return
        self._closed = True
        self.close_write_ends()
        if failure and failure[Attr.REASON] == UNKNOWN and (guest or self)._lacks_tail:
            failure = None  # The relay has the output, and works it out.
        ended = (
            () if exit is None else (ProcessEnded((guest or self).key, tuple(exit), tool, failure),)
        )
        self._link.send(*ended, Closed(self.key))
        if self._stray:
            self._count_strays(-1)
