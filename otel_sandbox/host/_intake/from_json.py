"""Decodes OTLP's JSON form, and finds the documents in a file.

Protobuf's own JSON parser reads ids as base64 where OTLP has hex, and is many times slower.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, Final, NamedTuple, TypeVar

from otel_sandbox._schema import (
    KIND_INTERNAL,
    Attr,
    Attributes,
    Log,
    Span,
    SpanEvent,
    SpanIds,
    severity_text,
)
from otel_sandbox._settings import MIB
from otel_sandbox.host._store.batch import (
    MAX_DEPTH,
    MAX_INTEGER,
    Batch,
    MalformedError,
    Origin,
    RowFields,
    TooLargeError,
    id_number,
    origin_of,
    span_ids,
    text,
)

_T = TypeVar("_T")
_Object = dict[str, Any]
_SEVERITIES: Final = frozenset(range(1, 25))
_GRADES: Final = ("", "2", "3", "4")
# OTLP asks for numbers here, but senders that use protobuf's JSON printer write names.
_ENUMS: Final[dict[object, Any]] = {
    **{f"SEVERITY_NUMBER_{severity_text(n)}{_GRADES[(n - 1) % 4]}": n for n in _SEVERITIES},
    **{f"STATUS_CODE_{name}": number for number, name in enumerate(("UNSET", "OK", "ERROR"))},
    "SEVERITY_NUMBER_UNSPECIFIED": 0,
}
_SIGNAL_KEY: Final = re.compile(rb'"resource(Logs|Spans|Metrics)"')
_BAD_VALUE: Final = (ValueError, TypeError, OverflowError)
_PLACE: Final = ("spanId", "traceId", "flags", "eventName")
_INVALID_ID: Final = b"?"  # of a length that no id has

# JSON takes about three times the room of the largest request that the intake accepts.
MAX_DOCUMENT: Final = 64 * MIB
# How each line of a JSON Lines export begins.
_EXPORTED_LINES: Final = (b'{"resourceLogs"', b'{"resourceSpans"')
_SLICE: Final = re.compile(rb".{1,65536}\\*.?", re.DOTALL)  # never ends inside an escape
_ESCAPED: Final = re.compile(rb'\\[\\"]')
_NOT_STRUCTURE: Final = bytes(set(range(256)) - set(b'"{}[],'))


def decode_request(body: bytes) -> Batch:
    """Counts first: parsed, a value of three bytes can take two hundred."""
    # In UTF-16, which OTLP forbids and `json` would take, the count would be wrong.
    if b"\0" in body:
        raise MalformedError("not OTLP JSON: it is not text in UTF-8")
    Batch().expect_values(_count_values(body))
    return decode(body)


def decode_exported(document: bytes) -> Batch:
    """A request may hold fields that we do not know, but a file with nothing else is foreign."""
    if len(document) > MAX_DOCUMENT:
        raise TooLargeError(f"a JSON document is larger than {MAX_DOCUMENT // MIB} MiB")
    batch = decode(document) if document.strip() else Batch()
    if not len(batch) and document.strip(b"{} \t\r\n") and not _SIGNAL_KEY.search(document):
        raise MalformedError("not OTLP JSON: it has no resourceLogs or resourceSpans")
    return batch


def decode(body: bytes) -> Batch:
    """Logs, spans or both."""
    batch = Batch()
    try:
        document = json.loads(body)
        if not isinstance(document, dict):
            raise MalformedError("not a JSON object")
        for origin, scope, records in _scopes(batch, document, "Logs", "logRecords"):
            _add_records(batch, origin, scope, records)
        for origin, _, spans in _scopes(batch, document, "Spans", "spans"):
            for span in spans:
                try:
                    batch.add_span(origin, _span(batch, span))
                except _BAD_VALUE as error:
                    batch.reject(_reason(error))
    except RecursionError:
        raise MalformedError("the JSON is nested too deeply") from None
    except _BAD_VALUE as error:
        raise MalformedError(_reason(error)) from None
    return batch


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, MalformedError) else f"not OTLP JSON: {error!s:.200}"


def _scopes(
    batch: Batch, document: _Object, signal: str, leaves: str
) -> Iterator[tuple[Origin, str, list[_Object]]]:
    for resource in _objects(document, f"resource{signal}", batch):
        origin = origin_of(_attributes(_field(resource, "resource", dict)))
        for scope in _objects(resource, f"scope{signal}", batch):
            name = _field(_field(scope, "scope", dict), "name", str)
            yield origin, name, _objects(scope, leaves, batch)


def _add_records(batch: Batch, origin: Origin, scope: str, records: list[_Object]) -> None:
    """Decodes attributes once for the lines in a row that differ only in their counter."""
    known: object = None
    rows: list[RowFields] = []
    for record in records:
        shared, row = _as_line(record)
        if row and shared == known:
            rows.append(row)
            continue
        try:
            source = batch.add_log(origin, _log(scope, record))
        except _BAD_VALUE as error:
            batch.reject(_reason(error))
            continue
        if source.run and batch.rows[source][-1] == row:
            known, rows = shared, batch.rows[source]


def _as_line(record: _Object) -> tuple[object, RowFields | None]:
    """What it may share with others, and its own row, if it has the form that we give a line."""
    try:
        *attributes, uid = record["attributes"]
        run, _, counter = uid["value"]["stringValue"].rpartition("-")
        time_ns, severity = int(record["timeUnixNano"]), record["severityNumber"]
        line = record["body"]["stringValue"]
        is_valid = type(line) is str and 0 < time_ns <= MAX_INTEGER and severity in _SEVERITIES
        if is_valid and uid["key"] == Attr.UID and counter.isascii() and counter.isdigit():
            shared = (*map(record.get, _PLACE), run, len(counter), attributes)
            return shared, (int(counter), time_ns, severity, text(line), "", "")
    except (LookupError, AttributeError, *_BAD_VALUE):
        pass
    return None, None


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
        id_number(_id(span, "parentSpanId"), 8),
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
    return span_ids(_id(record, "traceId"), _id(record, "spanId"), _number(record, "flags"))


def _id(holder: _Object, key: str) -> bytes:
    try:
        return bytes.fromhex(holder.get(key) or "")
    except (ValueError, TypeError):
        return _INVALID_ID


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
    if not {dict}.issuperset(map(type, items)):
        raise MalformedError(f"{key} must hold objects")
    return items


def _attributes(holder: _Object, key: str = "attributes", depth: int = 0) -> Attributes:
    attributes: dict[str, object] = {}
    for pair in _objects(holder, key):
        name, value = pair.get("key"), pair.get("value")
        if type(name) is str and type(value) is dict and type(value.get("stringValue")) is str:
            attributes[name] = value["stringValue"]  # as most are
        else:
            attributes[_field(pair, "key", str)] = _value(_field(pair, "value", dict), depth)
    return attributes


def _value(value: _Object, depth: int = 0) -> object:
    if depth > MAX_DEPTH:
        raise MalformedError("a value is nested too deeply")
    if value.get("stringValue") is not None:
        return _field(value, "stringValue", str)
    # JavaScript writes NaN and the infinities as null, which in protobuf's JSON means unset.
    if value.get("intValue") is not None:
        return int(value["intValue"])
    if value.get("boolValue") is not None:
        return _field(value, "boolValue", bool)
    if value.get("doubleValue") is not None:
        return float(value["doubleValue"])
    if value.get("bytesValue") is not None:
        # Either alphabet is allowed, with or without padding.
        encoded = _field(value, "bytesValue", str).replace("-", "+").replace("_", "/")
        return base64.b64decode(encoded + "==")
    if value.get("arrayValue") is not None:
        items = _objects(_field(value, "arrayValue", dict), "values")
        return [_value(item, depth + 1) for item in items]
    if value.get("kvlistValue") is not None:
        return _attributes(_field(value, "kvlistValue", dict), "values", depth + 1)
    return None


class Document(NamedTuple):
    text: bytes  # cut just past `MAX_DOCUMENT`
    line_breaks: int
    is_last: bool  # it runs into the end of the file, so more of it may still be written


def documents(file: BinaryIO) -> Iterator[Document]:
    """One a line, or indented over many. `file.tell()` is the end of the one just given."""
    while line := file.readline(MAX_DOCUMENT):
        text, line_breaks, depth = bytearray(line), line.count(b"\n"), _depth_change(line)
        while depth > 0 and (line := file.readline(MAX_DOCUMENT)):
            if line.startswith(_EXPORTED_LINES):
                # What came before was cut short, and must not swallow the rest of the file.
                file.seek(-len(line), 1)
                break
            text += line[: MAX_DOCUMENT + 1 - len(text)]
            line_breaks += line.count(b"\n")
            depth += _depth_change(line)
        is_last = not line.endswith(b"\n") and len(line) < MAX_DOCUMENT
        yield Document(bytes(text), line_breaks, is_last)


def _count_values(text: bytes) -> int:
    """Each value follows a comma or an opening bracket. An empty list or object counts twice."""
    return sum(part.count(mark) for part in _outside_strings(text) for mark in b",[{")


def _depth_change(line: bytes) -> int:
    return sum(
        part.count(b"{") + part.count(b"[") - part.count(b"}") - part.count(b"]")
        for part in _outside_strings(line)
    )


def _outside_strings(text: bytes) -> Iterator[bytes]:
    """Their brackets and commas. A slice at a time, since a list of all parts could be huge."""
    in_string = 0
    for piece in _SLICE.finditer(text):
        marks = _ESCAPED.sub(b"", piece[0]).translate(None, _NOT_STRUCTURE)
        # Two quotes in a row change nothing for what follows, and most strings come to that.
        parts = marks.replace(b'""', b"").split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
