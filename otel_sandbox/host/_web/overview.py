"""The first page and the page of one group, as JSON values.

Without a filter these read running totals and a bounded number of rows, whatever the store's size.
"""

from __future__ import annotations

import sqlite3
from typing import Final

from otel_sandbox._diagnosis.groups import time_of
from otel_sandbox.host._store.failures import failure_from
from otel_sandbox.host._store.queries import ROLLOUTS_WITH_PART, Filter, count_calls
from otel_sandbox.host._store.rollouts import IS_LISTED
from otel_sandbox.host._store.spans import CALL_OF_SPAN
from otel_sandbox.host._web.documents import BRIEF, Document

_TOOLS: Final = 1000
# A group names the tools of this many of its latest failures.
_LATEST: Final = 200
# The run's time is cut into slices, and a group's failures in each are counted up to a limit.
_SLICES: Final = 48
_PER_SLICE: Final = 20


def status(db: sqlite3.Connection) -> Document:
    verdicts = db.execute(f"SELECT verdict, count(*) FROM rollouts WHERE {IS_LISTED} GROUP BY 1")
    counts = dict(map(tuple, verdicts))
    (workers, are_named) = db.execute(
        "SELECT count(*), EXISTS (SELECT 1 FROM rollouts WHERE is_named) FROM workers"
    ).fetchone()
    reasons = db.execute(
        "SELECT reason, origin, sum(count) AS count FROM group_totals GROUP BY 1, 2"
    )
    tools = db.execute("SELECT DISTINCT tool FROM call_totals ORDER BY 1 LIMIT ?", (_TOOLS,))
    removed = db.execute(
        "SELECT removed_lines AS lines, removed_calls AS calls, removed_failures AS failures,"
        " removed_workers AS workers FROM progress"
    ).fetchone()
    return {
        "calls": count_calls(db, Filter()),
        "workers": workers,
        "rollouts": {"total": sum(counts.values()), "verdicts": counts, "named": bool(are_named)},
        "reasons": [*map(dict, reasons)],
        "tools": [tool for (tool,) in tools],
        "removed": {**removed},
    }


def _where(only: Filter) -> tuple[str, list[object]]:
    forms, parameters = only.conditions(
        rollout_part=f"rollout IN ({ROLLOUTS_WITH_PART})",
        **{name: f"{name} = ?" for name in ("rollout", "tool", "reason", "origin", "fingerprint")},
    )
    return " AND ".join(["counted", *forms]), parameters


def groups(db: sqlite3.Connection, only: Filter, limit: int) -> Document:
    where, parameters = _where(only)
    if only.rollout or only.rollout_part or only.tool:
        totals = (
            "SELECT fingerprint, reason, origin, count(*) AS count,"
            f" count(DISTINCT rollout) AS rollouts FROM failures WHERE {where} GROUP BY 1"
        )
    else:
        totals = f"SELECT * FROM group_totals WHERE {where.replace('counted', '1', 1)}"
    rows = db.execute(
        f"{totals} ORDER BY count DESC, 1 LIMIT ?", (*parameters, limit + 1)
    ).fetchall()
    first, last = db.execute(
        "SELECT (SELECT min(time_ns) FROM failures WHERE counted),"
        " (SELECT max(time_ns) FROM failures WHERE counted)"
    ).fetchone()
    return {
        "groups": [
            {**row} | _group(db, only._replace(fingerprint=row["fingerprint"]), first, last)
            for row in rows[:limit]
        ],
        "more": len(rows) > limit,
        "first_ns": first,
        "last_ns": last,
    }


def _group(db: sqlite3.Connection, only: Filter, first_ns: int, last_ns: int) -> Document:
    where, parameters = _where(only)
    chosen = f"FROM failures WHERE {where}"
    latest = db.execute(
        f"SELECT id, tool {chosen} ORDER BY time_ns DESC LIMIT ?", (*parameters, _LATEST)
    ).fetchall()
    (earliest,) = db.execute(f"SELECT min(time_ns) {chosen}", parameters).fetchone()
    width = (last_ns - first_ns) // _SLICES + 1
    slices = db.execute(
        f"SELECT (SELECT count(*) FROM (SELECT 1 {chosen} AND time_ns >= value"
        f" AND time_ns < value + {width} LIMIT {_PER_SLICE})) FROM json_each(?)",
        (*parameters, str([first_ns + index * width for index in range(_SLICES)])),
    )
    return {
        "tools": sorted({row["tool"] for row in latest} - {""}),
        "first_ns": earliest,
        "slices": [count for (count,) in slices],
        "latest": instance(db, latest[0]["id"]),
    }


def instances(db: sqlite3.Connection, only: Filter, limit: int) -> Document:
    """Newest first."""
    where, parameters = _where(only)
    query = f"SELECT id FROM failures WHERE {where} ORDER BY time_ns DESC LIMIT ?"
    keys = [key for (key,) in db.execute(query, (*parameters, limit + 1))]
    return {"failures": [instance(db, key) for key in keys[:limit]], "more": len(keys) > limit}


def instance(db: sqlite3.Connection, key: int) -> Document:
    row = db.execute(
        "SELECT details, call.trace_id, call.span_id, call.end_ns, call.command FROM failures"
        f" LEFT JOIN spans ON spans.id = span LEFT JOIN spans AS call ON call.id = {CALL_OF_SPAN}"
        " WHERE failures.id = ?",
        (key,),
    ).fetchone()
    failure = failure_from(row["details"])
    place = failure.place
    is_in_call = failure.kind == "call" or (failure.kind == "process" and place.around)
    return {
        **{name: getattr(failure, name) for name in ("kind", "cause", "reason", "origin")},
        **{name: getattr(place, name) for name in ("worker", "rollout", "tool")},
        "fingerprint": failure.fingerprint,
        "line": failure.example,
        "message": failure.message[:BRIEF],
        "command": row["command"][:BRIEF] if is_in_call else "",
        "time_ns": time_of(place),
        "call": {"trace_id": row["trace_id"], "span_id": row["span_id"]} if is_in_call else None,
        "after_call": bool(is_in_call and row["end_ns"] and row["end_ns"] < place.end_ns),
    }
