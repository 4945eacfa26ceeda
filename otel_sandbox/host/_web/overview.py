"""The first page and the page of one group, as JSON values.

Without a filter these read running totals and indexes, and nothing for each call.
"""

from __future__ import annotations

import sqlite3
from typing import Final

from otel_sandbox._diagnosis.groups import time_of
from otel_sandbox.host._model import values
from otel_sandbox.host._store import findings
from otel_sandbox.host._store.findings import dropped_in
from otel_sandbox.host._store.outcomes import failure_from
from otel_sandbox.host._store.queries import ROLLOUTS_WITH_PART, Filter, count_calls, up_to
from otel_sandbox.host._store.rollouts import rollout_from
from otel_sandbox.host._store.spans import CALL_OF_SPAN
from otel_sandbox.host._web.documents import (
    BRIEF,
    Document,
    Window,
    newest,
    rollout_link,
)

_NAMED: Final = 3  # of a cause's rollouts
_TOOLS: Final = 1000
# A group names the tools of this many of its latest failures.
_LATEST: Final = 200
# The run's time is cut into slices, and a group's failures in each are counted up to a limit.
_SLICES: Final = 48
_PER_SLICE: Final = 20
# A task is slow to look up, and one failure can have only one.
_TASKS: Final = (
    "CASE count(*) WHEN 1 THEN 1 ELSE (SELECT count(DISTINCT coalesce(task, ''))"
    " FROM failures AS alike LEFT JOIN spans ON spans.id = alike.span"
    " LEFT JOIN rollouts ON rollouts.id = rollout_key WHERE alike.counted"
    " AND alike.rollout = failures.rollout AND alike.fingerprint = failures.fingerprint) END"
)


def status(db: sqlite3.Connection) -> Document:
    """What every page needs."""
    (workers,) = db.execute("SELECT count(*) FROM workers").fetchone()
    reasons = db.execute(
        "SELECT reason, origin, sum(count) AS count FROM group_totals GROUP BY 1, 2"
    )
    tools = db.execute("SELECT DISTINCT tool FROM call_totals ORDER BY 1 LIMIT ?", (_TOOLS,))
    removed = db.execute(
        "SELECT removed_lines AS lines, removed_calls AS calls, removed_failures AS failures,"
        " removed_workers AS workers, removed_rollouts AS rollouts FROM progress"
    ).fetchone()
    return {
        "calls": count_calls(db, Filter()),
        "workers": workers,
        "reasons": [*map(dict, reasons)],
        "tools": [tool for (tool,) in tools],
        "removed": {**removed},
    }


def verdicts(db: sqlite3.Connection) -> Document:
    (are_named,) = db.execute("SELECT max(is_named) FROM rollouts").fetchone()
    dropped = dropped_in(db)._asdict()
    return findings.scores(db)._asdict() | {"named": bool(are_named), "dropped": dropped}


def causes(db: sqlite3.Connection, window: Window) -> Document:
    def draw(cause: findings.Cause) -> Document:
        first = [rollout_link(db, row) for row in findings.to_rerun(db, _NAMED, cause)]
        return cause._asdict() | {"first": first}

    found = findings.causes(db)
    total = sum(cause.total for cause in found)
    return window.of("causes", found[window.offset :], draw) | {"total": total}


def to_rerun(db: sqlite3.Connection) -> Document:
    return {"rollouts": [values(rollout_from(row)) for row in findings.to_rerun(db)]}


def lacking(db: sqlite3.Connection, window: Window) -> Document:
    def draw(fingerprint: str) -> Document:
        return {"tasks": tasks[fingerprint]} | _latest(db, Filter(fingerprint=fingerprint))

    tasks = findings.lacking(db, _TASKS)
    return window.of("lacking", [*tasks][window.offset :], draw)


def reasons(db: sqlite3.Connection, only: Filter) -> Document:
    """The commonest first, each with the line of its largest group."""
    totals, parameters = _group_totals(only)
    rows = db.execute(
        "SELECT reason, origin, sum(count) AS count, count(*) AS groups, max(count) AS most,"
        f" fingerprint FROM ({totals}) GROUP BY 1 ORDER BY 3 DESC, 1 LIMIT {_TOOLS}",
        parameters,
    ).fetchall()
    lines = (_latest(db, only._replace(fingerprint=row["fingerprint"]))["line"] for row in rows)
    return {"reasons": [{**row, "line": line} for row, line in zip(rows, lines, strict=True)]}


