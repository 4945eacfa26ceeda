"""The last of a span's output, gathered from journal records in flat memory. No I/O."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from otel_sandbox._schema import (
    STREAMS,
    TAIL_BYTES,
    Attr,
    Attributes,
    Lines,
    Log,
    SpanIds,
    Stream,
    with_traceback,
)


class Output(NamedTuple):
    """Text that a workload wrote, whichever kind of record held it."""

    resource: Attributes
    ids: SpanIds
    stream: Stream | None  # None for a record of the `logging` module
    is_ambiguous: bool
    time_ns: int
    text: bytes
    records: int


def output_of(item: object) -> Output | None:
    if isinstance(item, Lines):
        stream: Stream | None = item.stream
        owner, text, records = item.attribution, item.text, item.line_count
    elif isinstance(item, Log) and not item.event_name:
        named = item.attributes.get(Attr.IOSTREAM)
        stream = named if named in STREAMS else None
        owner = item.attributes.get(Attr.ATTRIBUTION, "")
        body = item.body if named else with_traceback(item.body, item.attributes)
        text, records = body.encode(errors="backslashreplace") + b"\n", 1
    else:
        return None
    return Output(
        item.resource, item.ids, stream, owner == "ambiguous", item.time_ns, text, records
    )


class Tail:
    """The last `limit` bytes of each stream, and the order in which they came."""

    def __init__(self, limit: int = TAIL_BYTES) -> None:
        self._limit = limit
        self._pieces: dict[Stream | None, deque[tuple[int, bytes]]] = {}
        self._sizes: dict[Stream | None, int] = {}
        self._added = 0

    def add(self, stream: Stream | None, text: bytes) -> None:
        pieces = self._pieces.setdefault(stream, deque())
        # One byte more than is kept shows whether the first line is whole.
        pieces.append((self._added, text[-self._limit - 1 :]))
        self._added += 1
        size = self._sizes.get(stream, 0) + len(pieces[-1][1])
        while (excess := size - self._limit) > 0:
            order, first = pieces.popleft()
            cut = first.find(b"\n", excess - 1) + 1 or len(first)
            if cut == len(first) and not pieces:
                cut = excess  # The end of one long line is better than nothing.
            if cut < len(first):
                pieces.appendleft((order, first[cut:]))
            size -= cut
        self._sizes[stream] = size

    def text(self, stream: Stream) -> str:
        return _decode(b"".join(text for _, text in self._pieces.get(stream, ())))

    def lines(self) -> list[tuple[Stream | None, str]]:
        pieces = [(n, s, text) for s, kept in self._pieces.items() for n, text in kept]
        return [(s, line) for _, s, text in sorted(pieces) for line in _decode(text).split("\n")]


def _decode(text: bytes) -> str:
    return text.decode(errors="ignore").removesuffix("\n")
