"""A record of `logging` as plain values of bounded size. No value makes this raise.

What the program's own formatter masks is kept out. A formatter returns one text and not the
record's fields, and running it again would show. So the fields are compared with that text: a word
that it should have had, and lacks, was masked.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

from otel_sandbox._decode import cut, printable
from otel_sandbox._protocol import Ids, LoggingRecord
from otel_sandbox._schema import FATAL, Attr
from otel_sandbox._text.redact import REDACTED
from otel_sandbox._worker import state

# With the attributes, a record must fit a request of 1 MiB, the most that some receivers take.
_BODY_BYTES: Final = 128 * 1024
_ATTRIBUTE_BYTES: Final = 256 * 1024
# So that one large value leaves room for the others.
_VALUE_BYTES: Final = _ATTRIBUTE_BYTES // 2
# About what a key, a number or an empty value takes on the wire.
_ITEM_BYTES: Final = 16
# A NUL or a lone surrogate becomes an escape of up to six bytes.
_MAX_BYTES_PER_CHARACTER: Final = 6
# Deeper than this, receivers refuse a value.
_DEEPEST: Final = 12
# Python refuses to write a longer integer in decimal, as the journal would.
_MAX_BITS: Final = 2000
_CUT: Final = "..."

_STANDARD: Final = frozenset(vars(logging.LogRecord("", 0, "", 0, "", (), None))) | {
    *("asctime", "message", "taskName"),
    # OpenTelemetry's instrumentation adds these for formatters, and they repeat the record's ids.
    *("otelServiceName", "otelSpanID", "otelTraceID", "otelTraceSampled"),
}
_MESSAGE_KEYS: Final = ("event", "message", "msg")

_WORD: Final = r"\w+"
# Redacted whole, since the text may have one of a secret's parts by chance, as in its time.
_COMPOUND: Final = r"\w(?:[\w!#$%^*+~-]|\.(?=\w))*"
_COLOUR: Final = r"(?:\x1b|\\+(?:x1b|u001b))\[[\d;]*m"
_ESCAPE: Final = r"\\+(?:u([\da-fA-F]{4})|x([\da-fA-F]{2})|[nrtbf])"
_STACK: Final = "(most recent call last)"
_FRAME: Final = r'File ".*", (line \d+.*)'
_DEEPEST_SHOWN: Final = 4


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

    `shown` is for `_masked_words`. `exception` is one that a queue has made part of the message.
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
    masked = _masked_words(message, attributes, shown) if shown else None
    is_whole = True
    if attributes:
        budget = _Budget()
        attributes, is_whole = budget.attributes(attributes), not budget.has_cut
    if masked:
        body, attributes = _without(masked, body), _without(masked, attributes)
    site = _site(
        record.name,
        record.pathname,
        record.funcName,
        record.lineno,
        record.threadName,
        record.process,
    )
    when, level = int(record.created * 1e9), severity(int(record.levelno or logging.INFO))
    if len(body) * _MAX_BYTES_PER_CHARACTER <= _BODY_BYTES:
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
            return number if number.bit_length() <= _MAX_BITS else self._string(hex(number))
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


def _masked_words(
    body: str, attributes: Mapping[Any, Any], shown: Iterable[tuple[str, bool]]
) -> set[str]:
    """`shown` has each text that was made of the record, and whether the program's code made it."""
    masked: set[str] = set()
    for text, is_custom in shown:
        expected = list(_shown_exception(attributes, text))
        if is_custom:
            expected += (body, *_printed_values(attributes, text, body))
        if changed := [value for value in expected if value not in text]:
            plain = re.sub(_COLOUR, "", text)
            found = _count(plain) | _count(re.sub(_ESCAPE, _unescaped, plain))
            for value in changed:
                masked.update(_count(re.sub(_COLOUR, "", value)) - found)
    return masked


def _without(words: set[str], value: Any) -> Any:
    """A string, or the plain values of attributes, with what holds one of `words` redacted."""
    if isinstance(value, dict):
        return {key: _without(words, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(words, item) for item in value]
    if type(value) is int and str(value) in words:
        return REDACTED
    if not isinstance(value, str):
        return value
    spans: list[tuple[int, int]] = []
    for word in re.finditer(f"{_COLOUR}|({_COMPOUND})", value):
        if word[1] and not words.isdisjoint(_count(word[1])):
            between = value[spans[-1][1] : word.start()] if spans else "\n"
            is_one = between == " " or (len(between) < 32 and not re.search(r"""[\s"']""", between))
            spans.append((spans.pop()[0] if is_one else word.start(), word.end()))
    starts, ends = (0, *(end for _, end in spans)), (*(start for start, _ in spans), None)
    return REDACTED.join(value[start:end] for start, end in zip(starts, ends, strict=True))


def shares_a_word(message: str, text: str) -> bool:
    return not _count(message).keys().isdisjoint(_count(text))


def _shown_exception(attributes: Mapping[Any, Any], text: str) -> Iterator[str]:
    """As much of it as the text shows. A formatter may leave it out, or lay it out its own way."""
    kind, message = attributes.get(Attr.EXCEPTION_TYPE), attributes.get(Attr.EXCEPTION_MESSAGE)
    if isinstance(kind, str) and isinstance(message, str) and kind.rpartition(".")[2] in text:
        yield message
    for name in (Attr.EXCEPTION_STACKTRACE, Attr.CODE_STACKTRACE):
        if isinstance(stack := attributes.get(name), str) and _STACK in text:
            has_frame = False
            for line in stack.split("\n"):
                if frame := re.search(_FRAME, line):
                    has_frame = frame[1] in text
                elif _STACK not in line and (has_frame or not line.startswith(" ")):
                    yield line


def _printed_values(
    items: Mapping[Any, Any], text: str, body: str, depth: int = 0
) -> Iterator[str]:
    """The values whose keys the text shows, as a JSON formatter does."""
    for key, value in items.items():
        if not isinstance(key, str) or key not in text or depth > _DEEPEST_SHOWN:
            continue
        label = rf"""\b{re.escape(key)}\\?["']? ?[=:]"""
        if len(re.findall(label, text)) <= len(re.findall(label, body)):
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, dict):
                yield from _printed_values(each, text, body, depth + 1)
            elif type(each) in (str, int):
                yield str(each)
            else:
                with contextlib.suppress(Exception):
                    # Only if it was shown as its text. Times and numbers have other forms.
                    if (start := str(each)[:8]) in text and not start[0].isdigit():
                        yield str(each)


def _count(text: str) -> Counter[str]:
    return Counter(re.findall(_WORD, text.casefold()))


def _unescaped(escape: re.Match[str]) -> str:
    code = escape[1] or escape[2]
    return chr(int(code, 16)) if code else " "
