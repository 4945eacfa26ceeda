"""What the page's lists and its terminal show, as JSON values."""

from __future__ import annotations

import re
import sqlite3
from dataclasses import fields
from typing import Any, Final

from otel_sandbox._schema import Attr, Event
from otel_sandbox.host._model import Call, Completeness, Record, Rollout, Worker
from otel_sandbox.host._store import queries
from otel_sandbox.host._store.failures import failure_from
from otel_sandbox.host._store.links import calls_of, line_key
from otel_sandbox.host._store.output import Output, is_loss
from otel_sandbox.host._store.queries import Filter, call_from, worker_from
from otel_sandbox.host._store.records import is_shown
from otel_sandbox.host._store.rollouts import IS_LISTED, RERUN, rollout_from, rollout_label
from otel_sandbox.host._transcript import full_text

Document = dict[str, Any]

# The page is for reading. The download has the rest.
_SHOWN_CHARACTERS: Final = 16_384
BRIEF: Final = 300  # characters
_FOUND: Final = 20


def call_list(db: sqlite3.Connection, only: Filter, limit: int, oldest_first: bool) -> Document:
    rows = queries.call_rows(db, only, limit + 1, oldest_first)
    return {
        "calls": [call_summary(db, row) for row in rows[:limit]],
        "more": len(rows) > limit,
        "counts": queries.count_calls(db, only),
    }


def call_summary(db: sqlite3.Connection, row: sqlite3.Row) -> Document:
    """`line` is the one that says why it failed, or the last that a running call has written."""
    line = ""
    if row["reason"]:
        query = "SELECT details FROM failures WHERE kind = 'call' AND subject = ?"
        line = failure_from(db.execute(query, (row["id"],)).fetchone()["details"]).example
    elif row["outcome"] == "running":
        words = Output.of_span(db, row["id"]).last_words(1)
        line = _headline(words[-1])[:BRIEF] if words else ""
    summary = values(call_from(row), "attributes", "key_lines")
    return summary | {
        "explanation": row["explanation"][:BRIEF],
        "command": row["command"][:BRIEF],
        "line": line,
        "later_deaths": later_deaths(db, row),
    }


def later_deaths(db: sqlite3.Connection, call: sqlite3.Row) -> list[Document]:
    """Of its children, those that crashed after the call had ended."""
    rows = db.execute(
        "SELECT details FROM spans JOIN failures ON span = spans.id"
        " WHERE owner = ? AND kind = 'process' AND +counted AND time_ns > ? LIMIT ?",
        (call["id"], call["end_ns"], _FOUND),
    )
    return [
        {"cause": death.cause, "message": death.message, "time_ns": death.place.end_ns}
        for death in (failure_from(details) for (details,) in rows)
    ]


def worker_list(db: sqlite3.Connection, only: Filter, limit: int) -> Document:
    rows = queries.worker_rows(db, only, limit + 1)
    return {
        "workers": [worker_summary(row) for row in rows[:limit]],
        "more": len(rows) > limit,
        "counts": queries.count_workers(db, only),
    }


def worker_summary(row: sqlite3.Row) -> Document:
    own = {"cause": row["cause"], "removed_calls": row["removed_calls"]}
    return values(worker_from(row), "resource") | own


def rollout_list(db: sqlite3.Connection, only: Filter, limit: int) -> Document:
    """Those whose result cannot be trusted come first."""
    has_failure = "EXISTS (SELECT 1 FROM failures WHERE counted AND rollout = name AND {} = ?)"
    forms, parameters = only.conditions(
        rollout="name = ?",
        rollout_part=f"name IN ({queries.ROLLOUTS_WITH_PART})",
        verdict="verdict = ?",
        **{name: has_failure.format(name) for name in ("reason", "origin", "fingerprint")},
    )
    where = " AND ".join([IS_LISTED, *forms])
    order = "verdict = 'invalid' DESC, verdict = 'suspect' DESC, failed > 0 DESC, start_ns DESC"
    rows = db.execute(
        f"SELECT *, {RERUN} AS rerun FROM rollouts WHERE id IN"
        f" (SELECT id FROM rollouts WHERE {where} ORDER BY {order} LIMIT ?) ORDER BY {order}",
        (*parameters, limit + 1),
    ).fetchall()
    counts = db.execute(
        f"SELECT verdict, count(*) FROM rollouts WHERE {where} GROUP BY 1", parameters
    )
    return {
        "rollouts": [rollout_summary(db, row) for row in rows[:limit]],
        "more": len(rows) > limit,
        "counts": dict(map(tuple, counts)),
    }


