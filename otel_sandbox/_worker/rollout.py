"""`rollout`: one attempt at a task, as a span whose id marks all that happens inside it."""

from __future__ import annotations

import functools
import os
import sys
from types import TracebackType
from typing import Any, Final

from opentelemetry import context, trace
from opentelemetry.trace import Link, NonRecordingSpan, Span, Status, StatusCode

from otel_sandbox import _clock, _settings
from otel_sandbox._decode import printable, shortened
from otel_sandbox._diagnosis import panes
from otel_sandbox._diagnosis.failure import reported
from otel_sandbox._diagnosis.outcome import UNTYPED, SpanState
from otel_sandbox._diagnosis.reasons import check_reason
from otel_sandbox._diagnosis.spans import failure_attributes
from otel_sandbox._diagnosis.verdicts import (
    Error,
    Judge,
    Judgement,
    Verdict,
    error_of,
    is_scored,
    reward_of,
)
from otel_sandbox._schema import (
    ROLLOUT_MARKERS,
    ROLLOUT_PREFIX,
    ROLLOUT_SPAN,
    Attr,
    Attributes,
    Event,
    SpanEvent,
)
from otel_sandbox._worker import installed, judges, state
from otel_sandbox._worker.calls import ROLLOUT_IN_CONTEXT, add_attributes, add_event
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.sdk import private
from otel_sandbox._worker.sdk.tracing import inherited_span
from otel_sandbox._worker.tool_call import exception_attributes

# With these, the span stays far below what the mailbox and a receiver take.
_MAX_KEYWORDS: Final = 64
_MAX_ITEMS: Final = 16
_VALUE_BYTES: Final = 512
_TITLE_BYTES: Final = 1000
_SCALARS: Final = (str, bool, int, float)
_IN_CONTEXT: Final = context.create_key("otel_sandbox.open_rollout")


