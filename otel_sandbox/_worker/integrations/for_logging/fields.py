"""A record of `logging` as plain values of bounded size. No value makes this raise."""

from __future__ import annotations

import functools
import logging
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from otel_sandbox._decode import cut, printable
from otel_sandbox._protocol import Ids, LoggingRecord
from otel_sandbox._schema import FATAL, Attr
from otel_sandbox._worker import state
from otel_sandbox._worker.integrations.for_logging import masks

# With the attributes, a record must fit a request of 1 MiB, the most that some receivers take.
_BODY_BYTES: Final = 128 * 1024
_ATTRIBUTE_BYTES: Final = 256 * 1024
# So that one large value leaves room for the others.
_VALUE_BYTES: Final = _ATTRIBUTE_BYTES // 2
# About what a key, a number or an empty value takes on the wire.
_ITEM_BYTES: Final = 16
# A NUL or a lone surrogate becomes an escape of up to six bytes.
MAX_BYTES_PER_CHARACTER: Final = 6
# Deeper than this, receivers refuse a value.
_DEEPEST: Final = 12
# Python refuses to write a longer integer in decimal, as the journal would.
MAX_BITS: Final = 2000
_CUT: Final = "..."

_STANDARD: Final = frozenset(vars(logging.LogRecord("", 0, "", 0, "", (), None))) | {
    *("asctime", "message", "taskName"),
    # OpenTelemetry's instrumentation adds these for formatters, and they repeat the record's ids.
    *("otelServiceName", "otelSpanID", "otelTraceID", "otelTraceSampled"),
}
_MESSAGE_KEYS: Final = ("event", "message", "msg")


