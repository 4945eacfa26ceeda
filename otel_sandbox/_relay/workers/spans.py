"""The spans that would be lost with a worker: those still open, and those only just ended."""

from __future__ import annotations

import time
from collections import deque

from otel_sandbox._diagnosis.spans import MAX_QUEUED, resent
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._schema import SAMPLED, Attributes, Span, SpanEvent


class Spans:
    def __init__(self, recorder: Recorder, inherited: dict[int, Span]) -> None:
        """`inherited` has the open spans that an earlier relay knew, of whichever worker."""
        self.resend_window = 0.0
        self.open: dict[int, Span] = {}
        self.last_child: dict[int, Attributes] = {}  # of each open span
        self._recorder = recorder
        self._inherited = inherited
        self._recent: deque[Span] = deque(maxlen=MAX_QUEUED)
        self._added_events: dict[int, list[SpanEvent]] = {}

    def see(self, span: Span) -> None:
        span_id = span.ids.span_id
        if span.parent_id in self.open:
            self.last_child[span.parent_id] = span.attributes
        if not span.end_ns:
            self.open[span_id] = span
            self._recorder.span(span)
            return
        self.open.pop(span_id, None)
        self._inherited.pop(span_id, None)
        self.end(span)
        if span.exported_by_application and self.resend_window:
            self._recent.append(span)
            while self._recent[0].end_ns < span.end_ns - self.resend_window * 1e9:
                self._recent.popleft()

    def add_event(self, span_id: int, event: SpanEvent) -> None:
        """It reaches the copy of the span that goes through the journal."""
        if span_id in self.open:
            self._added_events.setdefault(span_id, []).append(event)

    def end(self, span: Span) -> None:
        self.last_child.pop(span.ids.span_id, None)
        if added := self._added_events.pop(span.ids.span_id, None):
            span = span._replace(events=(*span.events, *added))
        if not span.ids.flags & SAMPLED:
            span = span._replace(exported_by_application=True)  # which is to say, by nobody
        self._recorder.span(span)

    def resend(self) -> None:
        for span in resent(self._recent, time.time_ns() - int(self.resend_window * 1e9)):
            self.end(span)
        self._recent.clear()
