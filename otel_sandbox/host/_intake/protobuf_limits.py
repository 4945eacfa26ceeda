"""Checks a protobuf request against the limits before it is parsed.

The parser builds a whole request at once, and an empty record of two bytes takes over a hundred
in memory. Counting afterwards would be too late.
"""

from __future__ import annotations

from functools import cache
from typing import Any, Final, Literal

from otel_sandbox.host._store import batch
from otel_sandbox.host._store.batch import Batch, MalformedError

_Counted = Literal["record", "value", None]
_VALUES: Final = ("KeyValue", "AnyValue")
_VARINT: Final = 0
_LENGTH_DELIMITED: Final = 2
_FIXED_SIZES: Final = {1: 8, 5: 4}  # by wire type
_UNKNOWN_FIELD: Final[tuple[_Counted, Any]] = ("value", None)
_PARSER_DEPTH: Final = 100
_LONGEST_VARINT_BITS: Final = 70


def check(body: bytes, descriptor: Any) -> None:
    """Raises `TooLargeError`, or `MalformedError`."""
    # Whatever is counted takes two bytes or more, so usual requests need no look.
    if len(body) > 2 * min(batch.MAX_RECORDS, batch.MAX_VALUES):
        try:
            _count(Batch(), body, 0, len(body), descriptor, 0)
        except (IndexError, KeyError):
            raise MalformedError("not an OTLP request") from None


def _count(totals: Batch, body: bytes, at: int, end: int, descriptor: Any, depth: int) -> None:
    if depth > _PARSER_DEPTH:
        raise MalformedError("a value is nested too deeply")
    fields = _fields(descriptor)
    while at < end:
        tag, at = _varint(body, at)
        counted, message = fields.get(tag >> 3, _UNKNOWN_FIELD)
        if counted == "value":
            totals.expect_values(1)
        elif counted:
            totals.expect(1)
        if tag & 7 == _LENGTH_DELIMITED:
            size, at = _varint(body, at)
            if message and size:
                _count(totals, body, at, min(at + size, end), message, depth + 1)
            at += size
        elif tag & 7 == _VARINT:
            at = _varint(body, at)[1]
        else:
            at += _FIXED_SIZES[tag & 7]


@cache
def _fields(descriptor: Any) -> dict[int, tuple[_Counted, Any]]:
    """By number: what the field counts as, and its message type if it has one."""
    return {field.number: (_counted(field), field.message_type) for field in descriptor.fields}


def _counted(field: Any) -> _Counted:
    """Those fields count that take new memory each time that they occur."""
    message = field.message_type
    # Protobuf 7 has only `is_repeated`, and protobuf 5 only `label`.
    if field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED:
        return "record" if message and message.name not in _VALUES else "value"
    return "value" if message and field.containing_oneof else None


def _varint(body: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    if body[at] < 0x80:
        return body[at], at + 1
    number = 0
    for shift in range(0, _LONGEST_VARINT_BITS, 7):
        number |= (body[at] & 0x7F) << shift
        at += 1
        if body[at - 1] < 0x80:
            return number, at
    raise MalformedError("not an OTLP request")
