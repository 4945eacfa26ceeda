"""An SDK span as the plain values that the relay is sent."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final

from otel_sandbox._decode import clipped
from otel_sandbox._protocol import Ids, PackedSpan, encode
from otel_sandbox._schema import SCOPE, Attributes, SpanDetails
from otel_sandbox._worker.sdk import private

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.trace import SpanContext


_SHORTEST_CUT: Final = 64


def pack_span(
    span: ReadableSpan, exported_by_application: bool, resource: Attributes | None = None
) -> PackedSpan:
    """In the order of the fields of `Span`. Without `resource`, the relay takes the worker's."""
    ids, parent, name, kind, start, end, status, description, attributes, scope, url = (
        private.span_fields(span)
    )
    details: SpanDetails = {"parent_is_remote": parent is not None and bool(parent.is_remote)}
    if url:
        details["resource_schema_url"] = url
    scope_name, version = (scope.name, scope.version or "") if scope else ("", "")
    if scope and scope.schema_url:
        details["scope_schema_url"] = scope.schema_url
    if scope and scope_name != SCOPE and scope.attributes:
        details["scope_attributes"] = _copy(scope.attributes)
    has_extras = end and private.may_have_extras(span)
    return (
        resource,
        _ids(ids),
        parent.span_id if parent else 0,
        name,
        kind,
        start or 0,
        _copy(attributes),
        end or 0,
        status,
        description or "",
        *(packed_extras(span, details) if has_extras else ((), ())),
        scope_name,
        version,
        trace_state_of(ids),
        exported_by_application,
        details,
    )


def packed_extras(span: Any, details: SpanDetails) -> tuple[object, object]:
    """Its events and its links. What does not fit those goes into `details`."""
    events, links = span.events, span.links
    if any(dropped := (span.dropped_attributes, span.dropped_events, span.dropped_links)):
        details["dropped"] = dropped
    if events and any(counts := [event.dropped_attributes for event in events]):
        details["event_dropped"] = counts
    if links:
        details["links"] = [
            (link.dropped_attributes, link.context.is_remote, trace_state_of(link.context))
            for link in links
        ]
    return (
        tuple((event.name, event.timestamp, _copy(event.attributes)) for event in events),
        tuple((_ids(link.context), _copy(link.attributes)) for link in links),
    )


def fitted(packed: PackedSpan, size: int) -> bytes:
    """Cuts the longest values until the span encodes to `size` bytes, or nothing is left to cut."""
    longest = size
    while len(encoded := encode(packed)) > size and longest > _SHORTEST_CUT:
        longest //= 2
        packed = _cut(packed, longest)
    return encoded


def _cut(value: Any, longest: int) -> Any:
    if isinstance(value, str):
        return clipped(value, longest)
    if isinstance(value, bytes):
        return value[:longest]
    if isinstance(value, dict):
        return {key: _cut(item, longest) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(_cut(item, longest) for item in value[:longest])
    return value


def _ids(ids: SpanContext) -> Ids:
    return ids.trace_id, ids.span_id, int(ids.trace_flags)


def trace_state_of(ids: SpanContext) -> str:
    return state.to_header() if (state := ids.trace_state) else ""


def _copy(attributes: Any) -> dict[str, Any]:
    # The SDK's mapping copies itself several times faster than `dict` can walk it.
    copy = getattr(attributes, "copy", None)
    return dict(copy() if copy else attributes or {})
