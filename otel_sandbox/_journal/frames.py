"""Records as checksummed frames, and finding them again in bytes that may be damaged. No I/O.

Blocks of lines are stored as they are, and everything else as strict JSON. Any change here is a
new format version, and the old one must still be read.
"""

from __future__ import annotations

import binascii
import json
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple
from zlib import crc32

from otel_sandbox._journal.folder import Lane
from otel_sandbox._schema import (
    Attr,
    Attributes,
    Attribution,
    Event,
    Lines,
    Log,
    Record,
    Span,
    SpanEvent,
    SpanIds,
    SpanLink,
    Stream,
)

RESOURCE: Final = 1
LINES: Final = 2
LOG: Final = 3
SPAN: Final = 4
# Stands for frames that were thinned out. Its `sequence` is the offset at which they ended.
SKIP: Final = 5

# UTF-8 has neither 0xFF nor 0xFE, so a workload cannot print something that passes for a frame.
_MAGIC: Final = b"\xffSB\xfe"
# Magic, kind, payload size, sequence, record count, resource key, payload checksum.
_FIELDS: Final = struct.Struct("<4sBIQIQI")
# The header has a checksum of its own, which tells a damaged size from a half-written frame.
_HEADER: Final = struct.Struct(_FIELDS.format + "I")
_HEADER_SIZE: Final = _HEADER.size

# Large enough to make system calls rare, small enough to throw away after one record.
_WINDOW: Final = 64 * 1024

Reason = Literal["journal_corrupt", "journal_torn", "journal_removed"]
ReadAt = Callable[[int, int], bytes]  # (size, offset), as `os.pread` takes them

# Trace id, span id, flags, stream, attribution, pid, time, partial, has severities.
_BLOCK: Final = struct.Struct("<16sQIBBIQB?")
BLOCK_OVERHEAD: Final = _HEADER_SIZE + _BLOCK.size
# A name is stored as its index here.
_STREAMS: Final[tuple[tuple[Stream, bool], ...]] = (
    ("stdout", False),
    ("stderr", False),
    ("stdout", True),  # merged, from format 3
)
_ATTRIBUTIONS: Final[tuple[Attribution, ...]] = (
    "child",
    "context",
    "sole_call",
    "ambiguous",
    "worker",
)
# `partial` and `line_end` are stored as their index here. Format 1 has only the first two.
_PARTS: Final = ((False, None), (True, None), (True, False), (True, True))
_PLAIN: Final = frozenset({str, int, bool, type(None)})

_NO_END: Final = b'},0,0,"",['  # after its attributes: the end, the status and its message
_TOOL: Final = f'"{Attr.TOOL_NAME}":'.encode()
_PROCESS: Final = f'"{Attr.EXECUTABLE}":'.encode()
_ROUTINE: Final = tuple(f',"{name}"]'.encode() for name in (Event.CLOSED, Event.CALL_RUNNING))
_CODE_0: Final = f'"{Attr.EXIT_CODE}":0'.encode()
_EXITED: Final = f'"{Attr.EXIT_CAUSE}":"exited"'.encode()
_OF_WORKER: Final = f'"{Attr.EXIT_OF_WORKER}":'.encode()

_to_json: Final = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_scan_json: Final = json.JSONDecoder().raw_decode


class Frame(NamedTuple):
    start: int
    end: int
    kind: int
    sequence: int
    records: int  # how many log records or spans in it are to be sent
    resource_key: int
    payload: bytes | None  # None if it fails its checksum


class Rubble(NamedTuple):
    """Bytes that hold no whole frame."""

    start: int
    end: int
    reason: Reason  # if torn, nothing follows, so a live writer may yet complete it
    sequence_end: int = 0  # the sequence number after its last, if its header is whole


def pack(kind: int, sequence: int, records: int, resource_key: int, payload: bytes) -> bytes:
    head = _FIELDS.pack(_MAGIC, kind, len(payload), sequence, records, resource_key, crc32(payload))
    return b"".join((head, crc32(head).to_bytes(4, "little"), payload))


def unpack(data: bytes) -> Frame:
    """What `pack` made, where nothing can have damaged it."""
    _, kind, _, sequence, records, resource_key, _ = _FIELDS.unpack_from(data)
    return Frame(0, len(data), kind, sequence, records, resource_key, data[_HEADER_SIZE:])


def pack_thinned(kept: Iterable[Frame], size: int) -> bytes:
    """A segment that had `size` bytes, with only these frames. It always begins with a skip."""
    parts, end = [], None
    for start, stop, kind, sequence, records, resource_key, payload in kept:
        if start != end:
            parts.append(pack(SKIP, start, 0, 0, b""))
        parts.append(pack(kind, sequence, records, resource_key, payload or b""))
        end = stop
    return b"".join((*parts, pack(SKIP, size, 0, 0, b"")))


