"""What the program's configuration of `logging` will do with a record."""

from __future__ import annotations

import copy
import functools
import logging
import threading
import weakref
from collections.abc import Iterable
from logging.handlers import MemoryHandler, QueueHandler, QueueListener
from typing import Final

from otel_sandbox._worker.sdk.private import handler_has_processors

Origin = logging.Logger | logging.Handler | QueueListener

listeners: Final[weakref.WeakSet[QueueListener]] = weakref.WeakSet()
_HOLDERS: Final = (QueueHandler, MemoryHandler)


def handlers_from(origin: Origin) -> tuple[list[logging.Handler], bool]:
    """The handlers that a record is offered to, and whether it reaches the root logger."""
    if isinstance(origin, logging.Handler):
        return [origin], False
    handlers = list(origin.handlers)
    if isinstance(origin, QueueListener):
        return handlers, False
    while origin.propagate and origin.parent is not None:
        origin = origin.parent
        handlers += origin.handlers
    return handlers, origin is logging.root


def is_unconfigured(handlers: Iterable[logging.Handler]) -> bool:
    """A library's `NullHandler` leaves the choice to the application, and so decides nothing."""
    return all(isinstance(handler, logging.NullHandler) for handler in handlers)


def is_exported(record: logging.LogRecord, handlers: Iterable[logging.Handler]) -> bool:
    """Whether one of OpenTelemetry's handlers takes the record to the application's exporter."""
    for handler in handlers:
        if _exports(handler, record):
            return True
        behind = isinstance(handler, _HOLDERS) and _behind(handler)
        if behind and any(_exports(h, record) for h in behind) and _accepts(handler, record):
            return True
    return False


def may_mask_later(handler: logging.Handler) -> bool:
    """Whether it holds records for a handler that runs the program's own code on their text."""
    return isinstance(handler, _HOLDERS) and any(
        each.filters or is_custom(each) or not type(each).emit.__module__.startswith("logging")
        for each in _behind(handler)
    )


def is_custom(handler: logging.Handler) -> bool:
    return type(handler.formatter) not in (logging.Formatter, type(None))


def note_running_listeners() -> None:
    for thread in threading.enumerate():
        owner = getattr(getattr(thread, "_target", None), "__self__", None)
        if isinstance(owner, QueueListener):
            listeners.add(owner)


def _behind(handler: QueueHandler | MemoryHandler) -> list[logging.Handler]:
    if isinstance(handler, MemoryHandler):
        return [] if handler.target is None else [handler.target]
    return [h for each in list(listeners) if each.queue is handler.queue for h in each.handlers]


def _exports(handler: logging.Handler, record: logging.LogRecord) -> bool:
    kind: type = type(handler)
    return _is_opentelemetry(kind) and handler_has_processors(handler) and _accepts(handler, record)


@functools.lru_cache(maxsize=64)
def _is_opentelemetry(kind: type) -> bool:
    """By name: the class has had two homes, and importing either is slow."""
    return any(
        base.__name__ == "LoggingHandler" and base.__module__.startswith("opentelemetry.")
        for base in kind.__mro__
    )


def _accepts(handler: logging.Handler, record: logging.LogRecord) -> bool:
    if record.levelno < handler.level:
        return False
    # A copy, since a filter may change the record, and it is not due to run yet.
    return not handler.filters or bool(handler.filter(copy.copy(record)))
