"""Which tracer provider makes our spans, and what we learn from the spans that it makes."""

from __future__ import annotations

import functools
import os
import sys
import threading
from types import ModuleType
from typing import TYPE_CHECKING, Any, Final, Protocol

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanContext, Tracer

from otel_sandbox import _clock
from otel_sandbox._protocol import ProviderFound
from otel_sandbox._schema import SCOPE, Attr, Attributes
from otel_sandbox._sdk_limits import has_limits, mistyped_limits_hidden
from otel_sandbox._version import __version__
from otel_sandbox._worker import faults
from otel_sandbox._worker.hooks import AfterImport
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.sdk import private
from otel_sandbox._worker.sdk.plain_span import PlainSpan, PlainTracer, new_id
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
    def sdk_found(self, sdk: ModuleType) -> None: ...
    def provider_found(self) -> None: ...
    def span_started(self, span: Span, parent: context.Context | None) -> None: ...
    def span_ending(self, span: Span) -> None: ...
    def span_ended(self, span: ReadableSpan) -> None: ...
    def without_content(self, span: ReadableSpan) -> ReadableSpan: ...


class Tracing:
    """Uses the application's provider as soon as it has one, and until then plain spans."""

    def __init__(self, provider: Any) -> None:
        self._application: Any = None
        self._tracer: Tracer | PlainTracer | None = None
        self._lock = threading.RLock()
        self._open: dict[int, Span] = {}
        self._chosen = provider
        self._forked_ns = 0
        self._patches: Patches | None = None  # while installed
        self._is_watching = False
        self.supplies = False  # a provider to a program that has none

    def install(self, patches: Patches, listener: SpanListener) -> None:
        self.listener = listener
        self._patches = patches
        self._attach(self._chosen or trace.get_tracer_provider())
        # A provider that is set later must be known before its first span, to adopt that span.
        if self._application is None:
            private.on_global_provider(patches, self._attach_global)

    def supply(self, patches: Patches) -> None:
        """Until the program sets a provider, its tracers are the private provider's.

        The global provider stays unset, so the program finds none and sets its own as it would.
        """

        def watch(_: object) -> None:
            with faults.contained, self._lock:
                self._watch_spans()

        self.supplies = True
        private.stand_in_for_no_provider(patches, _private_tracer)
        imports = AfterImport()
        patches.on_undo(imports.remove)
        imports.add("opentelemetry.sdk.trace", watch)

    def uninstall(self) -> None:
        self._patches = None

    def _attach_global(self) -> None:
        with faults.contained:
            self._attach(trace.get_tracer_provider())

    def _attach(self, provider: Any) -> None:
        with self._lock:
            if self._application is not None or not hasattr(provider, "add_span_processor"):
                return
            self._tracer = provider.get_tracer(SCOPE, __version__)
            self._application = provider
            self._watch_spans()
        self.listener.provider_found()

    def _watch_spans(self) -> None:
        """Hooks the SDK's span itself, and so sees every provider's and changes none of them.

        Given a processor, Phoenix's provider drops its exporter, and Logfire's later drops ours.
        """
        sdk = sys.modules.get("opentelemetry.sdk.trace")
        if sdk is None or self._patches is None or self._is_watching:
            return
        self._is_watching = True
        sdk_start, sdk_end = sdk.Span.start, sdk.Span.end

        @functools.wraps(sdk_start)
        def start(span: Any, *args: Any, **kwargs: Any) -> None:
            sdk_start(span, *args, **kwargs)
            if (self._application is not None or self.supplies) and self._patches is not None:
                with faults.contained:
                    # An instrumentation may have been handed a provider that is not the global one.
                    if self._application is None or private.is_made_by(span, self._sdk_provider):
                        self.remember(span)
                        self.listener.span_started(span, kwargs.get("parent_context"))

        @functools.wraps(sdk_end)
        def end(span: Any, *args: Any, **kwargs: Any) -> None:
            if self._patches is not None and self._open:
                with faults.contained:
                    if self.is_open(span):
                        self.listener.span_ending(span)
            try:
                sdk_end(span, *args, **kwargs)
            finally:  # A processor of the application's may have raised.
                if self._patches is not None and span.end_time:
                    with faults.contained:
                        self.forget(span)
                        self.listener.span_ended(span)

        self._patches.set(sdk.Span, "start", start)
        self._patches.set(sdk.Span, "end", end)
        self.listener.sdk_found(sdk)

    @property
    def _sdk_provider(self) -> Any:
        """Logfire's provider holds one of the SDK's, and replaces it at each `configure`."""
        return getattr(self._application, "provider", self._application)

    def uses(self, provider: object) -> bool:
        return provider is self._application

    def tracer(self) -> Tracer | PlainTracer:
        if self._application is None and private.may_have_global_provider():
            self._attach_global()
        if self._tracer is None:
            fallback: Tracer | PlainTracer = PlainTracer(self.remember, self._plain_span_ended)
            if os.environ.get("OTEL_TRACES_SAMPLER") or has_limits(os.environ):
                fallback = _private_tracer(SCOPE, __version__)  # Only the SDK applies those.
            with self._lock:
                if not isinstance(fallback, PlainTracer):
                    self._watch_spans()
                self._tracer = self._tracer or fallback
        return self._tracer

    def _plain_span_ended(self, span: Any) -> None:
        try:
            if self._patches is not None:
                if self.supplies:
                    self.listener.span_ending(span)
                self.forget(span)
                self.listener.span_ended(span)
        except Exception as error:
            faults.report_fault(error)

    def exported_by_application(self, span: Any) -> bool:
        return type(span) is not PlainSpan and _PRIVATE_MARK not in span.resource.attributes

    def pack(self, span: Any, exported_by_application: bool) -> bytes:
        if type(span) is PlainSpan:
            return fitted(span.packed(), _DELIVERED_BYTES if span.end_time else _STAND_IN_BYTES)
        scope = span.instrumentation_scope
        is_ours = scope is not None and scope.name == SCOPE
        is_workers = is_ours or span.resource is getattr(self._sdk_provider, "resource", None)
        if not is_ours and not self.exported_by_application(span):
            span, is_workers = self.listener.without_content(span), True
        resource = None if is_workers else dict(span.resource.attributes)
        is_whole = span.end_time and (is_ours or not exported_by_application)
        size = _DELIVERED_BYTES if is_whole else _STAND_IN_BYTES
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
            with self._lock:
                self._watch_spans()  # Its provider may be no global one, and we must see it end.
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
        provider = self._sdk_provider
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


@functools.lru_cache(maxsize=256)
def _private_tracer(name: str, version: str | None) -> Tracer:
    return _private_provider().get_tracer(name, version)


@functools.cache
@mistyped_limits_hidden()
def _private_provider() -> trace.TracerProvider:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.id_generator import IdGenerator

    class SystemIds(IdGenerator):
        def generate_span_id(self) -> int:
            return new_id(8)

        def generate_trace_id(self) -> int:
            return new_id(16)

    class Provider(TracerProvider):
        def _handle_fork(self) -> None:
            """The SDK's own starts a thread pool in every forked child, to detect a resource that
            we do not use. That deadlocks if thread pools were first imported after this provider.
            """
            self._tracers_lock = threading.Lock()

    return Provider(
        resource=Resource({_PRIVATE_MARK: True}),
        shutdown_on_exit=False,
        id_generator=SystemIds(),
    )
