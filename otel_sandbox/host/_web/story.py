"""The page of one rollout, as JSON values: its verdict, and the steps that led to it."""

from __future__ import annotations

import json
import sqlite3
from typing import Final

from otel_sandbox._schema import ROLLOUT_PREFIX, Attr, Event
from otel_sandbox.host._store.outcomes import calls_around
from otel_sandbox.host._store.output import Output
from otel_sandbox.host._store.queries import SPANS
from otel_sandbox.host._store.rollouts import RERUN, STALLS_WITHOUT_SPAN
from otel_sandbox.host._web import details
from otel_sandbox.host._web.documents import Document, Window, call_summary, rollout_summary
from otel_sandbox.host._web.overview import instance

_LISTED: Final = 50
# Of a step's key lines, this many are shown on each side of the one that explains it.
_AROUND: Final = 2
_AROUND_DECIDING: Final = 6
_ROLLOUTS_NAMED: Final = f"SELECT *, {RERUN} AS rerun FROM rollouts WHERE name = :name"


def rollout_row(db: sqlite3.Connection, name: str, span_id: str) -> sqlite3.Row:
    """Without `span_id`, the one that has no span yet, or else the latest of that name."""
    row: sqlite3.Row | None = db.execute(
        f"{_ROLLOUTS_NAMED} AND :span IN ('', span_id) ORDER BY span_id = '' DESC, start_ns DESC",
        {"name": name, "span": span_id},
    ).fetchone()
    if row is None:
        raise LookupError("this rollout has not arrived, or it was removed to make room")
    return row


def rollout(db: sqlite3.Connection, row: sqlite3.Row) -> Document:
    named = {**row, "limit": _LISTED}
    own = db.execute("SELECT * FROM spans WHERE id = :span", named).fetchone()
    workers = db.execute(
        "SELECT instance FROM workers WHERE id IN"
        " (SELECT worker FROM spans WHERE rollout_key = :id UNION SELECT :worker) LIMIT :limit",
        named,
    )
    others = db.execute(f"{_ROLLOUTS_NAMED} AND id != :id ORDER BY start_ns LIMIT :limit", named)
    deaths = db.execute(
        "SELECT id FROM failures WHERE counted AND rollout = :name AND time_ns >= :start_ns"
        " AND kind IN ('worker', 'process') AND (:span IS NULL OR trace_id = :trace_id"
        " OR fingerprint = :fingerprint AND worker = :worker) ORDER BY time_ns LIMIT :limit",
        named,
    )
    attributes = json.loads(own["attributes"]) if own else {}
    return rollout_summary(db, row) | {
        "key": row["id"],
        "removed_calls": max(row["stated_calls"] - row["calls"], 0),
        "workers": [worker for (worker,) in workers],
        "others": [rollout_summary(db, other) for other in others],
        "deaths": [instance(db, key) for (key,) in deaths],
        "error": (own and own["error"]) or "",
        "traceback": details.traceback_of(own) if own else "",
        "snapshots": _stalls(db, row),
        "keywords": {
            key.removeprefix(ROLLOUT_PREFIX): value
            for key, value in attributes.items()
            if key.startswith(ROLLOUT_PREFIX) and key != Attr.ROLLOUT
        },
    }


def _stalls(db: sqlite3.Connection, row: sqlite3.Row) -> list[Document]:
    """Outside its calls. They lie on its span."""
    if row["span"] is None:
        output = Output.where(db, STALLS_WITHOUT_SPAN, (row["worker"], row["name"]))
    else:
        sources = "SELECT id FROM sources WHERE span = ? AND event = ?"
        output = Output.where(db, sources, (row["span"], Event.SNAPSHOT))
    return details.snapshots(details.logged_snapshots(output))


def steps(db: sqlite3.Connection, row: sqlite3.Row, limit: int, offset: int | None) -> Document:
    """Its calls and the harness's own commands. With no `offset`, around the one that decided."""
    first_call, last_call, before_deciding = db.execute(
        "SELECT min(CASE WHEN tool NOTNULL THEN start_ns END),"
        " max(CASE WHEN tool NOTNULL THEN start_ns END),"
        " total(start_ns < (SELECT start_ns FROM spans WHERE id = :decided_by))"
        " FROM spans WHERE rollout_key = :id",
        {**row},
    ).fetchone()
    if offset is None:
        offset = int(before_deciding) - limit // 2 if before_deciding >= limit else 0

    def part(span: sqlite3.Row) -> str:
        """Empty for the agent's own work, which is all of it where no call is recognised."""
        is_helper = span["tool"] is None and json.loads(span["attributes"]).get(Attr.HELPER)
        if span["tool"] is not None or first_call is None:
            return "helper" if is_helper else ""
        if span["start_ns"] < first_call:
            return "setup"
        return "grading" if span["start_ns"] > last_call else "helper" if is_helper else "between"

    def step(span: sqlite3.Row) -> Document:
        summary, decided = call_summary(db, span), span["id"] == row["decided_by"]
        lines = details.key_lines(span["key_lines"], summary["line"])
        at = next((index for index, line in enumerate(lines) if line["explains"]), 0)
        reach = _AROUND_DECIDING if decided else _AROUND
        return summary | {
            "part": part(span),
            "depth": len(calls_around(db, span["owner"])),
            "decided": decided,
            "key_lines": lines[max(at - reach, 0) : at + reach + 1],
        }

    window = Window(limit, offset)
    rows = db.execute(
        f"{SPANS} WHERE rollout_key = ? ORDER BY start_ns, spans.id LIMIT ? OFFSET ?",
        (row["id"], *window.bounds),
    ).fetchall()
    return window.of("steps", _nested(rows), step)


def _nested(spans: list[sqlite3.Row]) -> list[sqlite3.Row]:
    """Each call right after the one around it, also where calls ran side by side."""
    paths: dict[int, tuple[int, ...]] = {}
    for index, span in enumerate(spans):
        paths[span["id"]] = (*paths.get(span["owner"], ()), index)
    return sorted(spans, key=lambda span: paths[span["id"]])
