"""What one request, file line or stretch of a journal holds, in the form that the store takes."""

from __future__ import annotations

import contextlib
import json
import math
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import count, repeat
from typing import Final, NamedTuple

from otel_sandbox._decode import valid_utf8
from otel_sandbox._schema import (
    COUNTER_DIGITS,
    INFO,
    SCOPE,
    STREAM_SCOPE,
    STREAMS,
    Attr,
    Attributes,
    Event,
    Lines,
    Log,
    Record,
    Span,
    SpanIds,
    line_attributes,
    record_uid,
)

MAX_INTEGER: Final = 2**63 - 1  # SQLite's; OTLP's times are unsigned
# Attribute values deeper than this are refused. Protobuf's own parser stops not far beyond it.
MAX_DEPTH: Final = 24
# An empty record takes two bytes, so the limit on a body's size alone does not bound the work.
MAX_RECORDS: Final = 500_000
# The same holds for attributes and the items of arrays. A real one takes ten bytes or more.
MAX_VALUES: Final = 2_000_000
# A name is sent once and then repeated for all that is under it, in the store and in answers.
MAX_NAME: Final = 512

_UID: Final = re.compile(rf"(.{{1,{MAX_NAME}}})-([0-9]{{{COUNTER_DIGITS}}})")
_SCOPE_STREAM: Final = {scope: stream for stream, scope in STREAM_SCOPE.items()}
# Many lines in a row have the same values for these, so they are stored once, with the source.
_SHARED: Final = frozenset(
    (Attr.IOSTREAM, Attr.ATTRIBUTION, Attr.PID, Attr.PARTIAL, Attr.LINE_END, Attr.MERGED)
)
# The first of these attributes that an event has says which event it is.
_TELLS_EVENT: Final = {
    Attr.GAP_REASON: Event.GAP,
    Attr.SNAPSHOT_TRIGGER: Event.SNAPSHOT,
    Attr.ERRNO: Event.STREAM_ERROR,
    Attr.OOM_GROUP: Event.CGROUP,
    **dict.fromkeys(Attr.LINES.values(), Event.CLOSED),
    Attr.EXIT_OF_WORKER: Event.EXIT,
    Attr.IOSTREAM: Event.HELD_OPEN,
}
_COMPACT: Final = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


class MalformedError(ValueError):
    """The data is not OTLP."""


class TooLargeError(Exception):
    """The data would be taken in smaller pieces."""


class Origin(NamedTuple):
    """The worker that a resource stands for."""

    instance: str
    service: str
    resource: str  # JSON


class Source(NamedTuple):
    """All that a series of records have in common."""

    origin: Origin
    run: str  # the part of their uids before the counter; empty if they have another form
    ids: SpanIds
    scope: str
    event: str
    stream: str  # empty for records that are not output
    attributes: str  # JSON


class Row(NamedTuple):
    """What is particular to one record."""

    position: int  # the uid's counter, or else the time
    time_ns: int
    severity: int
    body: str
    attributes: str = ""  # JSON
    uid: str = ""  # only if it has no counter


# A `Row`'s fields. Lines come as plain tuples, which cost far less to make and to collect.
RowFields = tuple[int, int, int, str, str, str]


class Origins:
    """`origin_of` for the records of a journal, where many in a row have one resource."""

    def __init__(self) -> None:
        self._resource: Attributes | None = None

    def of(self, resource: Attributes) -> Origin:
        if resource is not self._resource and resource != self._resource:
            self._origin = origin_of(resource)
        self._resource = resource
        return self._origin


