"""An SDK span as the plain values that the relay is sent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Final

from otel_sandbox._protocol import Ids, PackedSpan, encode
from otel_sandbox._schema import SCOPE, Attributes, SpanDetails
from otel_sandbox._worker.sdk import private

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import Event, ReadableSpan
    from opentelemetry.trace import Link, SpanContext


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
    events: Sequence[Event] = ()
    links: Sequence[Link] = ()
    if end and private.may_have_extras(span):
        events, links = span.events, span.links
        _add_details(details, span, events, links)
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
        events and tuple((e.name, e.timestamp, _copy(e.attributes)) for e in events),
        links and tuple((_ids(link.context), _copy(link.attributes)) for link in links),
        scope_name,
        version,
        _trace_state(ids),
        exported_by_application,
        details,
    )


def _add_details(
    details: SpanDetails, span: ReadableSpan, events: Sequence[Event], links: Sequence[Link]
) -> None:
    if any(dropped := (span.dropped_attributes, span.dropped_events, span.dropped_links)):
        details["dropped"] = dropped
    if events and any(counts := [event.dropped_attributes for event in events]):
        details["event_dropped"] = counts
    if links:
        details["links"] = [
            (link.dropped_attributes, link.context.is_remote, _trace_state(link.context))
            for link in links
        ]


def fitted(packed: PackedSpan, size: int) -> PackedSpan:
    """Cuts the longest values until the span encodes to `size` bytes, or nothing is left to cut."""
    longest = size
    while len(encode(packed)) > size and longest > _SHORTEST_CUT:
        longest //= 2
        packed = _cut(packed, longest)
    return packed


def _cut(value: Any, longest: int) -> Any:
    if isinstance(value, str):
        return value if len(value) <= longest else value[: longest - 3] + "..."
    if isinstance(value, bytes):
        return value[:longest]
    if isinstance(value, dict):
        return {key: _cut(item, longest) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(_cut(item, longest) for item in value[:longest])
    return value


def _ids(ids: SpanContext) -> Ids:
    return ids.trace_id, ids.span_id, int(ids.trace_flags)


def _trace_state(ids: SpanContext) -> str:
    return state.to_header() if (state := ids.trace_state) else ""


def _copy(attributes: Any) -> dict[str, Any]:
    # The SDK's mapping copies itself several times faster than `dict` can walk it.
    copy = getattr(attributes, "copy", None)
    return dict(copy() if copy else attributes or {})
