"""Which rollout another library's span is in: that of the nearest conversation or session.

An agent's run that names none is a rollout by itself. The run's span is marked with the rollout's
id, so that readers know when and how the conversation's turn has ended.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Final

from opentelemetry import context

from otel_sandbox._decode import printable, shortened
from otel_sandbox._schema import CONVERSATION_IDS, Attr, is_rollout
from otel_sandbox._worker import state
from otel_sandbox._worker.calls import current_rollout, has_error_status
from otel_sandbox._worker.sdk import private

OpenParent = Callable[[Any], Any]

_MAX_DEPTH: Final = 64
_ID_BYTES: Final = 200
_RUN_OPERATIONS: Final = ("invoke_agent", "invoke_workflow")
_RUN_NAMES: Final = ("conversation.run", "conversation.arun")  # OpenHands gives them no kind.
_MODEL_OPERATIONS: Final = ("chat", "text_completion", "generate_content")

_above_models_error: Final[weakref.WeakSet[Any]] = weakref.WeakSet()


def rollout_of(span: Any, parent: context.Context | None, open_parent: OpenParent) -> str:
    """For a tool span. A rollout that the program has opened or set comes first."""
    chain = list(_upwards(span, open_parent))
    if chosen := _chosen(chain, parent):
        return chosen
    runs = [each for each in chain if _is_run(each)]
    rollout = next(filter(None, map(_id_on, chain)), "")
    if not rollout:
        return _mark(runs[-1], _made_up(runs[-1])) if runs else ""
    its_own = [run for run in runs if _id_on(run) == rollout]
    if turn := its_own[-1:] or [run for run in runs[:1] if not _id_on(run)]:
        _mark(turn[0], rollout)
    return rollout


def is_ending(span: Any, open_parent: OpenParent) -> bool:
    """Every span of the application comes here before its end. True of a conversation's turn."""
    is_run, rollout = _is_run(span), _id_on(span)
    if has_error_status(span) and (is_run or _is_models(span)):
        _above_models_error.update(_upwards(span, open_parent))
    if not (is_run or rollout):
        return False
    chain = list(_upwards(span, open_parent))
    if _chosen(chain, None):
        return False
    above = next(filter(_is_run, chain[1:]), None)
    if is_run and above is None:
        _mark(span, rollout or next(filter(None, map(_id_on, chain)), "") or _made_up(span))
    elif not is_run and above is not None and not _id_on(above):
        # Some libraries name the conversation on a run only as it ends, but before on its steps.
        _mark(above, rollout)
    return Attr.TURN_OF in private.span_attributes(span)


def passes_on_models_error(span: Any) -> bool:
    """Whether a model's call or an agent's run has failed below it, as a subagent's may."""
    return span in _above_models_error


def named_on(span: Any) -> str:
    attributes = private.span_attributes(span)
    for name in CONVERSATION_IDS:
        if isinstance(found := attributes.get(name), str | int) and found != "":
            return shortened(state.redactor().text(printable(str(found))), _ID_BYTES)
    return ""


def _chosen(chain: list[Any], parent: context.Context | None) -> str:
    """A library may start its span in another thread, from a context that has only the parent."""
    in_context = current_rollout(parent)
    if in_context != state.settings().rollout:
        return in_context
    for span in chain:
        if is_rollout(span.name, attributes := private.span_attributes(span)):
            return str(attributes[Attr.ROLLOUT])
    return current_rollout()


def _upwards(span: Any, open_parent: OpenParent) -> Iterator[Any]:
    for _ in range(_MAX_DEPTH):
        if span is None:
            return
        yield span
        span = open_parent(span)


def _id_on(span: Any) -> str:
    attributes = private.span_attributes(span)
    return str(attributes.get(Attr.TURN_OF) or attributes.get(Attr.ROLLOUT) or named_on(span))


def _is_run(span: Any) -> bool:
    attributes = private.span_attributes(span)
    return (
        attributes.get(Attr.OPERATION) in _RUN_OPERATIONS
        or attributes.get("openinference.span.kind") == "AGENT"
        or span.name in _RUN_NAMES
    )


def _is_models(span: Any) -> bool:
    attributes = private.span_attributes(span)
    kinds = attributes.get("openinference.span.kind"), attributes.get("lmnr.span.type")
    return attributes.get(Attr.OPERATION) in _MODEL_OPERATIONS or "LLM" in kinds


def _made_up(run: Any) -> str:
    return f"agent-{run.get_span_context().span_id:016x}"[:18]


def _mark(run: Any, rollout: str) -> str:
    run.set_attribute(Attr.TURN_OF, rollout)
    return rollout
