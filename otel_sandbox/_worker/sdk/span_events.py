"""Adds an event whose attributes may be longer than the SDK allows."""

from __future__ import annotations

from opentelemetry.trace import Span

from otel_sandbox._diagnosis.length_limits import limited
from otel_sandbox._schema import Attributes
from otel_sandbox._worker.sdk import private


def add_event(span: Span, name: str, attributes: Attributes) -> None:
    """Cuts them first: the SDK would keep the start of a tail, and drop its last words."""
    span.add_event(name, limited(attributes, private.event_length_limit(span)))
