"""Tells each open rollout's `Judge` of the calls and commands that end in it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Final

from opentelemetry import context
from opentelemetry.trace import Span, StatusCode

from otel_sandbox._diagnosis.failure import Diagnosis, stated_diagnosis
from otel_sandbox._diagnosis.outcome import SpanState
from otel_sandbox._diagnosis.verdicts import Judge, Step, failed_step
from otel_sandbox._schema import Attr, SpanEvent
from otel_sandbox._worker.faults import contained

_IN_CONTEXT: Final = context.create_key("otel_sandbox.judge")

# By id and trace, for a call that ends in a thread without its rollout's context.
_open: Final[dict[tuple[str, int], Judge]] = {}


def enter(judge: Judge, rollout: str, span: Span, inside: context.Context) -> context.Context:
    key = (rollout, span.get_span_context().trace_id)
    _open[key] = judge
    return context.set_value(_IN_CONTEXT, (*key, judge), inside)


def leave(judge: Judge, rollout: str, span: Span) -> None:
    if _open.get(key := (rollout, span.get_span_context().trace_id)) is judge:
        del _open[key]


def note_step(
    span: Span,
    rollout: str,
    name: str,
    argv: Hashable,
    *,
    is_call: bool,
    unsampled: tuple[Diagnosis, SpanState] | None = None,
) -> None:
    """Just before the span ends. `argv` tells a command that is not recorded from others.

    `unsampled` is the failure of a span that keeps nothing itself.
    """
    if not rollout:
        return
    with contained:
        if (judge := judge_of(rollout, span.get_span_context().trace_id)) is None:
            return
        if span.is_recording():
            judge.add(_step(span, name, argv, is_call))
        elif unsampled is None:
            judge.add(Step(is_call, argv, name))
        else:
            judge.add(failed_step(is_call, argv, name, unsampled[1], unsampled[0]))


def judge_of(rollout: str, trace_id: int) -> Judge | None:
    in_context: Any = context.get_value(_IN_CONTEXT) or (None, None, None)
    its_id, its_trace, judge = in_context
    by_trace = _open.get((rollout, trace_id))
    return judge if its_id == rollout and (its_trace == trace_id or not by_trace) else by_trace


def _step(span: Any, name: str, argv: Hashable, is_call: bool) -> Step:
    attributes = span.attributes
    command = attributes.get(Attr.COMMAND_LINE) or argv
    has_failed = span.status.status_code is StatusCode.ERROR or Attr.HIDDEN in attributes
    if not (has_failed and (failure := stated_diagnosis(attributes))):
        return Step(is_call, command, name)
    events = [SpanEvent(event.name, 0, event.attributes or {}) for event in span.events]
    state = SpanState(True, span.status.description, attributes, events)
    return failed_step(is_call, command, name, state, failure)
