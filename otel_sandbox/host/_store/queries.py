"""Looks up calls, workers and records across the whole store."""

from __future__ import annotations

import json
import sqlite3
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.outcome import OUTCOMES
from otel_sandbox._schema import INFO, STREAMS, Event
from otel_sandbox.host._model import Call, Worker
from otel_sandbox.host._store.output import HIDDEN_EVENTS
from otel_sandbox.host._store.records import Page, containing, read_page
from otel_sandbox.host._store.spans import CALL_OF_SPAN

SPANS: Final = "SELECT spans.*, instance FROM spans JOIN workers ON workers.id = worker"
_WORKER_ID: Final = "(SELECT id FROM workers WHERE instance = ?)"
_HAS_PART: Final = "instr(lower(instance), lower(?))"
_CALLS_OF_WORKER: Final = (
    "(SELECT count(*) FROM spans WHERE worker = workers.id AND spans.tool IS NOT NULL {})"
)
_WORKERS: Final = (
    f"SELECT *, {_CALLS_OF_WORKER.format('')} AS calls,"
    f""" {_CALLS_OF_WORKER.format("AND spans.outcome = 'failed'")} AS failed,"""
    f""" {_CALLS_OF_WORKER.format("AND spans.outcome = 'running'")} AS running FROM workers"""
)


class Filter(NamedTuple):
    """`None` lets everything through."""

    worker: str | None = None
    tool: str | None = None
    outcome: str | None = None
    cause: str | None = None
    stream: str | None = None
    worker_part: str | None = None

    def checked(self) -> Filter:
        for name, valid in (("outcome", OUTCOMES), ("stream", STREAMS)):
            if getattr(self, name) not in (None, *valid):
                raise ValueError(
                    f"{name} cannot be {getattr(self, name)!r}: use {', '.join(valid)}"
                )
        return self

    def conditions(self, **forms: str) -> tuple[list[str], list[object]]:
        """The SQL forms of the fields that are set, and their values."""
        chosen = {name: form for name, form in forms.items() if getattr(self, name) is not None}
        return list(chosen.values()), [getattr(self, name) for name in chosen]


def call_from(row: sqlite3.Row) -> Call:
    return Call(
        row["trace_id"],
        row["span_id"],
        row["instance"],
        row["tool"] or row["name"],
        row["outcome"] or "unknown",
        row["cause"],
        row["explanation"],
        row["start_ns"],
        row["end_ns"],
        json.loads(row["attributes"]),
    )


def worker_from(row: sqlite3.Row) -> Worker:
    return Worker(
        row["instance"],
        row["service"],
        row["outcome"],
        row["explanation"],
        row["first_ns"],
        row["last_ns"],
        row["calls"],
        row["failed"],
        row["running"],
        json.loads(row["resource"]),
    )


def call_rows(db: sqlite3.Connection, only: Filter, limit: int = -1) -> list[sqlite3.Row]:
    """Newest first."""
    where, parameters = only.conditions(
        worker=f"worker = {_WORKER_ID}",
        worker_part=_HAS_PART,
        tool="spans.tool = ?",
        outcome="spans.outcome = ?",
        cause="spans.cause = ?",
    )
    return db.execute(
        f"{SPANS} WHERE {' AND '.join(['spans.tool IS NOT NULL', *where])}"
        " ORDER BY start_ns DESC, spans.id DESC LIMIT ?",
        (*parameters, limit),
    ).fetchall()


def span_row(db: sqlite3.Connection, trace_id: str, span_id: str) -> sqlite3.Row:
    query = f"{SPANS} WHERE trace_id = ? AND span_id = ?"
    row: sqlite3.Row | None = db.execute(query, (trace_id.lower(), span_id.lower())).fetchone()
    if row is None:
        raise LookupError("this call has not arrived, or it was removed to make room")
    return row


def worker_rows(db: sqlite3.Connection, only: Filter, limit: int = -1) -> list[sqlite3.Row]:
    """Those with failures first, then those still running, then the most recent."""
    where, parameters = only.conditions(
        worker="instance = ?", worker_part=_HAS_PART, outcome="outcome = ?", cause="cause = ?"
    )
    return db.execute(
        f"{_WORKERS} WHERE {' AND '.join(where) or 1} ORDER BY failed > 0 OR cause != '' DESC,"
        " exited, CASE WHEN exited THEN last_ns ELSE first_ns END DESC LIMIT ?",
        (*parameters, limit),
    ).fetchall()


def worker_row(db: sqlite3.Connection, instance: str) -> sqlite3.Row:
    if rows := worker_rows(db, Filter(worker=instance)):
        return rows[0]
    raise LookupError("this worker has sent nothing, or it was removed to make room")


def search(
    db: sqlite3.Connection,
    only: Filter,
    needle: str,
    limit: int,
    beyond: int | None,
    backwards: bool,
) -> Page:
    """Records in order of arrival: from one end, or beyond the record with that number."""
    of_source, parameters = only.conditions(
        worker=f"sources.worker = {_WORKER_ID}",
        worker_part=f"sources.worker IN (SELECT id FROM workers WHERE {_HAS_PART})",
        tool="call.tool = ?",
        outcome="call.outcome = ?",
        stream="stream = ?",
    )
    of_source.append(f"event NOT IN ({', '.join('?' * len(HIDDEN_EVENTS))})")
    parameters += HIDDEN_EVENTS
    where = [
        "source IN (SELECT sources.id FROM sources LEFT JOIN spans ON spans.id = span"
        f" LEFT JOIN spans AS call ON call.id = {CALL_OF_SPAN} WHERE {' AND '.join(of_source)})"
    ]
    # A clean exit for every child would be half of the lines.
    where.append("(severity > ? OR source NOT IN (SELECT id FROM sources WHERE event = ?))")
    parameters += (INFO, Event.EXIT)
    if needle:
        condition, pattern = containing(needle)
        where.append(condition)
        parameters.append(pattern)
    if beyond is not None:
        where.append("id < ?" if backwards else "id > ?")
        parameters.append(beyond)
    return read_page(db, " AND ".join(where), parameters, "id", backwards, limit)
