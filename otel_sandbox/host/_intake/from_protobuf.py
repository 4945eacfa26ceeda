"""Decodes OTLP's binary form."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, Final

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
    Batch,
    MalformedError,
    Origin,
    Row,
    RowFields,
    id_number,
    origin_of,
    text,
)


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
    batch = Batch()
    try:
        resources = _LogsData.FromString(body).resource_logs
        batch.expect(len(resources))
        for resource in resources:
            origin = origin_of(_attributes(batch, resource.resource.attributes))
            batch.expect(len(resource.scope_logs))
            for scope in resource.scope_logs:
                batch.expect(len(scope.log_records))
                _add_records(batch, origin, scope.scope.name, scope.log_records)
    except DecodeError:
        raise MalformedError("not an OTLP logs request, or nested too deeply") from None
    return batch


def _add_records(batch: Batch, origin: Origin, scope: str, records: Iterable[Any]) -> None:
    """Decodes attributes once for all the lines whose attributes differ only in their counter."""
    known: dict[tuple[object, ...], list[RowFields]] = {}
    uid_index = 0
    for record in records:
        raw = record.attributes[:]
        place = (record.span_id, record.trace_id, record.flags, record.event_name)
        if uid_index < len(raw):
            uid = raw[uid_index]
            raw[uid_index], counter = uid[:-COUNTER_DIGITS], uid[-COUNTER_DIGITS:]
            rows = known.get((*place, *raw))
            time_ns = record.time_unix_nano
            if rows is not None and counter.isdigit() and 0 < time_ns <= MAX_INTEGER:
                line = record.body.string_value
                if not line or "\0" in line:
                    line = text(_value(batch, record.body))
                rows.append((int(counter), time_ns, record.severity_number, line, "", ""))
                continue
            raw[uid_index] = uid
        batch.expect_values(len(raw))
        pairs = [common_pb2.KeyValue.FromString(attribute) for attribute in raw]
        log = Log(
            {},
            _ids(record),
            scope,
            record.time_unix_nano or record.observed_time_unix_nano,
            record.severity_number,
            text(_value(batch, record.body)),
            {pair.key: _value(batch, pair.value) for pair in pairs},
            record.event_name,
        )
        source = batch.add_log(origin, log)
        rows = batch.rows[source]
        added = Row(*rows[-1])
        if source.run and not added.attributes:
            uid_index = [pair.key for pair in pairs].index(Attr.UID)
            if raw[uid_index].endswith(b"%0*d" % (COUNTER_DIGITS, added.position)):
                raw[uid_index] = raw[uid_index][:-COUNTER_DIGITS]
                known[(*place, *raw)] = rows


def decode_spans(body: bytes) -> Batch:
    try:
        resources = trace_pb2.TracesData.FromString(body).resource_spans
    except DecodeError:
        raise MalformedError("not an OTLP traces request, or nested too deeply") from None
    batch = Batch()
    batch.expect(len(resources))
    for resource in resources:
        origin = origin_of(_attributes(batch, resource.resource.attributes))
        batch.expect(len(resource.scope_spans))
        for scope in resource.scope_spans:
            batch.expect(len(scope.spans))
            for span in scope.spans:
                batch.expect(len(span.events))
                batch.add_span(origin, _span(batch, span))
    return batch


def _span(batch: Batch, span: trace_pb2.Span) -> Span:
    return Span(
        {},
        _ids(span),
        id_number(span.parent_span_id, 8),
        span.name,
        span.kind,
        span.start_time_unix_nano,
        _attributes(batch, span.attributes),
        span.end_time_unix_nano or span.start_time_unix_nano or 1,
        span.status.code,
        span.status.message,
        tuple(
            SpanEvent(e.name, e.time_unix_nano, _attributes(batch, e.attributes))
            for e in span.events
        ),
    )


def _ids(record: Any) -> SpanIds:
    return SpanIds(id_number(record.trace_id, 16), id_number(record.span_id, 8), record.flags & 255)


def _attributes(batch: Batch, pairs: Collection[Any], depth: int = 0) -> Attributes:
    batch.expect_values(len(pairs))
    return {pair.key: _value(batch, pair.value, depth) for pair in pairs}


def _value(batch: Batch, value: Any, depth: int = 0) -> object:
    if depth > MAX_DEPTH:
        raise MalformedError("a value is nested too deeply")
    kind = value.WhichOneof("value")
    if kind == "array_value":
        batch.expect_values(len(value.array_value.values))
        return [_value(batch, item, depth + 1) for item in value.array_value.values]
    if kind == "kvlist_value":
        return _attributes(batch, value.kvlist_value.values, depth + 1)
    return getattr(value, kind) if kind else None
