"""Records to OTLP requests, by way of encoded pieces that can be batched by their exact size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from operator import getitem
from typing import Any, Final, NamedTuple

from google.protobuf.message import Message

from otel_sandbox._diagnosis.length_limits import NO_LIMITS, LengthLimits
from otel_sandbox._otlp import messages
from otel_sandbox._otlp.messages import header, nested, varint
from otel_sandbox._schema import (
    INFO,
    Attr,
    Attributes,
    Lines,
    Log,
    Record,
    Span,
    SpanIds,
    line_attributes,
    record_uid,
    severity_text,
)

# Requests for logs and for traces number their fields alike: at each level, field 1 describes a
# group and field 2 holds its members.
_RESOURCE_GROUPS: Final = 1
_DESCRIPTION: Final = 1
_MEMBERS: Final = 2
_SCHEMA_URL: Final = 3
_GROUP_HEADERS_SIZE: Final = 10

# In a log record: field numbers, and the tags of fields that have no length.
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


class Piece(NamedTuple):
    """One record, or some lines of a block, ready to go into a request."""

    record: Record
    resource: bytes
    scope: bytes
    content: bytes

    @property
    def record_count(self) -> int:
        return self.record.line_count if isinstance(self.record, Lines) else 1

    @property
    def time_ns(self) -> int:
        return time_of(self.record)

    @property
    def group_size(self) -> int:
        """What a request grows by, at most, for the first piece of this resource and scope."""
        return len(self.resource) + len(self.scope) + _GROUP_HEADERS_SIZE


class Encoder:
    """Encodes the records of one run."""

    def __init__(self, run_id: str, limits: LengthLimits = NO_LIMITS) -> None:
        self._limits = limits
        self._run_id = run_id
        self._headings = messages.Headings(_describe, lambda url: nested(_SCHEMA_URL, url.encode()))

    def pieces(self, record: Record, size: int) -> Iterator[Piece]:
        """Each fits a request of `size` bytes, unless it is a single line, log record or span."""
        resource, scope = self._headings.of(record)
        if isinstance(record, Lines):
            room = max(size - len(resource) - len(scope) - _GROUP_HEADERS_SIZE, 0)
            rest: Lines | None = record
            while rest is not None:
                first, rest = _cut(rest, self._run_id, room)
                yield Piece(first, resource, scope, _encode_lines(first, self._run_id))
        else:
            message = (
                messages.log_record(self._limits.log(record), self._run_id)
                if isinstance(record, Log)
                else messages.span(self._limits.span(record))
            )
            yield Piece(record, resource, scope, nested(_MEMBERS, message.SerializeToString()))

    def split(self, piece: Piece, count: int) -> list[Piece]:
        """A piece as its first `count` lines and its other lines, if it has any."""
        if not isinstance(piece.record, Lines) or not 0 < count < piece.record_count:
            return [piece]
        return [
            piece._replace(record=block, content=_encode_lines(block, self._run_id))
            for block in split_lines(piece.record, count)
        ]


def time_of(record: Record) -> int:
    return record.end_ns if isinstance(record, Span) else record.time_ns


def request(pieces: Iterable[Piece]) -> bytes:
    """An export request of one signal.

    Records keep their order within a resource, even if a scope must then be named many times:
    some backends refuse a record that is much older than the one before it.
    """
    groups: dict[bytes, list[list[bytes]]] = {}
    for _, resource, scope, content in pieces:
        scopes = groups.setdefault(resource, [])
        if not scopes or scopes[-1][0] != scope:
            scopes.append([scope])
        scopes[-1].append(content)
    parts = []
    for resource, scopes in groups.items():
        members = [resource]
        for contents in scopes:
            members += [header(_MEMBERS, sum(map(len, contents))), *contents]
        parts += [header(_RESOURCE_GROUPS, sum(map(len, members))), *members]
    return b"".join(parts)


def empty_request(resource: Attributes) -> bytes:
    """A request of either signal with no records. Some servers refuse a body of no bytes."""
    return nested(_RESOURCE_GROUPS, _describe(messages.resource(resource)))


def _describe(message: Message) -> bytes:
    return nested(_DESCRIPTION, message.SerializeToString())


class _Heads(dict[int, bytes]):
    """By a line's length, all of its record that stands before its text."""

    def __init__(self, severity: int, trailer_size: int) -> None:
        text = nested(_SEVERITY_TEXT, severity_text(severity).encode())
        self._severity = _SEVERITY_TAG + varint(severity) + text
        self._trailer_size = trailer_size

    def __missing__(self, length: int) -> bytes:
        string = header(_STRING, length)
        fields = self._severity + header(_BODY, len(string) + length) + string
        head = header(_MEMBERS, len(fields) + length + self._trailer_size) + fields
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


def _encode_lines(block: Lines, run_id: str) -> bytes:
    """The block as entries of `ScopeLogs.log_records`, with no Python code run per line.

    Protobuf takes a message's fields in any order, so each record is laid out as seven parts that
    come from tables or are shared with its neighbours. That is a few slice assignments and a join.
    """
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


def _cut(block: Lines, run_id: str, size: int) -> tuple[Lines, Lines | None]:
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


def split_lines(block: Lines, count: int) -> tuple[Lines, Lines]:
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
