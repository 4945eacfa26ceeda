"""Follows each record of `logging` through the program's handlers, and sends it to the relay once.

It is sent with the first bytes that a handler prints for it, or else when the handlers are done. By
then their filters have run, and a formatter has turned its arguments into text, which we reuse:
`__str__` runs no more often than without us. Where a queue or a buffer keeps it for handlers that
may mask a secret, it is sent when they have had it.

A handler on the root logger would be simpler than wrappers, but it turns `basicConfig()` and the
last-resort handler off, and `dictConfig()` removes it.
"""

from __future__ import annotations

import copy
import functools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from logging.handlers import MemoryHandler, QueueHandler, QueueListener
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any, Final, TypeVar

from opentelemetry import trace

from otel_sandbox._protocol import NO_CALL, WORKER, Bridged, Ids
from otel_sandbox._schema import Stream
from otel_sandbox._worker import installed, taps
from otel_sandbox._worker.calls import ids_of
from otel_sandbox._worker.faults import contained, report_fault, signal_handler_codes
from otel_sandbox._worker.hooks import Hooks
from otel_sandbox._worker.integrations.for_logging import fields
from otel_sandbox._worker.sdk.private import handler_has_processors, is_exporting

Method = Callable[[Any, logging.LogRecord], Any]
Origin = logging.Logger | logging.Handler | QueueListener
Function = TypeVar("Function", bound=Callable[..., Any])

# On the copy that crosses a queue, perhaps to another process. Handlers never see it. It is True,
# or if the record is still to be sent, what is known only here: its call, its span, its exception.
_SENT_MARK: Final = "_otel_sandbox_sent"
_Place = tuple[int, Ids, dict[str, Any]]
# The stream offers a longer write in pieces.
_WHOLE_WRITE: Final = 64 * 1024
# An argument's `__str__` may log, and that record's arguments may too. This ends the chain.
_MAX_NESTED: Final = 2
# What a function with one of these names prints is not the record, even if a handler called it.
_NOT_THE_HANDLER: Final = frozenset(
    ("__del__", "__repr__", "__str__", "filter", "format", "getMessage", "handleError")
)
_HOLDERS: Final = (QueueHandler, MemoryHandler)
_PLUMBING: Final = frozenset(
    code.co_filename
    for code in (logging.Handler.format.__code__, taps.Taps.flush.__code__, sys._getframe().f_code)
)

_current: Final[ContextVar[_RecordDispatch | None]] = ContextVar(
    "otel_sandbox.dispatch", default=None
)
_open: Final[set[_RecordDispatch]] = set()
_dispatch_openers: Final[set[CodeType]] = set()
# Records that have reached the relay whole, or that the application exports itself, by `id`.
# A mark on the record would show up in JSON formatters.
_delivered: Final[dict[int, weakref.ref[logging.LogRecord]]] = {}
_listeners: Final[weakref.WeakSet[QueueListener]] = weakref.WeakSet()

os.register_at_fork(after_in_child=_open.clear)


def _hook_logging(hooks: Hooks, _: ModuleType) -> None:
    for kind, name, wrap in (
        (logging.Logger, "callHandlers", _call_handlers),
        (logging.Handler, "handle", _handle),
        (logging.Handler, "filter", _filter),
        (logging.Handler, "format", _format),
        (QueueHandler, "prepare", _prepare),
        (QueueListener, "handle", _handle_from_queue),
        (QueueListener, "start", _start_listener),
    ):
        hooks.replace(kind, name, wrap)
    for thread in threading.enumerate():  # for listeners that are running already
        owner = getattr(getattr(thread, "_target", None), "__self__", None)
        if isinstance(owner, QueueListener):
            _listeners.add(owner)


HOOKS: Final = {"logging": _hook_logging}


def _opens_dispatch(function: Function) -> Function:
    """Marks where the search of the stack for a handler's frames stops."""
    _dispatch_openers.add(function.__code__)
    return function


