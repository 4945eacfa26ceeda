"""Decodes OTLP's binary form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any, Final, Literal

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from otel_sandbox._schema import COUNTER_DIGITS, Attr, Attributes, Log, Span, SpanEvent, SpanIds
from otel_sandbox.host._store.batch import (
    MAX_DEPTH,
    MAX_INTEGER,
    MAX_RECORDS,
    MAX_VALUES,
    Batch,
    MalformedError,
    Origin,
    Row,
    RowFields,
    id_number,
    origin_of,
    span_ids,
    text,
)

_KnownLines = dict[tuple[object, ...], list[RowFields]]

_Counted = Literal["record", "value", None]
_VALUES: Final = ("KeyValue", "AnyValue")
_VARINT: Final = 0
_LENGTH_DELIMITED: Final = 2
_FIXED_SIZES: Final = {1: 8, 5: 4}  # by wire type
_UNKNOWN_FIELD: Final[tuple[_Counted, Any]] = ("value", None)
_PARSER_DEPTH: Final = 100
_LONGEST_VARINT_BITS: Final = 70


def _logs_with_raw_attributes() -> Any:
    """The official `LogsData`, except that each attribute of a record stays as its bytes."""
    pool = descriptor_pool.DescriptorPool()
    for module in (common_pb2, resource_pb2, logs_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            for field in message.field:
                if (message.name, field.name) == ("LogRecord", "attributes"):
                    field.type = field.TYPE_BYTES
                    field.ClearField("type_name")
        pool.AddSerializedFile(file.SerializeToString())
    name = logs_pb2.LogsData.DESCRIPTOR.full_name
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


_LogsData: Final = _logs_with_raw_attributes()


def decode_logs(body: bytes) -> Batch:
    _check_limits(body, logs_pb2.LogsData.DESCRIPTOR)
    batch = Batch()
    try:
        resources = _LogsData.FromString(body).resource_logs
        for resource in resources:
            origin = origin_of(_attributes(resource.resource.attributes))
            known: defaultdict[str, _KnownLines] = defaultdict(dict)
            for scope in resource.scope_logs:
                name = scope.scope.name
                _add_records(batch, origin, name, scope.log_records, known[name])
    except DecodeError:
        raise MalformedError("not an OTLP logs request, or nested too deeply") from None
    return batch


def _add_records(
    batch: Batch, origin: Origin, scope: str, records: Iterable[Any], known: _KnownLines
) -> None:
    """Decodes attributes once for all the lines whose attributes differ only in their counter."""
    uid_index = -1  # where our own encoder puts it
    for record in records:
        raw = record.attributes[:]
        place = (record.span_id, record.trace_id, record.flags, record.event_name)
        if raw and uid_index < len(raw):
            uid = raw[uid_index]
            raw[uid_index], counter = uid[:-COUNTER_DIGITS], uid[-COUNTER_DIGITS:]
            rows = known.get((*place, *raw))
            time_ns = record.time_unix_nano
            if rows is not None and counter.isdigit() and 0 < time_ns <= MAX_INTEGER:
                line = record.body.string_value
                if line or record.body.HasField("string_value"):
                    line = text(line) if "\0" in line else line
                    rows.append((int(counter), time_ns, record.severity_number, line, "", ""))
                    continue
            raw[uid_index] = uid
        try:
            pairs = [common_pb2.KeyValue.FromString(attribute) for attribute in raw]
            log = _log(scope, record, pairs)
        except (MalformedError, DecodeError) as error:
            batch.reject(str(error))
            continue
        source = batch.add_log(origin, log)
        rows = batch.rows[source]
        added = Row(*rows[-1])
        if source.run and not added.attributes:
            uid_index = [pair.key for pair in pairs].index(Attr.UID)
            if raw[uid_index].endswith(b"%0*d" % (COUNTER_DIGITS, added.position)):
                raw[uid_index] = raw[uid_index][:-COUNTER_DIGITS]
                known[(*place, *raw)] = rows


def _log(scope: str, record: Any, attributes: Iterable[Any]) -> Log:
    return Log(
        {},
        _ids(record),
        scope,
        record.time_unix_nano or record.observed_time_unix_nano,
        record.severity_number,
        text(_value(record.body)),
        _attributes(attributes),
        record.event_name,
    )


def decode_spans(body: bytes) -> Batch:
    _check_limits(body, trace_pb2.TracesData.DESCRIPTOR)
    try:
        resources = trace_pb2.TracesData.FromString(body).resource_spans
    except DecodeError:
        raise MalformedError("not an OTLP traces request, or nested too deeply") from None
    batch = Batch()
    for resource in resources:
        origin = origin_of(_attributes(resource.resource.attributes))
        for scope in resource.scope_spans:
            for span in scope.spans:
                try:
                    batch.add_span(origin, _span(span))
                except MalformedError as error:
                    batch.reject(str(error))
    return batch


def _span(span: trace_pb2.Span) -> Span:
    return Span(
        {},
        _ids(span),
        id_number(span.parent_span_id, 8),
        span.name,
        span.kind,
        span.start_time_unix_nano,
        _attributes(span.attributes),
        span.end_time_unix_nano or span.start_time_unix_nano or 1,
        span.status.code,
        span.status.message,
        tuple(SpanEvent(e.name, e.time_unix_nano, _attributes(e.attributes)) for e in span.events),
    )


def _ids(record: Any) -> SpanIds:
    return span_ids(record.trace_id, record.span_id, record.flags)


def _attributes(pairs: Iterable[Any], depth: int = 0) -> Attributes:
    return {pair.key: _value(pair.value, depth) for pair in pairs}


def _value(value: Any, depth: int = 0) -> object:
    if depth > MAX_DEPTH:
        raise MalformedError("a value is nested too deeply")
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item, depth + 1) for item in value.array_value.values]
    if kind == "kvlist_value":
        return _attributes(value.kvlist_value.values, depth + 1)
    return getattr(value, kind) if kind else None


def _check_limits(body: bytes, descriptor: Any) -> None:
    """Raises `TooLargeError`, or `MalformedError`.

    The parser builds a whole request at once, and an empty record of two bytes takes over a hundred
    in memory. Counting afterwards would be too late.
    """
    # Whatever is counted takes two bytes or more, so usual requests need no look.
    if len(body) > 2 * min(MAX_RECORDS, MAX_VALUES):
        try:
            _count(Batch(), body, 0, len(body), descriptor, 0)
        except (IndexError, KeyError):
            raise MalformedError("not an OTLP request") from None


def _count(totals: Batch, body: bytes, at: int, end: int, descriptor: Any, depth: int) -> None:
    if depth > _PARSER_DEPTH:
        raise MalformedError("a value is nested too deeply")
    fields = _fields(descriptor)
    while at < end:
        tag, at = _varint(body, at)
        counted, message = fields.get(tag >> 3, _UNKNOWN_FIELD)
        if counted == "value":
            totals.expect_values(1)
        elif counted:
            totals.expect(1)
        if tag & 7 == _LENGTH_DELIMITED:
            size, at = _varint(body, at)
            if message and size:
                _count(totals, body, at, min(at + size, end), message, depth + 1)
            at += size
        elif tag & 7 == _VARINT:
            at = _varint(body, at)[1]
        else:
            at += _FIXED_SIZES[tag & 7]


@cache
def _fields(descriptor: Any) -> dict[int, tuple[_Counted, Any]]:
    """By number: what the field counts as, and its message type if it has one."""
    return {field.number: (_counted(field), field.message_type) for field in descriptor.fields}


def _counted(field: Any) -> _Counted:
    """Those fields count that take new memory each time that they occur."""
    message = field.message_type
    # Protobuf 7 has only `is_repeated`, and protobuf 5 only `label`.
    if field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED:
        return "record" if message and message.name not in _VALUES else "value"
    return "value" if message and field.containing_oneof else None


def _varint(body: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    if body[at] < 0x80:
        return body[at], at + 1
    number = 0
    for shift in range(0, _LONGEST_VARINT_BITS, 7):
        number |= (body[at] & 0x7F) << shift
        at += 1
        if body[at - 1] < 0x80:
            return number, at
    raise MalformedError("not an OTLP request")
