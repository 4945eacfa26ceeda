"""OTLP JSON as flat records. Files are read one request at a time, so any size fits in memory."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Attributes = dict[str, Any]

_STATUS_ERROR = 2


@dataclass(slots=True)
class LogRecord:
    body: Any
    attributes: Attributes
    trace_id: str  # Ids are hex, and empty when absent.
    span_id: str
    time_ns: int
    severity_number: int
    severity_text: str
    event_name: str
    scope: str
    resource: Attributes


@dataclass(slots=True)
class SpanEvent:
    name: str
    time_ns: int
    attributes: Attributes


@dataclass(slots=True)
class Span:
    name: str
    attributes: Attributes
    trace_id: str
    span_id: str
    parent_span_id: str
    kind: int
    start_ns: int
    end_ns: int
    status_code: int
    status_message: str
    events: list[SpanEvent]
    scope: str
    resource: Attributes

    @property
    def failed(self) -> bool:
        return self.status_code == _STATUS_ERROR


def read_logs(path: Path) -> Iterator[LogRecord]:
    for request in _requests(path):
        yield from logs_in(request)


def read_spans(path: Path) -> Iterator[Span]:
    for request in _requests(path):
        yield from spans_in(request)


def logs_in(request: dict[str, Any]) -> Iterator[LogRecord]:
    for resource, scope, record in _walk(request, "resourceLogs", "scopeLogs", "logRecords"):
        yield LogRecord(
            body=_value(record.get("body", {})),
            attributes=_attributes(record),
            trace_id=record.get("traceId", ""),
            span_id=record.get("spanId", ""),
            time_ns=int(record.get("timeUnixNano", 0)),
            severity_number=record.get("severityNumber", 0),
            severity_text=record.get("severityText", ""),
            event_name=record.get("eventName", ""),
            scope=scope,
            resource=resource,
        )


def spans_in(request: dict[str, Any]) -> Iterator[Span]:
    for resource, scope, span in _walk(request, "resourceSpans", "scopeSpans", "spans"):
        status = span.get("status", {})
        yield Span(
            name=span.get("name", ""),
            attributes=_attributes(span),
            trace_id=span.get("traceId", ""),
            span_id=span.get("spanId", ""),
            parent_span_id=span.get("parentSpanId", ""),
            kind=span.get("kind", 0),
            start_ns=int(span.get("startTimeUnixNano", 0)),
            end_ns=int(span.get("endTimeUnixNano", 0)),
            status_code=status.get("code", 0),
            status_message=status.get("message", ""),
            events=[
                SpanEvent(e.get("name", ""), int(e.get("timeUnixNano", 0)), _attributes(e))
                for e in span.get("events", ())
            ],
            scope=scope,
            resource=resource,
        )


def _requests(path: Path) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            if not line.endswith(b"\n"):
                return  # The writer is in the middle of this one.
            yield json.loads(line)


def _walk(
    request: dict[str, Any], resources: str, scopes: str, items: str
) -> Iterator[tuple[Attributes, str, dict[str, Any]]]:
    for by_resource in request.get(resources, ()):
        resource = _attributes(by_resource.get("resource", {}))
        for by_scope in by_resource.get(scopes, ()):
            scope = by_scope.get("scope", {}).get("name", "")
            for item in by_scope.get(items, ()):
                yield resource, scope, item


def _attributes(owner: dict[str, Any], field: str = "attributes") -> Attributes:
    return {pair["key"]: _value(pair.get("value", {})) for pair in owner.get(field, ())}


def _value(value: dict[str, Any]) -> Any:
    if "stringValue" in value:
        return value["stringValue"]
    if "intValue" in value:
        return int(value["intValue"])
    if "doubleValue" in value:
        return float(value["doubleValue"])
    if "bytesValue" in value:
        return base64.b64decode(value["bytesValue"])
    if "arrayValue" in value:
        return [_value(item) for item in value["arrayValue"].get("values", ())]
    if "kvlistValue" in value:
        return _attributes(value["kvlistValue"], "values")
    return value.get("boolValue")
