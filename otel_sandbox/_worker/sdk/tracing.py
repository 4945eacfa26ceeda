"""Which tracer provider makes our spans, and what we learn from the spans that it makes."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from typing import TYPE_CHECKING, Any, Final, Protocol

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanContext, Tracer

from otel_sandbox import _clock
from otel_sandbox._protocol import PackedSpan, ProviderFound
from otel_sandbox._schema import SCOPE, Attr, Attributes
from otel_sandbox._sdk_limits import mistyped_limits_hidden
from otel_sandbox._version import __version__
from otel_sandbox._worker import faults
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.sdk import private
from otel_sandbox._worker.sdk.span_packing import fitted, pack_span

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

# Spans that are never ended would pile up. Weak references would run code as each span is freed.
MAX_OPEN: Final = 20_000
# Frameworks put whole prompts and results on spans. One that the relay delivers must fit a frame of
# the mailbox and a request of 1 MiB. Any other is a copy, for use if the worker dies, and
# may share its frame with others.
_DELIVERED_BYTES: Final = 896 * 1024
_STAND_IN_BYTES: Final = 64 * 1024
# Tells the private provider's spans apart. It is never sent: the relay gives them their resource.
_PRIVATE_MARK: Final = "otel_sandbox.private"


def global_tracer() -> Tracer:
    return trace.get_tracer(SCOPE, __version__)


def parent_context() -> context.Context:
    """The current context or, where that has no span, the one that our own parent handed down."""
    current = context.get_current()
    if trace.get_current_span(current).get_span_context().is_valid:
        return current
    inherited = inherited_span()
    return current if inherited is None else trace.set_span_in_context(inherited, current)


def inherited_span() -> Span | None:
    parent = os.environ.get("TRACEPARENT")
    return _extract(parent, os.environ.get("TRACESTATE", "")) if parent else None


@functools.lru_cache(maxsize=1)
def _extract(traceparent: str, tracestate: str) -> Span | None:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier = {"traceparent": traceparent, "tracestate": tracestate}
    span = trace.get_current_span(TraceContextTextMapPropagator().extract(carrier))
    return span if span.get_span_context().is_valid else None


class SpanListener(Protocol):
    def provider_found(self) -> None: ...
    def span_started(self, span: Span, parent: context.Context | None) -> None: ...
    def span_ended(self, span: ReadableSpan) -> None: ...


class Tracing:
    """Uses the application's provider as soon as it has one, and until then a private one."""

    def __init__(self, provider: Any) -> None:
        self._application: Any = None
        self._tracer: Tracer | None = None
        self._lock = threading.RLock()
        self._open: dict[int, Span] = {}
        self._chosen = provider
        self._forked_ns = 0

    def install(self, patches: Patches, listener: SpanListener) -> None:
        self.listener = listener
        _Watcher.tracing = self
        self._attach(self._chosen or trace.get_tracer_provider())
        # A provider that is set later must be known before its first span, to adopt that span.
        if self._application is None:
            private.on_global_provider(patches, lambda: self._attach(trace.get_tracer_provider()))

    def uninstall(self) -> None:
        _Watcher.tracing = None

    def _attach(self, provider: Any) -> None:
        with self._lock:
            if self._application is not None or not hasattr(provider, "add_span_processor"):
                return
            self._application = provider
            self._tracer = provider.get_tracer(SCOPE, __version__)
            # A processor cannot be removed, so a second `install` finds the first one's.
            if provider not in _watched:
                _watched.add(provider)
                provider.add_span_processor(_Watcher(provider))
        self.listener.provider_found()

    def uses(self, provider: object) -> bool:
        return provider is self._application

    def tracer(self) -> Tracer:
        if self._application is None and private.may_have_global_provider():
            self._attach(trace.get_tracer_provider())
        if self._tracer is None:
            fallback = _private_tracer()
            with self._lock:
                self._tracer = self._tracer or fallback
        return self._tracer

    def exported_by_application(self, span: Any) -> bool:
        return self._application is not None and _PRIVATE_MARK not in span.resource.attributes

    def pack(self, span: Any, exported_by_application: bool) -> PackedSpan:
        scope = span.instrumentation_scope
        if scope is not None and scope.name == SCOPE:
            return pack_span(span, exported_by_application)
        is_workers = span.resource is getattr(self._application, "resource", None)
        resource = None if is_workers else dict(span.resource.attributes)
        size = (
            _DELIVERED_BYTES if span.end_time and not exported_by_application else _STAND_IN_BYTES
        )
        return fitted(pack_span(span, exported_by_application, resource), size)

    def flush_application(self) -> None:
        if flush := getattr(self._application, "force_flush", None):
            flush()

    def is_open(self, span: Span) -> bool:
        return self._open.get(span.get_span_context().span_id) is span

    def remember(self, span: Span) -> None:
        self._open[span.get_span_context().span_id] = span
        if len(self._open) > MAX_OPEN:
            self._open = dict(list(self._open.items())[MAX_OPEN // 2 :])

    def forget(self, span: Any) -> None:
        self._open.pop(span.context.span_id, None)

    def remember_current(self, parent: context.Context) -> None:
        """For a parent that started before we watched its provider."""
        span = trace.get_current_span(parent)
        if span.is_recording() and span.get_span_context().span_id not in self._open:
            self.remember(span)

    def open_parent(self, span: Span) -> Span | None:
        parent: SpanContext | None = getattr(span, "parent", None)
        found = self._open.get(parent.span_id) if parent else None
        # With a seeded generator, ids repeat, and a span could seem to be its own ancestor.
        if found is None or found is span or not found.is_recording():
            return None
        return found if self._forked_ns <= _start_of(found) <= _start_of(span) else None

    def provider_identity(self) -> tuple[object, object]:
        """Cheap to get, and changes when `describe` would."""
        provider = self._application
        return getattr(provider, "resource", None), private.span_processors(provider)

    def describe(self, default_resource: Attributes) -> ProviderFound | None:
        resource, processors = self.provider_identity()
        if self._application is None:
            return None
        attributes = getattr(resource, "attributes", default_resource)
        instance = {Attr.INSTANCE_ID: default_resource[Attr.INSTANCE_ID]}
        return ProviderFound({**instance, **attributes}, 2 * private.batch_delay(processors))

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._forked_ns = _clock.time_ns()  # Spans from before are the parent's to end.


def _start_of(span: Span) -> int:
    return getattr(span, "start_time", None) or 0


class _Watcher:
    """A span processor. It does not subclass the SDK's, so that `install` need not import that."""

    tracing: Tracing | None = None  # of the `install` in force, which a processor outlives

    def __init__(self, provider: object) -> None:
        # None for the private provider.
        self._provider = None if provider is None else weakref.ref(provider)

    def on_start(self, span: Span, parent_context: context.Context | None = None) -> None:
        tracing = self.tracing
        if tracing is None or self._provider is None:
            return
        try:
            if tracing.uses(self._provider()):
                tracing.remember(span)
                tracing.listener.span_started(span, parent_context)
        except Exception as error:
            faults.report_fault(error)

    def _on_ending(self, span: Span) -> None:
        pass

    def on_end(self, span: ReadableSpan) -> None:
        tracing = self.tracing
        if tracing is None:
            return
        try:
            tracing.forget(span)
            tracing.listener.span_ended(span)
        except Exception as error:
            faults.report_fault(error)

    def shutdown(self) -> None:
        pass

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True


_watched: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
@mistyped_limits_hidden()
def _private_tracer() -> Tracer:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.id_generator import IdGenerator

    class SystemIds(IdGenerator):
        """The SDK's generator draws on `random`, and so would disturb a seeded rollout."""

        def generate_span_id(self) -> int:
            return int.from_bytes(os.urandom(8), "big") or 1

        def generate_trace_id(self) -> int:
            return int.from_bytes(os.urandom(16), "big") or 1

    provider = TracerProvider(
        resource=Resource({_PRIVATE_MARK: True}),
        shutdown_on_exit=False,
        id_generator=SystemIds(),
        # Not `add_span_processor`: the SDK would then swallow what a signal handler raises.
        active_span_processor=_Watcher(None),  # type: ignore[arg-type]
    )
    return provider.get_tracer(SCOPE, __version__)
