"""Wrappers around the methods of `logging` that every record passes.

A handler on the root logger would be simpler, but it turns `basicConfig()` and the last-resort
handler off, and `dictConfig()` removes it.
"""

from __future__ import annotations

import functools
import logging
import logging.handlers
from collections.abc import Callable
from types import ModuleType
from typing import Any

from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations.for_logging import handler_lookup, record_dispatch
from otel_sandbox._worker.integrations.hooks import Hooks

Method = Callable[[Any, logging.LogRecord], Any]


def hook_logging(hooks: Hooks, _: ModuleType) -> None:
    for kind, name, wrap in (
        (logging.Logger, "callHandlers", _call_handlers),
        (logging.Handler, "handle", _handle),
        (logging.Handler, "filter", _filter),
        (logging.Handler, "format", _format),
        (logging.handlers.QueueHandler, "prepare", _prepare),
        (logging.handlers.QueueListener, "handle", _handle_from_queue),
        (logging.handlers.QueueListener, "start", _start_listener),
    ):
        hooks.replace(kind, name, functools.partial(_wrapped, wrap))
    handler_lookup.note_running_listeners()


def _wrapped(wrap: Callable[[Any], Any], original: Any) -> Any:
    return functools.wraps(original)(wrap(original))


def _call_handlers(original: Method) -> Method:
    @record_dispatch.opens_dispatch
    def call_handlers(self: logging.Logger, record: logging.LogRecord) -> Any:
        with record_dispatch.RecordDispatch(record, self):
            return original(self, record)

    return call_handlers


def _handle(original: Method) -> Method:
    @record_dispatch.opens_dispatch
    def handle(self: logging.Handler, record: logging.LogRecord) -> Any:
        current = record_dispatch.of(record)
        if current is not None:
            current.before_handler(self)
            return original(self, record)
        # The record does not come straight from a logger: a `MemoryHandler` may have kept it.
        with record_dispatch.RecordDispatch(record, self) as current:
            current.before_handler(self)
            return original(self, record)

    return handle


def _filter(original: Method) -> Method:
    def filter(self: logging.Handler, record: logging.LogRecord) -> Any:
        passed = original(self, record)
        if passed and (current := record_dispatch.of(record)) is not None:
            # From Python 3.12 a filter may return another record, such as one with a secret masked.
            current.accept(passed if isinstance(passed, logging.LogRecord) else record)
        return passed

    return filter


def _format(original: Method) -> Method:
    def format(self: logging.Handler, record: logging.LogRecord) -> Any:
        text = original(self, record)
        if isinstance(text, str) and (current := record_dispatch.of(record)) is not None:
            current.note_formatted(text, handler_lookup.is_custom(self))
        return text

    return format


def _prepare(original: Method) -> Method:
    def prepare(self: logging.handlers.QueueHandler, record: logging.LogRecord) -> Any:
        prepared = original(self, record)
        if (current := record_dispatch.of(record)) is not None:
            with contained:
                current.send_before_queueing(self, prepared)
        return prepared

    return prepare


def _handle_from_queue(original: Method) -> Method:
    @record_dispatch.opens_dispatch
    def handle(self: logging.handlers.QueueListener, record: logging.LogRecord) -> Any:
        handler_lookup.listeners.add(self)  # A thread of the program's own may drive it.
        with record_dispatch.RecordDispatch(record, self):
            return original(self, record)

    return handle


def _start_listener(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def start(self: logging.handlers.QueueListener) -> Any:
        handler_lookup.listeners.add(self)
        return original(self)

    return start
