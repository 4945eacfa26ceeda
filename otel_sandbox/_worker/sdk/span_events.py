"""Adds events and attributes, whose values may be longer than the SDK allows."""

from __future__ import annotations

from opentelemetry.trace import Span

from otel_sandbox import _clock
from otel_sandbox._diagnosis import spans
from otel_sandbox._diagnosis.failure import Digest
from otel_sandbox._diagnosis.length_limits import limited
from otel_sandbox._schema import Attributes
from otel_sandbox._worker import state
from otel_sandbox._worker.sdk import private


def add_event(span: Span, name: str, attributes: Attributes) -> None:
    """Cuts them first: the SDK would keep the start of a tail, and drop its last words."""
    span.add_event(name, limited(attributes, private.event_length_limit(span)), _clock.time_ns())


def add_attributes(span: Span, attributes: Attributes) -> None:
    """Cuts them first: the SDK would print a warning, which would pass for the call's output."""
    span.set_attributes(limited(attributes, private.span_length_limit(span)))


def add_output(span: Span, tail: Attributes | None, output: Digest) -> None:
    """A call's `sandbox.output` event, and its key lines wherever the settings want them."""
    in_attribute = state.settings().span_output_attributes
    ending = spans.output_ending(tail, output, in_attribute=in_attribute)
    add_attributes(span, ending.attributes)
    for name, attributes in ending.events:
        add_event(span, name, attributes)
