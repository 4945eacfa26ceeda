"""What the page's lists and its terminal show, as JSON values."""

from __future__ import annotations

import sqlite3
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, Final, NamedTuple, TypeVar

from otel_sandbox._diagnosis.failure import headline
from otel_sandbox._schema import Attr, Event
from otel_sandbox.host._model import Record, full_text, values
from otel_sandbox.host._store import queries
from otel_sandbox.host._store.database import folded
from otel_sandbox.host._store.outcomes import failure_from
from otel_sandbox.host._store.output import Output, is_loss, is_shown
from otel_sandbox.host._store.queries import Filter, call_from, worker_from
from otel_sandbox.host._store.rollouts import RERUN, listed, rollout_from, rollout_label
from otel_sandbox.host._store.search import calls_of, line_key

Document = dict[str, Any]
_T = TypeVar("_T")

# The page is for reading. The download has the rest.
_SHOWN_CHARACTERS: Final = 16_384
BRIEF: Final = 300  # characters
_FOUND: Final = 20

# For a row of `failures`. NULL where only the rollout's name is known.
_ROLLOUT_OF_FAILURE: Final = (
    "coalesce((SELECT rollout_key FROM spans WHERE id = failures.span),"
    " (SELECT id FROM rollouts AS own WHERE own.span = failures.span))"
)


class Window(NamedTuple):
    """The part of a list that is asked for."""

    limit: int
    offset: int = 0

    @property
    def bounds(self) -> tuple[int, int]:
        """For LIMIT and OFFSET. One row more tells whether the list goes on."""
        return self.limit + 1, self.offset

    def of(self, name: str, rows: list[_T], draw: Callable[[_T], Document]) -> Document:
        shown = [*map(draw, rows[: self.limit])]
        return {name: shown, "more": len(rows) > self.limit, "offset": self.offset}


def newest(db: sqlite3.Connection, table: str) -> Document:
    """What the page gives back as `upto`."""
    return {"newest": db.execute(f"SELECT max(id) FROM {table}").fetchone()[0]}


def call_list(db: sqlite3.Connection, only: Filter, window: Window, oldest_first: bool) -> Document:
    rows = queries.call_rows(db, only, *window.bounds, oldest_first)
    counts = {"counts": queries.count_calls(db, only._replace(upto=None))}
    return (
        window.of("calls", rows, lambda row: call_summary(db, row)) | counts | newest(db, "spans")
    )


def call_summary(db: sqlite3.Connection, row: sqlite3.Row) -> Document:
    """`line` is the one that says why it failed, or the last that a running call has written."""
    line = ""
    if row["reason"]:
        line = explaining_line(db, row)
    elif row["outcome"] == "running":
        words = Output.of_span(db, row["id"]).last_words()
        line = _headline(words)[:BRIEF] if words else ""
    summary = values(call_from(row), "attributes", "key_lines")
    return summary | {
        "explanation": row["explanation"][:BRIEF],
        "command": row["command"][:BRIEF],
        "line": line,
        "later_deaths": later_deaths(db, row),
    }


def explaining_line(db: sqlite3.Connection, span: sqlite3.Row) -> str:
    query = "SELECT details FROM failures WHERE kind IN ('call', 'command') AND subject = ?"
    found = db.execute(query, (span["id"],)).fetchone()
    return failure_from(found["details"]).example if found else headline(span["key_lines"])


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


def worker_list(db: sqlite3.Connection, only: Filter, window: Window) -> Document:
    rows = queries.worker_rows(db, only, *window.bounds)
    counts = {"counts": queries.count_workers(db, only._replace(upto=None))}
    return window.of("workers", rows, worker_summary) | counts | newest(db, "workers")


def worker_summary(row: sqlite3.Row) -> Document:
    own = {"cause": row["cause"], "removed_calls": row["removed_calls"]}
    return values(worker_from(row), "resource") | own


def rollout_list(db: sqlite3.Connection, only: Filter, window: Window) -> Document:
    """Those whose result cannot be trusted come first."""
    where, parameters = _rollouts_where(db, only)
    order = "verdict = 'invalid' DESC, verdict = 'suspect' DESC, start_ns DESC, id"
    rows = db.execute(
        f"SELECT *, {RERUN} AS rerun FROM rollouts WHERE id IN (SELECT id FROM rollouts"
        f" WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?) ORDER BY {order}",
        (*parameters, *window.bounds),
    ).fetchall()
    where, parameters = _rollouts_where(db, only._replace(upto=None))
    query = f"SELECT verdict, count(*) FROM rollouts WHERE {where} GROUP BY 1"
    counts = {"counts": dict(map(tuple, db.execute(query, parameters)))}
    found = window.of("rollouts", rows, lambda row: rollout_summary(db, row))
    return found | counts | newest(db, "rollouts")


def _rollouts_where(db: sqlite3.Connection, only: Filter) -> tuple[str, list[object]]:
    forms, parameters = only.conditions(
        rollout="name = ?",
        rollout_part=f"name IN ({queries.ROLLOUTS_WITH_PART})",
        verdict="verdict = ?",
        decided=f"fingerprint = ? AND {RERUN}",
        upto=queries.up_to("rollouts"),
    )
    names = ("reason", "origin", "fingerprint", "tool")
    of_failure, more = only.conditions(**{name: f"+failures.{name} = ?" for name in names})
    if of_failure:
        forms.append(
            "EXISTS (SELECT 1 FROM failures WHERE counted AND rollout = rollouts.name"
            f" AND {' AND '.join(of_failure)}"
            f" AND coalesce({_ROLLOUT_OF_FAILURE}, rollouts.id) = rollouts.id)"
        )
    return " AND ".join([listed(db), *forms]), parameters + more


def rollout_summary(db: sqlite3.Connection, row: sqlite3.Row) -> Document:
    query = "SELECT 1 FROM workers WHERE id = ? AND NOT exited"
    is_running = row["end_ns"] is None and db.execute(query, (row["worker"],)).fetchone()
    own = {name: row[name] for name in ("start_ns", "end_ns", "example", "fingerprint")}
    return values(rollout_from(row)) | rollout_link(db, row) | own | {"running": bool(is_running)}


def rollout_link(db: sqlite3.Connection, row: sqlite3.Row) -> Document:
    """Enough to name it, and to lead to its page."""
    return {"id": row["name"], "span_id": row["span_id"], "label": rollout_label(db, row)}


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
    if needle and (at := folded(text).find(folded(needle))) >= 0:
        # Folding changes the length of some letters.
        hit = bisect_left(range(len(text)), at, key=lambda end: len(folded(text[:end])))
        reach = min(room // 3, BRIEF)
        around = (hit - reach, hit + len(folded(needle)) + reach)
        kept = [(0, reach), around, (len(text) - reach, len(text))]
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
