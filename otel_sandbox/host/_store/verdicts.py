"""Writes down the verdicts on rollouts, once their calls and workers have been judged."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable
from typing import Any, Final

from otel_sandbox._diagnosis import groups
from otel_sandbox._diagnosis.failure import Diagnosis, explain_span, stated_diagnosis
from otel_sandbox._diagnosis.groups import Place
from otel_sandbox._diagnosis.outcome import SpanState, judge_span
from otel_sandbox._diagnosis.shell import is_answer
from otel_sandbox._diagnosis.verdicts import (
    VERDICTS,
    Error,
    Judge,
    Judgement,
    Step,
    error_of,
    error_of_process,
    failed_step,
    is_scored,
    reward_of,
)
from otel_sandbox._schema import Attr, Event
from otel_sandbox.host._store.batch import MAX_INTEGER, label
from otel_sandbox.host._store.outcomes import (
    OwnEnd,
    Subject,
    calls_around,
    command_failure,
    diagnosis_from,
    explain_worker,
    failure_from,
    labelled,
    own_end,
    put_failure,
)
from otel_sandbox.host._store.rollouts import IS_LISTED, STALLS_WITHOUT_SPAN
from otel_sandbox.host._store.spans import span_state

_RUNNING: Final = Judgement("unknown", "It is still running.")
_NO_END: Final = Judgement("unknown", "Its end is not in the records.")
_THINNED: Final = Judgement("unknown", "Some of its calls are not in the records.")


def settle_rollouts(db: sqlite3.Connection, keys: Iterable[int]) -> None:
    for key in sorted(keys):
        row = db.execute(
            "SELECT rollouts.*, exited, instance, workers.last_ns AS last_ns_of_worker"
            " FROM rollouts JOIN workers ON workers.id = worker WHERE rollouts.id = ?",
            (key,),
        ).fetchone()
        if row is None:
            continue
        if row["span"] is None:
            if not _settle_by_turn(db, row):
                _settle_by_worker(db, row)
        elif span := db.execute("SELECT * FROM spans WHERE id = ?", (row["span"],)).fetchone():
            _settle_by_span(db, row, span)


def _settle_by_span(db: sqlite3.Connection, row: sqlite3.Row, span: sqlite3.Row) -> None:
    state = span_state(span)
    attributes, reward = state.attributes, reward_of(state.attributes)
    calls, failed = (_count(attributes.get(n)) for n in (Attr.VERDICT_CALLS, Attr.VERDICT_FAILED))
    db.execute(
        "UPDATE rollouts SET reward = ?, stated_calls = ?, stated_failed = ? WHERE id = ?",
        (reward, calls, failed, row["id"]),
    )
    if not state.ended:
        _write(db, row, _NO_END if row["exited"] else _RUNNING)
        return
    error = _settle_error(db, row, span, state)
    stated = attributes.get(Attr.VERDICT)
    # The worker saw every call of its own, also those that a full journal has dropped.
    is_informed = calls >= row["calls"] and Attr.VERDICT_WHY in attributes
    if (
        is_informed
        and stated in VERDICTS
        and not (stated == "valid" and _ends_badly(db, row, calls))
    ):
        diagnosis = stated_diagnosis(attributes) if stated != "valid" else None
        why = label(attributes[Attr.VERDICT_WHY])
        _write(db, row, Judgement(stated, why, diagnosis and labelled(diagnosis)))
        return
    # Before spans had verdicts, an exception could only come after a reward that they have.
    is_teardown = state.error is None or (stated in (None, "valid") and is_scored(attributes))
    judgement = _fed(db, row).judge(None if is_teardown else error, reward)
    # A full journal keeps the failures, and not the successes that came after them.
    is_thinned = judgement.verdict == "suspect" and _has_lost_spans(db, row["worker"])
    _write(db, row, _THINNED if is_thinned else judgement)


def _ends_badly(db: sqlite3.Connection, row: sqlite3.Row, calls: int) -> bool:
    """A busy event loop does not wait for a call's output, and the relay then adds the reason."""
    last = db.execute(
        "SELECT origin, reason FROM spans WHERE rollout_key = ? AND tool IS NOT NULL"
        " ORDER BY end_ns DESC LIMIT 1",
        (row["id"],),
    ).fetchone()
    is_bad = last and last["origin"] == "environment" and last["reason"] != "sandbox_unavailable"
    return bool(is_bad) and calls == row["calls"]


