"""Looks up calls and workers across the whole store."""

from __future__ import annotations

import json
import sqlite3
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.groups import rollout_of
from otel_sandbox._diagnosis.outcome import OUTCOMES
from otel_sandbox._schema import STREAMS, Attr
from otel_sandbox.host._model import Call, Worker
from otel_sandbox.host._store.outcomes import failure_from
from otel_sandbox.host._store.output import matching

SPANS: Final = (
    "SELECT spans.*, instance,"
    f""" json_extract(resource, '$."{Attr.ROLLOUT}"') AS workers_rollout"""
    " FROM spans JOIN workers ON workers.id = worker"
)
_WORKER_ID: Final = "(SELECT id FROM workers WHERE instance = ?)"
WORKERS_WITH_PART: Final = "SELECT id FROM workers WHERE instr(casefold(instance), casefold(?))"
ROLLOUTS_WITH_PART: Final = (
    "SELECT DISTINCT name FROM rollouts WHERE instr(casefold(name), casefold(?))"
)
_CALLS_OF_WORKER: Final = (
    "(SELECT count(*) FROM spans WHERE worker = workers.id AND spans.tool IS NOT NULL {})"
)
# Its own failure, or else a child's, if no failed call tells of it. A child's may be why the worker
# gave up, but never why it was killed.
_OUTSIDE_CALLS: Final = (
    "(SELECT {} FROM failures WHERE worker = workers.id AND counted"
    " AND kind NOT IN ('call', 'rollout') AND (kind = 'worker' OR NOT EXISTS (SELECT 1"
    " FROM failures WHERE kind = 'worker' AND subject = workers.id AND cause NOT LIKE 'exit %'))"
    " ORDER BY kind = 'worker' DESC, time_ns LIMIT 1)"
)
_CAUSE: Final = f"coalesce({_OUTSIDE_CALLS.format('cause')}, '')"
_WORKERS: Final = (
    f"SELECT *, {_CAUSE} AS cause, {_OUTSIDE_CALLS.format('details')} AS failure,"
    f" {_CALLS_OF_WORKER.format('')} AS calls,"
    f""" {_CALLS_OF_WORKER.format("AND spans.outcome = 'failed'")} AS failed,"""
    f""" {_CALLS_OF_WORKER.format("AND spans.outcome = 'running'")} AS running FROM workers"""
)
_WORKER_ORDER: Final = (
    "ORDER BY EXISTS (SELECT 1 FROM failures WHERE worker = workers.id) DESC,"
    " exited, CASE WHEN exited THEN last_ns ELSE first_ns END DESC"
)
_WHY: Final = ("reason", "origin", "fingerprint")


class Filter(NamedTuple):
    """`None` lets everything through."""

    worker: str | None = None
    tool: str | None = None
    outcome: str | None = None
    cause: str | None = None
    stream: str | None = None
    worker_part: str | None = None
    rollout: str | None = None
    rollout_part: str | None = None
    reason: str | None = None
    origin: str | None = None
    fingerprint: str | None = None
    rollout_key: str | None = None
    verdict: str | None = None
    decided: str | None = None  # of rollouts to rerun, the fingerprint of what decided that
    upto: str | None = None  # the last id of a list's table, so that it stands still for a reader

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


def call_forms(table: str) -> dict[str, str]:
    # An index that leaves out empty values is used only by a query that does so too.
    why = {name: f"{table}.{name} = ? AND {table}.{name} != ''" for name in _WHY}
    return why | {
        "tool": f"{table}.tool = ?",
        "outcome": f"{table}.outcome = ?",
        "cause": f"{table}.cause = ?",
        "rollout": f"{table}.rollout = ?",
        "rollout_key": f"{table}.rollout_key = ?",
        "rollout_part": f"{table}.rollout IN ({ROLLOUTS_WITH_PART})",
    }


def worker_forms(column: str) -> dict[str, str]:
    return {
        "worker": f"{column} = {_WORKER_ID}",
        "worker_part": f"{column} IN ({WORKERS_WITH_PART})",
    }


def up_to(table: str) -> str:
    return f"+{table}.id <= cast(? AS INTEGER)"


def call_from(row: sqlite3.Row) -> Call:
    attributes = json.loads(row["attributes"])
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
        attributes,
        row["reason"],
        row["origin"],
        row["fingerprint"],
        row["key_lines"],
        rollout_of(attributes, {Attr.ROLLOUT: row["workers_rollout"]}),
        row["command"],
        row["basis"],
        bool(row["hidden"]),
    )


def worker_from(row: sqlite3.Row) -> Worker:
    return Worker(
        row["instance"],
        row["service"],
        row["outcome"],
        failure_from(row["failure"]).message if row["failure"] else row["explanation"],
        row["first_ns"],
        row["last_ns"],
        row["calls"],
        row["failed"],
        row["running"],
        json.loads(row["resource"]),
    )


