"""Records as OTLP's generated protobuf messages.

Most receivers refuse a whole request for one value that they dislike, so no value is passed on
that OTLP cannot carry, and none raises.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Final

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2

from otel_sandbox._diagnosis.length_limits import without_long_repeats
from otel_sandbox._schema import (
    Attr,
    Attributes,
    Log,
    Span,
    SpanDetails,
    SpanIds,
    record_uid,
    severity_text,
)

# Parsers give up at 100 nested messages, and each level of a mapping is three of them.
MAX_DEPTH: Final = 16
_INT64: Final = range(-(2**63), 2**63)
# Python refuses to write an integer of more than 4300 decimal digits.
MAX_DECIMAL_BITS: Final = 2000


def valid_text(text: object) -> str:
    """Text that is valid UTF-8: a lone surrogate, or an undecodable byte, becomes an escape."""
    if type(text) is str and text.isascii():
        return text
    if isinstance(text, bytes | bytearray | memoryview):
        return bytes(text).decode(errors="backslashreplace")
    try:
        plain = text if isinstance(text, str) else str(text)
    except Exception:
        return f"<{type(text).__name__}>"
    return plain if plain.isascii() else plain.encode(errors="backslashreplace").decode()


def resource(attributes: Attributes) -> Resource:
    message = Resource()
    _fill(message.attributes, attributes)
    return message


def scope(name: str, version: str, attributes: Attributes | None = None) -> InstrumentationScope:
    message = InstrumentationScope(name=valid_text(name), version=valid_text(version))
    _fill(message.attributes, attributes or {})
    return message


def span_scope(record: Span) -> InstrumentationScope:
    return scope(record.scope, record.scope_version, record.details.get("scope_attributes"))


def schema_urls(record: Span) -> tuple[str, str]:
    """Of its resource and of its scope, or empty."""
    details = record.details
    urls = details.get("resource_schema_url", ""), details.get("scope_schema_url", "")
    return valid_text(urls[0]), valid_text(urls[1])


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
    _set(message.body, log.body, MAX_DEPTH)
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
    for event, count in zip(message.events, details.get("event_dropped", ()), strict=False):
        event.dropped_attributes_count = count
    for link, more in zip(message.links, details.get("links", ()), strict=False):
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
    pairs: Any, attributes: Mapping[Any, Any], depth: int = MAX_DEPTH, keep_bytes: bool = True
) -> None:
    add = pairs.add
    for key, value in attributes.items():
        pair = add()
        pair.key = valid_text(key)
        # Nearly every value is one of these two, and the general way takes twice as long.
        if type(value) is str and value.isascii():
            pair.value.string_value = value
        elif type(value) is int and value in _INT64:
            pair.value.int_value = value
        else:
            _set(pair.value, value, depth, keep_bytes)


def _set(target: AnyValue, value: object, depth: int, keep_bytes: bool = True) -> None:
    if isinstance(value, str):
        target.string_value = valid_text(value)
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int):
        _set_integer(target, int(value))
    elif isinstance(value, float):
        target.double_value = value
    elif value is None:
        target.SetInParent()
    elif isinstance(value, bytes | bytearray | memoryview) and keep_bytes:
        target.bytes_value = bytes(value)
    elif isinstance(value, Mapping) and depth:
        target.kvlist_value.SetInParent()
        _fill(target.kvlist_value.values, value, depth - 1, keep_bytes)
    elif isinstance(value, list | tuple | set | frozenset) and depth:
        _set_array(target, value, depth - 1, keep_bytes)
    else:
        target.string_value = valid_text(value)


def _set_integer(target: AnyValue, number: int) -> None:
    if number in _INT64:
        target.int_value = number
    else:
        target.string_value = (str if number.bit_length() <= MAX_DECIMAL_BITS else hex)(number)


def _set_array(target: AnyValue, items: Iterable[object], depth: int, keep_bytes: bool) -> None:
    target.array_value.SetInParent()
    for item in items:
        _set(target.array_value.values.add(), item, depth, keep_bytes)