def _call_handlers(original: Method) -> Method:
    @_opens_dispatch
    def call_handlers(self: logging.Logger, record: logging.LogRecord) -> Any:
        with _RecordDispatch(record, self):
            return original(self, record)

    return call_handlers


def _handle(original: Method) -> Method:
    @_opens_dispatch
    def handle(self: logging.Handler, record: logging.LogRecord) -> Any:
        current = _dispatch_of(record)
        if current is not None:
            current.before_handler(self)
            return original(self, record)
        # The record does not come straight from a logger: a `MemoryHandler` may have kept it.
        with _RecordDispatch(record, self) as current:
            current.before_handler(self)
            return original(self, record)

    return handle


def _filter(original: Method) -> Method:
    def filter(self: logging.Handler, record: logging.LogRecord) -> Any:
        passed = original(self, record)
        if passed and (current := _dispatch_of(record)) is not None:
            # From Python 3.12 a filter may return another record, such as one with a secret masked.
            current.accepted = passed if isinstance(passed, logging.LogRecord) else record
        return passed

    return filter


def _format(original: Method) -> Method:
    def format(self: logging.Handler, record: logging.LogRecord) -> Any:
        text = original(self, record)
        if isinstance(text, str) and (current := _dispatch_of(record)) is not None:
            current.note_formatted(text, _is_custom(self))
        return text

    return format


def _prepare(original: Method) -> Method:
    def prepare(self: QueueHandler, record: logging.LogRecord) -> Any:
        prepared = original(self, record)
        if (current := _dispatch_of(record)) is not None:
            with contained:
                current.send_before_queueing(self, prepared)
        return prepared

    return prepare


def _handle_from_queue(original: Method) -> Method:
    @_opens_dispatch
    def handle(self: QueueListener, record: logging.LogRecord) -> Any:
        _listeners.add(self)  # A thread of the program's own may drive it.
        with _RecordDispatch(record, self):
            return original(self, record)

    return handle


