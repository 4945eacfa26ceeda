"""Blocks of plain lines as OTLP log records, with no Python code run per line.

Protobuf takes a message's fields in any order, so each record is laid out as seven parts that come
from tables or are shared with its neighbours. A block is then a few slice assignments and a join.
"""

from __future__ import annotations

from functools import lru_cache
from operator import getitem
from typing import Any, Final

from otel_sandbox._otlp import messages
from otel_sandbox._otlp.wire import header, nested, varint
from otel_sandbox._schema import (
    INFO,
    Attr,
    Lines,
    SpanIds,
    line_attributes,
    record_uid,
    severity_text,
)

# Field numbers, and the tags of fields that have no length.
_LOG_RECORDS: Final = 2
_SEVERITY_TEXT: Final = 3
_BODY: Final = 5
_ATTRIBUTES: Final = 6
_KEY: Final = 1
_VALUE: Final = 2
_STRING: Final = 1
_TIME_TAG: Final = b"\x09"
_SEVERITY_TAG: Final = b"\x10"
_OBSERVED_TAG: Final = b"\x59"

_ONLY_INFO: Final = bytes([INFO])
_UID_ENDINGS: Final = [b"%03d" % number for number in range(1000)]
# Each time field up to its low byte, which comes first.
_LOW_BYTES: Final = 256
_TIME_STARTS: Final = [_TIME_TAG + bytes([low]) for low in range(_LOW_BYTES)]
_OBSERVED_STARTS: Final = [_OBSERVED_TAG + bytes([low]) for low in range(_LOW_BYTES)]
# The time and the observed time, each with its tag.
_TIMES_SIZE: Final = 18
# Three lengths of up to three bytes with their tags, and the severity's number and text.
_MAX_HEAD_SIZE: Final = 22
# Longer lines are rare and seldom share a length, so remembering their heads only costs memory.
_REMEMBERED_LENGTH: Final = 512


class _Heads(dict[int, bytes]):
    """By a line's length, all of its record that stands before its text."""

    def __init__(self, severity: int, trailer_size: int) -> None:
        text = nested(_SEVERITY_TEXT, severity_text(severity).encode())
        self._severity = _SEVERITY_TAG + varint(severity) + text
        self._trailer_size = trailer_size

    def __missing__(self, length: int) -> bytes:
        string = header(_STRING, length)
        fields = self._severity + header(_BODY, len(string) + length) + string
        head = header(_LOG_RECORDS, len(fields) + length + self._trailer_size) + fields
        if length < _REMEMBERED_LENGTH:
            self[length] = head
        return head


class _HeadsBySeverity(dict[int, _Heads]):
    def __init__(self, trailer_size: int) -> None:
        self._trailer_size = trailer_size

    def __missing__(self, severity: int) -> _Heads:
        heads = self[severity] = _Heads(severity, self._trailer_size)
        return heads


_heads: Final = lru_cache(maxsize=16)(_HeadsBySeverity)


def encode(block: Lines, run_id: str) -> bytes:
    """The block as entries of `ScopeLogs.log_records`."""
    texts = block.text.split(b"\n")
    texts.pop()
    encoded = []
    start = 0
    while start < len(texts):
        time, sequence = block.time_ns + start, block.sequence + start
        low, ending = time % _LOW_BYTES, sequence % len(_UID_ENDINGS)
        # As many lines as differ only in the time's low byte and the uid's last three digits.
        count = min(len(texts) - start, _LOW_BYTES - low, len(_UID_ENDINGS) - ending)
        if not (start and ending):
            shared = _shared(block, run_id, sequence - ending)
            heads = _heads(len(shared) + 3 + _TIMES_SIZE)
        high = (time >> 8).to_bytes(7, "little")

        parts = [b"", b"", b"", high, b"", high + shared, b""] * count
        parts[1::7] = stretch = texts[start : start + count]
        if (severities := block.severities[start : start + count]).strip(_ONLY_INFO):
            parts[0::7] = map(getitem, map(heads.__getitem__, severities), map(len, stretch))
        else:
            parts[0::7] = map(heads[INFO].__getitem__, map(len, stretch))
        parts[2::7] = _TIME_STARTS[low : low + count]
        parts[4::7] = _OBSERVED_STARTS[low : low + count]
        parts[6::7] = _UID_ENDINGS[ending : ending + count]
        encoded.append(b"".join(parts))
        start += count
    return b"".join(encoded)


def cut(block: Lines, run_id: str, size: int) -> tuple[Lines, Lines | None]:
    """The first lines, at least one, that encode to `size` bytes at most; and the rest, if any."""
    if block.line_count == 1:
        return block, None
    last = block.sequence + block.line_count
    per_line = len(_shared(block, run_id, last - last % 1000)) + 3 + _TIMES_SIZE + _MAX_HEAD_SIZE
    text, count = block.text, block.line_count
    end = len(text)
    while count > 1 and (estimate := end + count * per_line) > size:
        last_end = end
        end = text.rfind(b"\n", 0, end * size // estimate) + 1 or text.index(b"\n") + 1
        if end < last_end - end:  # Counting takes time, so it is done on the shorter side.
            count = text.count(b"\n", 0, end)
        else:
            count -= text.count(b"\n", end, last_end)
    return (block, None) if count == block.line_count else block.split(count, end)


def split(block: Lines, count: int) -> tuple[Lines, Lines]:
    """The first `count` lines, and the rest."""
    return block.split(count, len(block.text) - len(block.text.split(b"\n", count)[-1]))


def _shared(block: Lines, run_id: str, thousand: int) -> bytes:
    """What follows the times of each line, up to the last three digits of its uid."""
    return owner_of(block) + _uid_beginning(run_id, thousand)


def owner_of(block: Lines) -> bytes:
    """A log record with only the fields that all lines of the block have in common."""
    part = block.partial, block.line_end, block.merged
    return _owner(block.ids, block.stream, block.attribution, block.pid, *part)


@lru_cache(maxsize=512)
def _owner(ids: SpanIds, *source: Any) -> bytes:
    return messages.bare_log_record(ids, line_attributes(*source)).SerializeToString()


@lru_cache(maxsize=8)
def _uid_beginning(run_id: str, thousand: int) -> bytes:
    uid = messages.valid_text(record_uid(run_id, thousand)).encode()
    pair = nested(_KEY, Attr.UID.encode()) + nested(_VALUE, nested(_STRING, uid))
    return nested(_ATTRIBUTES, pair)[:-3]