@functools.lru_cache(maxsize=64)
def severity(level: int) -> int:
    """DEBUG is 5 and each level above it four more. Levels in between use the steps in between."""
    return min(max(1 + level // 10 * 4 + min(level % 10, 3), 1), FATAL + 3)


def describe(
    record: logging.LogRecord,
    ids: Ids,
    shown: Sequence[tuple[str, bool]] = (),
    exception: Mapping[str, Any] | None = None,
) -> tuple[list[LoggingRecord], bool]:
    """The record, in fragments if its message is long, and whether all of it is there.

    `shown` is for `masks`. `exception` is one that a queue has made part of the message.
    """
    values = vars(record)
    attributes = {} if _STANDARD.issuperset(values) else _extras(values)
    exc_info: Any = record.exc_info
    if isinstance(record.msg, dict) and not record.args:
        body, items = _split_mapping(record.msg)
        exc_info = exc_info or items.pop("exc_info", None)
        attributes |= items
        # Without a message of its own, the body is our text of the items.
        message = body if len(items) < len(record.msg) else ""
    else:
        body = message = _message(record)
    if exception:
        attributes = {**exception, **attributes}
        body = body.removesuffix(f"\n{exception.get(Attr.EXCEPTION_STACKTRACE)}")
    if exc_info or record.exc_text:
        attributes = _exception(exc_info, record.exc_text) | attributes
    if record.stack_info:
        attributes[Attr.CODE_STACKTRACE] = record.stack_info
    masked = masks.masked_words(message, attributes, shown) if shown else None
    is_whole = True
    if attributes:
        budget = _Budget()
        attributes, is_whole = budget.attributes(attributes), not budget.has_cut
    if masked:
        body, attributes = masks.without(masked, body), masks.without(masked, attributes)
    site = _site(
        record.name,
        record.pathname,
        record.funcName,
        record.lineno,
        record.threadName,
        record.process,
    )
    when, level = int(record.created * 1e9), severity(int(record.levelno or logging.INFO))
    if len(body) * MAX_BYTES_PER_CHARACTER <= _BODY_BYTES:
        return [LoggingRecord(ids, site, when, level, printable(body), attributes)], is_whole
    parts = cut(_redacted(body), _BODY_BYTES)
    later = {Attr.PARTIAL: True} if len(parts) > 1 else {}
    return [
        LoggingRecord(ids, site, when + n, level, part.decode(), later if n else attributes | later)
        for n, part in enumerate(parts)
    ], is_whole


def exception_of(record: logging.LogRecord) -> dict[str, Any]:
    return _exception(record.exc_info, record.exc_text)


def _extras(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {k: v for k, v in values.items() if k not in _STANDARD and str(k)[:1] != "_"}


@functools.lru_cache(maxsize=1024)
def _site(
    logger: object, file: object, function: object, line: object, thread: object, pid: object
) -> tuple[str, str, str, int, str, int]:
    """A record that was made by hand may lack any of them."""
    return (
        printable(_text(logger or "root")),
        printable(_text(file or "")),
        printable(_text(function or "")),
        line if type(line) is int else 0,
        printable(_text(thread or "")),
        pid if type(pid) is int else 0,
    )


def _message(record: logging.LogRecord) -> str:
    formatted = vars(record).get("message")
    if isinstance(formatted, str):
        return formatted
    try:
        return _text(record.getMessage())
    except Exception:
        arguments = record.args if isinstance(record.args, tuple) else (record.args,)
        shown = ", ".join(_text(argument, repr) for argument in arguments)
        return _text(record.msg) + (f" % ({shown})" if record.args else "")


def _split_mapping(message: dict[Any, Any]) -> tuple[str, dict[Any, Any]]:
    """structlog and JSON loggers pass a whole event as the message."""
    items = dict(message)
    key = next((key for key in _MESSAGE_KEYS if isinstance(items.get(key), str)), None)
    if key is not None:
        return items.pop(key), items
    # The text of a mapping would hide from the relay which values lie under keys like "password".
    return _text(state.redactor().attributes(items)), items


def _exception(exc_info: Any, formatted: str | None) -> dict[str, Any]:
    error = exc_info[1] if isinstance(exc_info, tuple) and len(exc_info) == 3 else exc_info
    if error is True:
        error = sys.exc_info()[1]
    if not isinstance(error, BaseException):
        return {Attr.EXCEPTION_STACKTRACE: formatted} if formatted and not exc_info else {}
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return {
        Attr.EXCEPTION_TYPE: module + kind.__qualname__,
        Attr.EXCEPTION_MESSAGE: _text(error),
        Attr.EXCEPTION_STACKTRACE: formatted or _text(error, _traceback),
    }


def _traceback(error: Any) -> str:
    return "".join(traceback.format_exception(error)).removesuffix("\n")


def _text(value: object, convert: Callable[[Any], str] = str) -> str:
    try:
        text = convert(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"
    return text if type(text) is str else str.__str__(text)


def _redacted(text: str) -> bytes:
    """The relay redacts too, but it could not recognise a secret that a cut had halved."""
    return printable(state.redactor().text(text)).encode()


class _Budget:
    """Copies values until the room for one record's attributes is used up."""

    def __init__(self) -> None:
        self.has_cut = False
        self._room = _ATTRIBUTE_BYTES

    def attributes(self, attributes: Mapping[Any, Any]) -> dict[str, Any]:
        copied: dict[str, Any] = self._container(attributes, ())
        return copied | {Attr.TRUNCATED: True} if self.has_cut else copied

    def _value(self, value: Any, parents: tuple[int, ...]) -> Any:
        self._room -= _ITEM_BYTES
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            number = int.__int__(value)
            return number if number.bit_length() <= MAX_BITS else self._string(hex(number))
        if isinstance(value, float):
            return float.__float__(value)
        if isinstance(value, bytes | bytearray):
            return self._string(value.decode(errors="backslashreplace"))
        if not isinstance(value, Mapping | list | tuple | set | frozenset):
            return self._string(_text(value))
        if id(value) in parents:
            return _CUT
        if len(parents) >= _DEEPEST:
            self.has_cut = True
            return _CUT
        try:
            return self._container(value, (*parents, id(value)))
        except Exception:  # Another thread is changing it, or it is the program's own kind.
            return f"<unprintable {type(value).__name__}>"

    def _container(self, items: Any, parents: tuple[int, ...]) -> Any:
        is_mapping = isinstance(items, Mapping)
        keys, values = [], []
        for item in items:
            if self._room <= 0:
                self.has_cut = True
                break
            if is_mapping:
                keys.append(self._string(_text(item)))
            values.append(self._value(items[item] if is_mapping else item, parents))
        return dict(zip(keys, values, strict=True)) if is_mapping else values

    def _string(self, text: str) -> str:
        room = max(min(self._room, _VALUE_BYTES), _ITEM_BYTES * 8)
        text = printable(text)
        data = text.encode()
        if len(data) > room:
            data = _redacted(text)
            if len(data) > room:
                self.has_cut = True
                # Both ends: a traceback names its exception last.
                data = data[: room // 2] + _CUT.encode() + data[-(room // 2) :]
            text = data.decode(errors="ignore")
        self._room -= len(data)
        return text
