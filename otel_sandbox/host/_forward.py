"""Hands records to the `logging` module of the program that runs the receiver."""

from __future__ import annotations

import logging
import traceback
from bisect import bisect_right
from collections.abc import Iterable
from typing import Final

from opentelemetry import context, trace

from otel_sandbox._schema import DEBUG, ERROR, FATAL, INFO, WARN, Attr, Event
from otel_sandbox.host._model import Record
from otel_sandbox.host._store.output import HIDDEN_EVENTS
from otel_sandbox.host._transcript import visible

_SEVERITIES: Final = (DEBUG, INFO, WARN, ERROR, FATAL)
_LEVELS: Final = (5, logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


def forward_all(records: Iterable[Record], prefix: str) -> None:
    """Hands them to the `logging` module of the program that runs the receiver."""
    for record in records:
        try:
            _forward(record, prefix)
        except Exception:
            # One filter or handler that raises must not end the forwarding.
            if logging.raiseExceptions:
                traceback.print_exc()


def _forward(record: Record, prefix: str) -> None:
    if record.stream or record.event or not record.scope:
        name = ".".join(filter(None, (prefix, record.stream or ("events" if record.event else ""))))
    else:
        name = visible(record.scope)
    level = _LEVELS[bisect_right(_SEVERITIES, record.severity or INFO)]
    if record.event in HIDDEN_EVENTS or (record.event == Event.EXIT and level == logging.INFO):
        level = logging.DEBUG
    logger = _nearest_logger(name)
    if not logger.isEnabledFor(level):
        return
    made = _log_record(record, name, level)
    if not (record.trace_id and record.span_id):
        logger.handle(made)
        return
    # A handler that feeds OpenTelemetry takes the ids from the current span.
    ids = trace.SpanContext(
        int(record.trace_id, 16),
        int(record.span_id, 16),
        True,
        trace.TraceFlags(record.trace_flags),
    )
    token = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(ids)))
    try:
        logger.handle(made)
    finally:
        context.detach(token)


def _nearest_logger(name: str) -> logging.Logger:
    """`getLogger` would keep a logger for ever for each name that a sandbox makes up."""
    while name:
        if isinstance(found := logging.root.manager.loggerDict.get(name), logging.Logger):
            return found
        name = name.rpartition(".")[0]
    return logging.root


def _log_record(record: Record, name: str, level: int) -> logging.LogRecord:
    attributes = record.attributes
    line = attributes.get(Attr.CODE_LINE)
    made = logging.getLogRecordFactory()(
        name,
        level,
        visible(str(attributes.get(Attr.CODE_FILE, ""))),
        line if isinstance(line, int) else 0,
        visible(record.body),
        (),
        None,
        visible(str(attributes.get(Attr.CODE_FUNCTION, ""))),
    )
    created = record.time_ns / 10**9
    made.relativeCreated += (created - made.created) * 1000
    made.created, made.msecs = created, float(record.time_ns // 1_000_000 % 1000)
    if isinstance(pid := attributes.get(Attr.PID), int):
        made.process = pid
    stack = attributes.get(Attr.EXCEPTION_STACKTRACE)
    if isinstance(stack, str) and not record.stream:
        made.exc_text = visible(stack.rstrip())
    made.__dict__.update(
        worker=visible(record.worker),
        trace_id=record.trace_id,
        span_id=record.span_id,
        # The names that OpenTelemetry's logging instrumentation gives them.
        otelTraceID=record.trace_id or "0",
        otelSpanID=record.span_id or "0",
        sandbox=record,
    )
    return made
