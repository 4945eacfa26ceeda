"""The pages of one call, one worker and one rollout, as JSON values."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from typing import Final

from otel_sandbox._diagnosis import hangs, snapshot
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._schema import ROLLOUT_PREFIX, Attr, Event
from otel_sandbox.host._store.failures import failure_from
from otel_sandbox.host._store.links import line_key, quoted_text
from otel_sandbox.host._store.outcomes import exits_on
from otel_sandbox.host._store.output import SPANS_OF_CALL, Output, tails_of
from otel_sandbox.host._store.queries import SPANS, call_from, span_row, worker_row
from otel_sandbox.host._store.spans import Standing, span_events
from otel_sandbox.host._web.documents import Document, later_deaths, values, worker_summary
from otel_sandbox.host._web.overview import instance

_TIMELINE: Final = 200
_LISTED: Final = 50
_EXIT_FIGURES: Final = {"pid": Attr.PID, "memory": Attr.PEAK_MEMORY, "cpu": Attr.CPU_TIME}


def call(db: sqlite3.Connection, trace_id: str, span_id: str) -> Document:
    row = span_row(db, trace_id, span_id)
    # Where not all fit: those that crashed, then those that failed, then the earliest.
    below = db.execute(
        f"{SPANS} WHERE spans.id IN ({SPANS_OF_CALL}) AND spans.id != ?"
        " ORDER BY spans.id NOT IN (SELECT span FROM failures WHERE span = spans.id),"
        " error IS NULL, start_ns LIMIT ?",
        (row["id"], row["id"], _TIMELINE + 1),
    ).fetchall()
    outer = db.execute(f"{SPANS} WHERE spans.id = ?", (row["owner"],)).fetchone()
    raised = span_events(row, Event.EXCEPTION)
    output = Output.of_span(db, row["id"])
    alike = db.execute(
        "SELECT count FROM group_totals WHERE fingerprint = ?", (row["fingerprint"],)
    )
    return values(call_from(row)) | {
        "key_lines": _key_lines(row["key_lines"]),
        "alike": next((count for (count,) in alike), 0),
        "outer": outer and {key: outer[key] for key in ("trace_id", "span_id", "tool")},
        "children": [
            _child(db, span, row) | {"depth": depth}
            for span, depth in _in_tree_order(row, below[:_TIMELINE])
        ],
        "more_children": len(below) > _TIMELINE,
        "later_deaths": later_deaths(db, row),
        "snapshot": _snapshot([row, *below], output),
        "traceback": str(raised[-1].get(Attr.EXCEPTION_STACKTRACE, "")) if raised else "",
        "tails": [tail._asdict() for tail in tails_of(row)],
        "completeness": _completeness(output),
    }


def _key_lines(chosen: str) -> list[Document]:
    return [{"text": line, "quoted": quoted_text(line)} for line in chosen.split("\n") if chosen]


def _in_tree_order(
    root: sqlite3.Row, spans: list[sqlite3.Row]
) -> Iterator[tuple[sqlite3.Row, int]]:
    """Each with its depth, after its parent. One whose parent is not listed goes under its call."""
    listed = {span["span_id"]: span["id"] for span in (root, *spans)}
    under: dict[int, list[sqlite3.Row]] = {}
    for span in sorted(spans, key=lambda span: -span["start_ns"]):
        owner = span["owner"] if span["owner"] in listed.values() else root["id"]
        under.setdefault(listed.get(span["parent_id"], owner), []).append(span)
    stack = [(span, 1) for span in under.pop(root["id"], ())]
    while stack:
        span, depth = stack.pop()
        yield span, depth
        stack += [(child, depth + 1) for child in under.pop(span["id"], ())]


def _child(db: sqlite3.Connection, span: sqlite3.Row, call: sqlite3.Row) -> Document:
    exits = exits_on(db, [span]) if span["tool"] is None else []
    end: ExitEvent | None = exits[-1] if exits else None
    name = span["tool"] or span["name"] or (end and end.attributes.get(Attr.EXECUTABLE))
    failed = span["error"] is not None or span["outcome"] == "failed" or (end and not end.clean)
    end_ns = span["end_ns"] or (end and end.time_ns)
    is_late = bool(call["end_ns"] and end_ns and call["end_ns"] < end_ns)
    # A session's span is under the call that started it, and its exit on the call that it failed.
    attributes = json.loads(span["attributes"])
    if is_late and not end and Attr.PID in attributes and Attr.RECONSTRUCTED not in attributes:
        failed = False
    return {
        "span_id": span["span_id"],
        "name": str(name or "a child process"),
        "is_call": span["tool"] is not None,
        "assumed": span["standing"] == Standing.CHILD,
        "start_ns": span["start_ns"],
        "end_ns": end_ns,
        "outcome": "failed" if failed else "ok" if end_ns else "running",
        "cause": end.cause if end else span["cause"],
        "crashed": bool(end and end.crashed),
        "after_call": bool(failed and end and is_late),
        **{
            label: value
            for label, key in _EXIT_FIGURES.items()
            if end and isinstance(value := end.attributes.get(key), int | float)
        },
    }


def _snapshot(spans: list[sqlite3.Row], output: Output) -> Document | None:
    """The latest of the call, or of anything below it."""
    taken = [(record.time_ns, record.attributes) for record in output.snapshots(1)]
    for span in spans:
        events = json.loads(span["events"])
        taken += [(time, values) for name, time, values in events if name == Event.SNAPSHOT]
    if not taken:
        return None
    time_ns, attributes = max(taken, key=lambda pair: pair[0])
    shot = snapshot.parse(attributes)
    stuck = {process.pid for process in hangs.culprits(shot)}
    return {
        "time_ns": time_ns,
        "trigger": shot.trigger,
        "sentence": hangs.sentence(shot),
        "omitted": shot.omitted,
        "processes": [
            {
                **{name: getattr(process, name) for name in ("pid", "name", "cpu_time", "memory")},
                "depth": depth,
                "activity": hangs.activity(process),
                "stuck": process.pid in stuck,
                "stacks": process.stacks,
            }
            for process, depth in shot.tree()
        ],
    }


def worker(db: sqlite3.Connection, name: str) -> Document:
    row = worker_row(db, name)
    failures = db.execute(
        "SELECT id, details FROM failures WHERE worker = ? AND +counted AND kind != 'call'"
        " ORDER BY kind = 'worker' DESC, time_ns LIMIT ?",
        (row["id"], _LISTED),
    ).fetchall()
    said = failure_from(failures[0]["details"]).said if failures else ""
    return worker_summary(row) | {
        "resource": json.loads(row["resource"]),
        "failures": [instance(db, failure["id"]) for failure in failures],
        "key_lines": _key_lines(said),
        "completeness": _completeness(Output.of_worker(db, row["id"])),
    }


def rollout(db: sqlite3.Connection, name: str) -> Document:
    totals = db.execute("SELECT * FROM rollout_totals WHERE name = ?", (name,)).fetchone()
    own = db.execute(
        "SELECT * FROM spans WHERE rollout = ? AND tool IS NULL ORDER BY start_ns DESC LIMIT ?",
        (name, _LISTED),
    ).fetchall()
    if totals is None and not own:
        raise LookupError("this rollout has not arrived, or it was removed to make room")
    workers = db.execute(
        "SELECT instance FROM workers WHERE id IN (SELECT worker FROM spans WHERE rollout = :name"
        " UNION SELECT worker FROM failures WHERE counted AND rollout = :name) LIMIT :limit",
        {"name": name, "limit": _LISTED},
    )
    attributes = json.loads(own[0]["attributes"]) if own else {}
    return {
        **(totals or {"name": name, "calls": 0, "failures": 0, "start_ns": own[0]["start_ns"]}),
        "workers": [worker for (worker,) in workers],
        "attempts": len(own),
        "error": own[0]["error"] if own else None,
        "keywords": {
            key.removeprefix(ROLLOUT_PREFIX): value
            for key, value in attributes.items()
            if key.startswith(ROLLOUT_PREFIX) and key != Attr.ROLLOUT
        },
    }


def _completeness(output: Output) -> Document:
    found, gap = output.completeness(), output.first_gap()
    more = {"complete": found.complete, "removed": output.removed, "gap": gap and line_key(gap)}
    return values(found) | more
