"""Joins the fragments of a line as they arrive, in any order, so that it can be shown and found.

Records stay as they came. The whole text goes in `line` of the last fragment, and `part` marks
the others.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from typing import Final

from otel_sandbox._diagnosis.tail import ends_line
from otel_sandbox._schema import CONTAINER_LOG, Attr, Event
from otel_sandbox.host._store.database import EACH, each

LINE: Final = "coalesce(line, body)"
MERGED: Final = 1  # its text is in a later record's `line`
GOES_ON: Final = 2  # it is shown, and the line goes on in the next record that is

# A line is written anew for each fragment that comes, so a longer one is shown as several rows.
_ROW_CHARS: Final = 2**20
_ROW_FRAGMENTS: Final = 2000


def join_fragments(db: sqlite3.Connection, source: sqlite3.Row, first: int, last: int) -> None:
    """Records of `source` have been added, between these two positions."""
    is_gap = source["event"] == Event.GAP
    if not (is_gap or (source["stream"] and f'"{Attr.PARTIAL}":true' in source["attributes"])):
        return
    writers: dict[tuple[str, object], _Writer] = {}
    gaps = []
    for other in db.execute(
        "SELECT id, event, stream, attributes FROM sources INDEXED BY sources_by_worker"
        " WHERE worker = ? AND event IN ('', ?) AND span IS ? AND run = ?",
        (source["worker"], Event.GAP, source["span"], source["run"]),
    ).fetchall():
        if other["event"]:
            gaps.append(other["id"])
        elif other["stream"] and (is_gap or other["stream"] == source["stream"]):
            attributes = json.loads(other["attributes"])
            key = (other["stream"], str(attributes.get(Attr.PID)))
            writer = writers.setdefault(key, _Writer(db, gaps))
            if attributes.get(Attr.PARTIAL) is True:
                writer.line_ends[other["id"]] = attributes.get(Attr.LINE_END)
            else:
                writer.whole.append(other["id"])
    for writer in writers.values():
        if writer.line_ends:
            writer.join(first, last)


class _Writer:
    """One process's stream on one span."""

    def __init__(self, db: sqlite3.Connection, gaps: list[int]) -> None:
        self._db = db
        self._gaps = gaps
        self.line_ends: dict[int, bool | None] = {}  # for each source of fragments
        self.whole: list[int] = []  # the sources of whole lines

    def join(self, first: int, last: int) -> None:
        row: list[sqlite3.Row] = []  # the fragments of the row that is being put together
        size = size_before = 0
        has_ended = True
        for fragment in self._fragments_from(self._start_of_row_before(first)):
            goes_on = bool(row) and not has_ended and not self._is_broken(row[-1], fragment)
            if row and (not goes_on or size >= _ROW_CHARS or len(row) >= _ROW_FRAGMENTS):
                self._write(row, GOES_ON if goes_on else None)
                # The row after the last new record may have lost fragments to it.
                if row[0]["position"] > last:
                    return
                row, size = [], 0
            length = len(fragment["body"].encode())
            line_end = self.line_ends[fragment["source"]]
            has_ended = ends_line(line_end, length, size_before if goes_on else 0)
            row.append(fragment)
            size, size_before = size + len(fragment["body"]), length
        if row:
            self._write(row, None)

    def _start_of_row_before(self, position: int) -> int:
        """The position after the last row that new records from this one on cannot change."""
        shown = self._db.execute(
            "SELECT position FROM records INDEXED BY records_by_source"
            f" WHERE source IN {EACH} AND position < ? AND part IS NOT {MERGED}"
            " ORDER BY position DESC LIMIT 1 OFFSET 1",
            (each(self.line_ends), position),
        ).fetchone()
        return int(shown["position"]) + 1 if shown else 0

    def _fragments_from(self, position: int) -> Iterator[sqlite3.Row]:
        query = (
            "SELECT id, source, position, body, part, line FROM records WHERE id IN (SELECT id FROM"
            f" records INDEXED BY records_by_source WHERE source IN {EACH} AND position >= ?"
            " ORDER BY position LIMIT 64) ORDER BY position"
        )
        while rows := self._db.execute(query, (each(self.line_ends), position)).fetchall():
            yield from rows
            position = rows[-1]["position"] + 1

    def _is_broken(self, earlier: sqlite3.Row, later: sqlite3.Row) -> bool:
        """Whether a whole line or a gap stands between two fragments."""
        return later["position"] > earlier["position"] + 1 and bool(
            self._db.execute(
                "SELECT 1 FROM records INDEXED BY records_by_source"
                f" WHERE source IN {EACH} AND position BETWEEN ? AND ?"
                f""" AND json_extract(attributes, '$."{Attr.GAP_REASON}"') IS NOT ?""",
                (
                    each(self.whole + self._gaps),
                    earlier["position"],
                    later["position"],
                    CONTAINER_LOG,
                ),
            ).fetchone()
        )

    def _write(self, row: list[sqlite3.Row], last_part: int | None) -> None:
        whole = "".join(fragment["body"] for fragment in row) if len(row) > 1 else None
        for fragment in row:
            part, line = (last_part, whole) if fragment is row[-1] else (MERGED, None)
            if (part, line) == (fragment["part"], fragment["line"]):
                continue
            self._db.execute(
                "UPDATE records SET part = ?, line = ? WHERE id = ?", (part, line, fragment["id"])
            )
            self._db.execute(
                "UPDATE sources SET joined = joined + ? WHERE id = ?",
                (bool(part) - bool(fragment["part"]), fragment["source"]),
            )