def _settle_error(
    db: sqlite3.Connection, row: sqlite3.Row, span: sqlite3.Row, state: SpanState
) -> Error | None:
    """The rollout's own error, which counts as a failure also where it came after the reward."""
    error = failure = None
    if state.error is not None or state.exception:
        if state.error is None:  # What the span states is then of a call.
            state = state._replace(error="", attributes={})
        outcome = judge_span(state)
        diagnosis, key_lines = explain_span(state)
        diagnosis = labelled(diagnosis)
        error = error_of(state._replace(error=outcome.message), diagnosis)
        # A death is the worker's failure.
        if error and error.kind != "budget" and Attr.RECONSTRUCTED not in state.attributes:
            ids = (span["trace_id"], span["span_id"], calls_around(db, span["owner"]))
            place = Place(row["instance"], row["name"], "", *ids, span["start_ns"], span["end_ns"])
            failure = groups.of_call(place, state, outcome, diagnosis, key_lines)
            failure = failure._replace(kind="rollout")
    put_failure(db, Subject("rollout", span["id"], span["worker"], span["id"]), failure)
    return error


def _settle_by_turn(db: sqlite3.Connection, row: sqlite3.Row) -> bool:
    """A conversation ends as its latest turn does, whatever becomes of its worker later."""
    turn = db.execute(
        "SELECT * FROM spans WHERE trace_id = :trace_id AND span_id = :span_id"
        " AND end_ns >= :last_ns",
        {**row},
    ).fetchone()
    if turn is None or Attr.RECONSTRUCTED in (state := span_state(turn)).attributes:
        return False
    db.execute("UPDATE rollouts SET end_ns = ? WHERE id = ?", (turn["end_ns"], row["id"]))
    error = None if state.error is None else _settle_error(db, row, turn, state)
    judgement = _fed(db, row).judge(error, None)
    is_thinned = judgement.verdict != "invalid" and _has_lost_spans(db, row["worker"])
    _write(db, {**row, "span": turn["id"]}, _THINNED if is_thinned else judgement)
    return True


def _settle_by_worker(db: sqlite3.Connection, row: sqlite3.Row) -> None:
    """A rollout with no span ends with its last worker."""
    if (
        not row["exited"]
        and db.execute(STALLS_WITHOUT_SPAN, (row["worker"], row["name"])).fetchone()
    ):
        _write(db, row, _RUNNING)
        return
    steps = "SELECT 1 FROM spans WHERE rollout_key = :id"
    has_span = "SELECT 1 FROM rollouts WHERE name = :name AND span IS NOT NULL"
    is_named = "SELECT 1 FROM failures WHERE worker = :worker AND rollout = :name"
    if db.execute(
        f"DELETE FROM rollouts WHERE id = :id AND span_id = '' AND NOT EXISTS ({steps})"
        f" AND (EXISTS ({has_span}) OR NOT EXISTS ({is_named}))",
        {**row},
    ).rowcount:
        return
    if not row["exited"]:
        _write(db, row, _RUNNING)
        return
    db.execute("UPDATE rollouts SET end_ns = ? WHERE id = ?", (row["last_ns_of_worker"], row["id"]))
    error = None
    if (end := own_end(db, row["worker"])) and not end.exit.clean and not _is_a_call(db, end.span):
        diagnosis, _ = explain_worker(db, row["worker"], end.exit)
        error = error_of_process(end.exit, diagnosis, is_harness=bool(row["calls"]))
    judgement = _fed(db, row).judge(error, None)
    if judgement.verdict != "invalid" and _has_lost_spans(db, row["worker"]):
        judgement = _THINNED
    elif judgement.verdict != "invalid" and row["is_named"] and _awaits_its_span(db, row, end):
        judgement = _NO_END
    _write(db, row, judgement)


def _is_a_call(db: sqlite3.Connection, span: int | None) -> bool:
    """Under `run --tool`, the worker's end is only that of one call."""
    query = "SELECT attributes FROM spans WHERE id = ? AND tool IS NOT NULL"
    found = db.execute(query, (span,)).fetchone()
    return bool(found) and f'"{Attr.PID}"' in found[0] and Attr.RECONSTRUCTED not in found[0]