class Batch:
    def __init__(self) -> None:
        self.rows: defaultdict[Source, list[RowFields]] = defaultdict(list)
        self.spans: list[tuple[Origin, Span]] = []
        self.rejected = 0  # records that could not be decoded, while the others could
        self.rejection = ""  # what was wrong with the first of them
        self._announced = 0
        self._values = 0
        self._origins = Origins()

    def __len__(self) -> int:
        return len(self.spans) + sum(map(len, self.rows.values()))

    def expect(self, number: int) -> None:
        """Called before so many records or groups of them are decoded."""
        self._announced += number
        if self._announced > MAX_RECORDS:
            raise TooLargeError(f"more than {MAX_RECORDS} records in one request")

    def expect_values(self, number: int) -> None:
        self._values += number
        if self._values > MAX_VALUES:
            raise TooLargeError(f"more than {MAX_VALUES} values in one request")

    def reject(self, reason: str) -> None:
        self.rejected += 1
        self.rejection = self.rejection or reason

    def add_log(self, origin: Origin, log: Log) -> Source:
        """Adds a record whose uid, if it has one, is among its attributes."""
        own = dict(log.attributes)
        uid = text(own.pop(Attr.UID, ""))
        event = label(log.event_name or _lost_event_name(log, own))
        named = own.get(Attr.IOSTREAM)
        stream = "" if event else _SCOPE_STREAM.get(log.scope, named if named in STREAMS else "")
        shared = {key: own.pop(key) for key in sorted(_SHARED & own.keys())} if stream else {}
        counted = split_uid(uid)
        time_ns = instant(log.time_ns) or time.time_ns()
        source = Source(
            origin,
            counted[0] if counted else "",
            log.ids,
            label(log.scope),
            event,
            str(stream),
            to_json(shared) if shared else "{}",
        )
        self.rows[source].append(
            Row(
                counted[1] if counted else time_ns,
                time_ns,
                log.severity,
                text(log.body),
                to_json(own) if own else "",
                "" if counted else uid,
            )
        )
        return source

    def _add_lines(self, origin: Origin, run: str, block: Lines) -> None:
        attributes = line_attributes(
            block.stream, block.attribution, block.pid, block.partial, block.line_end, block.merged
        )
        encoded = _shared_json(*sorted(attributes.items()))
        source = Source(
            origin, run, block.ids, STREAM_SCOPE[block.stream], "", block.stream, encoded
        )
        severities = block.severities or bytes([INFO]) * block.line_count
        counters, times = count(block.sequence), count(block.time_ns)
        lines, blank = text(block.text).split("\n"), repeat("")
        self.rows[source] += zip(counters, times, severities, lines, blank, blank, strict=False)

    def add_record(self, run: str, record: Record) -> None:
        """Adds one of a journal's."""
        origin = self._origins.of(record.resource)
        if isinstance(record, Span):
            if record.ids.trace_id and record.ids.span_id:
                self.spans.append((origin, record))
        elif isinstance(record, Lines):
            self._add_lines(origin, run, record)
        else:
            attributes = {**record.attributes, Attr.UID: record_uid(run, record.sequence)}
            self.add_log(origin, record._replace(attributes=attributes))

    def add_span(self, origin: Origin, span: Span) -> None:
        if not span.ids.trace_id or not span.ids.span_id:
            raise MalformedError("a span has no valid trace id or span id")
        self.spans.append((origin, span))


@lru_cache(maxsize=256)
def _shared_json(*attributes: tuple[str, object]) -> str:
    return to_json(dict(attributes))


def _lost_event_name(log: Log, attributes: dict[str, object]) -> object:
    """Forwarders that are older than the field drop it, or move it to an attribute."""
    if moved := attributes.pop("otel.event.name", "") or attributes.pop("event.name", ""):
        return moved
    if log.scope != SCOPE or Attr.CODE_LINE in attributes:  # A logger may have our name.
        return ""
    if told := next((event for name, event in _TELLS_EVENT.items() if name in attributes), ""):
        return told
    if not log.ids.span_id:
        return Event.CAPTURE_END
    if Attr.EXIT_CAUSE in attributes:
        return Event.EXIT
    return Event.CALL_RUNNING if Attr.TOOL_NAME in attributes else ""


def origin_of(resource: Attributes) -> Origin:
    service = label(resource.get(Attr.SERVICE_NAME, ""))
    stand_in = [service, text(resource.get("host.name", "")), text(resource.get(Attr.PID, ""))]
    instance = text(resource.get(Attr.INSTANCE_ID, "")) or "/".join(filter(None, stand_in))
    return Origin(label(instance) or "unknown", service, to_json(resource))


def split_uid(uid: str) -> tuple[str, int] | None:
    """The run and the counter, if the uid has that form."""
    match = _UID.fullmatch(uid)
    return (match[1], int(match[2])) if match else None


def id_number(raw: bytes, size: int) -> int:
    """OTLP says to treat an invalid id as no id."""
    return int.from_bytes(raw, "big") if len(raw) == size else 0


def span_ids(trace_id: bytes, span_id: bytes, flags: int) -> SpanIds:
    """With an invalid trace id, a record is on no span."""
    trace = id_number(trace_id, 16)
    return SpanIds(trace, id_number(span_id, 8) if trace or not trace_id else 0, flags & 0xFF)


def instant(time_ns: int) -> int:
    return min(max(time_ns, 0), MAX_INTEGER)


def text(value: object) -> str:
    """Any value as text that SQLite can hold and search to its end."""
    if isinstance(value, str):
        is_plain = value.isascii() and "\0" not in value
        return value if is_plain else text(value.encode(errors="backslashreplace"))
    if isinstance(value, bytes):
        return valid_utf8(value).decode()
    if value is None:
        return ""
    plain = _plain(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def label(name: object) -> str:
    return text(name[:MAX_NAME] if isinstance(name, str) else name)[:MAX_NAME]


def to_json(value: object) -> str:
    with contextlib.suppress(TypeError, ValueError):  # Nearly all is plain as it is.
        encoded = _COMPACT.encode(value)
        if "\\u0000" not in encoded and (encoded.isascii() or encoded.encode()):
            return encoded
    return _COMPACT.encode(_plain(value))


def _plain(value: object) -> object:
    if isinstance(value, str | bytes):
        return text(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
