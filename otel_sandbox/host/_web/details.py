"""The pages of one call, one worker and one rollout, as JSON values."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable
from operator import itemgetter
from typing import Final

from otel_sandbox._diagnosis import hangs
from otel_sandbox._diagnosis.groups import snapshot_of
from otel_sandbox._diagnosis.outcome import SpanState
from otel_sandbox._schema import ROLLOUT_PREFIX, Attr, Attributes, Event, SpanEvent
from otel_sandbox.host._model import values
from otel_sandbox.host._store.outcomes import calls_around, failure_from
from otel_sandbox.host._store.output import SPANS_OF_CALL, Output, tails_of
from otel_sandbox.host._store.queries import SPANS, call_from, span_row, worker_row
from otel_sandbox.host._store.rollouts import RERUN, STALLS_WITHOUT_SPAN
from otel_sandbox.host._store.search import line_key, quoted_text
from otel_sandbox.host._store.spans import span_events
from otel_sandbox.host._store.tree import CallTree, Node, ids_of
from otel_sandbox.host._web.documents import (
    Document,
    Window,
    call_summary,
    explaining_line,
    later_deaths,
    rollout_link,
    rollout_summary,
    worker_summary,
)
from otel_sandbox.host._web.overview import instance

_Taken = tuple[int, Attributes]  # a snapshot, and its time

_TIMELINE: Final = 200
_LISTED: Final = 50
_SNAPSHOTS: Final = 20
_EXIT_FIGURES: Final = {"pid": Attr.PID, "memory": Attr.PEAK_MEMORY, "cpu": Attr.CPU_TIME}

# Of a step's key lines, this many are shown on each side of the one that explains it.
_AROUND: Final = 2
_AROUND_DECIDING: Final = 6
_ROLLOUTS_NAMED: Final = f"SELECT *, {RERUN} AS rerun FROM rollouts WHERE name = :name"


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
    rollout = db.execute(
        "SELECT * FROM rollouts WHERE id = ? AND is_named", (row["rollout_key"],)
    ).fetchone()
    output = Output.of_span(db, row["id"])
    alike = db.execute(
        "SELECT count FROM group_totals WHERE fingerprint = ?", (row["fingerprint"],)
    )
    return values(call_from(row)) | {
        "key_lines": _key_lines(row["key_lines"], explaining_line(db, row)),
        "in_rollout": rollout and rollout_link(db, rollout),
        "alike": next((count for (count,) in alike), 0),
        "outer": outer and {key: outer[key] for key in ("trace_id", "span_id", "tool")},
        "children": _children(db, row, below[:_TIMELINE]),
        "more_children": len(below) > _TIMELINE,
        "later_deaths": later_deaths(db, row),
        "snapshots": _snapshots_of_call(row, below, output),
        "traceback": _traceback_of(row),
        "tails": [tail._asdict() for tail in tails_of(row)],
        "completeness": _completeness(output),
    }


def _traceback_of(span: sqlite3.Row) -> str:
    raised = span_events(span, Event.EXCEPTION)
    return str(raised[-1].attributes.get(Attr.EXCEPTION_STACKTRACE, "")) if raised else ""


def _key_lines(chosen: str, example: str) -> list[Document]:
    """One is marked as explaining the failure: that of `example`, or else the last."""
    lines = chosen.split("\n") if chosen else []
    quotes = [*map(quoted_text, lines)]
    best = max(
        range(len(lines)),
        key=lambda i: (quotes[i] != "", _shared_start(quotes[i], example), i),
        default=None,
    )
    return [
        {"text": line, "quoted": quotes[index], "explains": index == best}
        for index, line in enumerate(lines)
    ]


def _shared_start(quote: str, example: str) -> int:
    """An example may be clipped, or go on into the next line."""
    example = example.removesuffix("…")
    is_same = quote.startswith(example) or example.startswith(quote)
    return min(len(quote), len(example)) * is_same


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
        "helper": bool(node.attributes.get(Attr.HELPER)),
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


def _snapshots_of_call(
    call: sqlite3.Row, below: list[sqlite3.Row], output: Output
) -> list[Document]:
    taken = _logged_snapshots(output)
    for span in (call, *below):
        taken += [event[1:] for event in span_events(span, Event.SNAPSHOT)]
    taken.sort(key=itemgetter(0))
    events = [SpanEvent(Event.SNAPSHOT, *pair) for pair in _may_explain(call, taken)]
    decisive = snapshot_of(SpanState(True, None, {}, events), call["explanation"])
    return _snapshots(taken, decisive)[:_SNAPSHOTS]


def _may_explain(call: sqlite3.Row, taken: list[_Taken]) -> list[_Taken]:
    """A timeout that the call went on from, or a silence that ended, is not where it failed."""
    stalls, stopped, named = [], [], []
    for pair in taken:
        shot = hangs.parse(pair[1])
        if shot.trigger == "stall":
            stalls.append(pair)
            continue
        stopped.append(pair)
        if any(f"(pid {process.pid})" in call["explanation"] for process in shot.processes):
            named.append(pair)
    if call["reason"] in ("timeout", "cancelled"):
        return stopped or stalls
    is_cut_off = call["end_ns"] is None or Attr.RECONSTRUCTED in json.loads(call["attributes"])
    return named or (stalls if is_cut_off else [])


def _logged_snapshots(output: Output) -> list[_Taken]:
    return [(record.time_ns, record.attributes) for record in output.snapshots(_SNAPSHOTS)]


def _snapshots(taken: Iterable[_Taken], decisive: Attributes | None = None) -> list[Document]:
    """The decisive and then the latest first, each once, though a child's is on its call too."""
    distinct = {hangs.parse(attributes): time_ns for time_ns, attributes in taken}
    first = hangs.parse(decisive) if decisive else None
    ordered = sorted(distinct, key=lambda shot: (shot != first, -distinct[shot]))
    return [_snapshot(shot, distinct[shot]) | {"decisive": shot == first} for shot in ordered]


def _snapshot(shot: hangs.Snapshot, time_ns: int) -> Document:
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
    first = failure_from(failures[0]["details"]) if failures else None
    output = Output.of_worker(db, row["id"])
    return worker_summary(row) | {
        "resource": json.loads(row["resource"]),
        "failures": [instance(db, failure["id"]) for failure in failures],
        "key_lines": _key_lines(first.said, first.example) if first else [],
        "snapshots": _snapshots(_logged_snapshots(output)),
        "completeness": _completeness(output),
    }


def _completeness(output: Output) -> Document:
    (found, removed), gap = output.account(), output.first_gap()
    more = {"complete": found.complete, "removed": removed, "gap": gap and line_key(gap)}
    return values(found) | more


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
        "traceback": _traceback_of(own) if own else "",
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
    return _snapshots(_logged_snapshots(output))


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
        lines = _key_lines(span["key_lines"], summary["line"])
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
