"""One worker as the relay sees it: its pipes, its owners, and what its messages mean."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

from otel_sandbox import _protocol as protocol
from otel_sandbox._mailbox import Mailbox
from otel_sandbox._protocol import NO_PASSTHROUGH, SO_FAR, STREAM_BIT, UNRECORDED, WORKER, Frame
from otel_sandbox._relay.loop import Flow, Step
from otel_sandbox._relay.output.owner import Owner, OwnerContext
from otel_sandbox._relay.output.pipe import Pipe, label
from otel_sandbox._relay.store import Entry
from otel_sandbox._relay.workers.connection import Connection
from otel_sandbox._relay.workers.logging_records import LoggingRecords
from otel_sandbox._relay.workers.long_calls import LongCalls
from otel_sandbox._relay.workers.spans import Spans
from otel_sandbox._schema import Log, SpanIds, Stream, called_tool, gap_event, is_tool_call

if TYPE_CHECKING:
    from otel_sandbox._relay.relay import Relay

NOW: Final = Frame((SO_FAR, SO_FAR), 1 << 63, [])
# Just under the time that a failing call waits for its tail.
_STALL_TIMEOUT: Final = 0.15


class Worker:
    def __init__(
        self,
        relay: Relay,
        name: str,
        mailbox: Mailbox,
        connection: Connection,
        parent_owner: Owner | None,
    ) -> None:
        """An attached worker's output outside any call belongs to its `parent_owner`."""
        self.name = name
        self.mailbox = mailbox
        self.connection = connection
        self.hello = hello = mailbox.hello
        self._relay = relay
        self._recorder = recorder = relay.recorder
        recorder.redactor.learn(hello.secrets, names=tuple(hello.secrets))
        recorder.redactor.add_patterns(hello.redact_patterns)
        self.context = OwnerContext(
            recorder, relay.loop, recorder.redactor.attributes(hello.resource)
        )
        self.spans = Spans(recorder, relay.inherited_spans)
        self.spans.resend_window = hello.resend_window
        if parent_owner is not None and not hello.supervises:
            self._remember(ids=tuple(parent_owner.ids), attribution=parent_owner.attribution)
        ids = SpanIds._make(self.hello.ids)
        self.base = Owner(
            self.context, ids, self.hello.attribution, hello.pid, parent_owner, hello.tool
        )
        self.ambiguous = Owner(self.context, ids, "ambiguous", hello.pid, self.base)
        self.owners: dict[int, Owner] = {}
        self.sole_call: Owner | None = None
        self.pipes = {
            stream: Pipe(relay, f"{name}.{stream}", stream, self.base, mailbox.meters[stream])
            for stream in hello.streams
        }
        for pipe in self.pipes.values():
            pipe.gather_marks, pipe.mailbox = self.receive, mailbox
        # The store's names for children's pipes that have come ahead of their frames.
        self.arrivals: dict[tuple[int, Stream], str] = {}
        connection.on_pipes = self._pipes_arrived
        self.bridged: LoggingRecords = LoggingRecords(self)
        self.active_at = time.monotonic()
        self.gone = False
        self.shutting_down = False
        self.receiving = False
        self._heard_ns = 0
        self._long_calls = LongCalls(relay.loop, self._known_until_ns)
        self._last_switch: tuple[Any, ...] | None = None

    def receive(self, most: int | None = None) -> None:
        """Handles the mailbox's frames. It only sets marks and starts flows, and pumps no pipe."""
        if self.receiving or self.gone or not self.mailbox.has_frames:
            return
        self.receiving = True
        try:
            for payload in itertools.islice(self.mailbox.take(), most):
                frame = protocol.decode_frame(payload)
                self._heard_ns = frame.time_ns
                for message in frame.messages:
                    if type(message) is not protocol.Bridged:
                        self.bridged.end_batch()
                    try:
                        _HANDLERS[type(message)](self, message, frame)
                    except Exception as error:
                        self._relay.report_fault(error)
        finally:
            self.receiving = False
        self._relay.store.flush()  # The frames are gone, and only the labels say whose a pipe is.
        self.active_at = time.monotonic()
        if self._last_switch is not None:
            self.mailbox.last_switch, self._last_switch = self._last_switch, None

    def take_over(self) -> None:
        """Carries on from a relay that died."""
        owner = self.base
        owner.lost_tail = True
        if note := self.mailbox.last_switch:
            offsets, key, attribution = note
            for pipe in self.pipes.values():
                pipe.owner, pipe.attribution = self.ambiguous, "ambiguous"
            self._switch(protocol.Switch(key, attribution), Frame(offsets, time.time_ns(), []))
            owner = self.owner(key)
        self.gap(owner, "relay_restart")
        self.connection.reply(protocol.RESTARTED, None)

    def gap(self, owner: Owner, reason: str) -> None:
        self._recorder.append(
            gap_event(self.context.resource, owner.ids, time.time_ns(), reason, None, None)
        )

    def owner(self, key: int) -> Owner:
        """An owner that this relay was never told of is not guessed at."""
        if key == WORKER:
            return self.base
        if key not in self.owners and (span := self._relay.inherited_spans.get(key)):
            tool = called_tool(span.name, span.attributes) if is_tool_call(span.attributes) else ""
            known = Owner(self.context, span.ids, "context", self.hello.pid, self.base, tool)
            self.owners[key], known.lost_tail = known, True
        return self.owners.get(key, self.ambiguous)

    def _mark(self, stream: Stream, frame: Frame, action: Callable[[], object]) -> None:
        self.pipes[stream].mark(frame.offsets[stream == "stderr"], frame.time_ns, action)

    def caught_up(self, frame: Frame = NOW, *, forced: bool = False, patient: bool = True) -> Step:
        """Over when all that was written before the frame is recorded.

        Behind a stalled container log that may take for ever, unless `forced` or not `patient`.
        """
        left = len(self.pipes)
        waiting: list[Callable[[Any], None]] = []

        def passed(count: int = 1) -> None:
            nonlocal left
            left -= count
            if left <= 0 and waiting:
                waiting.pop()(None)

        def step(done: Callable[[Any], None]) -> None:
            waiting.append(done)
            passed(0)

        for stream, pipe in self.pipes.items():
            pipe.urgent, pipe.forced = True, pipe.forced or forced
            self._mark(stream, frame, pipe.pump_children)
            self._mark(stream, frame, passed)
            if forced and not pipe.started:
                pipe.start()
        if not patient and self._relay.logs.any_full:
            self._relay.loop.later(_STALL_TIMEOUT, lambda: passed(left))
        return step

    def _provider_found(self, message: protocol.ProviderFound, frame: Frame) -> None:
        self.context.resource = self._recorder.redactor.attributes(message.resource)
        self.spans.resend_window = message.resend_window
        self._remember(resource=message.resource, resend_window=message.resend_window)

    def _secrets_found(self, message: protocol.SecretsFound, frame: Frame) -> None:
        self._recorder.redactor.learn(message.variables, names=tuple(message.variables))
        # Under a name of its own, since a variable's earlier value stays a secret too.
        known = self.hello.secrets
        renamed = {str(len(known) + n): v for n, v in enumerate(message.variables.values())}
        self._remember(secrets={**known, **renamed})

    def _remember(self, **fields: Any) -> None:
        self.mailbox.hello = self.hello = self.hello._replace(**fields)

    def _span_seen(self, message: protocol.SpanSeen, frame: Frame) -> None:
        self.spans.see(protocol.unpack_span(message.span, self.context.resource))

    def _call_opened(self, message: protocol.CallOpened, frame: Frame) -> None:
        outer = self.owners.get(message.parent, self.base)
        ids = SpanIds._make(message.ids)
        call = Owner(self.context, ids, "context", self.hello.pid, outer, message.tool)
        self.owners[message.key] = call
        self._long_calls.opened(call, frame.time_ns)

    def _known_until_ns(self) -> int:
        return self._heard_ns if self.mailbox.has_frames else time.time_ns()

    def _child_opened(self, message: protocol.ChildOpened, frame: Frame) -> None:
        outer = self.owners.get(message.parent, self.base)
        if message.ids[1]:
            child = Owner(self.context, SpanIds._make(message.ids), message.attribution, 0, outer)
        else:
            child = Owner(self.context, self.base.ids, self.base.attribution, 0, outer)
        self.owners[message.key], child.opened_ns = child, frame.time_ns
        if message.streams and (message.key, message.streams[0]) not in self.arrivals:
            self.connection.receive()
        labels = {}
        for stream in message.streams:
            name = self.arrivals.pop((message.key, stream), None)
            if name is None:
                self.gap(child, "channel_lost")
                continue
            own = self.pipes[stream] if message.passthrough else None
            labels[name] = label(own, child, message.key)
            pipe = Pipe(self._relay, name, stream, child)
            if own is None:
                pipe.start()
            else:
                own.nest(pipe, frame.offsets[stream == "stderr"], frame.time_ns)
        self._relay.store.relabel(labels)

    def _pipes_arrived(self, key: int, bits: int, fds: list[int]) -> None:
        """The keeper gets them at once: until it has, our death would be their writer's too."""
        entries = {}
        streams = (stream for stream, bit in STREAM_BIT.items() if bits & bit)
        for stream, fd in zip(streams, fds, strict=False):
            name = f"child-{os.fstat(fd).st_ino}.{stream}"
            if name in self._relay.store.entries:  # The last relay died just after keeping it.
                os.close(fd)
                continue
            outer = None if bits & NO_PASSTHROUGH else self.pipes[stream]
            entries[name] = Entry(fd, label(outer, self.ambiguous))
            self.arrivals[key, stream] = name
        self._relay.store.keep(entries)

    def _child_started(self, message: protocol.ChildStarted, frame: Frame) -> None:
        child = self.owner(message.key)
        if child is not self.ambiguous:
            child.pid, child.awaited = message.pid, child is not self.base
        self._relay.exits.expect_report(self, message.pid)

    def _owner_closed(self, message: protocol.OwnerClosed, frame: Frame) -> None:
        owner = self.owners.pop(message.key, None)
        if owner is None:
            return
        self._long_calls.closed(owner)
        left = len(self.pipes)

        def passed(stream: Stream) -> None:
            nonlocal left
            left -= 1
            if not owner.open_pipes:
                owner.end_stream(stream, frame.time_ns)
            if not left:
                owner.close()

        for stream in self.pipes:
            self._mark(stream, frame, lambda stream=stream: passed(stream))  # type: ignore[misc]
        if not self.pipes:
            owner.close()

    def _switch(self, message: protocol.Switch, frame: Frame) -> None:
        key, attribution = message
        self._last_switch = (frame.offsets, key, attribution)
        owner = self.ambiguous if attribution == "ambiguous" else self.owner(key)
        self.sole_call = owner if owner.tool and owner is not self.base else None
        if self.sole_call is None:
            attribution = owner.attribution

        def switch(pipe: Pipe) -> None:
            if owner is self.base and pipe.owner is not self.base:
                self.ambiguous.forget_tail(pipe.stream)  # It is no later call's.
            pipe.owner, pipe.attribution = owner, attribution

        for stream, pipe in self.pipes.items():
            self._mark(stream, frame, lambda pipe=pipe: switch(pipe))  # type: ignore[misc]

    def _write(self, message: protocol.Write, frame: Frame) -> None:
        key, stream, data, passthrough = message
        owner = self.owner(key)
        if not passthrough:
            owner.feed(stream, data, owner.attribution, frame.time_ns)
            return
        offset = frame.offsets[stream == "stderr"]
        self.pipes[stream].insert(offset, frame.time_ns, None if key == UNRECORDED else owner, data)

    def _logged(self, message: protocol.Logged, frame: Frame) -> None:
        ids = SpanIds._make(message.ids) if message.ids[1] else self.base.ids
        self._recorder.log(Log(self.context.resource, ids, *message[1:]))

    def _process_ended(self, message: protocol.ProcessEnded, frame: Frame) -> None:
        self._relay.accept_workers()
        caught_up = self.caught_up(frame, patient=False)
        self._relay.exits.reported(self, message, frame.time_ns, caught_up)

    def _lost(self, message: protocol.Lost, frame: Frame) -> None:
        self.gap(self.base, "mailbox_full")

    def _notice(self, message: protocol.Notice, frame: Frame) -> None:
        self._relay.logs.warn(message.text)

    def _ask_tail(self, message: protocol.AskTail, frame: Frame) -> None:
        self._relay.accept_workers()
        owner, caught_up = self.owner(message.key), self.caught_up(frame, patient=False)

        def answer() -> Flow:
            yield caught_up
            if owner is self.ambiguous:
                self.connection.reply(message.request, None)
                return
            owner.end_streams() if message.last else owner.flush()
            self._recorder.commit()
            self.connection.reply(message.request, (owner.tail(), owner.exception_type))

        self._relay.loop.start(answer())

    def _drain(self, message: protocol.Drain, frame: Frame) -> None:
        relay, deadline = self._relay, time.monotonic() + message.timeout
        caught_up = self.caught_up(frame)

        def delivered() -> bool:
            sent = self._recorder.sender.flush(deadline - time.monotonic())
            return relay.logs.drained(deadline) and sent and not self._recorder.passthrough_only

        def answer() -> Flow:
            yield caught_up
            self.context.flush()
            self._recorder.commit(losses=True)
            self.connection.reply(message.request, (yield relay.loop.in_thread(delivered)))

        relay.loop.start(answer())

    def _ask_journal(self, message: protocol.AskJournal, frame: Frame) -> None:
        self._relay.destinations.answer(self, message, frame)

    def _shutdown(self, message: protocol.Shutdown, frame: Frame) -> None:
        self._relay.accept_workers()
        self._relay.exits.shut_down(self, message, frame.time_ns)

    def leave(self) -> None:
        """Its pipes stay for as long as anyone writes to them."""
        self.gone = True
        self._long_calls.clear()
        for owner in (*self.owners.values(), self.ambiguous, self.base):
            owner.closed = True
            owner.finish()
        for pipe in self.pipes.values():
            pipe.outlive_worker()
        self._relay.store.close(*self.arrivals.values())


_HANDLERS: Final[dict[type, Callable[[Worker, Any, Frame], None]]] = {
    protocol.ProviderFound: Worker._provider_found,
    protocol.SecretsFound: Worker._secrets_found,
    protocol.SpanSeen: Worker._span_seen,
    protocol.CallOpened: Worker._call_opened,
    protocol.ChildOpened: Worker._child_opened,
    protocol.ChildStarted: Worker._child_started,
    protocol.OwnerClosed: Worker._owner_closed,
    protocol.Switch: Worker._switch,
    protocol.Write: Worker._write,
    protocol.Logged: Worker._logged,
    protocol.Bridged: lambda worker, message, frame: worker.bridged.add(message, frame),
    protocol.ProcessEnded: Worker._process_ended,
    protocol.Lost: Worker._lost,
    protocol.Notice: Worker._notice,
    protocol.AskTail: Worker._ask_tail,
    protocol.Drain: Worker._drain,
    protocol.Shutdown: Worker._shutdown,
    protocol.AskJournal: Worker._ask_journal,
}
