"""A tool call, ours or adopted: what has happened in it, and how its span ends."""

from __future__ import annotations

import signal
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Final, Protocol

from opentelemetry import context
from opentelemetry.trace import Span, Status, StatusCode

from otel_sandbox import _clock
from otel_sandbox._decode import printable, shortened
from otel_sandbox._diagnosis import exit_report, panes, spans
from otel_sandbox._diagnosis.failure import (
    NO_OUTPUT,
    Diagnosis,
    Digest,
    diagnose_call,
    diagnose_exit,
    reported,
    stated_diagnosis,
)
from otel_sandbox._diagnosis.length_limits import limited
from otel_sandbox._diagnosis.outcome import UNTYPED, ExitEvent, SpanState
from otel_sandbox._diagnosis.spans import failure_attributes, hidden_attributes
from otel_sandbox._process.cgroup import shared_ledger
from otel_sandbox._protocol import Ids
from otel_sandbox._schema import Attr, Attributes, Event, ProcessExit, SpanEvent
from otel_sandbox._worker import judges, state
from otel_sandbox._worker.faults import contained, report_fault
from otel_sandbox._worker.sdk import private
from otel_sandbox._worker.sdk.plain_span import new_id

CALL_IN_CONTEXT: Final = context.create_key("otel_sandbox.call")
ROLLOUT_IN_CONTEXT: Final = context.create_key("otel_sandbox.rollout")
_STATUS_BYTES: Final = 1000
_TYPE_BYTES: Final = 200


def ids_of(span: Span) -> Ids:
    ids = span.get_span_context()
    return ids.trace_id, ids.span_id, int(ids.trace_flags)


def new_key() -> int:
    """A key for an owner that has no span of its own."""
    return new_id(8)


def current_rollout(parent: context.Context | None = None) -> str:
    """The id that the context names, or else the setting's. Empty outside any rollout."""
    return str(context.get_value(ROLLOUT_IN_CONTEXT, parent) or state.settings().rollout)


class Watcher(Protocol):
    """What has a say in how a call ends: a child that works for it, or a pool that has broken."""

    def catch_up(self, call: Call, error: BaseException | None, *, failing: bool) -> None:
        """Tells the call what has happened and has not been reported yet."""

    def leave(self, call: Call, *, failed: bool) -> None:
        """The call is closing."""