def rollout_summary(db: sqlite3.Connection, row: sqlite3.Row) -> Document:
    more = {"key": row["id"], "label": rollout_label(db, row), "start_ns": row["start_ns"]}
    return values(rollout_from(row)) | more | {"example": row["example"]}


def found_by_text(db: sqlite3.Connection, only: Filter, needle: str) -> Document:
    """What a search finds apart from lines."""
    calls = queries.calls_with_text(db, only, needle, _FOUND + 1)
    workers = queries.worker_rows(db, Filter(worker_part=needle.strip()), _FOUND + 1)
    rollouts = db.execute(
        f"{queries.ROLLOUTS_WITH_PART} AND name NOT IN (SELECT instance FROM workers) LIMIT ?",
        (needle.strip(), _FOUND + 1),
    ).fetchall()
    return {
        "calls": [call_summary(db, row) for row in calls[:_FOUND]],
        "workers": [row["instance"] for row in workers[:_FOUND]],
        "rollouts": [name for (name,) in rollouts[:_FOUND]],
        "more": max(map(len, (calls, workers, rollouts))) > _FOUND,
    }


def record_list(db: sqlite3.Connection, records: list[Record], needle: str) -> list[Document]:
    calls = calls_of(db, (record.number for record in records))
    return [_record(record, needle) | {"call": calls.get(record.number)} for record in records]


def _record(record: Record, needle: str) -> Document:
    body = _shortened(full_text(record), needle, _SHOWN_CHARACTERS, " are in the download")
    is_ours = record.stream or (record.event or "").startswith("sandbox.")
    return {
        "number": record.number,
        "key": line_key(record),
        "worker": record.worker,
        "time_ns": record.time_ns,
        "severity": record.severity,
        "stream": record.stream,
        "scope": record.scope,
        "event": record.event,
        "body": body,
        "headline": _headline(record)[:BRIEF] if "\n" in body else None,
        "gap": record.event == Event.GAP and is_loss(record.attributes),
        "partial": bool(record.attributes.get(Attr.PARTIAL)),
        "attributes": {
            key: _shortened(str(value), needle, BRIEF)
            for key, value in record.attributes.items()
            if not is_ours and is_shown(key)
        },
    }


def _shortened(text: str, needle: str, room: int, where: str = "") -> str:
    """Keeps both ends, and the first match of `needle`."""
    if len(text) <= room:
        return text
    reach = room // 2
    kept = [(0, reach), (len(text) - reach, len(text))]
    if needle and (match := re.search(re.escape(needle), text, re.IGNORECASE)):
        reach = min(room // 3, BRIEF)
        kept = [
            (0, reach),
            (match.start() - reach, match.end() + reach),
            (len(text) - reach, len(text)),
        ]
    pieces, position = [], 0
    for start, end in sorted(kept):
        if start > position:
            pieces.append(f" [… {start - position:,} more characters{where} …] ")
        pieces.append(text[max(start, position) : end])
        position = max(position, end)
    return "".join(pieces)


def _headline(record: Record) -> str:
    """The one line of a traceback or a crash dump that says the most."""
    lines = record.body.strip().split("\n")
    kind = record.attributes.get(Attr.EXCEPTION_TYPE)
    naming = (line for line in reversed(lines) if kind and line.startswith(str(kind)))
    return next(naming, lines[0])


def values(record: Call | Rollout | Worker | Completeness, *without: str) -> Document:
    return {f.name: getattr(record, f.name) for f in fields(record) if f.name not in without}
