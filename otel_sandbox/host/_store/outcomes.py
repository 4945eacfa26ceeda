"""Writes down the verdicts on the calls and workers that new spans and events bear on."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable
from typing import Final

from otel_sandbox._diagnosis import groups
from otel_sandbox._diagnosis.commands import command_of
from otel_sandbox._diagnosis.failure import Diagnosis, explain_exit, explain_span, stated_diagnosis
from otel_sandbox._diagnosis.groups import NOT_ENDED, Failure, Place, rollout_of
from otel_sandbox._diagnosis.outcome import (
    ExitEvent,
    SpanState,
    Verdict,
    judge_exit,
    judge_span,
    worker_end,
)
from otel_sandbox._schema import INFO, Attr, Attributes, Event, SpanEvent
from otel_sandbox.host._store.batch import label, text
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.failures import Subject, put_failure
from otel_sandbox.host._store.output import SPANS_OF_CALL, Output
from otel_sandbox.host._store.spans import CALL_OF_SPAN, Standing

# Another library's status message can hold a whole log.
_MESSAGE_CHARS: Final = 16 * 1024
# Calls and failures add their rollouts themselves. This is for one that has neither.
_ADD_ROLLOUT: Final = "INSERT OR IGNORE INTO rollout_totals (name, start_ns) VALUES (?, ?)"
_EXITS: Final = (
    "SELECT records.id, time_ns, severity, body, records.attributes, span, sources.worker"
    " FROM sources JOIN records ON source = sources.id WHERE sources.worker = ? AND event = ?"
)


def settle(db: sqlite3.Connection, spans: Iterable[int], workers: Iterable[int]) -> None:
    """`workers` have a new exit or end of capture, or have ended and sent more."""
    calls, rollouts = set(), []
    changed: dict[int, list[int]] = {worker: [] for worker in workers}
    with_exits = set(changed)
    for span, call, worker, is_rollout in db.execute(
        f"SELECT id, {CALL_OF_SPAN}, worker, tool IS NULL AND rollout IS NOT NULL"
        f" FROM spans WHERE id IN {EACH}",
        (each(spans),),
    ).fetchall():
        calls.add(call)
        if is_rollout:
            rollouts.append(span)
        changed.setdefault(worker, []).append(span)
    for call in sorted(calls - {None}):
        _settle_call(db, call)
    for rollout in rollouts:
        _settle_rollout(db, rollout)
    for worker, its_spans in changed.items():
        _settle_worker(db, worker, its_spans, worker in with_exits)


def judged_by_lines(db: sqlite3.Connection, spans: str) -> set[int]:
    """Of these spans and the calls above them, the failures that new lines may say more about."""
    return {
        key
        for (key,) in db.execute(
            "WITH RECURSIVE above(id) AS (SELECT value FROM json_each(?) UNION SELECT owner"
            " FROM spans JOIN above USING (id) WHERE owner IS NOT NULL)"
            " SELECT span FROM above CROSS JOIN failures ON span = above.id"
            " JOIN spans ON spans.id = span WHERE kind != 'call'"
            f" OR NOT instr(attributes, '{Attr.FINGERPRINT}')"
            f" OR NOT instr(events, '{Attr.KEY_LINES}')",
            (spans,),
        )
    }


def span_state(span: sqlite3.Row) -> SpanState:
    events = [SpanEvent(*event) for event in json.loads(span["events"])]
    attributes = json.loads(span["attributes"])
    return SpanState(span["end_ns"] is not None, span["error"], attributes, events)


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


def _bounded(verdict: Verdict) -> Verdict:
    whole = verdict.message.strip()
    is_long = len(whole) > _MESSAGE_CHARS
    return verdict._replace(message=whole[: _MESSAGE_CHARS - 1] + "…" if is_long else whole)


def _settle_call(db: sqlite3.Connection, key: int) -> None:
    call = db.execute(
        "SELECT spans.*, exited, instance, resource FROM spans JOIN workers ON workers.id = worker"
        " WHERE spans.id = ?",
        (key,),
    ).fetchone()
    # A child whose owner is only assumed is no evidence against the call.
    below = db.execute(
        "SELECT id, tool, attributes, events FROM spans WHERE owner = ? AND standing > ?"
        " ORDER BY start_ns",
        (key, Standing.CHILD),
    ).fetchall()
    children = [span for span in below if span["tool"] is None]
    state, exits = span_state(call), exits_on(db, [call, *children])
    verdict = _bounded(judge_span(state, exits, gone=call["exited"]))
    command = command_of(state.attributes, (json.loads(span["attributes"]) for span in children))
    rollout = _rollout(state.attributes, call)
    why, failure = ("", "", "", ""), None
    if verdict.outcome == "failed":
        diagnosis, key_lines = _explain_call(db, key, state, exits)
        why = (diagnosis.reason, diagnosis.origin, diagnosis.fingerprint, text(key_lines))
        ids = (call["trace_id"], call["span_id"], _calls_around(db, call["owner"]))
        times = (call["start_ns"], call["end_ns"] or NOT_ENDED)
        place = Place(call["instance"], rollout, call["tool"], *ids, *times)
        failure = groups.of_call(place, state, verdict, diagnosis, key_lines)
    db.execute(
        "UPDATE spans SET outcome = ?, cause = ?, explanation = ?, reason = ?, origin = ?,"
        " fingerprint = ?, key_lines = ?, rollout = ?, command = ? WHERE id = ?",
        (*verdict, *why, rollout, command, key),
    )
    if failure or call["outcome"] == "failed":
        put_failure(db, Subject("call", key, call["worker"], key), failure)
    if call["outcome"] is None and len(children) < len(below):
        # Calls further down have now got one more around them.
        for (inner,) in db.execute(
            f"SELECT id FROM spans WHERE id IN ({SPANS_OF_CALL})"
            " AND +outcome = 'failed' AND id != ?",
            (key, key),
        ).fetchall():
            _settle_call(db, inner)


def _settle_rollout(db: sqlite3.Connection, key: int) -> None:
    span = db.execute(
        "SELECT spans.*, instance FROM spans JOIN workers ON workers.id = worker"
        " WHERE spans.id = ?",
        (key,),
    ).fetchone()
    state, failure = span_state(span), None
    verdict = _bounded(judge_span(state, [], gone=False))
    if verdict.outcome == "failed" and span["end_ns"]:
        diagnosis, key_lines = explain_span(state, [])
        ids = (span["trace_id"], span["span_id"], _calls_around(db, span["owner"]))
        place = Place(span["instance"], span["rollout"], "", *ids, span["start_ns"], span["end_ns"])
        failure = groups.of_rollout(place, state, verdict, _labelled(diagnosis), key_lines)
    put_failure(db, Subject("rollout", key, span["worker"], key), failure)
    db.execute(_ADD_ROLLOUT, (span["rollout"], span["start_ns"]))


def _settle_command(db: sqlite3.Connection, worker: sqlite3.Row, own: sqlite3.Row) -> None:
    """A command under `run` may make no calls. It still stands for a rollout."""
    name = _rollout(_exit(own).attributes, worker)
    db.execute(
        "DELETE FROM rollout_totals WHERE name = ? AND calls + failures = 0"
        " AND NOT EXISTS (SELECT 1 FROM spans WHERE rollout = rollout_totals.name)",
        (name,),
    )
    has_calls = "SELECT 1 FROM spans WHERE worker = ? AND tool IS NOT NULL"
    span = db.execute("SELECT start_ns FROM spans WHERE id = ?", (own["span"],)).fetchone()
    if span and not db.execute(has_calls, (worker["id"],)).fetchone():
        db.execute(_ADD_ROLLOUT, (name, span["start_ns"]))


def _explain_call(
    db: sqlite3.Connection, key: int, state: SpanState, exits: list[ExitEvent]
) -> tuple[Diagnosis, str]:
    is_stated = stated_diagnosis(state.attributes) is not None
    if is_stated and (stated := explain_span(state, exits))[1]:
        return _labelled(stated[0]), stated[1]
    diagnosis, key_lines = explain_span(state, exits, Output.of_span(db, key).kept())
    return _labelled(diagnosis), key_lines


def _labelled(diagnosis: Diagnosis) -> Diagnosis:
    """A sender can state anything, and these are repeated in indexes and answers."""
    return Diagnosis(*map(label, diagnosis))


def _rollout(attributes: Attributes, worker: sqlite3.Row) -> str:
    named = rollout_of(attributes) or rollout_of(json.loads(worker["resource"]))
    return label(named) or str(worker["instance"])


def _calls_around(db: sqlite3.Connection, innermost: int | None) -> list[str]:
    if innermost is None:
        return []
    query = (
        "WITH RECURSIVE above(id) AS (SELECT ? UNION SELECT owner FROM spans JOIN above USING (id))"
        " SELECT span_id FROM above JOIN spans USING (id)"
    )
    return [span_id for (span_id,) in db.execute(query, (innermost,))]


def _settle_worker(db: sqlite3.Connection, key: int, changed: list[int], has_news: bool) -> None:
    # A worker may have had thousands of children, so only what could change the verdict is read.
    worker = db.execute("SELECT * FROM workers WHERE id = ?", (key,)).fetchone()
    spans = each({*changed, worker["exit_span"]} - {None})
    exits = db.execute(
        f"{_EXITS} AND span IS NULL UNION ALL {_EXITS} AND span IN {EACH} ORDER BY time_ns",
        (key, Event.EXIT, key, Event.EXIT, spans),
    ).fetchall()
    own = _own_end(db, key, exits)
    verdict = _bounded(judge_exit(_exit(own))) if own else Verdict("running")
    db.execute(
        "UPDATE workers SET exited = ?, exit_span = ?, outcome = ?, explanation = ? WHERE id = ?",
        (own is not None, own["span"] if own else None, verdict.outcome, verdict.message, key),
    )
    # These are the calls whose outcome turns on whether the worker is still there.
    for (call,) in db.execute(
        "SELECT id FROM spans WHERE worker = ? AND outcome = ? AND tool IS NOT NULL",
        (key, "running" if own else "unknown"),
    ).fetchall():
        _settle_call(db, call)
    if own and verdict.outcome == "failed" and _exit(own).of_worker:
        put_failure(db, Subject("worker", key, key, own["span"]), _of_exit(db, worker, own))
    elif worker["outcome"] == "failed":
        put_failure(db, Subject("worker", key, key, None), None)
    if own and own["span"] is not None and verdict.outcome != "failed":
        _settle_command(db, worker, own)
    for row in exits:
        is_due = row is not own and (has_news or row["span"] is not None)
        if is_due and row["severity"] != INFO and _exit(row).crashed:
            put_failure(
                db, Subject("process", row["id"], key, row["span"]), _of_exit(db, worker, row)
            )


def _own_end(db: sqlite3.Connection, worker: int, exits: list[sqlite3.Row]) -> sqlite3.Row | None:
    query = "SELECT coalesce(max(start_ns), 0) FROM spans WHERE worker = ? AND tool IS NOT NULL"
    ends = [row for row in exits if _exit(row).of_worker]
    ends += db.execute(_EXITS, (worker, Event.CAPTURE_END))
    if ends and (end := worker_end(map(_exit, ends), db.execute(query, (worker,)).fetchone()[0])):
        return next(row for row in ends if _exit(row) == end)
    return None


def _of_exit(db: sqlite3.Connection, worker: sqlite3.Row, row: sqlite3.Row) -> Failure:
    exit = _exit(row)
    span = db.execute(
        f"SELECT *, {CALL_OF_SPAN} AS call FROM spans WHERE id = ?", (row["span"],)
    ).fetchone()
    around = _calls_around(db, span["call"]) if span and span["standing"] > Standing.CHILD else []
    ids, times, kept = ("", ""), (0, exit.time_ns), None
    is_whole = stated_diagnosis(exit.attributes) is None
    if exit.of_worker:
        kept = Output.of_worker(db, worker["id"]).kept(is_whole)
    elif span is None:
        times = (exit.time_ns, exit.time_ns)
    else:
        # The relay records an exit later than the worker sees it, so the span's end is the time.
        # The span is the child's own, or for a session that of the call that was using it.
        ids = (span["trace_id"], span["span_id"])
        times = (min(span["start_ns"], exit.time_ns), span["end_ns"] or exit.time_ns)
        kept = Output.of_span(db, span["id"]).kept(is_whole)
    diagnosis, key_lines = explain_exit(exit, kept)
    marked = {**(json.loads(span["attributes"]) if span else {}), **exit.attributes}
    tool = label(exit.attributes.get(Attr.TOOL_NAME, ""))
    place = Place(worker["instance"], _rollout(marked, worker), tool, *ids, around, *times)
    return groups.of_exit(place, exit, _labelled(diagnosis), key_lines)
