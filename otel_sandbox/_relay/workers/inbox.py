"""Reads one worker's mailbox, and acts on each message."""

from __future__ import annotations

import functools
import itertools
import os
import time
from collections.abc import Callable
from typing import Any, Final

from otel_sandbox import _protocol as protocol
from otel_sandbox._protocol import NO_PASSTHROUGH, STREAM_BIT, UNRECORDED, WORKER, Frame
from otel_sandbox._relay.loop import Flow
from otel_sandbox._relay.output.owner import Origin, Owner
from otel_sandbox._relay.output.pipe import Pipe, Pipes, Source, label
from otel_sandbox._relay.store import Entry
from otel_sandbox._relay.workers.destinations import Destinations
from otel_sandbox._relay.workers.exits import Exits
from otel_sandbox._relay.workers.logging_records import LoggingRecords
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import Log, SpanIds, Stream, is_rollout
from otel_sandbox._text.pieces import Block


class Inbox:
    def __init__(
        self,
        worker: Worker,
        pipes: Pipes,
        exits: Exits,
        destinations: Destinations,
        accept_workers: Callable[[], None],
    ) -> None:
        self._worker, self._pipes, self._exits = worker, pipes, exits
        self._loop, self._recorder = pipes.loop, pipes.recorder
        self._destinations, self._accept_workers = destinations, accept_workers
        self._bridged = LoggingRecords(worker)
        worker.connection.on_pipes = self._pipes_arrived
        for pipe in worker.pipes.values():
            pipe.gather_marks, pipe.mailbox = self.receive, worker.mailbox

    def receive(self, most: int | None = None) -> None:
        """Handles the mailbox's frames. It only sets marks and starts flows, and pumps no pipe."""
        worker = self._worker
        if worker.receiving or worker.gone or not worker.mailbox.has_frames:
            return
        worker.receiving = True
        try:
            for payload in itertools.islice(worker.mailbox.take(), most):
                frame = protocol.decode_frame(payload)
                worker.heard_ns = frame.time_ns
                for message in frame.messages:
                    if type(message) is not protocol.Bridged:
                        self._bridged.end_batch()
                    try:
                        _HANDLERS[type(message)](self, message, frame)
                    except Exception as error:
                        self._loop.report_fault(error)
        finally:
            worker.receiving = False
        # A restarted relay cannot read these frames again, so the keeper needs the labels now.
        self._pipes.store.flush()
        worker.active_at = time.monotonic()
        if worker.last_switch is not None:
            worker.mailbox.last_switch, worker.last_switch = worker.last_switch, None

    def _provider_found(self, message: protocol.ProviderFound, frame: Frame) -> None:
        worker = self._worker
        self._exits.renamed(worker, self._recorder.redactor.attributes(message.resource))
        worker.spans.resend_window = message.resend_window
        worker.remember(resource=message.resource, resend_window=message.resend_window)

    def _secrets_found(self, message: protocol.SecretsFound, frame: Frame) -> None:
        self._worker.add_secrets(message.variables)

    def _span_seen(self, message: protocol.SpanSeen, frame: Frame) -> None:
        worker = self._worker
        span = protocol.unpack_span(message.span, worker.context.resource)
        if is_rollout(span.name, span.attributes):
            worker.stalls.see(span, worker.base)
            worker.note_rollout(span, frame)
        worker.spans.see(span)

    def _opened(self, message: protocol.Opened, frame: Frame) -> None:
        worker, (key, ids, parent, attribution, pid, tool, rollout, *_) = self._worker, message
        if tool:
            pid = worker.hello.pid
        elif not ids[1]:  # A child without a span is the worker's.
            ids, attribution = worker.base.ids, worker.base.attribution
        outer = worker.owners.get(parent, worker.base)
        owner = Owner(worker.context, SpanIds._make(ids), attribution, pid, outer, tool, rollout)
        worker.owners[key], owner.opened_ns = owner, frame.time_ns
        if tool:
            worker.long_calls.opened(owner, frame.time_ns)
            worker.stalls.opened(owner, frame.time_ns)
        elif message.streams:
            self._start_pipes(owner, message, frame)

    def _start_pipes(self, child: Owner, message: protocol.Opened, frame: Frame) -> None:
        worker = self._worker
        if (message.key, message.streams[0]) not in worker.arrivals:
            worker.connection.receive()
        labels = {}
        for stream in message.streams:
            name = worker.arrivals.pop((message.key, stream), None)
            if name is None:
                worker.gap(child, "channel_lost")
                continue
            own = worker.pipe_of[stream] if message.passthrough else None
            labels[name] = label(own, child, message.key, message.merged)
            pipe = Pipe(self._pipes, name, stream, child)
            pipe.merged = message.merged
            if own is None:
                pipe.start()
            else:
                own.nest(pipe, frame.offsets[stream == "stderr"], frame.time_ns)
        self._pipes.store.relabel(labels)

    def _pipes_arrived(self, key: int, bits: int, fds: list[int]) -> None:
        """The keeper gets them at once: without its copy, our death gives their writer SIGPIPE."""
        worker = self._worker
        entries = {}
        streams = (stream for stream, bit in STREAM_BIT.items() if bits & bit)
        for stream, fd in zip(streams, fds, strict=False):
            name = f"child-{os.fstat(fd).st_ino}.{stream}"
            if name in self._pipes.store.entries:  # The last relay died just after keeping it.
                os.close(fd)
                continue
            outer = None if bits & NO_PASSTHROUGH else worker.pipe_of[stream]
            entries[name] = Entry(fd, label(outer, worker.ambiguous))
            worker.arrivals[key, stream] = name
        self._pipes.store.keep(entries)

    def _child_started(self, message: protocol.ChildStarted, frame: Frame) -> None:
        worker = self._worker
        child = worker.owner(message.key)
        if child is not worker.ambiguous:
            child.pid, child.awaited = message.pid, child is not worker.base
            child.is_client = message.is_client
        if not message.is_client:
            self._exits.expect_report(worker, message.pid)

    def _quoted(self, message: protocol.Quoted, frame: Frame) -> None:
        text = message.text.encode() + b"\n"
        self._worker.owner(message.key).add_to_tails(message.stream, Block(text, text.count(b"\n")))

    def _closed(self, message: protocol.Closed, frame: Frame) -> None:
        worker = self._worker
        owner = worker.owners.pop(message.key, None)
        if owner is None:
            return
        worker.long_calls.closed(owner)
        worker.stalls.closed(owner)
        left = len(worker.pipes)

        def passed(stream: Stream) -> None:
            nonlocal left
            left -= 1
            if not owner.open_pipes:
                owner.end_stream(stream)
            if not left:
                owner.close()

        for stream in worker.pipes:
            worker.mark(stream, frame, lambda stream=stream: passed(stream))  # type: ignore[misc]
        if not worker.pipes:
            owner.close()

    def _write(self, message: protocol.Write, frame: Frame) -> None:
        key, stream, data, passthrough = message
        owner = self._worker.owner(key)
        if not passthrough:
            owner.feed(Origin(stream, owner.attribution), data, frame.time_ns)
            return
        offset = frame.offsets[stream == "stderr"]
        writer = None if key == WORKER else owner
        self._worker.pipe_of[stream].insert(
            offset, frame.time_ns, Source(writer, stream, key != UNRECORDED), data
        )

    def _logged(self, message: protocol.Logged, frame: Frame) -> None:
        ids = SpanIds._make(message.ids) if message.ids[1] else self._worker.base.ids
        self._recorder.log(Log(self._worker.context.resource, ids, *message[1:]))

    def _process_ended(self, message: protocol.ProcessEnded, frame: Frame) -> None:
        self._loop.guarded(self._accept_workers)
        self._exits.reported(self._worker, message, frame)

    def _lost(self, message: protocol.Lost, frame: Frame) -> None:
        self._worker.gap(self._worker.base, "mailbox_full")

    def _notice(self, message: protocol.Notice, frame: Frame) -> None:
        self._pipes.logs.warn(message.text)

    def _ask_tail(self, message: protocol.AskTail, frame: Frame) -> None:
        worker = self._worker
        self._loop.guarded(self._accept_workers)
        owner, caught_up = worker.owner(message.key), worker.caught_up(frame, patient=False)

        if not frame.request:
            if owner is worker.ambiguous:
                return
            worker.spans.expect_tail(message.key)

        def answer() -> Flow:
            yield caught_up
            if owner is worker.ambiguous:
                worker.connection.reply(frame.request, None)
                return
            owner.end_streams() if message.last else owner.flush()
            if not frame.request:
                worker.spans.add_tail(message.key, owner.tail(), owner.kept())
                return
            self._recorder.commit()
            # The worker reads the sample itself: here that would hold up every other call.
            kept = tuple(owner.kept()) if message.failed else ()
            worker.connection.reply(frame.request, (owner.tail(), owner.exception_type, kept))

        self._loop.start(answer())

    def _ask_caught_up(self, message: protocol.AskCaughtUp, frame: Frame) -> None:
        answer = functools.partial(self._worker.connection.reply, frame.request, True)
        self._worker.caught_up(frame, streams=[message.stream])(lambda _: answer())

    def _active(self, message: protocol.Active, frame: Frame) -> None:
        self._worker.owner(message.key).note_activity()

    def _ask_silence(self, message: protocol.AskSilence, frame: Frame) -> None:
        owner = self._worker.owners.get(message.key)
        self._worker.connection.reply(frame.request, owner and time.monotonic() - owner.active_at)

    def _drain(self, message: protocol.Drain, frame: Frame) -> None:
        worker = self._worker
        deadline = time.monotonic() + message.timeout
        caught_up = worker.caught_up(frame, forced=not message.deliver)

        def delivered() -> bool:
            sent = not message.deliver or self._recorder.deliver(deadline - time.monotonic())
            passed_on = self._pipes.logs.drained(deadline)
            return passed_on and sent and not any(map(worker.log_error, worker.pipes))

        def answer() -> Flow:
            yield caught_up
            if message.deliver:
                worker.context.flush()
                self._recorder.commit(losses=True)
            worker.connection.reply(frame.request, (yield self._loop.in_thread(delivered)))

        self._loop.start(answer())

    def _ask_journal(self, message: protocol.AskJournal, frame: Frame) -> None:
        self._destinations.answer(self._worker, message, frame)

    def _shutdown(self, message: protocol.Shutdown, frame: Frame) -> None:
        self._loop.guarded(self._accept_workers)
        self._exits.shut_down(self._worker, message, frame)


