"""Writes down the verdicts on the calls and workers that new spans and events bear on."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable
from typing import Final

from otel_sandbox._diagnosis.outcome import (
    ExitEvent,
    SpanState,
    Verdict,
    judge_exit,
    judge_span,
    worker_end,
)
from otel_sandbox._schema import Attr, Event, SpanEvent
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.spans import CALL_OF_SPAN, Standing

_BRIEF: Final = 400  # characters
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


def exits_on(db: sqlite3.Connection, spans: Iterable[sqlite3.Row]) -> list[ExitEvent]:
    """The exits that these spans or the log events on them report, each once, oldest first."""
    found = {}
    keys = []
    for span in spans:
        keys.append(span["id"])
        for name, time_ns, attributes in json.loads(span["events"]):
            if name == Event.EXIT:
                found[str(attributes.get(Attr.PID))] = ExitEvent(attributes, time_ns)
    for row in db.execute(
        "SELECT time_ns, severity, body, records.attributes FROM sources JOIN records"
        f" ON source = sources.id WHERE span IN {EACH} AND event = ?",
        (each(keys), Event.EXIT),
    ):
        logged = _exit(row)
        found[str(logged.attributes.get(Attr.PID))] = logged
    return sorted(found.values(), key=lambda end: end.time_ns)


def _exit(row: sqlite3.Row) -> ExitEvent:
    attributes = json.loads(row["attributes"] or "{}")
    return ExitEvent(attributes, row["time_ns"], row["body"], row["severity"])


def _columns(verdict: Verdict) -> Verdict:
    """Another library's status message can hold a whole traceback."""
    line = verdict.message.strip().partition("\n")[0]
    return verdict._replace(message=line if len(line) <= _BRIEF else line[: _BRIEF - 1] + "…")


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
    events = [SpanEvent(*event) for event in json.loads(call["events"])]
    state = SpanState(
        call["end_ns"] is not None, call["error"], json.loads(call["attributes"]), events
    )
    verdict = _columns(judge_span(state, exits_on(db, [call, *children]), gone=call["exited"]))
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
    verdict = _columns(judge_exit(_exit(own))) if own else Verdict("running")
    failure = _columns(_exit(culprit).failure()) if culprit else verdict._replace(cause="")
    tool = _exit(culprit).attributes.get(Attr.TOOL_NAME) if culprit else None
    db.execute(
        "UPDATE workers SET exited = ?, exit_span = ?, outcome = ?, cause = ?, explanation = ?,"
        " tool = ?, culprit = ? WHERE id = ?",
        (
            own is not None,
            own["span"] if own else None,
            verdict.outcome,
            failure.cause,
            failure.message,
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
    """The worker's own end, and the exit of a failure that no failed call tells of."""
    query = "SELECT coalesce(max(start_ns), 0) FROM spans WHERE worker = ? AND tool IS NOT NULL"
    ends = [row for row in exits if _exit(row).of_worker]
    ends += db.execute(_EXITS, (worker, Event.CAPTURE_END))
    own = None
    if ends and (end := worker_end(map(_exit, ends), db.execute(query, (worker,)).fetchone()[0])):
        own = next(row for row in ends if _exit(row) == end)
        has_failed = end.of_worker and judge_exit(end).outcome == "failed"
        if has_failed and not _died_in_call(db, worker, own):
            return own, own
    for row in exits:
        is_told = row["call_outcome"] == "failed" and row["standing"] > Standing.CHILD
        if row is not own and not is_told and _exit(row).crashed:
            return own, row
    return own, None


def _died_in_call(db: sqlite3.Connection, worker: int, own: sqlite3.Row) -> bool:
    return own["call_outcome"] == "failed" or bool(
        db.execute(
            "SELECT 1 FROM spans"
            " WHERE worker = ? AND outcome = 'failed' AND tool IS NOT NULL AND standing = ?",
            (worker, Standing.RECONSTRUCTED),
        ).fetchone()
    )