def _start_listener(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def start(self: QueueListener) -> Any:
        _listeners.add(self)
        return original(self)

    return start


if TYPE_CHECKING:
    from otel_sandbox._worker.session import Session


def _note_delivered(record: logging.LogRecord) -> None:
    _delivered[id(record)] = weakref.ref(record, functools.partial(_delivered.pop, id(record)))


def _dispatch_of(record: logging.LogRecord) -> _RecordDispatch | None:
    """The dispatch that the record is on in this thread."""
    current = _current.get()
    if current is None or current not in _open:  # A task keeps the context that it was made in.
        return None
    return current if record is current.record or record is current.accepted else None


class _RecordDispatch:
    """One record on its way. Every record comes here, so `try` stands in for `contained`."""

    accepted: logging.LogRecord | None = None  # by a handler's filters, perhaps as another record
    _session: Session | None = None
    _handler: logging.Handler | None = None
    _logged_in: _Place | None = None
    _delivered = _tried = _describing = False
    _depth = 0
    _formatted = ""

    def __init__(self, record: logging.LogRecord, origin: Origin) -> None:
        self.record = record
        self._origin = origin
        self._shown: list[tuple[str, bool]] = []

    def __enter__(self) -> _RecordDispatch:
        outer = _current.get()
        if outer is not None:
            self._depth = outer._depth + outer._describing
        self._token = _current.set(self)
        if isinstance(self.record, logging.LogRecord) and not sys.is_finalizing():
            try:
                self._begin()
            except Exception as error:
                report_fault(error)
        return self

    def _begin(self) -> None:
        record = self.record
        if (mark := vars(record).pop(_SENT_MARK, None)) is True:
            _note_delivered(record)
        elif mark:
            # Another process's call is known here only by its span.
            key = mark[0] if record.process == os.getpid() else WORKER
            self._logged_in = (key, mark[1], mark[2])
            _delivered.pop(id(record), None)
        if self._depth >= _MAX_NESTED:
            return
        # A forked child joins the relay here, which must not happen under a handler's lock.
        session = installed.session()
        if session is None or not session.settings.logging:
            return
        # With `logger_provider=`, what an exporter logs would be handed back to that exporter.
        if session.hides_exports and is_exporting():
            return
        self._handlers, self._reaches_root = _handlers_from(self._origin)
        self._delivered = id(record) in _delivered or _is_exported(record, self._handlers)
        self._session = session
        _open.add(self)
        for handler in self._handlers:
            # Its `handle` may print without calling the one that we have wrapped.
            handle = getattr(type(handler), "handle", None)
            if handle is not logging.Handler.handle and handle is not logging.NullHandler.handle:
                self.before_handler(handler)

    def __exit__(self, *_: object) -> None:
        try:
            self._send_if_wanted()
        except Exception as error:
            report_fault(error)
        finally:
            _open.discard(self)
            _current.reset(self._token)
        if self._delivered:
            _note_delivered(self.record)

    def before_handler(self, handler: logging.Handler) -> None:
        """Has the handler's writes offered to us, so that its line is not recorded as well."""
        self._handler = handler
        if self._session is not None:
            try:
                self._session.taps.listen(_LISTENER, getattr(handler, "stream", None))
            except Exception as error:
                report_fault(error)

    def note_formatted(self, text: str, is_custom: bool) -> None:
        self._formatted = text
        if is_custom or self.record.exc_info or self._logged_in:
            self._shown.append((text, is_custom))

    def _send_if_wanted(self) -> None:
        """For a record that no handler printed: it is sent if a root handler would be given it."""
        if self._session is None or self._delivered:
            return
        if self._logged_in:
            is_wanted = self.accepted is not None
        elif not self._reaches_root or self._leave_in_buffer(self._session):
            is_wanted = False
        else:
            is_wanted = self.accepted is not None or _is_unconfigured(self._handlers)
        if is_wanted:
            self._send(None, b"")

    def _leave_in_buffer(self, session: Session) -> bool:
        for handler in self._handlers:
            held = handler.buffer[-1:] if isinstance(handler, MemoryHandler) else ()
            if self.accepted in held and _may_mask_later(handler):
                vars(self.accepted)[_SENT_MARK] = (*_place(session), {})
                return True
        return False

    def send_before_queueing(self, handler: logging.Handler, prepared: object) -> None:
        """Here the span and the exception are still known, and a crash cannot overtake it."""
        session, is_record = self._session, isinstance(prepared, logging.LogRecord)
        if session and is_record and not self._delivered and _may_mask_later(handler):
            exception = fields.exception_of(self.accepted or self.record)
            vars(prepared)[_SENT_MARK] = (*_place(session), exception)
            self._delivered = True
            return
        self._send(None, b"")
        if self._delivered and is_record:
            vars(prepared)[_SENT_MARK] = True

    def send_printed(self, stream: Stream, data: bytes) -> bool:
        """False if the bytes must go through the pipe, and so be recorded as lines."""
        try:
            return self._send(stream, data)
        except Exception as error:
            report_fault(error)
        return False

    def _send(self, stream: Stream | None, printed: bytes) -> bool:
        """True if `printed` went too. It never goes without the whole record, now or earlier."""
        session = self._session
        if session is None or (self._tried and not self._delivered):
            return False
        key, ids, exception = self._logged_in or (*_place(session), None)
        send = session.link.send
        if self._delivered:
            return stream is not None and send(Bridged(key, stream, printed, None), only=stream)
        self._tried = self._describing = True
        try:
            record = self.accepted or self.record
            if printed and (text := self._reworded(record, printed)):
                self._shown.append((text, True))
            parts, is_whole = fields.describe(record, ids, self._shown, exception)
        finally:
            self._describing = False
        if not is_whole:
            stream, printed = None, b""
        for part in parts[:-1]:
            if not send(Bridged(key, stream, b"", tuple(part)), only=stream, placed=bool(stream)):
                return False
        last = Bridged(key, stream, printed, tuple(parts[-1]))
        self._delivered = send(last, only=stream, placed=bool(stream)) and is_whole
        return self._delivered

    def _reworded(self, record: logging.LogRecord, printed: bytes) -> str | None:
        """What was printed, if a handler or its stream may have masked the formatter's text."""
        text, formatted = printed.decode(errors="replace"), self._formatted
        if formatted and (formatted in text or text.rstrip() in formatted):
            return None
        message = str(vars(record).get("message", record.msg))
        # Not if the rest comes in later writes, or rich has wrapped it and taken out its markup.
        if len(printed) >= _WHOLE_WRITE or text.rstrip().count("\n") < message.rstrip().count("\n"):
            return None
        if "\ufffd" in text or any(
            x.__name__ == "RichHandler" for x in type(self._handler).__mro__
        ):
            return None
        return text if fields.shares_a_word(message, text) else None


def _place(session: Session) -> tuple[int, Ids]:
    """The key of the call that is logging, and the ids of its span."""
    call = session.calls.in_context()
    key = session.calls.late_key()
    span = trace.get_current_span()
    ids = (0, 0, 0) if span is trace.INVALID_SPAN else ids_of(span)
    if call is None:
        return key or (NO_CALL if session.calls.is_in_another_rollout() else WORKER), ids
    return key or call.key, ids if ids[1] else call.ids


class _Listener:
    @property
    def active(self) -> bool:
        return bool(_open)

    def claim(self) -> Callable[[Stream, bytes], bool] | None:
        current = _current.get()
        if current is None or current not in _open or current._describing:
            return None
        return current.send_printed if _is_handler_writing(sys._getframe(1)) else None


_LISTENER: Final = _Listener()


def _is_handler_writing(frame: FrameType | None) -> bool:
    """Not a filter, an argument's `__str__`, a finalizer or a signal handler that prints."""
    foreign = []
    while frame is not None and (code := frame.f_code) not in _dispatch_openers:
        if code.co_name in _NOT_THE_HANDLER:
            return False
        if code.co_filename not in _PLUMBING:
            foreign.append(code)
        frame = frame.f_back
    return frame is not None and (not foreign or signal_handler_codes().isdisjoint(foreign))


def _handlers_from(origin: Origin) -> tuple[list[logging.Handler], bool]:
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


def _is_unconfigured(handlers: Iterable[logging.Handler]) -> bool:
    """A library's `NullHandler` leaves the choice to the application, and so decides nothing."""
    return all(isinstance(handler, logging.NullHandler) for handler in handlers)


def _is_exported(record: logging.LogRecord, handlers: Iterable[logging.Handler]) -> bool:
    """Whether one of OpenTelemetry's handlers takes the record to the application's exporter."""
    for handler in handlers:
        if _exports(handler, record):
            return True
        behind = isinstance(handler, _HOLDERS) and _behind(handler)
        if behind and any(_exports(h, record) for h in behind) and _accepts(handler, record):
            return True
    return False


def _may_mask_later(handler: logging.Handler) -> bool:
    """Whether it holds records for a handler that runs the program's own code on their text."""
    return isinstance(handler, _HOLDERS) and any(
        each.filters or _is_custom(each) or not type(each).emit.__module__.startswith("logging")
        for each in _behind(handler)
    )


def _is_custom(handler: logging.Handler) -> bool:
    return type(handler.formatter) not in (logging.Formatter, type(None))


def _behind(handler: QueueHandler | MemoryHandler) -> list[logging.Handler]:
    if isinstance(handler, MemoryHandler):
        return [] if handler.target is None else [handler.target]
    return [h for each in list(_listeners) if each.queue is handler.queue for h in each.handlers]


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
