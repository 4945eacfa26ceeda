"""A child's span, its channel, and what its end does to the tool call around it."""

from __future__ import annotations

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opentelemetry import context, trace
from opentelemetry.trace import NonRecordingSpan, SpanKind, Status, StatusCode

from otel_sandbox import _clock
from otel_sandbox._decode import printable
from otel_sandbox._diagnosis import clients, exit_report, spans
from otel_sandbox._diagnosis.failure import (
    NO_OUTPUT,
    Diagnosis,
    Digest,
    digest,
    from_output,
    stated_diagnosis,
)
from otel_sandbox._diagnosis.outcome import ExitEvent, SpanState
from otel_sandbox._diagnosis.output_sample import Kept
from otel_sandbox._diagnosis.reasons import UNKNOWN
from otel_sandbox._diagnosis.shell import ExitMeaning
from otel_sandbox._schema import (
    ERROR,
    STREAMS,
    WARN,
    Attr,
    Attributes,
    Event,
    ProcessExit,
    Stream,
    rollout_attributes,
)
from otel_sandbox._settings import FAIL_ON_ANY
from otel_sandbox._worker import installed, judges, state
from otel_sandbox._worker.calls import (
    Call,
    add_attributes,
    add_event,
    add_output,
    current_rollout,
    ids_of,
)
from otel_sandbox._worker.children import environment, observer
from otel_sandbox._worker.children.environment import redactor_with
from otel_sandbox._worker.children.raw_output import HeldOutput, RawOutput
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.sdk import private
from otel_sandbox._worker.sdk.tracing import parent_context
from otel_sandbox._worker.transport.channel import Channel

if TYPE_CHECKING:
    from otel_sandbox._worker.session import Session


