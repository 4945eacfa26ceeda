"""Checksummed frames, and finding them again in bytes that may be torn or damaged. No I/O."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple
from zlib import crc32

RESOURCE: Final = 1
LINES: Final = 2
LOG: Final = 3
SPAN: Final = 4
# Stands for frames that were thinned out. Its `sequence` is the offset at which they ended.
SKIP: Final = 5

# UTF-8 has neither 0xFF nor 0xFE, so a workload cannot print something that passes for a frame.
MAGIC: Final = b"\xffSB\xfe"
# Magic, kind, payload size, sequence, record count, resource key, payload checksum.
_FIELDS: Final = struct.Struct("<4sBIQIQI")
# The header has a checksum of its own, which tells a damaged size from a half-written frame.
_HEADER: Final = struct.Struct(_FIELDS.format + "I")
HEADER_SIZE: Final = _HEADER.size

# Large enough to make system calls rare, small enough to throw away after one record.
_WINDOW: Final = 64 * 1024

ReadAt = Callable[[int, int], bytes]  # (size, offset), as `os.pread` takes them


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
    at_tail: bool  # nothing follows, so a live writer may yet complete it
    sequence_end: int = 0  # the sequence number after its last, if its header is whole


def pack(kind: int, sequence: int, records: int, resource_key: int, payload: bytes) -> bytes:
    head = _FIELDS.pack(MAGIC, kind, len(payload), sequence, records, resource_key, crc32(payload))
    return b"".join((head, crc32(head).to_bytes(4, "little"), payload))


def unpack(data: bytes) -> Frame:
    """What `pack` made, where nothing can have damaged it."""
    _, kind, _, sequence, records, resource_key, _ = _FIELDS.unpack_from(data)
    return Frame(0, len(data), kind, sequence, records, resource_key, data[HEADER_SIZE:])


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
    first = _header(read_at(HEADER_SIZE, 0), 0)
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
        if offset + HEADER_SIZE > len(window):
            window, offset = read_at(min(_WINDOW, end - start), start), 0
        header = _header(window, offset)
        if header is None:
            resume = _next_header(read_at, start + 1, end)
            yield Rubble(start, resume, resume == end)
            start, window = resume, b""
            continue
        _, kind, size, sequence, records, resource_key, checksum, _ = header
        stop = start + HEADER_SIZE + size
        offset += HEADER_SIZE + size
        if offset <= len(window):
            payload = window[offset - size : offset]
        elif stop > end or len(payload := read_at(size, stop - size)) < size:
            yield Rubble(start, end, True, sequence + records)
            return
        intact = payload if crc32(payload) == checksum else None
        yield Frame(start, stop, kind, sequence, records, resource_key, intact)
        start = stop


def _header(data: bytes, offset: int) -> tuple[Any, ...] | None:
    if offset + HEADER_SIZE > len(data):
        return None
    fields = _HEADER.unpack_from(data, offset)
    is_whole = fields[0] == MAGIC and fields[-1] == crc32(data[offset : offset + _FIELDS.size])
    return fields if is_whole else None


def _next_header(read_at: ReadAt, start: int, end: int) -> int:
    while len(data := read_at(min(_WINDOW, end - start), start)) >= HEADER_SIZE:
        found = data.find(MAGIC)
        while found >= 0:
            if _header(data, found):
                return start + found
            found = data.find(MAGIC, found + 1)
        start += len(data) - HEADER_SIZE + 1
    return end
