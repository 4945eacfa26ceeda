"""What is kept of another library's span, if it is we who supplied the tracer provider.

Nobody asked for that span, so only what is known to hold no prompt and no reply is kept.
"""

from __future__ import annotations

from typing import Any, Final

from opentelemetry.sdk.trace import Event as SdkEvent
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Status, StatusCode

from otel_sandbox._decode import printable, shortened
from otel_sandbox._diagnosis import panes
from otel_sandbox._diagnosis.failure import NO_OUTPUT, diagnose_call
from otel_sandbox._diagnosis.verdicts import is_spent_budget
from otel_sandbox._schema import (
    CONVERSATION_IDS,
    TOOL_MARKERS,
    TOOL_NAMES,
    Attr,
    Attributes,
    Event,
    is_tool_call,
)
from otel_sandbox._worker import state
from otel_sandbox._worker.adopted import conversations
from otel_sandbox._worker.calls import redacted_state

# By name, since libraries for sandboxes use our prefix too.
_OURS: Final = frozenset(
    name
    for name in (*vars(Attr).values(), *vars(Event).values(), *Attr.TAIL.values())
    if isinstance(name, str) and name.startswith("sandbox.")
) | {Attr.COMMAND_LINE, Attr.EXIT_CODE}
_NAMES: Final = frozenset(
    (
        *TOOL_MARKERS,
        *TOOL_NAMES,
        *CONVERSATION_IDS,
        Attr.ERROR_TYPE,
        "gen_ai.tool.call.id",
        "gen_ai.agent.name",
    )
)
_NAME_WORDS: Final = 4
_NAME_BYTES: Final = 200
_STATUS_BYTES: Final = 1000
_RAISED_BYTES: Final = 16 * 1024


def without_content(span: Any) -> ReadableSpan:
    attributes = {
        name: _bounded(value, _NAME_BYTES) if name in _NAMES else value
        for name, value in dict(span.attributes).items()
        if name in _NAMES or name in _OURS
    }
    events = [event for event in span.events if event.name in _OURS]
    status = span.status
    if status.status_code is StatusCode.ERROR:
        failed = redacted_state(span)
        if is_tool_call(attributes) and not conversations.passes_on_models_error(span):
            raised = {name: _bounded(v, _RAISED_BYTES) for name, v in failed.exception.items()}
            title = (failed.error or "").strip().partition("\n")[0]
        else:  # An agent's error often quotes its model.
            attributes = {**diagnose_call(failed, NO_OUTPUT, None).attributes(), **attributes}
            raised, title = _without_words(failed.exception, failed.error or "")
        status = Status(StatusCode.ERROR, shortened(printable(title), _STATUS_BYTES))
        if raised:
            events.append(SdkEvent(Event.EXCEPTION, raised, span.end_time))
    has_failed = is_tool_call(attributes) and Attr.REASON in attributes
    if has_failed and state.settings().span_output_attributes:
        attributes |= panes.of_failure(attributes)
    return ReadableSpan(
        _bounded(_without_sentence(str(span.name)), _NAME_BYTES),
        span.context,
        span.parent,
        span.resource,
        attributes,
        events,
        kind=span.kind,
        status=status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _without_sentence(name: str) -> str:
    """Some libraries name a step by its task, which is a prompt."""
    words = name.split(maxsplit=_NAME_WORDS)
    return name if len(words) <= _NAME_WORDS else words[0]


def _without_words(raised: Attributes, status: str) -> tuple[dict[str, Any], str]:
    """The exception's attributes and its title, with as much of its message as a verdict needs."""
    kind = _bounded(str(raised.get(Attr.EXCEPTION_TYPE, "")), _NAME_BYTES)
    name, message = kind.rpartition(".")[2], str(raised.get(Attr.EXCEPTION_MESSAGE, status))
    if is_spent_budget("", message):
        message = "it reached the context window, or a limit on its steps"
    elif message:
        message = "its message is not recorded"
    title = ": ".join(filter(None, (name or "An error", message)))
    return {Attr.EXCEPTION_TYPE: kind, Attr.EXCEPTION_MESSAGE: message} if kind else {}, title


def _bounded(value: object, size: int) -> str:
    return shortened(state.redactor().text(printable(str(value)[: 4 * size])), size)
