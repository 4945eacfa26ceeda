"""Our spans where the program has no tracer provider, and only the relay will read them.

An SDK span costs more than all the rest of a call, and the SDK takes 100 ms to import. These behave
as its spans do under its default sampler and limits.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Final, NamedTuple

from opentelemetry import trace
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.context import Context
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode, TraceFlags

from otel_sandbox import _clock
from otel_sandbox._protocol import PackedSpan
from otel_sandbox._schema import SAMPLED, SCOPE, Attr, Event, SpanDetails
from otel_sandbox._version import __version__
from otel_sandbox._worker.sdk.span_packing import packed_extras, trace_state_of

_LIMIT: Final = 128  # of attributes, of events and of links
_SCALARS: Final = frozenset((str, bool, int, float))
_SAMPLED: Final = TraceFlags(SAMPLED)


class PlainTracer:
    def __init__(
        self, on_start: Callable[[PlainSpan], None], on_end: Callable[[PlainSpan], None]
    ) -> None:
        self._on_start, self._on_end = on_start, on_end

    def start_span(
        self,
        name: str,
        context: Context | None = None,
        kind: SpanKind = SpanKind.INTERNAL,
        *,
        attributes: Mapping[str, Any],
        links: Sequence[Link] | None = None,
        start_time: int,
    ) -> trace.Span:
        above = trace.get_current_span(context).get_span_context()
        if not above.is_valid:
            trace_id, span_id = divmod(new_id(24), 1 << 64)
            ids, parent = SpanContext(trace_id, span_id, False, _SAMPLED), None
        else:
            flags, parent = above.trace_flags, above
            ids = SpanContext(above.trace_id, new_id(8), False, flags, above.trace_state)
            if not flags & SAMPLED:
                return trace.NonRecordingSpan(ids)
        span = PlainSpan(name, ids, parent, kind, start_time, self._on_end)
        span.set_attributes(attributes)
        span.links = links or ()
        self._on_start(span)
        return span


def new_id(size: int) -> int:
    """The SDK's generator draws on `random`, and so would disturb a seeded rollout."""
    return int.from_bytes(os.urandom(size), "big") or 1


class _Event(NamedTuple):
    name: str
    timestamp: int
    attributes: Mapping[str, Any]
    dropped_attributes: int


class PlainSpan(trace.Span):
    """Its fields have the names of the SDK's, so the code that reads spans knows no difference."""

    status = Status()
    end_time: int | None = None
    events: Sequence[_Event] = ()
    links: Sequence[Link] = ()
    dropped_attributes = dropped_events = dropped_links = 0
    resource = instrumentation_scope = None

    def __init__(
        self,
        name: str,
        context: SpanContext,
        parent: SpanContext | None,
        kind: SpanKind,
        start_time: int,
        on_end: Callable[[PlainSpan], None],
    ) -> None:
        self.name, self.context, self.parent, self.kind = name, context, parent, kind
        self.start_time, self._on_end = start_time, on_end
        self.attributes: dict[str, Any] = {}

    def get_span_context(self) -> SpanContext:
        return self.context

    def is_recording(self) -> bool:
        return self.end_time is None

    def set_attribute(self, key: str, value: Any) -> None:
        self._set({key: value})

    def _set(self, attributes: Mapping[str, Any]) -> None:
        if self.end_time is not None:
            return
        known = self.attributes
        for key, value in attributes.items():
            if len(known) >= _LIMIT and key not in known:
                self.dropped_attributes += 1
            elif type(value) in _SCALARS and type(key) is str and key:
                known[key] = value
            else:  # The API knows what else is valid, and warns of what is not.
                known.update(BoundedAttributes(None, {key: value}))

    set_attributes = _set

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        if self.end_time is None:
            valid = BoundedAttributes(_LIMIT, attributes)
            event = _Event(name, timestamp or _clock.time_ns(), valid, valid.dropped)
            self.dropped_events += len(self.events) == _LIMIT
            self.events = (*self.events[1 - _LIMIT :], event)

    def add_link(self, context: SpanContext, attributes: Any = None) -> None:
        if self.end_time is None and (context.is_valid or attributes or context.trace_state):
            self.dropped_links += len(self.links) == _LIMIT
            link = Link(context, BoundedAttributes(_LIMIT, attributes))
            self.links = (*self.links[1 - _LIMIT :], link)

    def record_exception(
        self,
        exception: BaseException,
        attributes: Any = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        kind = type(exception)
        raised = {
            Attr.EXCEPTION_TYPE: f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."),
            Attr.EXCEPTION_MESSAGE: str(exception),
            Attr.EXCEPTION_STACKTRACE: "".join(traceback.format_exception(exception)),
            "exception.escaped": str(escaped),
        }
        self.add_event(Event.EXCEPTION, {**raised, **(attributes or {})}, timestamp)

    def update_name(self, name: str) -> None:
        if self.end_time is None:
            self.name = name

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        """OK is final, and so is the first description of an error."""
        status = Status(status, description) if isinstance(status, StatusCode) else status
        if not isinstance(status, Status) or status.is_unset:  # The SDK ignores a word like "ok".
            return
        if self.end_time is not None or self.status.status_code is StatusCode.OK:
            return
        if status.is_ok or not self.status.description:
            self.status = status

    def end(self, end_time: int | None = None) -> None:
        if self.end_time is None:
            self.end_time = end_time or _clock.time_ns()
            self._on_end(self)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is not None:
            self.record_exception(error, escaped=True)
            self.set_status(StatusCode.ERROR, f"{type(error).__name__}: {error}")
        self.end()

    def packed(self) -> PackedSpan:
        """As `pack_span` gives it."""
        ids, parent, status = self.context, self.parent, self.status
        details: SpanDetails = {"parent_is_remote": parent is not None and bool(parent.is_remote)}
        has_extras = self.end_time and (self.events or self.links or self.dropped_attributes)
        return (
            None,
            (ids.trace_id, ids.span_id, int(ids.trace_flags)),
            parent.span_id if parent else 0,
            self.name,
            self.kind._value_,
            self.start_time,
            self.attributes,
            self.end_time or 0,
            status.status_code._value_,
            status.description or "",
            *(packed_extras(self, details) if has_extras else ((), ())),
            SCOPE,
            __version__,
            trace_state_of(ids) if parent else "",
            False,
            details,
        )