class Call:
    harness = ""  # the integration that has opened it, if one has
    is_own = False  # opened by `tool_call`, and not another library's span
    open_in: object = None  # the worker's `OpenCalls`, while it is among them
    outer: Call | None = None
    failed = False
    aside = ""  # a sentence that follows the message of its failure
    ran: Hashable = ()  # the argv of its last child, which tells its command from others
    last_exit: ProcessExit | None = None  # of a child, its own or an inner call's
    failed_child: Attributes | None = None  # its span's, which may hold the command
    # The tails and the digest of a command that only its library's span has told of.
    told_output: tuple[Attributes, Digest] | None = None
    _below: Diagnosis | None = None  # of its last child or inner call, if that failed
    _is_diagnosed = _is_finished = False
    _hidden_until_next = False  # its hidden failure holds only if no other command follows
    _codes_are_told = False
    _oom_kills: int | None = None  # the counter as the call opened
    _suspects_oom = False

    def __init__(self, span: Span, tool: str, rollout: str = "") -> None:
        self.span, self.tool, self.rollout = span, tool, rollout
        self.ids = ids_of(span)
        self.key = self.ids[1] or new_key()
        self.inner: set[Call] = set()
        self.watchers: dict[Watcher, None] = {}  # an ordered set
        self.hidden: dict[str, Any] = {}  # the attributes of a failure that its status may not show
        self.raised: Attributes = {}  # for the verdict, where the span keeps nothing
        # Weakly, something that lives as long as any context names this call.
        self.in_context: Callable[[], object] = weakref.ref(span)
        self._codes: dict[Hashable, int | None] = {}  # of two of its commands at most
        self._opener, self._older_threads = threading.get_ident(), threading.enumerate()
        try:  # Cheaper than `contained`, and every call passes here.
            self._oom_ledger = shared_ledger()
            self._oom_kills = self._oom_ledger.count()
        except Exception as error:
            report_fault(error)

    def may_own_this_thread(self) -> bool:
        """One that was running before the call opened has other work, unless it opened the call."""
        me = threading.get_ident()
        this = (thread for thread in threading.enumerate() if thread.ident == me)
        return me == self._opener or next(this, None) not in self._older_threads

    def catch_up(self, error: BaseException | None = None, *, failing: bool = False) -> None:
        """Before a failure or the end of the call, since a child's crash may have come first."""
        for watcher in list(self.watchers):
            with contained:
                watcher.catch_up(self, error, failing=failing or error is not None)

    def dismiss_watchers(self, *, failed: bool) -> None:
        watchers, self.watchers = self.watchers, {}
        for watcher in list(watchers):
            with contained:
                watcher.leave(self, failed=failed)

    def note_exit(self, exit: ProcessExit, diagnosis: Diagnosis | None = None) -> None:
        call: Call | None = self
        while call is not None:
            if call._hidden_until_next:
                call.hidden, call._hidden_until_next = {}, False
            call.last_exit, call = exit, call.outer
        self._note_below(diagnosis)
        if diagnosis is not None and not self.hidden:
            self._note_hidden(exit, diagnosis)

    def note_command(self, command: Hashable, code: int | None, *, is_told: bool) -> None:
        """Once a caller has told of a command, the children beside it were only its means."""
        if is_told and not self._codes_are_told:
            self._codes, self._codes_are_told = {}, True
        if is_told == self._codes_are_told and len(self._codes) < 2:
            self._codes[command] = code
        if self.outer is not None:
            self.outer.note_command(command, code, is_told=is_told)

    def _note_hidden(self, exit: ProcessExit, diagnosis: Diagnosis) -> None:
        """A library says OK of any tool that returns, so there its last command has a say."""
        is_abnormal = exit_report.is_abnormal(exit)
        was_dismissed = exit.killed_by_worker or exit.signal == signal.SIGPIPE
        is_routine = exit.cause in ("cancelled", "unknown") or (
            was_dismissed and exit.cause != "timeout"
        )
        if not is_abnormal or not (self.is_own or is_routine):
            cause = ExitEvent(exit_report.attributes(exit)).cause
            self.hidden, self._hidden_until_next = hidden_attributes(diagnosis, cause), is_abnormal
            if line := (getattr(self.span, "attributes", None) or {}).get(Attr.COMMAND_LINE):
                self.hidden[Attr.COMMAND_LINE] = line  # and not that of a later command

    @property
    def shows_failure(self) -> bool:
        return self.failed or bool(self.hidden) or has_error_status(self.span)

    def _note_below(self, diagnosis: Diagnosis | None) -> None:
        call: Call | None = self
        while call is not None:
            if not call.failed:
                call._below = diagnosis
            call = call.outer

    def fail(
        self,
        message: str,
        error_type: str = UNTYPED,
        *,
        reason: str | None = None,
        diagnosis: Diagnosis | None = None,
    ) -> None:
        """Marks the span as an error, unless an earlier failure has."""
        if self.failed:
            return
        self.failed = True
        if self.span.is_recording() and not has_error_status(self.span):
            text = printable(state.redactor().text(str(message))).strip()
            error_type = shortened(printable(error_type), _TYPE_BYTES)
            last_exit = self.last_exit and ExitEvent(exit_report.attributes(self.last_exit))
            self.span.set_attributes(failure_attributes(error_type, last_exit))
            description = shortened(text or f"Tool '{self.tool}' failed.", _STATUS_BYTES)
            self.span.set_status(Status(StatusCode.ERROR, self._with_aside(description)))
            if reason is not None:
                diagnosis = reported(reason, description)
            elif diagnosis is None and last_exit and last_exit.error_type == error_type:
                diagnosis = self._below
            if diagnosis is not None:
                self._state(diagnosis)

    def look_for_oom(self) -> None:
        """As it closes. The victim may be no child of the call's, such as a session's command."""
        if self._oom_kills is None or not self.span.is_recording():
            return
        if self._oom_ledger.has_unexplained(self._oom_kills):
            self._suspects_oom = True
            self.span.set_attribute(Attr.OOM_SUSPECTED, True)

    def _with_aside(self, description: str) -> str:
        if not self.aside or description.endswith(self.aside):
            return description
        room = _STATUS_BYTES - len(self.aside.encode())
        return f"{shortened(description, room).rstrip('.')}. {self.aside}"

    def diagnose(self, output: Digest = NO_OUTPUT) -> None:
        """As a failed call closes, when its exception and its last output are known."""
        if self._is_diagnosed or not self.span.is_recording():
            return
        if not has_error_status(self.span):
            self.span.set_attributes(self.hidden)
            return
        span: Any = self.span
        if diagnosis := stated_diagnosis(getattr(span, "attributes", None) or {}):
            self._state(diagnosis)
        else:
            diagnosis = diagnose_call(redacted_state(span), output, self._below)
            if self._suspects_oom and diagnosis.reason in ("unknown", "killed"):
                diagnosis = diagnose_exit({Attr.OOM_SUSPECTED: True})
            self._state(diagnosis)

    def finish(self) -> None:
        """Just before its span ends, when its library has set all that it will."""
        if self._is_finished:
            return
        self._is_finished = True
        if len(self._codes) == 1 and self.span.is_recording():
            _, code = self._codes.popitem()
            if code is not None and Attr.EXIT_CODE not in private.span_attributes(self.span):
                self.span.set_attribute(Attr.EXIT_CODE, code)
        has_failed = (self._is_diagnosed or self.hidden) and self.span.is_recording()
        if has_failed and state.settings().span_output_attributes:
            attributes = private.span_attributes(self.span)
            add_attributes(self.span, panes.of_failure(attributes, self.failed_child))
        if not self.rollout:
            return
        unsampled = None
        if self.failed and not self.span.is_recording():
            told = SpanState(True, "", {}, [SpanEvent(Event.EXCEPTION, 0, self.raised)])
            unsampled = diagnose_call(told, NO_OUTPUT, self._below), told
        judges.note_step(
            self.span, self.rollout, self.tool, self.ran, is_call=True, unsampled=unsampled
        )

    def _state(self, diagnosis: Diagnosis) -> None:
        self._is_diagnosed = True
        self.span.set_attributes(diagnosis.attributes())
        if self.outer is not None:
            self.outer._note_below(diagnosis)


