"""What `follow` yields: one small object for each log record or ended span. No I/O."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, Final, Literal, NamedTuple

from otel_sandbox._schema import (
    INFO,
    STREAM_SCOPE,
    Attr,
    Attributes,
    Lines,
    Log,
    Span,
    SpanEvent,
    line_attributes,
    record_uid,
    severity_text,
)

_KINDS: Final = ("internal", "server", "client", "producer", "consumer")
_STATUSES: Final = ("unset", "ok", "error")
_strict_json: Final = json.JSONEncoder(allow_nan=False, check_circular=False).encode


class LogItem(NamedTuple):
    """A line, a grouped failure, a `logging` record or an event. Ids are hex, or empty."""

    body: str
    uid: str
    scope: str
    time_ns: int
    severity: int
    severity_text: str
    attributes: Attributes
    trace_id: str
    span_id: str
    trace_flags: int
    event_name: str
    resource: Attributes
    cursor: str
    type: Literal["log"] = "log"

    def to_json(self) -> str:
        """One line of strict JSON."""
        try:
            return _strict_json(self._asdict())  # Nearly every record is plain as it stands.
        except (TypeError, ValueError):
            return json.dumps(plain(self))


class Link(NamedTuple):
    trace_id: str
    span_id: str
    attributes: Attributes


class SpanItem(NamedTuple):
    """An ended span. Ids are hex, or empty."""

    name: str
    trace_id: str
    span_id: str
    parent_span_id: str
    trace_flags: int
    trace_state: str
    kind: str
    start_ns: int
    end_ns: int
    status: str
    status_message: str
    attributes: Attributes
    events: tuple[SpanEvent, ...]
    links: tuple[Link, ...]
    scope: str
    scope_version: str
    exported_by_application: bool
    resource: Attributes
    cursor: str
    type: Literal["span"] = "span"

    def to_json(self) -> str:
        """One line of strict JSON."""
        return json.dumps(plain(self))


def hex_id(number: int, digits: int) -> str:
    return f"{number:0{digits}x}" if number else ""


def line_items(block: Lines, run_id: str, first: int, cursors: Iterator[str]) -> Iterator[LogItem]:
    """The block's lines from the index `first`, each with the next of `cursors`."""
    shared = line_attributes(
        block.stream, block.attribution, block.pid, block.partial, block.line_end, block.merged
    )
    trace_id, span_id = hex_id(block.ids.trace_id, 32), hex_id(block.ids.span_id, 16)
    bodies = block.text.decode(errors="replace").split("\n")[first:-1]
    for index, (body, cursor) in enumerate(zip(bodies, cursors, strict=False), first):
        uid = record_uid(run_id, block.sequence + index)
        severity = block.severities[index] if block.severities else INFO
        yield LogItem(
            body,
            uid,
            STREAM_SCOPE[block.stream],
            block.time_ns + index,
            severity,
            severity_text(severity),
            {**shared, Attr.UID: uid},
            trace_id,
            span_id,
            block.ids.flags,
            "",
            block.resource,
            cursor,
        )


def log_item(log: Log, run_id: str, cursor: str) -> LogItem:
    uid = record_uid(run_id, log.sequence)
    return LogItem(
        log.body,
        uid,
        log.scope,
        log.time_ns,
        log.severity,
        severity_text(log.severity),
        {**log.attributes, Attr.UID: uid},
        hex_id(log.ids.trace_id, 32),
        hex_id(log.ids.span_id, 16),
        log.ids.flags,
        log.event_name,
        log.resource,
        cursor,
    )


def span_item(span: Span, cursor: str) -> SpanItem:
    return SpanItem(
        span.name,
        hex_id(span.ids.trace_id, 32),
        hex_id(span.ids.span_id, 16),
        hex_id(span.parent_id, 16),
        span.ids.flags,
        span.trace_state,
        _KINDS[span.kind],
        span.start_ns,
        span.end_ns,
        _STATUSES[span.status],
        span.status_message,
        span.attributes,
        span.events,
        tuple(Link(hex_id(i.trace_id, 32), hex_id(i.span_id, 16), a) for i, a in span.links),
        span.scope,
        span.scope_version,
        span.exported_by_application,
        span.resource,
        cursor,
    )


def plain(value: Any) -> Any:
    """For strict JSON, with bytes and numbers that are not finite spelt as OTLP JSON has them."""
    if isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple | list) else value