def _calls_where(only: Filter) -> tuple[str, list[object]]:
    where, parameters = only.conditions(
        **worker_forms("worker"), **call_forms("spans"), upto=up_to("spans")
    )
    return " AND ".join(["spans.tool IS NOT NULL", *where]), parameters


def call_rows(
    db: sqlite3.Connection,
    only: Filter,
    limit: int = -1,
    offset: int = 0,
    oldest_first: bool = False,
) -> list[sqlite3.Row]:
    where, parameters = _calls_where(only)
    direction = "ASC" if oldest_first else "DESC"
    order = f"ORDER BY start_ns {direction}, spans.id {direction}"
    # Only ids are sorted, and not whole rows.
    chosen = f"SELECT id FROM spans WHERE {where} {order} LIMIT ? OFFSET ?"
    return db.execute(
        f"{SPANS} WHERE spans.id IN ({chosen}) {order}", (*parameters, limit, offset)
    ).fetchall()


def failure_beside(
    db: sqlite3.Connection, only: Filter, call: sqlite3.Row | None, later: bool
) -> sqlite3.Row | None:
    """The next call that failed, also where that is hidden. After the last comes the first."""
    where, parameters = _calls_where(only)
    sign, direction = (">", "ASC") if later else ("<", "DESC")
    found: sqlite3.Row | None = db.execute(
        f"SELECT trace_id, span_id FROM spans WHERE {where} AND reason != ''"
        f" ORDER BY (start_ns, id) {sign} (?, ?) DESC,"
        f" start_ns {direction}, id {direction} LIMIT 1",
        (*parameters, call and call["start_ns"], call and call["id"]),
    ).fetchone()
    return found


def count_calls(db: sqlite3.Connection, only: Filter) -> dict[str, int]:
    """By outcome."""
    if only._replace(tool=None, outcome=None) == Filter():
        forms, parameters = only.conditions(tool="tool = ?", outcome="outcome = ?")
        query = f"SELECT outcome, sum(count) FROM call_totals WHERE {' AND '.join(forms) or 1}"
    else:
        where, parameters = _calls_where(only)
        query = f"SELECT +outcome, count(*) FROM spans WHERE {where}"
    return dict(map(tuple, db.execute(f"{query} GROUP BY 1", parameters)))


def calls_with_text(
    db: sqlite3.Connection, only: Filter, needle: str, limit: int
) -> list[sqlite3.Row]:
    """Those whose own page shows this text, apart from their output. Newest first."""
    where, parameters = _calls_where(only)
    holds, patterns = matching(needle)
    texts = (
        "tool",
        "cause",
        "explanation",
        "reason",
        "fingerprint",
        "command",
        "key_lines",
        "trace_id",
        "span_id",
    )
    has_text = [holds(f"spans.{column}") for column in texts]
    has_text += [
        f"EXISTS (SELECT 1 FROM json_each(attributes) WHERE {holds('value')})",
        f"events != '[]' AND EXISTS (SELECT 1 FROM json_tree(events) WHERE {holds('atom')})",
    ]
    return db.execute(
        f"{SPANS} WHERE {where} AND ({' OR '.join(has_text)}) ORDER BY start_ns DESC LIMIT ?",
        (*parameters, *patterns * len(has_text), limit),
    ).fetchall()


def span_row(db: sqlite3.Connection, trace_id: str, span_id: str) -> sqlite3.Row:
    query = f"{SPANS} WHERE trace_id = ? AND span_id = ?"
    row: sqlite3.Row | None = db.execute(query, (trace_id.lower(), span_id.lower())).fetchone()
    if row is None:
        raise LookupError("this call has not arrived, or it was removed to make room")
    return row


def _workers_where(only: Filter) -> tuple[str, list[object]]:
    where, parameters = only.conditions(
        **worker_forms("id"), outcome="outcome = ?", cause=f"{_CAUSE} = ?", upto=up_to("workers")
    )
    return " AND ".join(where) or "1", parameters


def worker_rows(
    db: sqlite3.Connection, only: Filter, limit: int = -1, offset: int = 0
) -> list[sqlite3.Row]:
    """Those with failures first, then those still running, then the most recent."""
    where, parameters = _workers_where(only)
    chosen = f"SELECT id FROM workers WHERE {where} {_WORKER_ORDER} LIMIT ? OFFSET ?"
    query = f"{_WORKERS} WHERE id IN ({chosen}) {_WORKER_ORDER}"
    return db.execute(query, (*parameters, limit, offset)).fetchall()


def count_workers(db: sqlite3.Connection, only: Filter) -> dict[str, int]:
    """By outcome."""
    where, parameters = _workers_where(only)
    query = f"SELECT outcome, count(*) FROM workers WHERE {where} GROUP BY 1"
    return dict(map(tuple, db.execute(query, parameters)))


def worker_row(db: sqlite3.Connection, instance: str) -> sqlite3.Row:
    if rows := worker_rows(db, Filter(worker=instance)):
        return rows[0]
    raise LookupError("this worker has sent nothing, or it was removed to make room")
