"""What the page shows, as JSON values."""

from __future__ import annotations

import json
import sqlite3
from dataclasses import fields
from typing import Any, Final

from otel_sandbox._diagnosis.last_lines import Line, choose
from otel_sandbox._schema import Attr, Event
from otel_sandbox.host._model import Call, Completeness, Record, Worker
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.outcomes import exits_on
from otel_sandbox.host._store.output import SPANS_OF_CALL, Output, is_loss, tails_of
from otel_sandbox.host._store.queries import (
    SPANS,
    Filter,
    call_from,
    call_rows,
    span_row,
    worker_from,
    worker_row,
    worker_rows,
)
from otel_sandbox.host._store.spans import CALL_OF_SPAN, Standing, span_events
from otel_sandbox.host._transcript import full_text

Document = dict[str, Any]

# The page is for reading. The lists of calls and workers, and the download, have the rest.
_GROUPS: Final = 50
_EXAMPLES: Final = 5
_LAST_WORDS: Final = 3
_TIMELINE: Final = 200
_SHOWN_CHARACTERS: Final = 16_384
_TOOLS: Final = 1000
_BRIEF: Final = 300  # characters

_EXIT_FIGURES: Final = {"pid": Attr.PID, "memory": Attr.PEAK_MEMORY, "cpu": Attr.CPU_TIME}


def status(db: sqlite3.Connection) -> Document:
    outcomes = db.execute("SELECT outcome, count(*) FROM spans WHERE tool IS NOT NULL GROUP BY 1")
    workers, stray = db.execute("SELECT count(*), total(cause != '') FROM workers").fetchone()
    (troubled,) = db.execute(
        "SELECT count(*) FROM (SELECT id FROM workers WHERE cause != ''"
        " UNION SELECT worker FROM spans WHERE outcome = 'failed' AND tool IS NOT NULL)"
    ).fetchone()
    tools = db.execute("SELECT DISTINCT tool FROM spans WHERE tool IS NOT NULL LIMIT ?", (_TOOLS,))
    return {
        "calls": dict(map(tuple, outcomes)),
        "workers": workers,
        "troubled_workers": troubled,
        "worker_failures": int(stray),
        "tools": sorted(tool for (tool,) in tools),
    }


def failures(db: sqlite3.Connection) -> Document:
    groups = db.execute(
        "SELECT 'call' AS kind, tool, cause, count(*) AS count FROM spans"
        " WHERE outcome = 'failed' AND tool IS NOT NULL GROUP BY tool, cause UNION ALL"
        " SELECT 'worker', tool, cause, count(*) FROM workers WHERE cause != ''"
        " GROUP BY tool, cause ORDER BY count DESC, kind, tool, cause"
    ).fetchall()
    return {
        "groups": [{**group, "examples": _examples(db, group)} for group in groups[:_GROUPS]],
        "more": len(groups) > _GROUPS,
    }


def _examples(db: sqlite3.Connection, group: sqlite3.Row) -> list[Document]:
    if group["kind"] == "call":
        only = Filter(tool=group["tool"], outcome="failed", cause=group["cause"])
        return [call_summary(db, row) for row in call_rows(db, only, _EXAMPLES)]
    return [
        {
            "worker": row["instance"],
            "explanation": row["explanation"],
            "end_ns": row["last_ns"],
            "last_words": _last_words(
                Output.of_span(db, row["culprit"]) if row["culprit"] else None,
                Output.of_worker(db, row["id"]),
            ),
        }
        for row in db.execute(
            "SELECT * FROM workers WHERE cause = ? AND tool IS ? ORDER BY last_ns DESC LIMIT ?",
            (group["cause"], group["tool"], _EXAMPLES),
        ).fetchall()
    ]


def call_summary(db: sqlite3.Connection, row: sqlite3.Row) -> Document:
    words, unsure = [], []
    if row["outcome"] in ("failed", "running"):
        tails = tails_of(row)
        carried = _chosen([Line(t.stream, s) for t in tails if t.sure for s in t.text.split("\n")])
        words = _last_words(Output.of_span(db, row["id"])) or carried
        if not all(tail.sure for tail in tails):
            # What a worker says as it dies while calls overlap is stored as its own.
            unsure = _last_words(Output.of_worker(db, row["worker"]))
    summary = _fields(call_from(row), without="attributes")
    return summary | {"last_words": words, "unsure_words": unsure}


def _last_words(*outputs: Output | None) -> list[str]:
    for output in outputs:
        if output and (records := output.last_words(_LAST_WORDS)):
            return _chosen([Line(record.stream, _headline(record)) for record in records])
    return []


def _chosen(lines: list[Line]) -> list[str]:
    lines = [line for line in lines if line.text.strip()]
    return [lines[index].text[:_BRIEF] for index in choose(lines, _LAST_WORDS)]


def _headline(record: Record) -> str:
    """The one line of a traceback or a crash dump that says the most."""
    lines = record.body.strip().split("\n")
    kind = record.attributes.get(Attr.EXCEPTION_TYPE)
    naming = (line for line in reversed(lines) if kind and line.startswith(str(kind)))
    return next(naming, lines[0])


