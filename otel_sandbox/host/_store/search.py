"""Searches and filters the output of all workers together, and finds the line that a link names."""

from __future__ import annotations

import re
import sqlite3
import zlib
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Final

from otel_sandbox._diagnosis.output_sample import CUT
from otel_sandbox._schema import INFO, Event
from otel_sandbox.host._model import Record
from otel_sandbox.host._store.batch import split_uid
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.output import (
    HIDDEN_EVENTS,
    MERGED,
    Output,
    Page,
    containing,
    read_page,
)
from otel_sandbox.host._store.queries import Filter, call_forms, worker_forms
from otel_sandbox.host._store.spans import CALL_OF_SPAN

# A clean exit for every child would be half of the lines.
_NOT_A_CLEAN_EXIT: Final = (
    f"(attributes IS NULL OR severity > {INFO}"
    f" OR (SELECT event FROM sources WHERE id = source) != '{Event.EXIT}')"
)
# An event is moved back behind a line only across this many other events.
_REACH: Final = 20

_TIME_KEY: Final = re.compile(r"([0-9]{1,19})\.[0-9a-f]{8}")
_REPEATS: Final = re.compile(r" \[(?:at least )?\d+ (?:times|like this)\]$")
_CANDIDATES: Final = 200
_FOLLOWING: Final = 12


def lines(
    db: sqlite3.Connection,
    only: Filter,
    needle: str,
    limit: int,
    beyond: int | None,
    backwards: bool,
) -> Page:
    """Lines from one end, or beyond the record with that number.

    Those of one worker or rollout are in the order in which they were written. A sandbox's clock
    is no guide among many, so those are in order of arrival.
    """
    of_source, parameters = only.conditions(
        **worker_forms("sources.worker"), **call_forms("call"), stream="stream = ?"
    )
    of_source.append(f"event NOT IN {HIDDEN_EVENTS}")
    sources = (
        "SELECT sources.id FROM sources LEFT JOIN spans ON spans.id = span"
        f" LEFT JOIN spans AS call ON call.id = {CALL_OF_SPAN} WHERE {' AND '.join(of_source)}"
    )
    workers, names = only.conditions(**worker_forms("id"))
    second = f"SELECT 1 FROM workers WHERE {' AND '.join(workers) or 1} LIMIT 1 OFFSET 1"
    if only.rollout is not None or not db.execute(second, names).fetchone():
        output = Output.where(db, sources, parameters)
        return output.page(limit, beyond, backwards, needle=needle, condition=_NOT_A_CLEAN_EXIT)
    where = [f"source IN ({sources})", _NOT_A_CLEAN_EXIT]
    if needle:
        condition, patterns = containing(needle)
        where.append(condition)
        parameters += patterns
    if not needle:
        return _with_events_in_place(db, " AND ".join(where), parameters, limit, beyond, backwards)
    return _by_arrival(db, " AND ".join(where), parameters, limit, beyond, backwards)


def _by_arrival(
    db: sqlite3.Connection,
    where: str,
    parameters: Sequence[object],
    limit: int,
    beyond: int | None,
    backwards: bool,
) -> Page:
    if beyond is not None:
        where, parameters = f"{where} AND id {'<' if backwards else '>'} ?", [*parameters, beyond]
    return read_page(db, where, parameters, "id", backwards, limit, joined=True)


def _with_events_in_place(
    db: sqlite3.Connection,
    where: str,
    parameters: Sequence[object],
    limit: int,
    beyond: int | None,
    backwards: bool,
) -> Page:
    """A sandbox sends an exit ahead of a flood of lines. It is shown after the last of them."""

    def shown_after(event: int) -> int | None:
        line = _overtaken_line(db, event)
        query = f"SELECT 1 FROM records WHERE id = ? AND {where}"
        return line if line and db.execute(query, (line, *parameters)).fetchone() else None

    if beyond is not None:
        beyond = shown_after(beyond) or beyond
    page = _by_arrival(db, where, parameters, limit, beyond, backwards)
    records = []
    for record in page.records:
        if record.event:
            records += [] if shown_after(record.number) else [record]
            continue
        following = takewhile(lambda row: row["event"], _neighbours(db, record.number, after=True))
        early = [row["id"] for row in following if row["id"] < record.number]
        together = [record]
        if early:
            moved = (f"id IN {EACH} AND {where}", [each(early), *parameters])
            together += read_page(db, *moved, "position", False, _REACH).records
        records += reversed(together) if backwards else together
    return Page(records, page.more)


def _overtaken_line(db: sqlite3.Connection, number: int) -> int | None:
    """The last line that was written before this event, if it arrived after it."""
    query = "SELECT event FROM records JOIN sources ON sources.id = source WHERE records.id = ?"
    if not any(event for (event,) in db.execute(query, (number,))):
        return None
    line = next((row for row in _neighbours(db, number, after=False) if not row["event"]), None)
    return line["id"] if line and line["id"] > number else None


def _neighbours(db: sqlite3.Connection, number: int, after: bool) -> sqlite3.Cursor:
    """The records of the same run that were written next to this one, the nearest first."""
    sign, direction = (">", "ASC") if after else ("<", "DESC")
    return db.execute(
        "SELECT near.id, (SELECT event FROM sources WHERE id = near.source) AS event"
        " FROM records AS near WHERE run = (SELECT run FROM records WHERE id = :number)"
        f" AND run != 0 AND position {sign} (SELECT position FROM records WHERE id = :number)"
        f" ORDER BY position {direction} LIMIT {_REACH}",
        {"number": number},
    )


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
    found = output.page(_CANDIDATES, number, True, inclusive=is_several, needle=quoted).records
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
