"""The spans that would be lost with a worker: those still open, and those only just ended."""

from __future__ import annotations

import time
from collections import deque

from otel_sandbox._diagnosis import panes
from otel_sandbox._diagnosis.failure import Diagnosis, explain_span, stated_diagnosis
from otel_sandbox._diagnosis.outcome import SpanState
from otel_sandbox._diagnosis.output_sample import Kept
from otel_sandbox._diagnosis.reasons import UNKNOWN
from otel_sandbox._diagnosis.spans import MAX_QUEUED, resent
from otel_sandbox._protocol import Hello
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._schema import (
    SAMPLED,
    STATUS_ERROR,
    Attr,
    Attributes,
    Event,
    Span,
    SpanEvent,
    is_tool_call,
)


class Spans:
    def __init__(self, recorder: Recorder, hello: Hello) -> None:
        self.resend_window = hello.resend_window
        self.open: dict[int, Span] = {}
        self.last_child: dict[int, Attributes] = {}  # of each open span
        self._recorder = recorder
        self._in_attribute = hello.span_output_attributes
        self._recent: deque[Span] = deque(maxlen=MAX_QUEUED)
        self._added_events: dict[int, list[SpanEvent]] = {}
        self._late_tails: dict[int, tuple[Attributes, Kept] | None] = {}  # None: on its way
        self._awaiting_tails: dict[int, Span] = {}
        # By open call: what its children and inner calls were diagnosed with, and what that became.
        self._corrections: dict[int, dict[Diagnosis, Diagnosis]] = {}

    def see(self, span: Span) -> None:
        span_id = span.ids.span_id
        if span.end_ns and (span_id in self._late_tails or Attr.REASON in span.attributes):
            if self._late_tails.get(span_id, ()) is None:
                self._awaiting_tails[span_id] = span
                return
            span = self._with_what_came_late(span)
        if span.parent_id in self.open:
            self.last_child[span.parent_id] = span.attributes
        if not span.end_ns:
            self.open[span_id] = span
            self._recorder.span(span)
            return
        self.open.pop(span_id, None)
        self._recorder.inherited_spans.pop(span_id, None)
        self.end(span)
        if span.exported_by_application and self.resend_window:
            self._recent.append(span)
            while self._recent[0].end_ns < span.end_ns - self.resend_window * 1e9:
                self._recent.popleft()

    def _with_what_came_late(self, span: Span) -> Span:
        """A call that has its diagnosis from a child follows the child's, and not its own tail."""
        before = stated_diagnosis(span.attributes)
        corrections = self._corrections.pop(span.ids.span_id, {})
        if before in corrections:
            span = span._replace(attributes={**span.attributes, **corrections[before].attributes()})
        if found := self._late_tails.pop(span.ids.span_id, None):
            span = _completed(span, *found, self._in_attribute, is_settled=before in corrections)
        parent, after = self.open.get(span.parent_id), stated_diagnosis(span.attributes)
        if before and after and parent and is_tool_call(parent.attributes):
            known = self._corrections.setdefault(span.parent_id, {})
            # Of two that looked alike and were not, it is not known which has failed the call.
            known[before] = after if known.get(before, after) == after else before
        return span

    def expect_tail(self, span_id: int) -> None:
        """Its worker could not wait for it. It follows the last output, so either may be first."""
        if span_id in self.open:
            self._late_tails[span_id] = None

    def add_tail(self, span_id: int, tail: Attributes, kept: Kept) -> None:
        if span_id in self._late_tails:
            self._late_tails[span_id] = tail, kept
            if (span := self._awaiting_tails.pop(span_id, None)) is not None:
                self.see(span)

    def add_event(self, span_id: int, event: SpanEvent) -> None:
        """It reaches the copy of the span that goes through the journal."""
        if span_id in self.open:
            self._added_events.setdefault(span_id, []).append(event)

    def end(self, span: Span) -> None:
        self.last_child.pop(span.ids.span_id, None)
        self._corrections.pop(span.ids.span_id, None)
        if added := self._added_events.pop(span.ids.span_id, None):
            span = span._replace(events=(*span.events, *added))
        if not span.ids.flags & SAMPLED:
            span = span._replace(exported_by_application=True)  # which is to say, by nobody
        self._recorder.span(span)

    def resend(self) -> None:
        for span in resent(self._recent, time.time_ns() - int(self.resend_window * 1e9)):
            self.end(span)
        self._recent.clear()


def _completed(
    span: Span, tail: Attributes, kept: Kept, in_attribute: bool, *, is_settled: bool
) -> Span:
    """With its late tail, and the reason that this gives."""
    if span.status == STATUS_ERROR or Attr.HIDDEN in span.attributes:
        attributes = dict(span.attributes)
        if attributes.get(Attr.REASON) == UNKNOWN and kept.runs and not is_settled:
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