def _latest(db: sqlite3.Connection, only: Filter) -> Document:
    failure: Document = instances(db, only, Window(1))["failures"][0]
    return failure


def _where(only: Filter) -> tuple[str, list[object]]:
    forms, parameters = only.conditions(
        rollout_part=f"rollout IN ({ROLLOUTS_WITH_PART})",
        upto=up_to("failures"),
        **{name: f"{name} = ?" for name in ("rollout", "tool", "reason", "origin", "fingerprint")},
    )
    return " AND ".join(["counted", *forms]), parameters


def _group_totals(only: Filter) -> tuple[str, list[object]]:
    where, parameters = _where(only)
    if only.rollout or only.rollout_part or only.tool:
        return (
            "SELECT fingerprint, reason, origin, count(*) AS count,"
            f" count(DISTINCT rollout) AS rollouts FROM failures WHERE {where} GROUP BY 1"
        ), parameters
    return f"SELECT * FROM group_totals WHERE {where.replace('counted', '1', 1)}", parameters


def groups(db: sqlite3.Connection, only: Filter, window: Window) -> Document:
    totals, parameters = _group_totals(only := only._replace(upto=None))
    rows = db.execute(
        f"{totals} ORDER BY count DESC, 1 LIMIT ? OFFSET ?", (*parameters, *window.bounds)
    ).fetchall()
    first, last = db.execute(
        "SELECT (SELECT min(time_ns) FROM failures WHERE counted),"
        " (SELECT max(time_ns) FROM failures WHERE counted)"
    ).fetchone()

    def draw(row: sqlite3.Row) -> Document:
        return {**row} | _group(db, only._replace(fingerprint=row["fingerprint"]), first, last)

    return window.of("groups", rows, draw) | {"first_ns": first, "last_ns": last}


def _group(db: sqlite3.Connection, only: Filter, first_ns: int, last_ns: int) -> Document:
    where, parameters = _where(only)
    chosen = f"FROM failures INDEXED BY failures_by_group WHERE {where}"
    latest = db.execute(
        f"SELECT id, tool, (SELECT hidden FROM spans WHERE id = span) AS hidden {chosen}"
        " ORDER BY time_ns DESC LIMIT ?",
        (*parameters, _LATEST),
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
        "hidden": all(row["hidden"] for row in latest),
        "first_ns": earliest,
        "slices": [count for (count,) in slices],
        "latest": instance(db, latest[0]["id"]),
    }


def instances(db: sqlite3.Connection, only: Filter, window: Window) -> Document:
    """Newest first."""
    where, parameters = _where(only)
    query = f"SELECT id FROM failures WHERE {where} ORDER BY time_ns DESC LIMIT ? OFFSET ?"
    rows = db.execute(query, (*parameters, *window.bounds)).fetchall()
    return window.of("failures", rows, lambda row: instance(db, row["id"])) | newest(db, "failures")


def instance(db: sqlite3.Connection, key: int) -> Document:
    row = db.execute(
        "SELECT details, call.trace_id, call.span_id, call.end_ns, call.command FROM failures"
        " LEFT JOIN spans ON spans.id = span LEFT JOIN spans AS call"
        f" ON call.id = CASE kind WHEN 'command' THEN span ELSE {CALL_OF_SPAN} END"
        " WHERE failures.id = ?",
        (key,),
    ).fetchone()
    failure = failure_from(row["details"])
    place = failure.place
    is_in_call = failure.kind in ("call", "command") or (failure.kind == "process" and place.around)
    return {
        **{name: getattr(failure, name) for name in ("kind", "cause", "reason", "origin")},
        **{name: getattr(place, name) for name in ("worker", "rollout", "tool")},
        "fingerprint": failure.fingerprint,
        "hidden": failure.hidden,
        "span_id": place.span_id,
        "line": failure.example,
        "message": failure.message[:BRIEF],
        "command": row["command"][:BRIEF] if is_in_call else "",
        "time_ns": time_of(place),
        "call": {"trace_id": row["trace_id"], "span_id": row["span_id"]} if is_in_call else None,
        "after_call": bool(is_in_call and row["end_ns"] and row["end_ns"] < place.end_ns),
    }