class Rollout:
    """One rollout, as a context manager for `with` or `async with`."""

    def __init__(self, id: str | int, keywords: dict[str, Any]) -> None:
        if not isinstance(id, str | int) or isinstance(id, bool):
            raise TypeError(f"a rollout's id cannot be {id!r}: use a string or an integer")
        self._id: str = _settings.parse("rollout", id, "a rollout's id")
        if len(keywords) > _MAX_KEYWORDS:
            raise ValueError(f"a rollout takes {_MAX_KEYWORDS} keywords at most")
        for name, value in keywords.items():
            items = value if isinstance(value, list | tuple) else [value]
            if value is not None and not all(isinstance(item, _SCALARS) for item in items):
                raise TypeError(
                    f"{name} cannot be a {type(value).__name__}: "
                    "use a string, a number, a bool or a list of those"
                )
        self._given = {name: value for name, value in keywords.items() if value is not None}
        self._span: Span | None = None
        self._was_left_by_error = False
        # Kept here too, for a span that is not sampled.
        self._rewards = {ROLLOUT_PREFIX + Attr.REWARD: self._given.get(Attr.REWARD)}
        self._before_reward: BaseException | None = None  # what was being raised as it was set
        self._error: Error | None = None
        self._error_type = UNTYPED
        self._final: Judgement | None = None

    @property
    def span(self) -> Span:
        """The rollout's span, for a score or another result."""
        if self._span is None:
            raise RuntimeError("the rollout has not started: use it in a `with` statement")
        return self._span

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge()

    @property
    def verdict(self) -> Verdict:
        """`valid`, `suspect` or `invalid`: whether its result can be trusted, if it ended now."""
        return self._judgement().verdict

    @property
    def reason(self) -> str | None:
        """The reason of the failure that decided the verdict. None while it is valid."""
        diagnosis = self._judgement().diagnosis
        return diagnosis and diagnosis.reason

    @property
    def why(self) -> str:
        """One sentence that explains the verdict."""
        return self._judgement().why

    def fail(self, error: BaseException | str, reason: str | None = None) -> None:
        """Tells of an error that ended the rollout, and that the harness has caught.

        It counts as if it had been raised here. The first error stands.
        `reason` is a value of `sandbox.failure.reason`. Without it, the error is read.
        """
        if not isinstance(error, BaseException | str):
            raise TypeError(f"error cannot be a {type(error).__name__}: use an exception or a str")
        check_reason(reason)
        if self._was_left_by_error:
            return  # The handler around its block tells of what it knows already.
        if self._span is None or self._final is not None:
            raise RuntimeError("the rollout is not open: call `fail` inside its `with` block")
        with contained:
            if isinstance(error, str):
                self._note_error(state.redactor().text(error), {}, reason)
            else:
                self._note_exception(error, reason)

    def _note_exception(self, error: BaseException, reason: str | None = None) -> None:
        if error is self._before_reward:  # as in `finally: span.set_attribute("reward", 0)`
            self.judge.is_scored = False
        self.note_raised(exception_attributes(error), reason)

    def note_raised(self, raised: Attributes, reason: str | None = None) -> None:
        """`raised` is the redacted attributes of an exception event."""
        name = str(raised[Attr.EXCEPTION_TYPE]).rpartition(".")[2]
        message = raised[Attr.EXCEPTION_MESSAGE]
        self._note_error(f"{name}: {message}" if message else name, raised, reason)

    def _note_error(self, title: str, raised: Attributes, reason: str | None) -> None:
        # A spent budget gives way: the grader may still fail.
        if self._error is not None and self._error.kind == "fatal":
            return
        if raised and self.span.is_recording():
            add_event(self.span, Event.EXCEPTION, raised)
        if self.judge.is_scored:
            return  # The result stands, whatever happens in teardown.
        title = shortened(printable(title).strip() or "The rollout failed", _TITLE_BYTES)
        span = SpanState(True, title, {}, [SpanEvent(Event.EXCEPTION, 0, raised)] * bool(raised))
        diagnosis = reported(reason, title) if reason else self.judge.diagnose(span)
        self._error = error_of(span, diagnosis) or self._error
        self._error_type = shortened(str(raised.get(Attr.EXCEPTION_TYPE, UNTYPED)), _VALUE_BYTES)

    def _watch_reward(self, span: Any) -> None:
        """When it is set decides what is teardown, and a worker that dies then has a result."""
        set_one, set_many = span.set_attribute, span.set_attributes

        def set_attribute(key: str, value: Any) -> None:
            set_one(key, value)
            if key == Attr.REWARD:
                with contained:
                    self._note_reward(value)

        def set_attributes(attributes: Any) -> None:
            set_many(attributes)
            with contained:
                if Attr.REWARD in attributes:
                    self._note_reward(attributes[Attr.REWARD])

        vars(span).update(set_attribute=set_attribute, set_attributes=set_attributes)

    def _note_reward(self, value: object) -> None:
        self._rewards[Attr.REWARD] = value
        if not self.judge.is_scored:
            self._before_reward = sys.exc_info()[1]
        self.judge.is_scored = is_scored(self._rewards)
        session = installed.live_session()
        if session is not None and self.span.is_recording() and self._error is None:
            session.refresh(self.span)

    def _judgement(self) -> Judgement:
        return self._final or self.judge.judge(self._error, reward_of(self._rewards))

    def __enter__(self) -> Rollout:
        if self._span is not None:
            raise RuntimeError("a rollout can be entered once: call `rollout` again")
        self._span, self._pid = trace.INVALID_SPAN, 0
        with contained:
            self._start()
        return self

    def _start(self) -> None:
        redactor = state.redactor()
        self._id = redactor.text(self._id)
        attributes = {
            ROLLOUT_PREFIX + _bounded(name): _bounded(value)
            for name, value in redactor.attributes(self._given).items()
        }
        session, self._around, self._pid = installed.session(), context.get_current(), os.getpid()
        # Under TRACEPARENT, all of a worker's rollouts would be one trace. So that is only a link.
        is_root = not trace.get_current_span().get_span_context().is_valid
        inherited = inherited_span() if is_root else None
        self._span = span = installed.tracer().start_span(
            ROLLOUT_SPAN,
            attributes={**attributes, **ROLLOUT_MARKERS, Attr.ROLLOUT: self._id},
            links=[Link(inherited.get_span_context())] if inherited else None,
            start_time=_clock.time_ns(),
        )
        if not span.is_recording():  # It may be its parent's, or the one that all share.
            self._span = span = NonRecordingSpan(span.get_span_context())
        with contained:
            self.judge.is_scored = is_scored(self._rewards)
            self._watch_reward(span)
        if session is not None:
            with contained:
                session.describe_provider()
                session.tracing.remember_current(self._around)
                session.open_rollout(span)
        inside = context.set_value(ROLLOUT_IN_CONTEXT, self._id, trace.set_span_in_context(span))
        inside = context.set_value(_IN_CONTEXT, self, inside)
        context.attach(judges.enter(self.judge, self._id, span, inside))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with contained:
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        # A generator may be collected or resumed in another context, not ours to reset.
        if context.get_value(ROLLOUT_IN_CONTEXT) is self._id:
            context.attach(self._around)
        if os.getpid() != self._pid:
            return  # A forked child is leaving its parent's rollout.
        self._was_left_by_error = error is not None
        judges.leave(self.judge, self._id, self.span)
        with contained:
            if error is not None and not isinstance(error, GeneratorExit):
                self._note_exception(error)
        with contained:
            self._final = self._judgement()
            self._state(self._final)
            # Without these, neither the span nor an exception's frames are in a cycle.
            self._before_reward = None
            for name in ("set_attribute", "set_attributes"):
                vars(self.span).pop(name, None)
        self.span.end(_clock.time_ns())

    def _state(self, judgement: Judgement) -> None:
        verdict, why, diagnosis = judgement
        attributes: dict[str, Any] = {
            Attr.VERDICT: verdict,
            Attr.VERDICT_WHY: why,
            Attr.VERDICT_CALLS: self.judge.calls,
            Attr.VERDICT_FAILED: self.judge.failed,
        }
        if diagnosis is not None:
            attributes |= diagnosis.attributes()
        error = self._error if self._error and self._error.kind != "budget" else None
        if verdict == "invalid" or (error and verdict != "valid"):
            attributes |= failure_attributes(self._error_type if error else UNTYPED, None)
            self.span.set_status(Status(StatusCode.ERROR, error.title if error else why))
        self.span.set_attributes(attributes)
        if self.span.is_recording() and state.settings().span_output_attributes:
            add_attributes(self.span, panes.of_rollout(private.span_attributes(self.span), why))

    async def __aenter__(self) -> Rollout:
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)


def current() -> Rollout | None:
    """The innermost rollout of this context, if it is open in this process."""
    found = context.get_value(_IN_CONTEXT)
    if isinstance(found, Rollout) and found._final is None and found._pid == os.getpid():
        return found
    return None


def _bounded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_bounded(item) for item in value[:_MAX_ITEMS]]
        return items if len(set(map(type, items))) < 2 else [*map(str, items)]
    if isinstance(value, str) or (isinstance(value, int) and value.bit_length() > 63):
        return shortened(printable(str(value)), _VALUE_BYTES)
    return value


def rollout(id: str | int, **attributes: Any) -> Rollout:
    """A span for one attempt at a task. Its calls, children and events carry `id`.

    Each keyword becomes an attribute of the span, under `sandbox.rollout.`. Reports show `task`,
    `attempt` and `reward`.
    """
    return Rollout(id, attributes)