def redacted_state(span: Any) -> SpanState:
    """Another library's span holds its exception and its status as they were raised."""
    redactor = state.redactor()
    raised = [event for event in getattr(span, "events", ()) if event.name == Event.EXCEPTION]
    events = [SpanEvent(e.name, 0, redactor.attributes(e.attributes or {})) for e in raised[-1:]]
    error = redactor.text(span.status.description or "")
    return SpanState(True, error, getattr(span, "attributes", None) or {}, events)


def has_error_status(span: Span) -> bool:
    status = getattr(span, "status", None)
    return status is not None and status.status_code is StatusCode.ERROR


def call_in_context(parent: context.Context | None, open_in: object) -> Call | None:
    """The innermost call that the context names, of those that are open in `open_in`."""
    found = context.get_value(CALL_IN_CONTEXT, parent)
    call = found if isinstance(found, Call) else None
    while call is not None and call.open_in is not open_in:
        call = call.outer
    return call


def add_event(span: Span, name: str, attributes: Attributes) -> None:
    """Cuts long values first: the SDK would keep the start of a tail, and drop its last words."""
    span.add_event(name, limited(attributes, private.event_length_limit(span)), _clock.time_ns())


def add_attributes(span: Span, attributes: Attributes) -> None:
    """Cuts long values first: the SDK would warn, and that would pass for the call's output."""
    span.set_attributes(limited(attributes, private.span_length_limit(span)))


def add_output(span: Span, tail: Attributes | None, output: Digest) -> None:
    """A call's `sandbox.output` event, and its key lines wherever the settings want them."""
    in_attribute = state.settings().span_output_attributes
    ending = spans.output_ending(tail, output, in_attribute=in_attribute)
    add_attributes(span, ending.attributes)
    for name, attributes in ending.events:
        add_event(span, name, attributes)