def call_detail(db: sqlite3.Connection, trace_id: str, span_id: str) -> Document:
    row = span_row(db, trace_id, span_id)
    below = db.execute(
        f"{SPANS} WHERE spans.id IN ({SPANS_OF_CALL}) AND spans.id != ?"
        " ORDER BY error IS NULL, start_ns LIMIT ?",
        (row["id"], row["id"], _TIMELINE + 1),
    ).fetchall()
    outer = db.execute(f"{SPANS} WHERE spans.id = ?", (row["owner"],)).fetchone()
    raised = span_events(row, Event.EXCEPTION)
    return _fields(call_from(row)) | {
        "outer": outer and _fields(call_from(outer), without="attributes"),
        "children": sorted((_child(db, span) for span in below[:_TIMELINE]), key=_start),
        "more_children": len(below) > _TIMELINE,
        "traceback": str(raised[-1].get(Attr.EXCEPTION_STACKTRACE, "")) if raised else "",
        "tails": [tail._asdict() for tail in tails_of(row)],
        "completeness": _completeness(Output.of_span(db, row["id"])),
    }


def _start(child: Document) -> int:
    return int(child["start_ns"])


def _child(db: sqlite3.Connection, span: sqlite3.Row) -> Document:
    exits = exits_on(db, [span]) if span["tool"] is None else []
    end = exits[-1] if exits else None
    name = span["tool"] or span["name"] or (end and end.attributes.get(Attr.EXECUTABLE))
    failed = span["error"] is not None or span["outcome"] == "failed" or (end and not end.clean)
    end_ns = span["end_ns"] or (end and end.time_ns)
    return {
        "span_id": span["span_id"],
        "parent_id": span["parent_id"],
        "name": str(name or "a child process"),
        "is_call": span["tool"] is not None,
        "assumed": span["standing"] == Standing.CHILD,
        "start_ns": span["start_ns"],
        "end_ns": end_ns,
        "outcome": "failed" if failed else "ok" if end_ns else "running",
        "cause": end.cause if end else span["cause"],
        **{
            label: value
            for label, key in _EXIT_FIGURES.items()
            if end and isinstance(value := end.attributes.get(key), int | float)
        },
    }


def worker_detail(db: sqlite3.Connection, instance: str) -> Document:
    row = worker_row(db, instance)
    return worker_summary(row) | {
        "resource": json.loads(row["resource"]),
        "completeness": _completeness(Output.of_worker(db, row["id"])),
    }


def worker_summary(row: sqlite3.Row) -> Document:
    return _fields(worker_from(row), without="resource") | {"cause": row["cause"]}


def worker_list(db: sqlite3.Connection, only: Filter, limit: int) -> Document:
    rows = worker_rows(db, only, limit + 1)
    return {"workers": [worker_summary(row) for row in rows[:limit]], "more": len(rows) > limit}


def call_list(db: sqlite3.Connection, only: Filter, limit: int) -> Document:
    rows = call_rows(db, only, limit + 1)
    return {"calls": [call_summary(db, row) for row in rows[:limit]], "more": len(rows) > limit}


def record_list(db: sqlite3.Connection, records: list[Record]) -> list[Document]:
    calls = {
        row["number"]: {key: row[key] for key in ("trace_id", "span_id", "tool")}
        for row in db.execute(
            "SELECT records.id AS number, call.trace_id, call.span_id, call.tool FROM records"
            " JOIN sources ON sources.id = source JOIN spans ON spans.id = span"
            f" JOIN spans AS call ON call.id = {CALL_OF_SPAN} WHERE records.id IN {EACH}",
            (each(record.number for record in records),),
        )
    }
    return [_record(record) | {"call": calls.get(record.number)} for record in records]


def _record(record: Record) -> Document:
    body = full_text(record)
    cut = len(body) - _SHOWN_CHARACTERS
    if cut > 0:
        half = _SHOWN_CHARACTERS // 2
        body = f"{body[:half]} [… {cut:,} more characters are in the download …] {body[-half:]}"
    extra = {} if record.stream else record.attributes
    return {
        "number": record.number,
        "worker": record.worker,
        "time_ns": record.time_ns,
        "severity": record.severity,
        "stream": record.stream,
        "scope": record.scope,
        "event": record.event,
        "body": body,
        "headline": _headline(record)[:_BRIEF] if "\n" in body else None,
        "gap": record.event == Event.GAP and is_loss(record.attributes),
        "partial": bool(record.attributes.get(Attr.PARTIAL)),
        "attributes": {
            key: str(value)[:_BRIEF]
            for key, value in extra.items()
            if key not in (Attr.UID, Attr.EXCEPTION_STACKTRACE)
        },
    }


def _completeness(output: Output) -> Document:
    found = output.completeness()
    return _fields(found) | {"complete": found.complete}


def _fields(value: Call | Worker | Completeness, without: str = "") -> Document:
    return {f.name: getattr(value, f.name) for f in fields(value) if f.name != without}
