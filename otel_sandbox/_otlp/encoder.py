"""Records to OTLP requests, by way of encoded pieces that can be batched by their exact size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from google.protobuf.message import Message

from otel_sandbox._diagnosis.length_limits import NO_LIMITS, LengthLimits
from otel_sandbox._otlp import lines, messages
from otel_sandbox._otlp.wire import header, nested
from otel_sandbox._schema import Attributes, Lines, Log, Record, Span

# Requests for logs and for traces number their fields alike: at each level, field 1 describes a
# group and field 2 holds its members.
_RESOURCE_GROUPS: Final = 1
_DESCRIPTION: Final = 1
_MEMBERS: Final = 2
_SCHEMA_URL: Final = 3
_GROUP_HEADERS_SIZE: Final = 10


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
                first, rest = lines.cut(rest, self._run_id, room)
                yield Piece(first, resource, scope, lines.encode(first, self._run_id))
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
            piece._replace(record=block, content=lines.encode(block, self._run_id))
            for block in lines.split(piece.record, count)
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
