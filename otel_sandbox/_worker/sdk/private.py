"""Every private member of OpenTelemetry that we use. Each use allows for its being gone."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

from opentelemetry import context, trace
from opentelemetry.version import __version__ as api_version

from otel_sandbox._worker import faults
from otel_sandbox._worker.patches import Patches

# The SDK sets this key around every call of an exporter. Without it, our own key still covers the
# exporters that run in the thread which feeds the application's logger provider.
EXPORTING_KEY: Final[str] = getattr(
    context, "_SUPPRESS_INSTRUMENTATION_KEY", None
) or context.create_key("otel_sandbox.exporting")
_DEFAULT_BATCH_DELAY: Final = 5.0
_EXPORTING_PROCESSORS: Final = ("BatchLogRecordProcessor", "SimpleLogRecordProcessor")

_SPAN_FIELDS: Final = (
    "context parent name kind.value start_time end_time status.status_code.value "
    "status.description attributes instrumentation_scope resource.schema_url"
)
_PRIVATE_SPAN_FIELDS: Final = (
    "_context _parent _name _kind._value_ _start_time _end_time _status._status_code._value_ "
    "_status._description _attributes._dict _instrumentation_scope _resource._schema_url"
)
_read_properties: Final = operator.attrgetter(*_SPAN_FIELDS.split())
_read_fields: Final = operator.attrgetter(*_PRIVATE_SPAN_FIELDS.split())
_read_extras: Final = operator.attrgetter(
    "_events._dq", "_links._dq", "_attributes.dropped", "_events.dropped", "_links.dropped"
)


def on_global_provider(patches: Patches, callback: Callable[[], None]) -> None:
    """Calls back each time that the application sets the global tracer provider."""
    if original := getattr(trace, "_set_tracer_provider", None):

        def set_and_tell(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            callback()

        patches.set(trace, "_set_tracer_provider", set_and_tell)


def stand_in_for_no_provider(
    patches: Patches, get_tracer: Callable[[str, str | None], trace.Tracer]
) -> None:
    """The API's tracers then use `get_tracer`'s for as long as there is no global provider."""
    original = vars(trace.ProxyTracer).get("_tracer")
    if not isinstance(original, property):
        return

    def tracer(proxy: Any) -> Any:
        found = original.__get__(proxy)
        if isinstance(found, trace.NoOpTracer) and not may_have_global_provider():
            with faults.contained:
                name = proxy._instrumenting_module_name
                return get_tracer(name, proxy._instrumenting_library_version)
        return found

    patches.set(trace.ProxyTracer, "_tracer", property(tracer))


def may_have_global_provider() -> bool:
    """While there is none, the public way to ask reads the environment each time."""
    return bool(getattr(trace, "_TRACER_PROVIDER", True))


def span_attributes(span: Any) -> Mapping[str, Any]:
    """The plain dict, since a miss in the public mapping costs an exception."""
    try:
        attributes: Mapping[str, Any] = span._attributes._dict
    except AttributeError:
        return span.attributes or {}
    return attributes


def span_fields(span: Any) -> tuple[Any, ...]:
    """Those of `_SPAN_FIELDS`, in a fraction of the time that its properties take."""
    try:
        return _read_fields(span)
    except AttributeError:
        return _read_properties(span)


def may_have_extras(span: Any) -> bool:
    """False if it has no event and no link, and has dropped nothing."""
    try:
        return any(_read_extras(span))
    except AttributeError:
        return True


def event_length_limit(span: Any) -> int | None:
    """How many characters the SDK keeps of each attribute of this span's events."""
    return getattr(getattr(span, "_limits", None), "max_attribute_length", None)


def span_length_limit(span: Any) -> int | None:
    return getattr(getattr(span, "_limits", None), "max_span_attribute_length", None)


def is_made_by(span: Any, provider: Any) -> bool:
    processor = getattr(provider, "_active_span_processor", None)
    return processor is None or getattr(span, "_span_processor", processor) is processor


def span_processors(provider: Any) -> Any:
    return getattr(getattr(provider, "_active_span_processor", None), "_span_processors", None)


def batch_delay(processors: Any) -> float:
    """The longest that an ended span waits in these processors."""
    if processors is None:
        return _DEFAULT_BATCH_DELAY
    delays = [0.0]
    for processor in processors:
        batch = getattr(processor, "_batch_processor", None)
        if batch is not None or "Batch" in type(processor).__name__:
            delays.append(getattr(batch, "_schedule_delay", _DEFAULT_BATCH_DELAY))
    return max(delays)


def log_processors(provider: Any) -> Sequence[Any] | None:
    """None for a provider of the SDK's whose processors cannot be found."""
    multi = getattr(provider, "_multi_log_record_processor", None)
    unknown = None if _extends(provider, "LoggerProvider", within="opentelemetry.sdk") else ()
    return getattr(multi, "_log_record_processors", unknown)


def log_exporters(processors: Iterable[Any], seen: set[int]) -> Iterator[tuple[Any, int | None]]:
    """Each exporter and the size of its queue. None stands for one that cannot be found."""
    for processor in processors:
        if id(processor) in seen or not hasattr(type(processor), "on_emit"):
            continue
        seen.add(id(processor))
        holder = getattr(processor, "_batch_processor", processor)
        exporter = getattr(holder, "_exporter", None)
        if exporter is not None or _extends(processor, *_EXPORTING_PROCESSORS):
            yield exporter, getattr(holder, "_max_queue_size", None)
        # A filter is written as a processor that holds the next one, or a list of them.
        for held in list(getattr(processor, "__dict__", {}).values()):
            yield from log_exporters(held if isinstance(held, list | tuple) else [held], seen)


def _extends(instance: object, *names: str, within: str = "opentelemetry.") -> bool:
    bases = type(instance).__mro__
    return any(base.__name__ in names and base.__module__.startswith(within) for base in bases)


def handler_has_processors(handler: object) -> bool:
    """Without any, the SDK's `LoggingHandler` discards its records."""
    provider: Any = getattr(handler, "_logger_provider", None)
    if type(provider).__name__ == "ProxyLoggerProvider":
        provider = sys.modules[type(provider).__module__].get_logger_provider()
    if type(provider).__name__ in ("ProxyLoggerProvider", "NoOpLoggerProvider"):
        return False
    multi = getattr(provider, "_multi_log_record_processor", None)
    return bool(getattr(multi, "_log_record_processors", True))


def emit(logger: Any, **fields: Any) -> None:
    """SDK 1.37 takes no keywords, and warns about any record but one of its own class."""
    if api_version.startswith("1.37.") and hasattr(logger, "resource"):
        record = sys.modules["opentelemetry.sdk._logs"].LogRecord
        logger.emit(record(**fields, resource=logger.resource))
    else:
        logger.emit(**fields)


def logs_api() -> Any:
    try:
        from opentelemetry import logs
    except ImportError:  # before 1.46
        from opentelemetry import _logs as logs  # type: ignore[no-redef]
    return logs


def is_exporting() -> bool:
    return bool(context.get_value(EXPORTING_KEY))


def mark_thread_as_exporting() -> None:
    """What this thread prints or requests from now on is not the workload's."""
    context.attach(context.set_value(EXPORTING_KEY, True))
