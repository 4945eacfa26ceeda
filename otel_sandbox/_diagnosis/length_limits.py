"""Cuts long attribute values. The SDK keeps a value's start, but of a tail the end matters."""

from __future__ import annotations

from typing import Final, NamedTuple

from otel_sandbox._diagnosis.tail import split_tail
from otel_sandbox._schema import Attr, Attributes, Log, Span, Stream

# Characters. Backends refuse a whole record for 32 kB in one attribute, or 64 kB in all of them.
_LONGEST_REPEAT: Final = 4096
# Other languages' stack traces begin with the error. Python's end with it.
_PYTHON_TRACEBACK: Final = "Traceback (most recent call last)"


class LengthLimits(NamedTuple):
    """In characters, as in the SDK. None is no limit."""

    record: int | None = None  # of a log record's or a span's own attributes
    event: int | None = None  # of those of a span's events

    def log(self, log: Log) -> Log:
        if self.record is None:
            return log
        return log._replace(attributes=limited(log.attributes, self.record))

    def span(self, span: Span) -> Span:
        """For spans that the SDK never saw, such as those that the relay closes."""
        if self == NO_LIMITS:
            return span
        events = (e._replace(attributes=limited(e.attributes, self.event)) for e in span.events)
        return span._replace(attributes=limited(span.attributes, self.record), events=tuple(events))


NO_LIMITS: Final = LengthLimits()


def limited(attributes: Attributes, limit: int | None) -> Attributes:
    if limit is None:
        return attributes
    tails = {
        name: _end_of_tail(attributes, stream, limit)
        for stream, name in Attr.TAIL.items()
        if name in attributes
    }
    return {name: _cut(name, value, limit) for name, value in attributes.items()} | tails


def without_long_repeats(body: object, attributes: Attributes) -> Attributes:
    """A log record's attributes, with those cut short whose whole text is in its body too."""
    if not isinstance(body, str) or len(body) <= _LONGEST_REPEAT:
        return attributes
    return {
        name: _cut(name, value, _LONGEST_REPEAT)
        if isinstance(value, str) and value.strip() in body
        else value
        for name, value in attributes.items()
    }


def _end_of_tail(output: Attributes, stream: Stream, limit: int) -> str:
    text = str(output[Attr.TAIL[stream]])
    own, ambiguous = split_tail(output, stream)
    if not ambiguous or len(text) - len(own) <= limit:
        return _end(text, limit)
    # Without the label before it, another call's output would pass for this call's.
    label = text[len(own) : -len(ambiguous)].lstrip("\n")
    return (label + _end(ambiguous, limit - len(label)))[:limit]


def _end(text: str, size: int) -> str:
    return text[max(len(text) - size, 0) :]


def _cut(name: str, value: object, limit: int) -> object:
    if isinstance(value, list | tuple):
        return [_cut(name, item, limit) for item in value]
    if isinstance(value, dict):
        return {key: _cut(name, item, limit) for key, item in value.items()}
    if not isinstance(value, str | bytes) or len(value) <= limit:
        return value
    if name == Attr.EXCEPTION_STACKTRACE and isinstance(value, str) and _PYTHON_TRACEBACK in value:
        return _end(value, limit)
    return value[:limit]