class ChildTelemetry:
    """Without `install` there is no channel, and only the span and its events remain."""

    def __init__(
        self,
        executable: str,
        argv: Sequence[Any],
        env: object,
        fds: Sequence[int],
        pooled: bool,
        *,
        call: Call | None = None,
        start_ns: int | None = None,
    ) -> None:
        """`call` and `start_ns` are for a command that is reported after it has run."""
        self.session = session = installed.session()
        if session is not None and env is not None:
            session.learn_secrets(environment.as_text(env))
        self._settings = state.settings()
        self._pooled = pooled
        words = [word if type(word) is str else _word(word) for word in argv]
        self.observer: observer.Observer | None = observer.current.get()
        self.client = client = clients.parse(words)
        self.is_remote = client is not None and client.runs_command  # it is only that client
        if client is not None and self.is_remote:
            self.client = client = client.without_timeout() if self.is_observed else client
            executable = client.name
        self.executable = name_of(executable, env)
        named = call or installed.current_call()
        self.call, parent = _place(session, named, pooled)
        if call is not None:
            parent = trace.set_span_in_context(call.span, parent)
        self._is_guessed = named is None
        self.is_beside_command = self._is_beside_command()
        self._rollout = self.call.rollout if self.call else current_rollout()
        if pooled:
            self._rollout = self._settings.rollout
        self.started_in = self.call  # `call` moves on to each call that uses a session
        self._guest: Channel | None = None  # on the span of `call`, if that is a later one
        self.tail: Attributes = {}  # once it has ended abnormally
        self._in_calls_tail = True
        self._tool = self.call.tool if self.call else ""
        self._argv = tuple(words)
        if self.call is not None and not self.is_beside_command:
            self.call.ran = self._argv
        line = "" if self.is_beside_command or not self.observer else self.observer.command_line
        self.meaning = ExitMeaning(line or (client.command if client and self.is_remote else words))
        self.takes_answers = True  # False where any exit code but 0 raises
        arguments = redactor_with(env).arguments(words) if self._settings.command_args else ()
        attributes = exit_report.process_attributes(self.executable, [*map(printable, arguments)])
        attributes |= rollout_attributes(self._rollout)
        if client is not None and self.is_remote:
            attributes[Attr.CLIENT] = client.program
        # It polls for a command that runs out of sight, or copies its files.
        self._is_carrier = bool(words) and self.is_observed and not self.is_harness_command
        self._is_aside = observer.is_aside()
        if self._is_carrier or self._is_providers() or self._is_typist():
            attributes[Attr.HELPER] = True
        self._span: trace.Span = trace.INVALID_SPAN
        with contained:  # The first span imports the SDK, which takes a free descriptor.
            self._span = installed.tracer().start_span(
                self.executable,
                parent,
                SpanKind.CLIENT,
                attributes=attributes,
                start_time=start_ns or _clock.time_ns(),
            )
        self.show_command(line)
        self.channel: Channel | None = None
        if session is not None:
            session.tracing.remember_current(parent)
            self.channel = session.open_channel(ids_of(self._span), self.call, fds, pooled=pooled)
            if call is not None:  # It has no pid to wait for, and may stay open for long.
                session.announce(self._span)
        # For each inherited descriptor that is captured: the one to give the child instead.
        self.fds: Mapping[int, int] = self.channel.fds if self.channel else {}
        self._has_output = bool(self.fds)
        self._env = env
        # In case the relay is late. There is none unless the worker reads all of the output.
        self._copies = None if self.fds else defaultdict[Stream, HeldOutput](HeldOutput)
        self.closed = False
        self._closing = threading.RLock()  # Another thread may be recording what it has read.
        self.ended_ns: int | None = None  # when its end was first seen, if before the report
        # Set by whoever reads the child's output in the worker. Otherwise the relay is asked.
        self.own_output: Callable[[], RawOutput] | None = None
        self.diagnosis: Diagnosis | None = None  # once it has ended abnormally
        self.hang = ""  # the gist of its snapshot
        self.held_at_end: Sequence[Stream] = ()  # by a process that a harness's command left behind
        self._sequels: dict[Stream, Channel] = {}
        self._failed_streams: set[str] = set()

    @property
    def is_observed(self) -> bool:
        """Whether a harness is about to say how the command around it has ended."""
        return self.observer is not None and self.observer.is_open

    @property
    def is_harness_command(self) -> bool:
        return self.observer is not None and self.is_observed and self.observer.is_local

    def _is_beside_command(self) -> bool:
        """As the `docker inspect` of a provider that looks into its command's failure."""
        if self.client is None or self.is_remote or not (self.observer and self.is_observed):
            return False
        line = self.observer.command_line
        return not (self.client.program in line and self.client.verb in line)

    def _is_providers(self) -> bool:
        """Whether it is a use of an engine that is neither a tool's nor a grader's."""
        if self.client is None:
            return False
        if self.is_remote:  # The harness is setting up, probing or tearing down.
            judge = judges.judge_of(self._rollout, 0)
            return judge is not None and (self._is_aside or judge.is_aside > 0)
        return self.is_beside_command or not (self.call or self.is_observed)

    def _is_typist(self) -> bool:
        """Whether another library's tool types its command into a terminal, or reads the screen."""
        return self.executable in clients.TYPISTS and not (self.call is None or self.call.is_own)

    @property
    def own_span_id(self) -> int:
        """0 for a span that is not recorded, whose id may be its parent's."""
        return ids_of(self._span)[1] if self._span.is_recording() else 0

    @property
    def current_channel(self) -> Channel | None:
        """Where its output goes now."""
        return self._guest or self.channel

    def add_to_span_and_call(self, name: str, attributes: Attributes) -> None:
        for span in (self._span, *([self.call.span] if self.call else [])):
            if span.is_recording():
                add_event(span, name, attributes)

    def trace_variables(self) -> dict[bytes, bytes]:
        return environment.trace_variables(self._span.get_span_context(), self._rollout)

    def show_command(self, line: str) -> None:
        if line:
            self._span.set_attribute(Attr.COMMAND_LINE, line)

    def become_the_child(self) -> None:
        """In the forked child: its own spans go under this one."""
        environment.set_own_trace(self.trace_variables())
        context.attach(trace.set_span_in_context(NonRecordingSpan(self._span.get_span_context())))

    def started(self, pid: int) -> None:
        if not self.is_remote:
            self._span.set_attribute(Attr.PID, pid)
        if self.channel is not None:
            # The span only now, while the child runs, since its owner is about to wait anyway.
            self.channel.started(pid, self._span, is_client=self.is_remote)

    def rename(self, executable: str) -> None:
        self.executable = exit_report.process_name(executable)
        self._span.update_name(self.executable)
        self._span.set_attribute(Attr.EXECUTABLE, self.executable)
        if self.session is not None and self._span.is_recording():
            self.session.refresh(self._span)

    def serve(self, call: Call | None, guest: Channel | None) -> None:
        """For a session: its output and its end are now `call`'s, or with None nobody's."""
        self.call, self._tool = call, call.tool if call else ""
        self._copies = None  # It may live for hours, and its output is not one failure's.
        if guest is not self._guest and self.channel is not None:
            self._guest = guest
            self.channel.reassign(guest, wait=call is not None)

    def keep_out_of_calls_tail(self) -> None:
        """For what is recorded from now on, after the child's end."""
        self.end_of_late_output(*STREAMS)
        self._in_calls_tail = False

    def finish_lines(self) -> None:
        """So that the tail of a call has the unfinished line of a child that runs on."""
        if self.channel is not None and self.channel.was_collected and not self.closed:
            self.channel.tail()

    def held_open(self, exit: ProcessExit, streams: Sequence[Stream], call: Call | None) -> None:
        sentence = exit_report.held_open(exit, streams)
        attributes = {**exit_report.attributes(exit, self._tool), Attr.IOSTREAM: streams[0]}
        if self.session is not None:
            rollout = rollout_attributes(call.rollout if call else self._rollout)
            ids = call.ids if call else ids_of(self._span)
            self.session.log(ids, Event.HELD_OPEN, WARN, sentence, attributes | rollout)
        if call is not None and call.span.is_recording():
            call.aside = sentence
            add_event(call.span, Event.HELD_OPEN, attributes)
            if "timeout" in self._settings.fail_on:
                call.fail(f"{exit_report.tool_label(call.tool)} timed out.", "timeout")

    def record(self, stream: Stream, data: bytes) -> None:
        if self.channel is None or not data:
            return
        self._has_output = True
        if self.observer is not None:
            self.observer.recorded(stream, data)
        if (copies := self._copies) is not None and self.own_output is None:
            copies[stream].take([data])
        with self._closing:
            if self.closed and stream not in self._sequels:
                self._sequels[stream] = self.channel.sequel(in_call=self._in_calls_tail)
            self._sequels.get(stream, self.channel).collected(stream, data)

    def end_of_late_output(self, *streams: Stream) -> None:
        """No more will be recorded of what was read after the child's end had been reported."""
        for stream in streams if self._sequels else ():
            if (sequel := self._sequels.pop(stream, None)) is not None:
                sequel.close()

    def stream_failed(self, stream: str, error: OSError) -> None:
        if stream in self._failed_streams:
            return
        self._failed_streams.add(stream)
        attributes: dict[str, Any] = {Attr.IOSTREAM: stream, Attr.ERRNO: error.errno or 0}
        self.add_to_span_and_call(Event.STREAM_ERROR, attributes)
        if self.session is not None:
            why = exit_report.describe_error(error)
            body = f"Reading {self.executable}'s {stream} failed ({why})."
            attributes |= rollout_attributes(self._rollout)
            self.session.log(ids_of(self._span), Event.STREAM_ERROR, ERROR, body, attributes)

    def ended(self, exit: ProcessExit) -> ProcessExit:
        """Returns `exit` with what the child's output adds to it."""
        try:
            if exit.pid is None and self.session is not None:
                self.session.announce(self._span)
            exit, may_hide = self._read_exit_code(exit)
            failed, tail, kept = may_hide or exit_report.is_abnormal(exit), None, Kept()
            if (
                (channel := self._guest or self.channel) is not None
                and (self._has_output or self._guest)
                and (exit.pid or exit.reported)
                and (failed or self._settings.span_output == "all")
            ):
                tail, raised, kept = channel.tail(failed=failed and self.own_output is None)
                exit = exit_report.with_exception(exit, raised)
                self.tail = tail
            if failed and self.own_output:
                output = self.own_output().digest()
            elif failed and tail and Attr.TAIL_MISSING in tail:
                output = self._read_in_worker()
            else:
                output = digest(kept)
            hides = may_hide and output.reason != UNKNOWN
            if may_hide and not hides:
                failed, output = False, NO_OUTPUT
            if failed:
                output = output._replace(hang=self.hang, program=self.meaning.shape.program)
            wants_tail = spans.wants_tail(self._settings.span_output, failed=failed)
            in_attribute = self._settings.span_output_attributes
            ending = spans.process_ending(
                exit, self._tool, tail if wants_tail else None, output, in_attribute=in_attribute
            )
            if hides:
                cause = "exit 0" if exit.code == 0 else "no exit code"
                hidden = spans.hidden_attributes(from_output(output), cause)
                ending = ending._replace(attributes={**ending.attributes, **hidden})
            self.diagnosis = stated_diagnosis(ending.attributes) if failed else None
            self._apply(ending, exit)
            if self.observer is not None and not self.is_beside_command:
                self.observer.ended(self, exit)
            return exit
        finally:
            self.close(exit)

    def _read_in_worker(self) -> Digest:
        """For when the relay has not answered in time, as in a burst of failures on a loop.

        It quotes nothing, since only the relay knows the secrets of other workers.
        """
        output = RawOutput(self._env)
        for stream, held in list(self._copies.items()) if self._copies else ():
            head, _, rest = held.kept()
            output.add(stream, head + rest)
        return digest(output.kept()._replace(in_order=False))._replace(key_lines="", headline="")

    def show_output(self, output: Callable[[], RawOutput]) -> None:
        """On its call, which shows a failure. With a relay, the call gets that as it closes."""
        if self.session is None and self.call is not None and self.call.span.is_recording():
            wanted = self._settings.span_output != "none"
            add_output(self.call.span, output().tails() if wanted else None, output().digest())

    def _read_exit_code(self, exit: ProcessExit) -> tuple[ProcessExit, bool]:
        """`exit`, marked if it is an answer, and whether its output ends as a failure's does."""
        if exit.cause != "exited" or exit.oom_suspected or self._guest is not None:
            return exit, False
        if self.fds and self.channel is not None and self.meaning.depends_on_output(exit.code):
            tails = self.channel.tail().attributes  # Only the relay sees what a child inherits.
            for stream in STREAMS:
                self.meaning.note_output(stream, str(tails.get(Attr.TAIL[stream], "")).encode())
        if exit.code and self.takes_answers and self.meaning.is_answer(exit.code):
            return exit._replace(detail=exit_report.ANSWER), False
        return exit, self.meaning.hides_failure(exit.code)

    def _apply(self, ending: spans.Ending, exit: ProcessExit) -> None:
        # A session's span is under the call that started it, which is not the one that it died in.
        for name, attributes in ending.events if self._guest is None else ():
            add_event(self._span, name, attributes)
        if self._pooled and exit.killed_by_worker:
            return  # This is how `with Pool()` ends its workers every time.
        add_attributes(self._span, ending.attributes)
        call = None if self.is_beside_command else self.call
        if call is not None:
            self._tell_call(call, exit)
        if ending.error is None:
            return
        self._span.set_status(Status(StatusCode.ERROR, ending.error))
        if call is not None and call.span.is_recording():
            event = ExitEvent(exit_report.attributes(exit, self._tool))
            add_event(call.span, Event.EXIT, event.attributes)
            if event.fails_call(self._fail_on(call)):
                call.fail(ending.error, event.error_type)

    def _tell_call(self, call: Call, exit: ProcessExit) -> None:
        if self.diagnosis and not call.failed and self._span.is_recording():
            call.failed_child = private.span_attributes(self._span)
        call.note_exit(exit, self.diagnosis)
        if (self._argv or exit.reported) and self._guest is None:  # no function, and no session
            is_told = (exit.reported and not self.is_remote) or self.observer is not None
            call.note_command(self.observer or self._span, exit.code, is_told=is_told)

    def _fail_on(self, call: Call) -> Collection[str]:
        if self.is_observed:
            return ()
        is_sure = not (self._is_guessed and call is self.started_in)
        return FAIL_ON_ANY if call.harness and is_sure else self._settings.fail_on

    def close(self, exit: ProcessExit | None = None) -> None:
        with self._closing:
            self.closed, self._copies = True, None
        if self.channel is not None:
            failure = self.diagnosis if exit and exit_report.is_abnormal(exit) else None
            self.channel.close(exit, self._tool, failure and failure.attributes(), self._guest)
        is_teardown = self.client is not None and self.client.is_stop
        if self.started_in is None and not (self._pooled or self._is_carrier or is_teardown):
            self._tell_judge()
        self._span.end(self.ended_ns or _clock.time_ns())

    def _tell_judge(self) -> None:
        """It hears of a helper too, whose failure the harness may go on to raise."""
        span, rollout = self._span, self._rollout
        is_aside = self._is_aside or observer.is_aside()
        judge = judges.judge_of(rollout, span.get_span_context().trace_id) if is_aside else None
        told = self.diagnosis and (self.diagnosis, SpanState(True, "", {}, []))
        if judge is not None:
            judge.is_aside += 1
        judges.note_step(span, rollout, self.executable, self._argv, is_call=False, unsampled=told)
        if judge is not None:
            judge.is_aside -= 1


