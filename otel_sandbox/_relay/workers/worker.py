"""One worker as the relay sees it: its pipes, and the owners of their bytes."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from otel_sandbox import _protocol as protocol
from otel_sandbox._mailbox import CHILD_SECRETS, UNCONFIRMED, Mailbox
from otel_sandbox._protocol import NO_CALL, SO_FAR, WORKER, Frame
from otel_sandbox._relay.loop import Step
from otel_sandbox._relay.output.last_words import LastWords
from otel_sandbox._relay.output.owner import Owner, OwnerContext
from otel_sandbox._relay.output.pipe import Pipe, Pipes
from otel_sandbox._relay.workers.connection import Connection, identify
from otel_sandbox._relay.workers.spans import Spans
from otel_sandbox._relay.workers.stalls import LongCalls, Stalls
from otel_sandbox._schema import (
    STREAMS,
    Attr,
    Span,
    SpanIds,
    Stream,
    called_tool,
    gap_event,
    is_tool_call,
)
from otel_sandbox._text.redact.secret_memory import SecretMemory, unpacked

NOW: Final = Frame((SO_FAR, SO_FAR), 1 << 63, [])
# Just under the time that a failing call waits for its tail.
_STALL_TIMEOUT: Final = 0.15

# What the hello keeps for a restarted relay. It is written again for each new secret.
_MAX_SECRETS: Final = 256
_MAX_SECRETS_SIZE: Final = 128 * 1024


class Worker:
    def __init__(
        self,
        name: str,
        mailbox: Mailbox,
        connection: Connection,
        parent_owner: Owner | None,
        pipes: Pipes,
    ) -> None:
        """An attached worker's output outside any call belongs to its `parent_owner`."""
        self.name = name
        self.mailbox = mailbox
        self.connection = connection
        self.hello = hello = mailbox.hello
        self.identity = identify(hello, connection.fd, primary=name == "primary")
        self.process = self.identity.key(hello.pid)
        self._loop, self._logs, self._store = pipes.loop, pipes.logs, pipes.store
        self._recorder = recorder = pipes.recorder
        self._secrets = SecretMemory(_MAX_SECRETS, _MAX_SECRETS_SIZE)
        self._learn(unpacked(hello.secrets))
        recorder.redactor.add_patterns(hello.redact_patterns)
        self.context = OwnerContext(
            recorder, pipes.loop, recorder.redactor.attributes(hello.resource)
        )
        self.spans = Spans(recorder, hello)
        if parent_owner is not None and not hello.supervises:
            self.remember(ids=tuple(parent_owner.ids), attribution=parent_owner.attribution)
        ids = SpanIds._make(self.hello.ids)
        self.base = Owner(
            self.context,
            ids,
            self.hello.attribution,
            hello.pid,
            parent_owner,
            hello.tool,
            hello.rollout,
        )
        self.base.last_words = self._last_words = LastWords()
        self.ambiguous = Owner(self.context, ids, "ambiguous", hello.pid, self.base)
        self.owners: dict[int, Owner] = {}
        self.sole_call: Owner | None = None
        self.pipes = {
            stream: Pipe(pipes, f"{name}.{stream}", stream, self.base, mailbox.meters[stream])
            for stream in hello.streams
        }
        # By the stream whose bytes it carries, which for a merged one is both.
        self.pipe_of = dict(self.pipes)
        if hello.merged:
            self.pipe_of["stderr"] = self.pipes["stdout"]
            self.pipes["stdout"].merged = True
        # The store's names for children's pipes that have come ahead of their frames.
        self.arrivals: dict[tuple[int, Stream], str] = {}
        self.active_at = time.monotonic()
        self.has_exit_event = False
        self.gone = False
        self.shutting_down = False
        self.receiving = False
        self.receive: Callable[..., None] = lambda: None  # reads its mailbox: `Inbox.receive`
        self.heard_ns = 0  # the time of the last frame read
        self.long_calls = LongCalls(pipes.loop, self._known_until_ns)
        self.stalls = Stalls(
            pipes.loop,
            recorder.settings.stall,
            self.owners.values(),
            self.identity.local_pid,
            hello.pid,
        )
        if hello.supervises and hello.tool:
            self.stalls.opened(self.base, hello.time_ns)
        self.last_switch: tuple[Any, ...] | None = None  # to be saved in the mailbox
        self.is_dead = False
        self.ending = False  # a flow of `Exits` has taken on its end
        self.exit_began: float | None = None

    def _known_until_ns(self) -> int:
        return self.heard_ns if self.mailbox.has_frames else time.time_ns()

    def take_over(self) -> None:
        """Carries on from a relay that died."""
        owner = self.base
        owner.lost_tail = True
        if note := self.mailbox.last_switch:
            offsets, key, attribution = note
            for pipe in self.pipes.values():
                pipe.owner, pipe.attribution = self.ambiguous, "ambiguous"
            self.switch(protocol.Switch(key, attribution), Frame(offsets, time.time_ns(), []))
            owner = self.owner(key)
        self.gap(owner, "relay_restart")
        self.connection.reply(protocol.RESTARTED, None)

    def gap(self, owner: Owner, reason: str) -> None:
        # A restart may have cost nothing, and the others have.
        self._recorder.has_missed_records |= reason != "relay_restart"
        owner.log(gap_event(self.context.resource, owner.ids, time.time_ns(), reason, None, None))

    def owner(self, key: int) -> Owner:
        """A key that this relay was never told of gives the `ambiguous` owner."""
        if key in (WORKER, NO_CALL):
            return self.base
        if key not in self.owners and (span := self._recorder.inherited_spans.get(key)):
            tool = called_tool(span.name, span.attributes) if is_tool_call(span.attributes) else ""
            pid, rollout = self.hello.pid, span.attributes.get(Attr.ROLLOUT, "")
            known = Owner(self.context, span.ids, "context", pid, self.base, tool, rollout)
            self.owners[key], known.lost_tail = known, True
        return self.owners.get(key, self.ambiguous)

    def log_error(self, stream: Stream) -> int:
        """The errno that the worker's own writes would have met, or 0."""
        pipe = self.pipe_of.get(stream)
        if pipe is None or (log := self._logs.of(pipe.log)) is None:
            return 0
        if log.broken:  # If only a child wrote after the reader had gone, that child was told.
            return log.error if pipe.offered > log.taken else 0
        # A loss that no later write could report must fail the exit.
        return log.lost if log.error or (self.shutting_down and self.name == "primary") else 0

    def mark(self, stream: Stream, frame: Frame, action: Callable[[], object]) -> None:
        self.pipe_of[stream].mark(frame.offsets[stream == "stderr"], frame.time_ns, action)

    def caught_up(
        self,
        frame: Frame = NOW,
        *,
        forced: bool = False,
        patient: bool = True,
        streams: Iterable[Stream] = STREAMS,
    ) -> Step:
        """A step that ends when all that was written before the frame is recorded.

        Behind a stalled container log that may take for ever, unless `forced` or not `patient`.
        """
        pipes = {pipe.stream: pipe for pipe in map(self.pipe_of.get, streams) if pipe}
        left = len(pipes)
        waiting: list[Callable[[Any], None]] = []

        def passed(count: int = 1) -> None:
            nonlocal left
            left -= count
            if left <= 0 and waiting:
                waiting.pop()(None)

        def step(done: Callable[[Any], None]) -> None:
            waiting.append(done)
            passed(0)

        for stream, pipe in pipes.items():
            pipe.urgent, pipe.forced = True, pipe.forced or forced
            self.mark(stream, frame, pipe.pump_children)
            self.mark(stream, frame, passed)
            if forced and not pipe.started:
                pipe.start()
        if not patient and self._logs.any_full:
            self._loop.later(_STALL_TIMEOUT, lambda: passed(left))
        return step

    def remember(self, **fields: Any) -> None:
        """Updates the hello in the mailbox, which is what a restarted relay reads."""
        self.mailbox.hello = self.hello = self.hello._replace(**fields)

    def add_secrets(self, variables: Mapping[str, str]) -> None:
        self._learn(variables.items())
        self.remember(secrets=self._secrets.packed())

    def add_childs_secrets(self, variables: Mapping[str, str]) -> None:
        """The worker reads these from its hello, to redact its own messages about the child."""
        cells = self.mailbox.cells
        cells[CHILD_SECRETS] |= 1
        try:
            self.add_secrets(variables)
        finally:
            cells[CHILD_SECRETS] += 1

    def _learn(self, variables: Iterable[tuple[str, str]]) -> None:
        variables = list(variables)
        self._recorder.redactor.learn_values(variables)
        for name, value in variables:
            self._secrets.add(name, value)

    def switch(self, message: protocol.Switch, frame: Frame) -> None:
        key, attribution = message
        self.last_switch = (frame.offsets, key, attribution)
        owner = self.ambiguous if attribution == "ambiguous" else self.owner(key)
        self.sole_call = owner if owner.tool and owner is not self.base else None
        if self.sole_call is None:
            attribution = owner.attribution

        def apply(pipe: Pipe) -> None:
            if owner is self.base and pipe.owner is not self.base:
                self.ambiguous.forget_tail(pipe.stream)  # Later calls did not write it.
            pipe.owner, pipe.attribution = owner, attribution

        for stream, pipe in self.pipes.items():
            self.mark(stream, frame, lambda pipe=pipe: apply(pipe))  # type: ignore[misc]

    def note_rollout(self, span: Span, frame: Frame) -> None:
        """Call it before `spans` sees the span."""
        if span.end_ns:
            self._last_words.rollout_ended(span.ids.span_id)
        elif span.ids.span_id not in self.spans.open:
            position = self._last_words.rollout_began(span.ids.span_id, span.start_ns)

            def reached(stream: Stream) -> None:
                position[stream] = self._recorder.next_stamp(stream)

            for stream in self.pipe_of:
                self.mark(stream, frame, functools.partial(reached, stream))

    @functools.cached_property
    def last_words(self) -> Owner:
        """What may explain its end. Ask only once all of its output is in."""
        return self.base.with_only_last_words({owner.ids for owner in self.owners.values()})

    def reassign(self, message: protocol.Reassigned, frame: Frame) -> None:
        child, owner, stream = self.owner(message.key), self.owner(message.owner), message.stream

        def holds() -> bool:
            return not self.gone and self.mailbox.cells[UNCONFIRMED[stream]] == message.unconfirmed

        if pipe := self.pipe_of.get(stream):
            self.mark(stream, frame, functools.partial(pipe.reassign, child, owner, holds))

    def leave(self) -> None:
        """Its pipes stay for as long as anyone writes to them."""
        self.long_calls.clear()
        self.stalls.clear()
        for owner in (*self.owners.values(), self.ambiguous, self.base):
            owner.closed = True
            self._loop.guarded(owner.finish)
        for pipe in self.pipes.values():
            pipe.outlive_worker()
        self._store.close(*self.arrivals.values())
