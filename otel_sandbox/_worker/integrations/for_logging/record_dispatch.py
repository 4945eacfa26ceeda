"""Follows one log record through the program's handlers, and sends it to the relay once.

It is sent with the first bytes that a handler prints for it, or else when the handlers are done. By
then their filters have run, and a formatter has turned its arguments into text, which we
reuse: `__str__` runs no more often than without us. Where a queue or a buffer keeps it for
handlers that may mask a secret, it is sent when they have had it.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from logging.handlers import MemoryHandler
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Final, TypeVar

from opentelemetry import trace

from otel_sandbox._protocol import NO_CALL, WORKER, Bridged, Ids
from otel_sandbox._schema import Stream
from otel_sandbox._worker import installed
from otel_sandbox._worker.calls import ids_of
from otel_sandbox._worker.faults import contained, signal_handler_codes
from otel_sandbox._worker.integrations.for_logging import fields, handler_lookup, masks
from otel_sandbox._worker.sdk.exporting import is_exporting
from otel_sandbox._worker.streams import taps

if TYPE_CHECKING:
    from otel_sandbox._worker.session import Session

Function = TypeVar("Function", bound=Callable[..., Any])

# On the copy that crosses a queue, perhaps to another process. Handlers never see it. It is True,
# or if the record is still to be sent, what is known only here: its call, its span, its exception.
_SENT_MARK: Final = "_otel_sandbox_sent"
_Origin = tuple[int, Ids, dict[str, Any]]
# The stream offers a longer write in pieces.
_WHOLE_WRITE: Final = 64 * 1024
# An argument's `__str__` may log, and that record's arguments may too. This ends the chain.
MAX_NESTED: Final = 2
# What a function with one of these names prints is not the record, even if a handler called it.
_NOT_THE_HANDLER: Final = frozenset(
    ("__del__", "__repr__", "__str__", "filter", "format", "getMessage", "handleError")
)
_PLUMBING: Final = frozenset(
    code.co_filename
    for code in (logging.Handler.format.__code__, taps.Taps.flush.__code__, sys._getframe().f_code)
)

_current: Final[ContextVar[RecordDispatch | None]] = ContextVar(
    "otel_sandbox.dispatch", default=None
)
_open: Final[set[RecordDispatch]] = set()
_dispatch_openers: Final[set[CodeType]] = set()
# Records that have reached the relay whole, or that the application exports itself, by `id`.
# A mark on the record would show up in JSON formatters.
_delivered: Final[dict[int, weakref.ref[logging.LogRecord]]] = {}

os.register_at_fork(after_in_child=_open.clear)


def opens_dispatch(function: Function) -> Function:
    """Marks where the search of the stack for a handler's frames stops."""
    _dispatch_openers.add(function.__code__)
    return function


def _note_delivered(record: logging.LogRecord) -> None:
    _delivered[id(record)] = weakref.ref(record, functools.partial(_delivered.pop, id(record)))


def of(record: logging.LogRecord) -> RecordDispatch | None:
    """The dispatch that the record is on in this thread."""
    current = _current.get()
    if current is None or current not in _open:  # A task keeps the context that it was made in.
        return None
    return current if record is current.record or record is current.accepted else None


class RecordDispatch:
    def __init__(self, record: logging.LogRecord, origin: handler_lookup.Origin) -> None:
        self.record = record
        self.accepted: logging.LogRecord | None = None
        self._origin = origin
        self._session: Session | None = None
        self._delivered = False
        self._tried = False
        self._describing = False
        self._depth = 0
        self._handler: logging.Handler | None = None
        self._formatted = ""
        self._shown: list[tuple[str, bool]] = []
        self._logged_in: _Origin | None = None

    def __enter__(self) -> RecordDispatch:
        outer = _current.get()
        if outer is not None:
            self._depth = outer._depth + outer._describing
        self._token = _current.set(self)
        if isinstance(self.record, logging.LogRecord) and not sys.is_finalizing():
            with contained:
                self._begin()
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
        if self._depth >= MAX_NESTED:
            return
        # A forked child joins the relay here, which must not happen under a handler's lock.
        session = installed.session()
        if session is None or not session.settings.logging:
            return
        # With `logger_provider=`, what an exporter logs would be handed back to that exporter.
        if session.hides_exports and is_exporting():
            return
        self._handlers, self._reaches_root = handler_lookup.handlers_from(self._origin)
        self._delivered = id(record) in _delivered or handler_lookup.is_exported(
            record, self._handlers
        )
        self._session = session
        _open.add(self)
        for handler in self._handlers:
            # Its `handle` may print without calling the one that we have wrapped.
            handle = getattr(type(handler), "handle", None)
            if handle is not logging.Handler.handle and handle is not logging.NullHandler.handle:
                self.before_handler(handler)

    def __exit__(self, *_: object) -> None:
        try:
            with contained:
                self._send_if_wanted()
        finally:
            _open.discard(self)
            _current.reset(self._token)
        if self._delivered:
            _note_delivered(self.record)

    def before_handler(self, handler: logging.Handler) -> None:
        """Has the handler's writes offered to us, so that its line is not recorded as well."""
        self._handler = handler
        if self._session is not None:
            with contained:
                self._session.taps.listen(_LISTENER, getattr(handler, "stream", None))

    def accept(self, record: logging.LogRecord) -> None:
        """A handler's filters have let it through, perhaps as another record."""
        self.accepted = record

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
            is_wanted = self.accepted is not None or handler_lookup.is_unconfigured(self._handlers)
        if is_wanted:
            self._send(None, b"")

    def _leave_in_buffer(self, session: Session) -> bool:
        for handler in self._handlers:
            held = handler.buffer[-1:] if isinstance(handler, MemoryHandler) else ()
            if self.accepted in held and handler_lookup.may_mask_later(handler):
                vars(self.accepted)[_SENT_MARK] = (*_place(session), {})
                return True
        return False

    def send_before_queueing(self, handler: logging.Handler, prepared: object) -> None:
        """Here the span and the exception are still known, and a crash cannot overtake it."""
        session, is_record = self._session, isinstance(prepared, logging.LogRecord)
        if session and is_record and not self._delivered and handler_lookup.may_mask_later(handler):
            exception = fields.exception_of(self.accepted or self.record)
            vars(prepared)[_SENT_MARK] = (*_place(session), exception)
            self._delivered = True
            return
        self._send(None, b"")
        if self._delivered and is_record:
            vars(prepared)[_SENT_MARK] = True

    def send_printed(self, stream: Stream, data: bytes) -> bool:
        """False if the bytes must go through the pipe, and so be recorded as lines."""
        with contained:
            return self._send(stream, data)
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
        return text if masks.shares_a_word(message, text) else None


def _place(session: Session) -> tuple[int, Ids]:
    """The key of the call that is logging, and the ids of its span."""
    call = installed.current_call() if session.calls.count else None
    key = session.ended_calls.key_in_context() if session.ended_calls else None
    span = trace.get_current_span()
    ids = (0, 0, 0) if span is trace.INVALID_SPAN else ids_of(span)
    if call is None:
        return key or (NO_CALL if session.is_in_another_rollout() else WORKER), ids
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