def _place(
    session: Session | None, call: Call | None, pooled: bool
) -> tuple[Call | None, context.Context]:
    """The call that a child of `call` belongs to, and the context of its span's parent."""
    parent = parent_context()
    if pooled and call is not None:
        while call.outer is not None:
            call = call.outer
        above = getattr(call.span, "parent", None)
        if above is None:
            return None, context.Context()
        return None, trace.set_span_in_context(NonRecordingSpan(above))
    if call is None and not pooled:
        call = _only_call(session)
        while call is not None and not call.may_own_this_thread():
            call = call.outer
        if call is not None:
            parent = trace.set_span_in_context(call.span, parent)
    return call, parent


def working_call() -> Call | None:
    """The open call that this thread or task works for."""
    return installed.current_call() or _only_call(installed.live_session())


def _only_call(session: Session | None) -> Call | None:
    """As with its output, a thread that has no context of its own works for the only open call.

    A task does not: it would have inherited the context of a call that had started it.
    """
    if session is None or trace.get_current_span().get_span_context().is_valid:
        return None
    loop_module = sys.modules.get("asyncio.events")
    if loop_module is not None and loop_module._get_running_loop() is not None:
        return None
    return session.calls.by_key.get(session.calls.owner_of_pipes().key)


def name_of(executable: str, env: object) -> str:
    if " " in executable:  # perhaps a whole command line, given by mistake, with a token in it
        executable = redactor_with(env).text(executable)
    return exit_report.process_name(executable)


def _word(word: object) -> str:
    return os.fsdecode(word) if isinstance(word, environment.PATH_TYPES) else repr(word)
