"""Adds the tail, and the reason that it gives, to a span whose worker could not wait for them."""

from __future__ import annotations

from collections.abc import Callable

from otel_sandbox._diagnosis import panes
from otel_sandbox._diagnosis.failure import explain_span
from otel_sandbox._diagnosis.outcome import SpanState
from otel_sandbox._diagnosis.output_sample import Kept
from otel_sandbox._diagnosis.reasons import UNKNOWN
from otel_sandbox._schema import STATUS_ERROR, Attr, Attributes, Event, Span, is_tool_call


class LateTails:
    """The tail must wait for the span's last output, so either may come first."""

    def __init__(self, record: Callable[[Span], None], *, in_attribute: bool) -> None:
        """`in_attribute` is the setting SPAN_OUTPUT_ATTRIBUTES."""
        self._in_attribute = in_attribute
        self._record = record
        self._tails: dict[int, tuple[Attributes, Kept] | None] = {}  # None: on its way
        self._ended: dict[int, Span] = {}

    def expect(self, span_id: int) -> None:
        self._tails[span_id] = None

    def add(self, span_id: int, tail: Attributes, kept: Kept) -> None:
        if span_id in self._tails:
            self._tails[span_id] = tail, kept
            if (span := self._ended.pop(span_id, None)) is not None:
                self.see(span)

    def see(self, span: Span) -> None:
        span_id = span.ids.span_id
        if not span.end_ns or span_id not in self._tails:
            self._record(span)
        elif (found := self._tails[span_id]) is None:
            self._ended[span_id] = span
        else:
            del self._tails[span_id]
            self._record(_completed(span, *found, self._in_attribute))


def _completed(span: Span, tail: Attributes, kept: Kept, in_attribute: bool) -> Span:
    if span.status == STATUS_ERROR or Attr.HIDDEN in span.attributes:
        attributes = dict(span.attributes)
        if attributes.get(Attr.REASON) == UNKNOWN:
            del attributes[Attr.REASON]
        state = SpanState(True, span.status_message, attributes, span.events)
        diagnosis, key_lines = explain_span(state, kept=kept)
        span = span._replace(attributes=attributes | diagnosis.attributes())
        tail = {**tail, Attr.KEY_LINES: key_lines} if key_lines else tail
        if key_lines and in_attribute:
            span = span._replace(attributes={**span.attributes, Attr.KEY_LINES: key_lines})
            span = panes.added_to(span) if is_tool_call(span.attributes) else span
    events = (
        event._replace(attributes=tail)
        if event.name == Event.OUTPUT and Attr.TAIL_MISSING in event.attributes
        else event
        for event in span.events
    )
    return span._replace(events=tuple(events))
