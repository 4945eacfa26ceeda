"""Making room in a full journal, by writing a segment again without what matters least. No I/O.

What stays keeps its position in the lane, so cursors and readers are not disturbed.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

from otel_sandbox._journal import frames, payloads
from otel_sandbox._journal.frames import Frame, Rubble
from otel_sandbox._journal.limits import Worth, worth_of
from otel_sandbox._schema import Attr, Attributes, Log, Record, Span


class Thinned(NamedTuple):
    data: bytes
    dropped: list[Record]
    has_damage: bool  # bytes that could not be read, which are left out too


def thin(
    pieces: Iterable[Frame | Rubble],
    keep: Worth,
    delivered: int,
    size: int,
    owed: Container[tuple[int, int]],
) -> Thinned:
    """A segment of `size` bytes, without the records that are worth less than `keep`.

    Those before the offset `delivered` stay, since to count them as missing would be wrong. So do
    the ends of the spans in `owed`, whose starts lie where they are not thinned.
    """
    resources: dict[int, Attributes] = {}
    kept: list[Frame] = []
    dropped: list[Record] = []
    has_damage = False
    for piece in pieces:
        if isinstance(piece, Rubble) or piece.payload is None:
            has_damage = True
        elif piece.kind == frames.RESOURCE:
            resources[piece.resource_key] = payloads.decode_resource(piece.payload)
            kept.append(piece)
        elif piece.kind != frames.SKIP:
            record = payloads.decode(piece, resources.get(piece.resource_key, {}))
            if record is None:
                has_damage = True
            elif isinstance(record, Span) and not record.end_ns:
                pass  # No start may outlive its end. The writer repeats those of open spans.
            elif piece.end <= delivered or _stays(record, keep, owed):
                kept.append(piece)
            else:
                dropped.append(record)
    in_use = {frame.resource_key for frame in kept if frame.kind != frames.RESOURCE}
    data = frames.pack_thinned([frame for frame in kept if frame.resource_key in in_use], size)
    return Thinned(data, dropped, has_damage)


def _stays(record: Record, keep: Worth, owed: Container[tuple[int, int]]) -> bool:
    if isinstance(record, Log) and record.attributes.get(Attr.GAP_REASON) == "journal_limit":
        return False  # Its counts are added to the new ones, so that gaps do not pile up.
    return worth_of(record) >= keep or (isinstance(record, Span) and record.ids[:2] in owed)
