"""Finds the line that a link names."""

from __future__ import annotations

import re
import sqlite3
import zlib
from collections.abc import Iterable, Sequence
from typing import Final

from otel_sandbox._diagnosis.output_sample import CUT
from otel_sandbox.host._model import Record
from otel_sandbox.host._store.batch import split_uid
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.lines import MERGED
from otel_sandbox.host._store.output import Output
from otel_sandbox.host._store.records import read_page
from otel_sandbox.host._store.spans import CALL_OF_SPAN

_TIME_KEY: Final = re.compile(r"([0-9]{1,19})\.[0-9a-f]{8}")
_REPEATS: Final = re.compile(r" \[(?:at least )?\d+ (?:times|like this)\]$")
_CANDIDATES: Final = 200
_FOLLOWING: Final = 12


def line_key(record: Record) -> str:
    """The same in every store, which a record's number is not."""
    return record.uid or f"{record.time_ns}.{zlib.crc32(record.body.encode()):08x}"


def by_key(db: sqlite3.Connection, key: str) -> int | None:
    if counted := split_uid(key):
        where = "run = (SELECT id FROM runs WHERE name = ?) AND position = ? AND run != 0"
        row = db.execute(f"SELECT id FROM records WHERE {where}", counted).fetchone()
    else:
        row = db.execute("SELECT id FROM records WHERE uid = ?", (key,)).fetchone()
    if row:
        return shown_at(db, row["id"])
    if not (timed := _TIME_KEY.fullmatch(key)):
        return None
    where = "source IN (SELECT id FROM sources WHERE run = 0) AND position = cast(? AS INTEGER)"
    page = read_page(db, where, [timed[1]], "id", False, _CANDIDATES, by_source=True, joined=True)
    return next((record.number for record in page.records if line_key(record) == key), None)


def shown_at(db: sqlite3.Connection, number: int) -> int | None:
    """The record itself, or the last fragment of its line."""
    row = db.execute(
        "SELECT part, position, worker, span, stream, sources.run FROM records"
        " JOIN sources ON sources.id = source WHERE records.id = ?",
        (number,),
    ).fetchone()
    if row is None or row["part"] != MERGED:
        return row and number
    last = db.execute(
        "SELECT id FROM records INDEXED BY records_by_source WHERE source IN (SELECT id"
        " FROM sources WHERE worker = :worker AND event = '' AND span IS :span AND stream = :stream"
        f" AND run = :run) AND position > :position AND part IS NOT {MERGED}"
        " ORDER BY position LIMIT 1",
        {**row},
    ).fetchone()
    return int(last["id"]) if last else None


def quoted_text(key_line: str) -> str:
    """What of a key line stands in the output as it is. Empty for a mark of omission."""
    return max(_REPEATS.sub("", key_line).split(CUT), key=len).strip()


def by_key_line(output: Output, quoted: str, following: Sequence[str] = ()) -> int | None:
    """Its text may occur often. Its own place is the last before the key lines that follow it."""
    anchor = None
    for later in reversed([*filter(None, map(quoted_text, following))][:_FOLLOWING]):
        anchor = _last_with(output, later, anchor) or anchor
    found = _last_with(output, quoted, anchor) or _last_with(output, quoted, None)
    return found.number if found else None


def _last_with(output: Output, quoted: str, before: Record | None) -> Record | None:
    is_several = before is not None and "\n" in before.body  # such as a traceback
    number = before.number if before else None
    found = output.page(_CANDIDATES, number, True, is_several, needle=quoted).records
    whole = (r for r in found if quoted in map(str.strip, r.body.split("\n")))
    return next(whole, found[0]) if found else None


def since_joined(db: sqlite3.Connection, numbers: Iterable[int]) -> list[int]:
    """Those of these unfinished lines whose text is now in a later record."""
    query = f"SELECT id FROM records WHERE id IN {EACH} AND part = {MERGED}"
    return [number for (number,) in db.execute(query, (each(numbers),))]


def calls_of(db: sqlite3.Connection, numbers: Iterable[int]) -> dict[int, dict[str, str]]:
    """For each of these records that is in a call, the call's ids, tool and rollout."""
    return {
        row["number"]: {key: row[key] for key in ("trace_id", "span_id", "tool", "rollout")}
        for row in db.execute(
            "SELECT records.id AS number, call.trace_id, call.span_id, call.tool, call.rollout"
            " FROM records JOIN sources ON sources.id = source JOIN spans ON spans.id = span"
            f" JOIN spans AS call ON call.id = {CALL_OF_SPAN} WHERE records.id IN {EACH}",
            (each(numbers),),
        )
    }
