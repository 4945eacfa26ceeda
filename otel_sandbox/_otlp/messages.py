"""Records as OTLP's generated protobuf messages, and the little of the wire format that joins them.

Most receivers refuse a whole request for one value that they dislike, so no value is passed on
that OTLP cannot carry, and none raises.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final

from google.protobuf.message import Message
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2

from otel_sandbox._diagnosis.length_limits import without_long_repeats
from otel_sandbox._schema import (
    STREAM_SCOPE,
    Attr,
    Attributes,
    Lines,
    Log,
    Record,
    Span,
    SpanDetails,
    SpanIds,
    record_uid,
    severity_text,
)

# Parsers give up at 100 nested messages, and each level of a mapping is three of them.
_MAX_DEPTH: Final = 16
_INT64: Final = range(-(2**63), 2**63)
# A run has one resource for each worker, and few workers write at the same moment.
_REMEMBERED_RESOURCES: Final = 64


def valid_text(value: object) -> str:
    """A lone surrogate, or an undecodable byte, becomes an escape."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    text = str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def resource(attributes: Attributes) -> Resource:
    message = Resource()
    _fill(message.attributes, attributes)
    return message


def _scope(name: str, version: str, attributes: Attributes) -> InstrumentationScope:
    message = InstrumentationScope(name=valid_text(name), version=valid_text(version))
    _fill(message.attributes, attributes)
    return message


class Headings:
    """Writes the resource and the scope of records, each with its schema's URL if it has one.

    Neighbours share them, so they are remembered.
    """

    def __init__(
        self, write: Callable[[Message], bytes], write_url: Callable[[str], bytes]
    ) -> None:
        self._write = write
        self._write_url = write_url
        self._resources: dict[int, tuple[Attributes, bytes]] = {}
        self._scope = lru_cache(256)(lambda name, version: write(_scope(name, version, {})))

    def of(self, record: Record) -> tuple[bytes, bytes]:
        resource = self._resource(record.resource)
        if isinstance(record, Lines):
            return resource, self._scope(STREAM_SCOPE[record.stream], "")
        if isinstance(record, Log):
            return resource, self._scope(record.scope, "")
        details = record.details
        if attributes := details.get("scope_attributes"):
            own = self._write(_scope(record.scope, record.scope_version, attributes))
        else:
            own = self._scope(record.scope, record.scope_version)
        if url := details.get("resource_schema_url"):
            resource += self._write_url(valid_text(url))
        if url := details.get("scope_schema_url"):
            own += self._write_url(valid_text(url))
        return resource, own

    def _resource(self, attributes: Attributes) -> bytes:
        # The entry keeps the mapping alive, so its id cannot pass to another.
        if (known := self._resources.get(id(attributes))) is None:
            if len(self._resources) >= _REMEMBERED_RESOURCES:
                self._resources.clear()
            known = (attributes, self._write(resource(attributes)))
            self._resources[id(attributes)] = known
        return known[1]


def bare_log_record(ids: SpanIds, attributes: Attributes) -> LogRecord:
    message = LogRecord()
    message.flags = ids.flags & 0xFF
    if ids.trace_id:
        message.trace_id = _id(ids.trace_id, 16)
    if ids.span_id:
        message.span_id = _id(ids.span_id, 8)
    _fill(message.attributes, attributes)
    return message


def log_record(log: Log, run_id: str) -> LogRecord:
    uid = record_uid(run_id, log.sequence)
    attributes = without_long_repeats(log.body, log.attributes)
    message = bare_log_record(log.ids, {**attributes, Attr.UID: uid})
    message.time_unix_nano = message.observed_time_unix_nano = _time(log.time_ns)
    message.severity_number = min(max(log.severity, 1), 24)  # type: ignore[assignment]
    message.severity_text = severity_text(log.severity)
    message.event_name = valid_text(log.event_name)
    _set(message.body, log.body, _MAX_DEPTH)
    return message


