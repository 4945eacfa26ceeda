"""Decodes OTLP's JSON form.

Protobuf's own JSON parser reads ids as base64 where OTLP has hex, and is many times slower.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator
from typing import Any, Final, TypeVar

from opentelemetry.proto.logs.v1.logs_pb2 import SeverityNumber
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from otel_sandbox._schema import KIND_INTERNAL, Attributes, Log, Span, SpanEvent, SpanIds
from otel_sandbox.host._store.batch import (
    MAX_DEPTH,
    Batch,
    MalformedError,
    Origin,
    TooLargeError,
    id_number,
    origin_of,
    text,
)

_T = TypeVar("_T")
_Object = dict[str, Any]
# OTLP asks for numbers here, but senders that use protobuf's JSON printer write names.
_ENUMS: Final[dict[object, Any]] = dict([*SeverityNumber.items(), *Status.StatusCode.items()])


def decode(body: bytes) -> Batch:
    """Logs, spans or both: a request's body, or one line of an exported file."""
    batch = Batch()

    def counted(found: _Object) -> _Object:
        batch.expect_values(1)
        return found

    try:
        document = json.loads(body, object_hook=counted)
        if not isinstance(document, dict):
            raise MalformedError("not a JSON object")
        for origin, scope, record in _walk(batch, document, "Logs", "logRecords"):
            batch.add_log(origin, _log(scope, record))
        for origin, _, span in _walk(batch, document, "Spans", "spans"):
            batch.add_span(origin, _span(batch, span))
    except RecursionError:
        raise MalformedError("the JSON is nested too deeply") from None
    except (MalformedError, TooLargeError):
        raise
    except (ValueError, TypeError, OverflowError) as error:
        raise MalformedError(f"not OTLP JSON: {str(error)[:200]}") from None
    return batch


def _walk(
    batch: Batch, document: _Object, signal: str, leaves: str
) -> Iterator[tuple[Origin, str, _Object]]:
    for resource in _objects(document, f"resource{signal}", batch):
        origin = origin_of(_attributes(_field(resource, "resource", dict)))
        for scope in _objects(resource, f"scope{signal}", batch):
            name = _field(_field(scope, "scope", dict), "name", str)
            for leaf in _objects(scope, leaves, batch):
                yield origin, name, leaf


def _log(scope: str, record: _Object) -> Log:
    return Log(
        {},
        _ids(record),
        scope,
        _number(record, "timeUnixNano") or _number(record, "observedTimeUnixNano"),
        _number(record, "severityNumber", bits=31),
        text(_value(_field(record, "body", dict))),
        _attributes(record),
        _field(record, "eventName", str),
    )


def _span(batch: Batch, span: _Object) -> Span:
    status = _field(span, "status", dict)
    start_ns = _number(span, "startTimeUnixNano")
    return Span(
        {},
        _ids(span),
        _id(span, "parentSpanId", 8),
        _field(span, "name", str),
        KIND_INTERNAL,
        start_ns,
        _attributes(span),
        _number(span, "endTimeUnixNano") or start_ns or 1,
        _number(status, "code"),
        _field(status, "message", str),
        tuple(
            SpanEvent(_field(e, "name", str), _number(e, "timeUnixNano"), _attributes(e))
            for e in _objects(span, "events", batch)
        ),
    )


def _ids(record: _Object) -> SpanIds:
    flags = _number(record, "flags") & 255
    return SpanIds(_id(record, "traceId", 16), _id(record, "spanId", 8), flags)


def _id(holder: _Object, key: str, size: int) -> int:
    return id_number(bytes.fromhex(_field(holder, key, str)), size)


def _number(holder: _Object, key: str, bits: int = 64) -> int:
    value: Any = holder.get(key) or 0
    number = int(_ENUMS.get(value, value))
    if not 0 <= number < 1 << bits:
        raise MalformedError(f"{key} is out of range")
    return number


def _field(holder: _Object, key: str, kind: type[_T]) -> _T:
    value = holder.get(key)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise MalformedError(f"{key} has the wrong type")
    return value


def _objects(holder: _Object, key: str, batch: Batch | None = None) -> list[_Object]:
    items = _field(holder, key, list)
    if batch is not None:
        batch.expect(len(items))
    if not all(isinstance(item, dict) for item in items):
        raise MalformedError(f"{key} must hold objects")
    return items


def _attributes(holder: _Object, key: str = "attributes", depth: int = 0) -> Attributes:
    return {
        _field(pair, "key", str): _value(_field(pair, "value", dict), depth)
        for pair in _objects(holder, key)
    }


def _value(value: _Object, depth: int = 0) -> object:
    if depth > MAX_DEPTH:
        raise MalformedError("a value is nested too deeply")
    if "stringValue" in value:
        return _field(value, "stringValue", str)
    if "intValue" in value:
        return int(value["intValue"])
    if "boolValue" in value:
        return _field(value, "boolValue", bool)
    if "doubleValue" in value:
        return float(value["doubleValue"])
    if "bytesValue" in value:
        return base64.b64decode(_field(value, "bytesValue", str) + "==", altchars="-_")
    if "arrayValue" in value:
        items = _objects(_field(value, "arrayValue", dict), "values")
        return [_value(item, depth + 1) for item in items]
    if "kvlistValue" in value:
        return _attributes(_field(value, "kvlistValue", dict), "values", depth + 1)
    return None
