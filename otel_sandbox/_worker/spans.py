"""An SDK span as the plain values that the relay is sent."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from otel_sandbox._protocol import Ids, PackedSpan
from otel_sandbox._schema import Attributes

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.trace import SpanContext


def pack_span(
    span: ReadableSpan, exported_by_application: bool, resource: Attributes | None = None
) -> PackedSpan:
    """In the order of the fields of `Span`. Without `resource`, the relay takes the worker's."""
    ids, parent, scope, status = span.context, span.parent, span.instrumentation_scope, span.status
    assert ids is not None
    ended = span.end_time or 0
    events, links = (span.events, span.links) if ended else ((), ())
    return (
        resource,
        _ids(ids),
        parent.span_id if parent else 0,
        span.name,
        span.kind.value,
        span.start_time or 0,
        _copy(span.attributes),
        ended,
        status.status_code.value,
        status.description or "",
        events and tuple((e.name, e.timestamp, _copy(e.attributes)) for e in events),
        links and tuple((_ids(link.context), _copy(link.attributes)) for link in links),
        scope.name if scope else "",
        (scope.version or "") if scope else "",
        ids.trace_state.to_header() if ids.trace_state else "",
        exported_by_application,
    )


def _ids(ids: SpanContext) -> Ids:
    return ids.trace_id, ids.span_id, int(ids.trace_flags)


def _copy(attributes: Any) -> dict[str, Any]:
    # The SDK's mapping copies itself several times faster than `dict` can walk it.
    copy = getattr(attributes, "copy", None)
    return dict(copy() if copy else attributes or {})