def span(record: Span) -> trace_pb2.Span:
    message = trace_pb2.Span()  # Assignment is faster than the constructor's keywords.
    message.trace_id = _id(record.ids.trace_id, 16)
    message.span_id = _id(record.ids.span_id, 8)
    if record.parent_id:
        message.parent_span_id = _id(record.parent_id, 8)
    if record.trace_state:
        message.trace_state = valid_text(record.trace_state)
    message.flags = record.ids.flags & 0xFF
    message.name = valid_text(record.name)
    message.start_time_unix_nano = _time(record.start_ns)
    message.end_time_unix_nano = _time(record.end_ns)
    # OTLP keeps 0 for "unspecified", which the Python API lacks.
    message.kind = record.kind + 1  # type: ignore[assignment]
    message.status.code = record.status  # type: ignore[assignment]
    if record.status_message:
        message.status.message = valid_text(record.status_message)
    _fill(message.attributes, record.attributes)
    for name, time_ns, attributes in record.events:
        event = message.events.add(name=valid_text(name), time_unix_nano=_time(time_ns))
        # Phoenix acknowledges a span that has bytes in an event, and then loses it.
        _fill(event.attributes, attributes, keep_bytes=False)
    for ids, attributes in record.links:
        link = message.links.add(
            trace_id=_id(ids.trace_id, 16), span_id=_id(ids.span_id, 8), flags=ids.flags & 0xFF
        )
        _fill(link.attributes, attributes)
    if record.details:
        _add_details(message, record.details)
    return message


def _add_details(message: trace_pb2.Span, details: SpanDetails) -> None:
    if "parent_is_remote" in details:
        message.flags |= _remote_flags(details["parent_is_remote"])
    if dropped := details.get("dropped"):
        message.dropped_attributes_count = dropped[0]
        message.dropped_events_count = dropped[1]
        message.dropped_links_count = dropped[2]
    # The relay may have added events after the SDK's.
    for count, event in zip(details.get("event_dropped", ()), message.events, strict=False):
        event.dropped_attributes_count = count
    for more, link in zip(details.get("links", ()), message.links, strict=False):
        link.dropped_attributes_count, is_remote, link.trace_state = more
        link.flags |= _remote_flags(is_remote)


def _remote_flags(is_remote: bool) -> int:
    known = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
    return known | (trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK if is_remote else 0)


def _id(number: int, size: int) -> bytes:
    try:
        return number.to_bytes(size, "big")
    except OverflowError:
        return (number % (1 << 8 * size)).to_bytes(size, "big")


def _time(nanoseconds: float) -> int:
    if 0 <= nanoseconds < 2**63:
        return int(nanoseconds)
    return 0 if nanoseconds < 0 else _INT64[-1]


def _fill(
    pairs: Any, attributes: Attributes, depth: int = _MAX_DEPTH, keep_bytes: bool = True
) -> None:
    add = pairs.add
    for key, value in attributes.items():
        pair = add()
        pair.key = key if key.isascii() else valid_text(key)
        # Nearly every value is one of these two, and the general way takes twice as long.
        if type(value) is str and value.isascii():
            pair.value.string_value = value
        elif type(value) is int and value in _INT64:
            pair.value.int_value = value
        else:
            _set(pair.value, value, depth, keep_bytes)


def _set(target: AnyValue, value: object, depth: int, keep_bytes: bool = True) -> None:
    """The value has been through the journal, which leaves only these types."""
    if isinstance(value, bool):
        target.bool_value = value
    elif type(value) is int and value in _INT64:
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif value is None:
        target.SetInParent()
    elif isinstance(value, bytes) and keep_bytes:
        target.bytes_value = value
    elif isinstance(value, dict) and depth:
        target.kvlist_value.SetInParent()
        _fill(target.kvlist_value.values, value, depth - 1, keep_bytes)
    elif isinstance(value, list | tuple) and depth:
        target.array_value.SetInParent()
        for item in value:
            _set(target.array_value.values.add(), item, depth - 1, keep_bytes)
    else:
        target.string_value = valid_text(value)


@lru_cache(maxsize=1024)
def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def header(field: int, size: int) -> bytes:
    """What stands before a string or a message of `size` bytes."""
    return varint(field << 3 | 2) + varint(size)


def nested(field: int, content: bytes) -> bytes:
    """A field that holds a message which is encoded already."""
    return header(field, len(content)) + content
