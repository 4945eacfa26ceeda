"""An application's own spans, sent through the journal."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from opentelemetry import context, trace
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_sandbox._diagnosis.spans import MAX_QUEUED
from otel_sandbox._worker import faults, install, installed

if TYPE_CHECKING:
    from otel_sandbox._worker.session import Session


class JournalSpanProcessor(SpanProcessor):
    """Takes the place of a batch processor and its OTLP exporter.

    Every span is journalled as it starts and as it ends, and the relay delivers it. So it outlives
    a crash of the worker and an outage of the collector. Spans that end before `install` wait.
    """

    def __init__(self) -> None:
        self._started_in: dict[int, Session] = {}
        self._held: deque[ReadableSpan] = deque(maxlen=MAX_QUEUED)
        self._dropped = 0

    def on_start(self, span: Span, parent_context: context.Context | None = None) -> None:
        try:
            if session := self._session():
                self._started_in[span.get_span_context().span_id] = session
                session.deliver_span(span)
        except Exception as error:
            faults.report_fault(error)

    def on_end(self, span: ReadableSpan) -> None:
        try:
            started_in = self._started_in.pop(span.context.span_id, None) if span.context else None
            session = self._session()
            if session is None:
                self._dropped += len(self._held) == MAX_QUEUED
                self._held.append(span)
            elif session is started_in:
                session.span_ended(span)
            else:
                session.deliver_span(span)
        except Exception as error:
            faults.report_fault(error)

    def _session(self) -> Session | None:
        session = installed.session()
        while session is not None and self._held:
            try:
                session.deliver_span(self._held.popleft())
            except IndexError:
                break  # Another thread took the last one.
        return session

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        """True once the collector has acknowledged every span that has ended."""
        if self._session() is None:
            return not self._held
        return install.flush(timeout_millis / 1000)

    def shutdown(self) -> None:
        self._session()
        lost, self._dropped = self._dropped + len(self._held), 0
        self._held.clear()
        if lost:
            faults.warn(f"JournalSpanProcessor dropped {lost} spans that ended without install()")


class JournalSpanExporter(SpanExporter):
    """`OTEL_TRACES_EXPORTER=otel_sandbox`.

    The SDK puts every exporter behind a queue, which a crash would take with it. It has set the
    global provider by the time it makes this one, so a processor is added there instead.
    """

    def __init__(self) -> None:
        self._processor = JournalSpanProcessor()
        provider = trace.get_tracer_provider()
        self._bypassed = isinstance(provider, TracerProvider)
        if isinstance(provider, TracerProvider):
            provider.add_span_processor(self._processor)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        for span in () if self._bypassed else spans:
            self._processor.on_end(span)
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return self._processor.force_flush(timeout_millis)

    def shutdown(self, *_: object, **__: object) -> None:
        self._processor.shutdown()