def scan(read_at: ReadAt, start: int, end: int) -> Iterator[Frame | Rubble]:
    """Account for every byte of a file of `end` bytes from the offset `start`, in order.

    Offsets in a thinned segment are those that it had before.
    """
    first = _header(read_at(_HEADER_SIZE, 0), 0)
    return (_scan_thinned if first and first[1] == SKIP else _scan)(read_at, start, end)


def _scan_thinned(read_at: ReadAt, start: int, end: int) -> Iterator[Frame | Rubble]:
    offset = 0
    for piece in _scan(read_at, 0, end):
        after = offset + piece.end - piece.start
        if isinstance(piece, Frame) and piece.kind == SKIP:
            after = piece.sequence
        if after > start:
            yield piece._replace(start=max(offset, start), end=after)
        offset = after


def _scan(read_at: ReadAt, start: int, end: int) -> Iterator[Frame | Rubble]:
    window, offset = b"", 0  # `start` lies at this offset of the window
    while start < end:
        if offset + _HEADER_SIZE > len(window):
            window, offset = read_at(min(_WINDOW, end - start), start), 0
        header = _header(window, offset)
        if header is None:
            resume = _next_header(read_at, start + 1, end)
            yield Rubble(start, resume, "journal_torn" if resume == end else "journal_corrupt")
            start, window = resume, b""
            continue
        _, kind, size, sequence, records, resource_key, checksum, _ = header
        stop = start + _HEADER_SIZE + size
        offset += _HEADER_SIZE + size
        if offset <= len(window):
            payload = window[offset - size : offset]
        elif stop > end or len(payload := read_at(size, stop - size)) < size:
            yield Rubble(start, end, "journal_torn", sequence + records)
            return
        intact = payload if crc32(payload) == checksum else None
        yield Frame(start, stop, kind, sequence, records, resource_key, intact)
        start = stop


def _header(data: bytes, offset: int) -> tuple[Any, ...] | None:
    if offset + _HEADER_SIZE > len(data):
        return None
    fields = _HEADER.unpack_from(data, offset)
    is_whole = fields[0] == _MAGIC and fields[-1] == crc32(data[offset : offset + _FIELDS.size])
    return fields if is_whole else None


def _next_header(read_at: ReadAt, start: int, end: int) -> int:
    while len(data := read_at(min(_WINDOW, end - start), start)) >= _HEADER_SIZE:
        found = data.find(_MAGIC)
        while found >= 0:
            if _header(data, found):
                return start + found
            found = data.find(_MAGIC, found + 1)
        start += len(data) - _HEADER_SIZE + 1
    return end


def lane_of(record: Record) -> Lane:
    if isinstance(record, Lines):
        return "lines"
    if isinstance(record, Span):
        return "spans"
    return "events" if record.event_name else "lines"


def encode(record: Record) -> tuple[int, int, bytes]:
    """A record's frame kind, record count and payload."""
    if isinstance(record, Lines):
        return LINES, record.line_count, _encode_lines(record)
    if isinstance(record, Log):
        return LOG, 1, _encode_log(record)
    is_to_be_sent = bool(record.end_ns) and not record.exported_by_application
    return SPAN, is_to_be_sent, _encode_span(record)


def decode(frame: Frame, resource: Attributes) -> Record | None:
    """The frame's record, or None if it holds none that can be read."""
    if frame.payload is None:
        return None
    try:
        if frame.kind == LINES:
            return _decode_lines(frame.payload, resource, frame.records, frame.sequence)
        if frame.kind == LOG:
            return _decode_log(frame.payload, resource, frame.sequence)
        if frame.kind == SPAN:
            return _decode_span(frame.payload, resource)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, struct.error):
        pass
    return None


# These three look at the bytes, which is many times faster than decoding. A quote in a string is
# escaped, so no text can pass for a part of the structure.


def peek_span(frame: Frame) -> tuple[bytes, bool]:
    """What tells it from other spans, and whether it is the start of a call or a process."""
    payload = frame.payload or b""
    key = payload[: payload.find(b",", payload.find(b",") + 1)]
    return key, _NO_END in payload and (_TOOL in payload or _PROCESS in payload)


def is_routine_event(frame: Frame) -> bool:
    """Whether it only counts a span's lines, or says that a call is running."""
    return (frame.payload or b"").endswith(_ROUTINE)


def is_clean_exit(frame: Frame) -> bool:
    """Whether it tells of a child that exited with 0."""
    payload = frame.payload or b""
    return _CODE_0 in payload and _EXITED in payload and _OF_WORKER not in payload


def encode_resource(resource: Attributes) -> tuple[int, bytes]:
    """Its key and payload. The key comes from the content, so any segment's copy will serve."""
    payload = _to_json(_encode_attributes(resource)).encode()
    return zlib.crc32(payload) << 32 | zlib.adler32(payload), payload


def decode_resource(payload: bytes) -> Attributes:
    try:
        return _decode_attributes(_from_json(payload))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return {}