_HANDLERS: Final[dict[type, Callable[[Inbox, Any, Frame], None]]] = {
    protocol.ProviderFound: Inbox._provider_found,
    protocol.SecretsFound: Inbox._secrets_found,
    protocol.SpanSeen: Inbox._span_seen,
    protocol.Opened: Inbox._opened,
    protocol.ChildStarted: Inbox._child_started,
    protocol.Reassigned: lambda inbox, message, frame: inbox._worker.reassign(message, frame),
    protocol.Quoted: Inbox._quoted,
    protocol.Closed: Inbox._closed,
    protocol.Switch: lambda inbox, message, frame: inbox._worker.switch(message, frame),
    protocol.Write: Inbox._write,
    protocol.Logged: Inbox._logged,
    protocol.Bridged: lambda inbox, message, frame: inbox._bridged.add(message, frame),
    protocol.ProcessEnded: Inbox._process_ended,
    protocol.Lost: Inbox._lost,
    protocol.Notice: Inbox._notice,
    protocol.AskTail: Inbox._ask_tail,
    protocol.AskCaughtUp: Inbox._ask_caught_up,
    protocol.Active: Inbox._active,
    protocol.AskSilence: Inbox._ask_silence,
    protocol.Drain: Inbox._drain,
    protocol.Shutdown: Inbox._shutdown,
    protocol.AskJournal: Inbox._ask_journal,
}
