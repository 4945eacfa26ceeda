"""A child's span, its channel, and what its end does to the tool call around it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final

from opentelemetry import context, trace
from opentelemetry.trace import NonRecordingSpan, SpanKind, Status, StatusCode

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._schema import ERROR, Attr, Event, ProcessExit, Stream, fails_call
from otel_sandbox._text.decode import printable
from otel_sandbox._worker import installed, state
from otel_sandbox._worker.calls import Call, ids_of
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.sdk.tracing import parent_context
from otel_sandbox._worker.transport.channel import Channel

if TYPE_CHECKING:
    from otel_sandbox._text.redact import Redactor
    from otel_sandbox._worker.session import Session

_NAME_CHARS: Final = 255  # the longest name of a file
# With these, a span stays far below what a receiver takes, however long the command line.
MAX_ARGUMENTS: Final = 128
_ARGUMENT_CHARS: Final = 1024


class ChildTelemetry:
    """Without `install` there is no channel, and only the span and its events remain."""

    def __init__(
        self, executable: str, argv: Sequence[Any], env: object, fds: Sequence[int], pooled: bool
    ) -> None:
        self.session = session = installed.session()
        if session is not None and env is not None:
            session.learn_secrets(environment.as_text(env))
        self._settings = state.settings()
        self._pooled = pooled
        self.executable = name_of(executable, env)
        self.call, parent = _place(session, pooled)
        self._tool = self.call.tool if self.call else ""
        attributes: dict[str, Any] = {Attr.EXECUTABLE: self.executable}
        if self._settings.command_args and argv:
            attributes[Attr.COMMAND_ARGS] = _arguments(argv, env)
        self._span = installed.tracer().start_span(
            self.executable, parent, SpanKind.CLIENT, attributes=attributes
        )
        self.channel: Channel | None = None
        if session is not None:
            session.tracing.remember_current(parent)
            self.channel = session.open_channel(ids_of(self._span), self.call, fds, pooled=pooled)
        # For each inherited descriptor that is captured: the one to give the child instead.
        self.fds: Mapping[int, int] = self.channel.fds if self.channel else {}
        self._has_output = bool(self.fds)
        self.closed = False
        self._sequels: dict[Stream, Channel] = {}
        self._failed_streams: set[str] = set()

    def trace_variables(self) -> dict[bytes, bytes]:
        return environment.trace_variables(self._span.get_span_context())

    def become_the_child(self) -> None:
        """In the forked child: its own spans go under this one."""
        environment.set_own_trace(self.trace_variables())
        context.attach(trace.set_span_in_context(NonRecordingSpan(self._span.get_span_context())))

    def started(self, pid: int) -> None:
        self._span.set_attribute(Attr.PID, pid)
        if self.channel is not None:
            # The span only now, while the child runs, since its owner is about to wait anyway.
            self.channel.started(pid, self._span)

    def record(self, stream: Stream, data: bytes) -> None:
        if self.channel is None or not data:
            return
        self._has_output = True
        if self.closed and stream not in self._sequels:
            self._sequels[stream] = self.channel.sequel()
        self._sequels.get(stream, self.channel).collected(stream, data)

    def end_of_late_output(self, *streams: Stream) -> None:
        """No more will be recorded of what was read after the child's end had been reported."""
        for stream in streams:
            if (sequel := self._sequels.pop(stream, None)) is not None:
                sequel.close()

    def stream_failed(self, stream: str, error: OSError) -> None:
        if stream in self._failed_streams:
            return
        self._failed_streams.add(stream)
        attributes: dict[str, Any] = {Attr.IOSTREAM: stream, Attr.ERRNO: error.errno or 0}
        for span in (self._span, *([self.call.span] if self.call else [])):
            if span.is_recording():
                span.add_event(Event.STREAM_ERROR, attributes)
        if self.session is not None:
            why = exit_report.describe_error(error)
            body = f"Reading {self.executable}'s {stream} failed ({why})."
            self.session.log(ids_of(self._span), Event.STREAM_ERROR, ERROR, body, attributes)

    def ended(self, exit: ProcessExit) -> ProcessExit:
        """Returns `exit` with what the child's output adds to it."""
        try:
            if exit.pid is None and self.session is not None:
                self.session.announce(self._span)
            abnormal = exit_report.is_abnormal(exit)
            if exit.code is not None:
                self._span.set_attribute(Attr.EXIT_CODE, exit.code)
            if abnormal or self._settings.span_output == "all":
                exit = self._add_tail(exit)
            if abnormal:
                self._mark_failure(exit)
            return exit
        finally:
            self.close(exit)

    def _add_tail(self, exit: ProcessExit) -> ProcessExit:
        if self.channel is None or not self._has_output or exit.cause == "spawn_failed":
            return exit
        tail = self.channel.tail()
        if tail.attributes and self._settings.span_output != "none":
            self._span.add_event(Event.OUTPUT, tail.attributes)
        if exit_report.is_abnormal(exit) and exit.exception_type is None:
            return exit._replace(exception_type=tail.exception_type)
        return exit

    def _mark_failure(self, exit: ProcessExit) -> None:
        attributes = exit_report.attributes(exit, self._tool)
        sentence, error_type = exit_report.sentence(exit, self._tool), exit_report.error_type(exit)
        self._span.add_event(Event.EXIT, attributes)
        if self._pooled and exit.killed_by_worker:
            return  # This is how `with Pool()` ends its workers every time.
        self._span.set_attribute(Attr.ERROR_TYPE, error_type)
        self._span.set_status(Status(StatusCode.ERROR, sentence))
        if self.call is not None and self.call.span.is_recording():
            self.call.span.add_event(Event.EXIT, attributes)
            if fails_call(attributes):
                self.call.fail(sentence, error_type)

    def close(self, exit: ProcessExit | None = None) -> None:
        self.closed = True
        if self.channel is not None:
            self.channel.close(exit, self._tool)
        self._span.end()


def _place(session: Session | None, pooled: bool) -> tuple[Call | None, context.Context]:
    """The call that a new child belongs to, and the context of its span's parent."""
    call, parent = installed.current_call(), parent_context()
    if pooled and call is not None:
        while call.outer is not None:
            call = call.outer
        above = getattr(call.span, "parent", None)
        if above is None:
            return None, context.Context()
        return None, trace.set_span_in_context(NonRecordingSpan(above))
    # As with its output, a thread that has no context of its own works for the only open call.
    if session is not None and call is None and not pooled and not _has_context():
        call = session.calls.by_key.get(session.calls.owner_of_pipes().key)
        if call is not None:
            parent = trace.set_span_in_context(call.span, parent)
    return call, parent


def _has_context() -> bool:
    return trace.get_current_span().get_span_context().is_valid


def redactor_with(env: object) -> Redactor:
    """The worker's redactor, which now also knows the secrets of a child's own environment."""
    redactor = state.redactor()
    redactor.learn(environment.as_text(env))
    return redactor


def name_of(executable: str, env: object) -> str:
    if " " in executable:  # perhaps a whole command line, given by mistake, with a token in it
        executable = redactor_with(env).text(executable)
    return printable(os.path.basename(executable))[:_NAME_CHARS] or "process"


def _arguments(argv: Sequence[Any], env: object) -> list[str]:
    kinds = (str, bytes, os.PathLike)
    words = [os.fsdecode(word) if isinstance(word, kinds) else repr(word) for word in argv]
    redacted = redactor_with(env).arguments(words)[:MAX_ARGUMENTS]
    return [printable(word)[:_ARGUMENT_CHARS] for word in redacted]