def _from_json(payload: bytes) -> Any:
    """`json.loads` spends longer on guessing the encoding and on white space than on a record."""
    return _scan_json(payload.decode())[0]


def _encode_lines(lines: Lines) -> bytes:
    head = _BLOCK.pack(
        lines.ids.trace_id.to_bytes(16, "big"),
        lines.ids.span_id,
        lines.ids.flags,
        _STREAMS.index((lines.stream, lines.merged)),
        _ATTRIBUTIONS.index(lines.attribution),
        lines.pid,
        lines.time_ns,
        _PARTS.index((lines.partial, lines.line_end)),
        bool(lines.severities),
    )
    return b"".join((head, lines.severities, lines.text))


def _decode_lines(payload: bytes, resource: Attributes, count: int, sequence: int) -> Lines:
    trace, span, flags, source, owner, pid, time_ns, part, graded = _BLOCK.unpack_from(payload)
    (stream, merged), (partial, line_end) = _STREAMS[source], _PARTS[part]
    text_start = _BLOCK.size + (count if graded else 0)
    return Lines(
        resource,
        SpanIds(int.from_bytes(trace, "big"), span, flags),
        stream,
        _ATTRIBUTIONS[owner],
        pid,
        time_ns,
        payload[text_start:],
        count,
        payload[_BLOCK.size : text_start],
        partial,
        sequence,
        line_end,
        merged,
    )


def _encode_log(log: Log) -> bytes:
    attributes = _encode_attributes(log.attributes)
    fields = (log.ids, log.scope, log.time_ns, log.severity, log.body, attributes, log.event_name)
    return _to_json(fields).encode()


def _decode_log(payload: bytes, resource: Attributes, sequence: int) -> Log:
    ids, scope, time_ns, severity, body, stored, event = _from_json(payload)
    attributes = _decode_attributes(stored)
    return Log(resource, SpanIds(*ids), scope, time_ns, severity, body, attributes, event, sequence)


def _encode_span(span: Span) -> bytes:
    fields = (
        span.ids,
        span.parent_id,
        span.name,
        span.kind,
        span.start_ns,
        _encode_attributes(span.attributes),
        span.end_ns,
        span.status,
        span.status_message,
        [(e.name, e.time_ns, _encode_attributes(e.attributes)) for e in span.events],
        [(link.ids, _encode_attributes(link.attributes)) for link in span.links],
        span.scope,
        span.scope_version,
        span.trace_state,
        span.exported_by_application,
    )
    # Without details it is a span of version 1, so `replay` can close spans in such a journal.
    details = (_encode_attributes(span.details),) if span.details else ()
    return _to_json(fields + details).encode()


def _decode_span(payload: bytes, resource: Attributes) -> Span:
    fields = _from_json(payload)
    ids, parent_id, name, kind, start_ns, attributes, end_ns, status, message = fields[:9]
    events, links, scope, scope_version, trace_state, exported_by_application = fields[9:15]
    details: Any = _decode_attributes(fields[15]) if fields[15:] else {}
    return Span(
        resource,
        SpanIds(*ids),
        parent_id,
        name,
        kind,
        start_ns,
        _decode_attributes(attributes),
        end_ns,
        status,
        message,
        tuple(map(_decode_event, events)),
        tuple(map(_decode_link, links)),
        scope,
        scope_version,
        trace_state,
        exported_by_application,
        details,
    )


def _decode_event(stored: list[Any]) -> SpanEvent:
    name, time_ns, attributes = stored
    return SpanEvent(name, time_ns, _decode_attributes(attributes))


def _decode_link(stored: list[Any]) -> SpanLink:
    ids, attributes = stored
    return SpanLink(SpanIds(*ids), _decode_attributes(attributes))


def _encode_attributes(attributes: Attributes) -> Attributes:
    if type(attributes) is dict and _PLAIN.issuperset(map(type, attributes.values())):
        return attributes
    return {str(key): _encode_value(value) for key, value in attributes.items()}


def _encode_value(value: object) -> object:
    """A type that JSON lacks becomes `{tag: value}`. Mappings are tagged too, to avoid a clash."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": binascii.b2a_base64(value, newline=False).decode()}
    if isinstance(value, Mapping):
        return {"map": _encode_attributes(value)}
    if isinstance(value, Sequence):
        return [_encode_value(item) for item in value]
    return str(value)


def _decode_attributes(stored: dict[str, Any]) -> Attributes:
    if _PLAIN.issuperset(map(type, stored.values())):
        return stored
    return {key: _decode_value(value) for key, value in stored.items()}


def _decode_value(stored: object) -> object:
    if isinstance(stored, list):
        return tuple(map(_decode_value, stored))  # as the SDK keeps sequences
    if not isinstance(stored, dict):
        return stored
    if "float" in stored:
        return float(stored["float"])
    if "bytes" in stored:
        return binascii.a2b_base64(stored["bytes"])
    return _decode_attributes(stored["map"])
