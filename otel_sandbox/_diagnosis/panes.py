"""A call's command, and the input and output panes of trace UIs, many of which drop events."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from typing import Final

from otel_sandbox._decode import printable, shortened
from otel_sandbox._schema import (
    INPUT_ATTRIBUTES,
    OUTPUT_ATTRIBUTES,
    Attr,
    Attributes,
    Span,
    is_rollout,
)

_PANE_BYTES: Final = 2000  # Grafana Tempo keeps 2,048 of a value.


def command_of(span: Attributes, children: Iterable[Attributes] = ()) -> str:
    """As every reader shows it, from a call's attributes and its children's, oldest first.

    Of several children, it is the first that failed, or else the last. Empty if none is recorded.
    """
    if command := _stated(span):
        return command
    known = [child for child in children if _stated(child)]
    failed = (child for child in known if Attr.ERROR_TYPE in child or Attr.HIDDEN in child)
    return _stated(next(failed, known[-1])) if known else ""


def _stated(span: Attributes) -> str:
    if line := span.get(Attr.COMMAND_LINE):
        return str(line)
    words = span.get(Attr.COMMAND_ARGS)
    return shlex.join(map(str, words)) if isinstance(words, list | tuple) else ""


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
        name: shortened(printable(str(text)), _PANE_BYTES)
        for name, text, others in panes
        if text and not any(other in span for other in others)
    }
