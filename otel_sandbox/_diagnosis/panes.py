"""What the input and output panes of a trace UI show. Many of those drop a span's events."""

from __future__ import annotations

from typing import Final

from otel_sandbox._diagnosis.commands import command_of
from otel_sandbox._schema import (
    INPUT_ATTRIBUTES,
    OUTPUT_ATTRIBUTES,
    Attr,
    Attributes,
    Span,
    is_rollout,
)

_PANE_BYTES: Final = 2000  # Grafana Tempo keeps 2,048 of a value.


def of_failure(span: Attributes, child: Attributes | None = None) -> dict[str, str]:
    """From the attributes of a failed call, and of the child that may know its command."""
    return _filled(span, command_of(span, [child or {}]), span.get(Attr.KEY_LINES, ""))


def of_rollout(span: Attributes, why: str) -> dict[str, str]:
    """A UI lists traces by the input and output of their roots."""
    return _filled(span, span.get(Attr.ROLLOUT, ""), f"{span.get(Attr.VERDICT)}: {why}")


def added_to(span: Span, child: Attributes | None = None) -> Span:
    """For a failed span that is ended outside its process."""
    if is_rollout(span.name, span.attributes):
        panes = of_rollout(span.attributes, span.status_message)
    else:
        panes = of_failure(span.attributes, child)
    return span._replace(attributes={**span.attributes, **panes})


def _filled(span: Attributes, given: str, got: str) -> dict[str, str]:
    """A pane that a library has filled, under any name, is left alone: ours could hide its value.

    These are OpenInference's names. The GenAI conventions' own are opt-in, and their result is
    only for a success.
    """
    panes = ((Attr.INPUT, given, INPUT_ATTRIBUTES), (Attr.OUTPUT, got, OUTPUT_ATTRIBUTES))
    return {
        name: _fitted(str(text))
        for name, text, others in panes
        if text and not any(other in span for other in others)
    }


def _fitted(text: str) -> str:
    data = text.encode(errors="replace")
    if len(data) <= _PANE_BYTES:
        return text
    return data[: _PANE_BYTES - 3].decode(errors="ignore") + "..."
