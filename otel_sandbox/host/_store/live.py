"""The output of all workers together, searched and filtered."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from itertools import takewhile
from typing import Final

from otel_sandbox._schema import INFO, Event
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.output import HIDDEN_EVENTS, Output
from otel_sandbox.host._store.queries import Filter, call_forms, worker_forms
from otel_sandbox.host._store.records import Page, containing, read_page
from otel_sandbox.host._store.spans import CALL_OF_SPAN

# A clean exit for every child would be half of the lines.
_NOT_A_CLEAN_EXIT: Final = (
    f"(attributes IS NULL OR severity > {INFO}"
    f" OR (SELECT event FROM sources WHERE id = source) != '{Event.EXIT}')"
)
# An event is moved back behind a line only across this many other events.
_REACH: Final = 20


def search(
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
