"""The pages of one call, one worker and one rollout, as JSON values."""

from __future__ import annotations

import json
import sqlite3
from typing import Final

from otel_sandbox._diagnosis import hangs, snapshot
from otel_sandbox._schema import ROLLOUT_PREFIX, Attr, Event
from otel_sandbox.host._store.failures import failure_from
from otel_sandbox.host._store.links import line_key, quoted_text
from otel_sandbox.host._store.output import SPANS_OF_CALL, Output, tails_of
from otel_sandbox.host._store.queries import SPANS, call_from, span_row, worker_row
from otel_sandbox.host._store.rollouts import RERUN
from otel_sandbox.host._store.spans import span_events
from otel_sandbox.host._store.tree import CallTree, Node, ids_of
from otel_sandbox.host._web.documents import (
    Document,
    later_deaths,
    rollout_summary,
    values,
    worker_summary,
)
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
        "children": _children(db, row, below[:_TIMELINE]),
        "more_children": len(below) > _TIMELINE,
        "later_deaths": later_deaths(db, row),
        "snapshot": _snapshot([row, *below], output),
        "traceback": str(raised[-1].get(Attr.EXCEPTION_STACKTRACE, "")) if raised else "",
        "tails": [tail._asdict() for tail in tails_of(row)],
        "completeness": _completeness(output),
    }


def _key_lines(chosen: str) -> list[Document]:
    return [{"text": line, "quoted": quoted_text(line)} for line in chosen.split("\n") if chosen]


def _children(
    db: sqlite3.Connection, call: sqlite3.Row, below: list[sqlite3.Row]
) -> list[Document]:
    tree = CallTree(db, [call, *below])
    top = tree.owner(ids_of(call["trace_id"], call["span_id"]), call["instance"])
    for stray in [node for worker in tree.workers for node in worker.children if node is not top]:
        top.children.append(stray)  # Its parent is not listed.
    return [
        _child(node, top) | {"depth": depth}
        for node, depth in top.walk()
        if depth and node.span is not None
    ]


def _child(node: Node, call: Node) -> Document:
    end = node.exit
    name = node.name or (end and end.attributes.get(Attr.EXECUTABLE))
    return {
        "span_id": f"{node.ids.span_id:016x}",
        "name": str(name or "a child process"),
        "is_call": node.kind == "call",
        "assumed": node.is_assumed,
        "start_ns": node.start_ns,
        "end_ns": node.end_ns or None,
        "outcome": node.outcome,
        "cause": end.cause if end else node.verdict.cause,
        "crashed": bool(end and end.crashed),
        "after_call": bool(node.outcome == "failed" and end and 0 < call.end_ns < node.end_ns),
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


def rollout(db: sqlite3.Connection, name: str, span_id: str) -> Document:
    """Without `span_id`, the latest of that name."""
    row = db.execute(
        f"SELECT *, {RERUN} AS rerun FROM rollouts WHERE name = ? AND ? IN ('', span_id)"
        " ORDER BY start_ns DESC LIMIT 1",
        (name, span_id),
    ).fetchone()
    if row is None:
        raise LookupError("this rollout has not arrived, or it was removed to make room")
    own = db.execute("SELECT * FROM spans WHERE id = ?", (row["span"],)).fetchone()
    workers = db.execute(
        "SELECT instance FROM workers WHERE id IN"
        " (SELECT worker FROM spans WHERE rollout_key = :id UNION SELECT :worker) LIMIT :limit",
        {**row, "limit": _LISTED},
    )
    (failures,) = db.execute(
        "SELECT count(*) FROM failures WHERE counted AND rollout = ?", (name,)
    ).fetchone()
    attributes = json.loads(own["attributes"]) if own else {}
    return rollout_summary(db, row) | {
        "failures": failures,
        "workers": [worker for (worker,) in workers],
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
