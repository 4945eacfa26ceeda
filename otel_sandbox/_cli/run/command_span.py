"""The span of the command under `run`. It is built by hand: the SDK takes 100 ms to import."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from otel_sandbox._console import warn
from otel_sandbox._decode import printable
from otel_sandbox._diagnosis.spans import process_attributes
from otel_sandbox._schema import (
    EXECUTE_TOOL,
    KIND_CLIENT,
    KIND_INTERNAL,
    SAMPLED,
    Attr,
    Span,
    SpanIds,
    rollout_attributes,
)
from otel_sandbox._sdk_limits import mistyped_limits_hidden
from otel_sandbox._settings import Settings
from otel_sandbox._version import __version__


def command_span(
    name: str, argv: Sequence[str], tool: str, settings: Settings, environ: Mapping[str, str]
) -> Span:
    parent = _parse_traceparent(environ.get("TRACEPARENT", ""))
    arguments = []
    if settings.command_args:
        from otel_sandbox._text.redact import redactor_for

        arguments = [*map(printable, redactor_for(settings, environ).arguments(argv))]
    attributes = process_attributes(name, arguments) | rollout_attributes(settings.rollout)
    if tool:
        attributes |= {Attr.OPERATION: EXECUTE_TOOL, Attr.TOOL_NAME: tool}
    trace_id, parent_id, flags = parent or (_new_id(16), 0, 1)
    span = Span(
        resource={},
        ids=SpanIds(trace_id, _new_id(8), flags),
        parent_id=parent_id,
        name=f"{EXECUTE_TOOL} {tool}" if tool else name,
        kind=KIND_INTERNAL if tool else KIND_CLIENT,
        start_ns=0,
        attributes=attributes,
        scope_version=__version__,
        trace_state=environ.get("TRACESTATE", "").strip() if parent else "",
        details={"parent_is_remote": parent is not None},
    )
    try:
        return _sampled(span) if environ.get("OTEL_TRACES_SAMPLER") else span
    except Exception as error:
        warn(f"OTEL_TRACES_SAMPLER is not applied to the command's span: the SDK says {error!r}")
        return span


@mistyped_limits_hidden()
def _sampled(span: Span) -> Span:
    """Asks the SDK's sampler. The command's own spans follow this one, so it decides for all."""
    from opentelemetry import trace
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.sampling import Decision

    trace_id, _, flags = span.ids
    parent = trace.SpanContext(trace_id, span.parent_id, True, trace.TraceFlags(flags))
    context = trace.set_span_in_context(trace.NonRecordingSpan(parent))
    sampler = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False).sampler
    decision = sampler.should_sample(context, trace_id, span.name).decision
    flags = flags | SAMPLED if decision is Decision.RECORD_AND_SAMPLE else flags & ~SAMPLED
    return span._replace(ids=span.ids._replace(flags=flags))


def traceparent(ids: SpanIds) -> str:
    return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.flags:02x}"


def _parse_traceparent(text: str) -> SpanIds | None:
    match = re.match(r"\s*(?!ff)[\da-f]{2}-([\da-f]{32})-([\da-f]{16})-([\da-f]{2})\b", text)
    ids = SpanIds._make(int(field, 16) for field in match.groups()) if match else None
    return ids if ids and ids.trace_id and ids.span_id else None


def _new_id(size: int) -> int:
    return int.from_bytes(os.urandom(size), "big") or 1
