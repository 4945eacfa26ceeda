"""Writes down the verdicts on the calls and workers that new spans and events bear on."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable
from typing import Final

from otel_sandbox._schema import Attr, Event
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.spans import CALL_OF_SPAN, Standing, span_events
from otel_sandbox.host._verdict import Ending, Exit, Verdict, judge_call, judge_worker

_EXITS: Final = (
    "SELECT time_ns, severity, body, records.attributes, span, call.outcome AS call_outcome,"
    " spans.standing FROM sources JOIN records ON source = sources.id"
    f" LEFT JOIN spans ON spans.id = span LEFT JOIN spans AS call ON call.id = {CALL_OF_SPAN}"
    " WHERE sources.worker = ? AND event = ?"
)


def settle(db: sqlite3.Connection, spans: Iterable[int], workers: Iterable[int]) -> None:
    calls = set()
    changed: dict[int, list[int]] = {worker: [] for worker in workers}
    for span, call, worker in db.execute(
        f"SELECT id, {CALL_OF_SPAN}, worker FROM spans WHERE id IN {EACH}", (each(spans),)
    ).fetchall():
        calls.add(call)
        changed.setdefault(worker, []).append(span)
    for call in calls - {None}:
        _settle_call(db, call)
    for worker, its_spans in changed.items():
        _settle_worker(db, worker, its_spans)


def exits_on(db: sqlite3.Connection, spans: Iterable[sqlite3.Row]) -> list[Exit]:
    """The exits that these spans or the log events on them report, each once, oldest first."""
    found = {}
    keys = []
    for span in spans:
        keys.append(span["id"])
        for name, time_ns, attributes in json.loads(span["events"]):
            if name == Event.EXIT:
                found[str(attributes.get(Attr.PID))] = Exit(time_ns, attributes)
    for row in db.execute(
        "SELECT time_ns, severity, body, records.attributes FROM sources JOIN records"
        f" ON source = sources.id WHERE span IN {EACH} AND event = ?",
        (each(keys), Event.EXIT),
    ):
        logged = _exit(row)
        found[str(logged.attributes.get(Attr.PID))] = logged
    return sorted(found.values(), key=lambda end: end.time_ns)


def _exit(row: sqlite3.Row) -> Exit:
    return Exit(row["time_ns"], json.loads(row["attributes"] or "{}"), row["body"], row["severity"])


def _settle_call(db: sqlite3.Connection, key: int) -> None:
    call = db.execute(
        "SELECT spans.*, exited FROM spans JOIN workers ON workers.id = worker WHERE spans.id = ?",
        (key,),
    ).fetchone()
    # A child whose owner is only assumed is no evidence against the call.
    children = db.execute(
        "SELECT id, events FROM spans WHERE owner = ? AND tool IS NULL AND standing > ?",
        (key, Standing.CHILD),
    ).fetchall()
    raised = span_events(call, Event.EXCEPTION)
    ending = Ending(
        call["end_ns"] is not None,
        call["error"],
        json.loads(call["attributes"]),
        raised[-1] if raised else {},
    )
    verdict = judge_call(ending, exits_on(db, [call, *children]), bool(call["exited"]))
    db.execute(
        "UPDATE spans SET outcome = ?, cause = ?, explanation = ? WHERE id = ?", (*verdict, key)
    )


def _settle_worker(db: sqlite3.Connection, key: int, changed: list[int]) -> None:
    # A worker may have had thousands of children, so only what could change the verdict is read.
    before = db.execute("SELECT exit_span, culprit FROM workers WHERE id = ?", (key,)).fetchone()
    spans = each({*changed, *before} - {None})
    exits = db.execute(
        f"{_EXITS} AND span IS NULL UNION ALL {_EXITS} AND span IN {EACH} ORDER BY time_ns",
        (key, Event.EXIT, key, Event.EXIT, spans),
    ).fetchall()
    own, culprit = _own_and_culprit(db, key, exits)
    if before["culprit"] and not culprit:
        exits = db.execute(f"{_EXITS} ORDER BY time_ns", (key, Event.EXIT)).fetchall()
        own, culprit = _own_and_culprit(db, key, exits)
    verdict = judge_worker(_exit(own)) if own else Verdict("running")
    failure = _exit(culprit).failure() if culprit else verdict._replace(cause="")
    tool = _exit(culprit).attributes.get(Attr.TOOL_NAME) if culprit else None
    db.execute(
        "UPDATE workers SET exited = ?, exit_span = ?, outcome = ?, cause = ?, explanation = ?,"
        " tool = ?, culprit = ? WHERE id = ?",
        (
            own is not None,
            own["span"] if own else None,
            verdict.outcome,
            failure.cause,
            failure.explanation,
            None if tool is None else str(tool),
            culprit["span"] if culprit else None,
            key,
        ),
    )
    # These are the calls whose outcome turns on whether the worker is still there.
    for (call,) in db.execute(
        "SELECT id FROM spans WHERE worker = ? AND outcome = ? AND tool IS NOT NULL",
        (key, "running" if own else "unknown"),
    ).fetchall():
        _settle_call(db, call)


def _own_and_culprit(
    db: sqlite3.Connection, worker: int, exits: list[sqlite3.Row]
) -> tuple[sqlite3.Row | None, sqlite3.Row | None]:
    """The worker's own exit, and the exit of a failure that no failed call tells of."""
    own = next((row for row in reversed(exits) if _exit(row).of_worker), None)
    if own and _begins_call_after(db, worker, own["time_ns"]):
        own = None
    if own and judge_worker(_exit(own)).outcome == "failed" and not _died_in_call(db, worker, own):
        return own, own
    for row in exits:
        in_call = row["call_outcome"] is not None and row["standing"] > Standing.CHILD
        if row is not own and not in_call and _exit(row).crashed:
            return own, row
    return own, None


def _begins_call_after(db: sqlite3.Connection, worker: int, time_ns: int) -> bool:
    """A shell can start one process after another under one id, and a driver can try again."""
    query = "SELECT 1 FROM spans WHERE worker = ? AND tool IS NOT NULL AND start_ns > ?"
    return db.execute(query, (worker, time_ns)).fetchone() is not None


def _died_in_call(db: sqlite3.Connection, worker: int, own: sqlite3.Row) -> bool:
    return own["call_outcome"] == "failed" or bool(
        db.execute(
            "SELECT 1 FROM spans"
            " WHERE worker = ? AND outcome = 'failed' AND tool IS NOT NULL AND standing = ?",
            (worker, Standing.RECONSTRUCTED),
        ).fetchone()
    )