def _awaits_its_span(db: sqlite3.Connection, row: sqlite3.Row, end: OwnEnd | None) -> bool:
    """Unless the whole worker has the id, it came from a span that is missing."""
    if end is not None and label(end.exit.attributes.get(Attr.ROLLOUT)) == row["name"]:
        return False
    query = (
        "SELECT 1 FROM spans WHERE rollout_key = :id AND parent_id IS NOT NULL AND NOT EXISTS"
        " (SELECT 1 FROM spans AS above WHERE trace_id = spans.trace_id"
        " AND span_id = spans.parent_id AND name != '') AND NOT EXISTS"
        f" (SELECT 1 FROM workers WHERE id = :worker AND instr(resource, '{Attr.ROLLOUT}'))"
    )
    return bool(db.execute(query, {**row}).fetchone())


def _has_lost_spans(db: sqlite3.Connection, worker: int) -> bool:
    query = (
        f"SELECT 1 FROM sources JOIN records ON source = sources.id WHERE event = '{Event.GAP}'"
        " AND sources.run IN (SELECT run FROM sources WHERE worker = ?)"
        " AND instr(records.attributes, ?)"
    )
    return bool(db.execute(query, (worker, Attr.GAP_SPANS)).fetchone())


def _fed(db: sqlite3.Connection, row: sqlite3.Row) -> Judge:
    judge = Judge()
    for key, tool, name, command, reason in db.execute(
        "SELECT id, tool, name, command, reason FROM spans WHERE rollout_key = ? AND end_ns NOTNULL"
        " AND (tool NOTNULL OR NOT instr(attributes, ?)) ORDER BY end_ns, id",
        (row["id"], f'"{Attr.HELPER}"'),
    ):
        step = (tool is not None, command, name if tool is None else tool)
        span = reason and db.execute("SELECT * FROM spans WHERE id = ?", (key,)).fetchone()
        if span and not _only_answered(span):
            judge.add(failed_step(*step, span_state(span), diagnosis_from(span)))
        else:
            judge.add(Step(*step))
    return judge


def _only_answered(span: sqlite3.Row) -> bool:
    """Earlier releases took a `grep` that found nothing for a failure."""
    code = span["cause"].removeprefix("exit ")
    return (
        span["reason"] == "unknown" and code.isdecimal() and is_answer(span["command"], int(code))
    )


def _write(db: sqlite3.Connection, row: sqlite3.Row | dict[str, Any], judgement: Judgement) -> None:
    reason, basis, fingerprint = judgement.diagnosis or Diagnosis("", "", "")
    decider = db.execute(
        "SELECT * FROM spans WHERE rollout_key = ? AND +fingerprint = nullif(?, '')"
        " ORDER BY end_ns DESC LIMIT 1",
        (row["id"], fingerprint),
    ).fetchone()
    decided_by = decider and decider["id"]
    if row["decided_by"] not in (None, decided_by):
        put_failure(db, Subject("command", row["decided_by"], row["worker"], None), None)
    is_listed = f"SELECT 1 FROM rollouts WHERE id = ? AND {IS_LISTED}"
    if decider and decider["tool"] is None and db.execute(is_listed, (row["id"],)).fetchone():
        subject = Subject("command", decided_by, decider["worker"], decided_by)
        put_failure(db, subject, command_failure(db, decided_by))
    found = (
        fingerprint
        and db.execute(
            # The worker's has the last words, which the span of `run`'s command lacks.
            "SELECT details FROM failures WHERE kind = 'worker' AND subject = :worker"
            " AND fingerprint = :fingerprint"
            " UNION ALL SELECT details FROM failures WHERE span = :decided_by"
            " UNION ALL SELECT details FROM failures WHERE span = :span",
            {**row, "decided_by": decided_by, "fingerprint": fingerprint},
        ).fetchone()
    )
    example = failure_from(found["details"]).example if found else ""
    db.execute(
        "UPDATE rollouts SET verdict = ?, why = ?, reason = ?, basis = ?, fingerprint = ?,"
        " example = ?, decided_by = ? WHERE id = ?",
        (*judgement[:2], reason, basis, fingerprint, example, decided_by, row["id"]),
    )


def _count(value: object) -> int:
    return value if type(value) is int and 0 <= value <= MAX_INTEGER else 0
