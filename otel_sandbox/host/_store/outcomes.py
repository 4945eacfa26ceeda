"""Writes down the outcomes of the calls, commands and workers that new spans and events bear on.

Each failure also goes in a table, marked as counting or as repeating another.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from otel_sandbox._diagnosis import groups
from otel_sandbox._diagnosis.failure import Diagnosis, explain_exit, explain_span, stated_diagnosis
from otel_sandbox._diagnosis.groups import NOT_ENDED, Failure, Place, repeats, time_of
from otel_sandbox._diagnosis.outcome import (
    ExitEvent,
    SpanState,
    Verdict,
    judge_exit,
    judge_span,
    worker_end,
)
from otel_sandbox._diagnosis.panes import command_of
from otel_sandbox._schema import INFO, Attr, Attributes, Event
from otel_sandbox.host._store.batch import label, text, to_json
from otel_sandbox.host._store.database import DURATION_DIGITS, EACH, TemporaryConnection, each
from otel_sandbox.host._store.output import SPANS_OF_CALL, Output
from otel_sandbox.host._store.rollouts import Placer, rollout_name
from otel_sandbox.host._store.spans import CALL_OF_SPAN, Standing, span_events, span_state

# Another library's status message can hold a whole log.
_MESSAGE_CHARS: Final = 16 * 1024
# Failed commands that decide no verdict, in a run that has calls, or beside its rollouts.
_PROBES: Final = (
    "SELECT subject FROM failures JOIN spans ON spans.id = subject JOIN rollouts"
    " ON rollouts.id = rollout_key WHERE kind = 'command' AND (NOT is_named AND EXISTS"
    " (SELECT 1 FROM rollouts WHERE is_named) OR ? AND decided_by IS NOT subject)"
)
_EXITS: Final = (
    "SELECT records.id, time_ns, severity, body, records.attributes, span, sources.worker"
    " FROM sources JOIN records ON source = sources.id WHERE sources.worker = ? AND event = ?"
)

# `repeats` holds only for failures that overlap in time: in one trace, or else in one worker if one
# is a process or both tell of deaths. A worker may run hundreds of rollouts side by side.
_IS_PROCESS: Final = Failure._fields.index("is_process")
_NEAR: Final = (
    "trace_id = nullif(:trace_id, '')",
    "worker = :worker AND trace_id IS NOT nullif(:trace_id, '') AND (:reaches_far"
    f" OR instr(details, ',true,') AND json_extract(details, '$[{_IS_PROCESS}]'))",
)
_OVERLAPS: Final = "end_ns >= :start_ns AND start_ns <= :end_ns"
_NEIGHBOURS: Final = " UNION ALL ".join(
    f"SELECT * FROM failures WHERE {_OVERLAPS} AND {near}" for near in _NEAR
)
_NEIGHBOURS_BY_DURATION: Final = " UNION ALL ".join(
    f"SELECT failures.* FROM durations CROSS JOIN failures WHERE {DURATION_DIGITS} = +digits"
    f" AND end_ns <= :end_ns + longest_ns AND {_OVERLAPS} AND {near}"
    for near in _NEAR
)


class OwnEnd(NamedTuple):
    """The event that says how a worker ended."""

    exit: ExitEvent
    span: int | None
    record: int


def settle(
    db: sqlite3.Connection, placer: Placer, spans: Iterable[int], workers: Iterable[int]
) -> None:
    """`workers` have a new exit or end of capture, or have ended and sent more."""
    calls, commands, keys = set(), [], each(spans)
    changed: dict[int, list[int]] = {worker: [] for worker in workers}
    with_exits = set(changed)
    for span, call, worker, may_be_command in db.execute(
        f"SELECT id, {CALL_OF_SPAN}, worker, tool IS NULL AND (rollout_key IS NOT NULL"
        f" OR owner IS NULL AND instr(attributes, '{Attr.EXECUTABLE}'))"
        f" FROM spans WHERE id IN {EACH}",
        (keys,),
    ).fetchall():
        calls.add(call)
        if may_be_command:
            commands.append(span)
        changed.setdefault(worker, []).append(span)
    # A child with an id of its own has its lines under that, and its exit under its parent's.
    query = f"SELECT worker, span FROM sources WHERE span IN {EACH} AND +event = '{Event.EXIT}'"
    for worker, span in db.execute(query, (keys,)):
        changed.setdefault(worker, []).append(span)
    _place_turns(db, placer, keys)
    for call in sorted(calls - {None}):
        _settle_call(db, placer, call)
    for worker, its_spans in changed.items():
        commands += _settle_worker(db, placer, worker, its_spans, worker in with_exits)
    has_calls = db.execute("SELECT 1 FROM call_totals").fetchone() is not None
    for command in dict.fromkeys(commands):
        _settle_command(db, placer, command, has_calls)
    for (probe,) in db.execute(_PROBES, (has_calls,)).fetchall():
        put_failure(db, Subject("command", probe, 0, None), None)


def _place_turns(db: sqlite3.Connection, placer: Placer, spans: str) -> None:
    """A conversation has no span of its own. Its row names that of its latest turn."""
    for span in db.execute(
        f"SELECT * FROM spans WHERE id IN {EACH} AND tool IS NULL AND instr(attributes, ?)",
        (spans, f'"{Attr.TURN_OF}"'),
    ).fetchall():
        if name := label(span_state(span).attributes.get(Attr.TURN_OF)):
            where = (span["worker"], span["trace_id"], span["parent_id"], span["start_ns"])
            db.execute(
                "UPDATE rollouts SET trace_id = :trace_id, span_id = :span_id"
                " WHERE id = :key AND span IS NULL AND NOT EXISTS (SELECT 1 FROM spans"
                " WHERE trace_id = rollouts.trace_id AND span_id = rollouts.span_id"
                " AND coalesce(end_ns, 9e999) > coalesce(:end_ns, 9e999))",
                {**span, "key": placer.place(name, True, *where)},
            )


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


def judged_by_clean_exits(db: sqlite3.Connection, spans: str) -> set[int]:
    """Of these spans, all but those whose call has ended well, which such an exit cannot change."""
    query = (
        f"SELECT id FROM spans WHERE id IN {EACH} AND NOT EXISTS (SELECT 1 FROM spans AS call"
        f" WHERE call.id = {CALL_OF_SPAN} AND call.outcome = 'ok' AND call.reason = '')"
    )
    return {key for (key,) in db.execute(query, (spans,))}


def _exits_on(
    db: sqlite3.Connection, key: int, span: SpanState, children: Sequence[sqlite3.Row] = ()
) -> list[ExitEvent]:
    """The exits that these spans or the log events on them report, each once, oldest first."""
    events = (event for child in children for event in span_events(child, Event.EXIT))
    logged = db.execute(
        "SELECT time_ns, severity, body, records.attributes FROM sources JOIN records"
        f" ON source = sources.id WHERE span IN {EACH} AND event = ?",
        (each([key, *(child["id"] for child in children)]), Event.EXIT),
    )
    exits = (
        *span.exits,
        *(ExitEvent(e.attributes, e.time_ns) for e in events),
        *map(_exit, logged),
    )
    found = {str(exit.attributes.get(Attr.PID)): exit for exit in exits}
    return sorted(found.values(), key=lambda exit: exit.time_ns)


def _exit(row: sqlite3.Row) -> ExitEvent:
    attributes = json.loads(row["attributes"] or "{}")
    return ExitEvent(attributes, row["time_ns"], row["body"], row["severity"])


def _bounded(verdict: Verdict) -> Verdict:
    whole = verdict.message.strip()
    is_long = len(whole) > _MESSAGE_CHARS
    return verdict._replace(message=whole[: _MESSAGE_CHARS - 1] + "…" if is_long else whole)


def _span_and_worker(db: sqlite3.Connection, key: int) -> sqlite3.Row:
    row: sqlite3.Row = db.execute(
        "SELECT spans.*, exited, exit_span, instance, resource, workers.outcome AS workers_outcome"
        " FROM spans JOIN workers ON workers.id = worker WHERE spans.id = ?",
        (key,),
    ).fetchone()
    return row


def _settle_call(db: sqlite3.Connection, placer: Placer, key: int) -> None:
    call = _span_and_worker(db, key)
    # A child whose owner is only assumed is no evidence against the call.
    below = db.execute(
        "SELECT id, tool, attributes, events FROM spans WHERE owner = ? AND standing > ?"
        " ORDER BY start_ns",
        (key, Standing.CHILD),
    ).fetchall()
    children = [span for span in below if span["tool"] is None]
    state = span_state(call)
    exits = _exits_on(db, key, state, children)
    verdict = _bounded(judge_span(state, exits, gone=call["exited"]))
    command = command_of(state.attributes, (json.loads(span["attributes"]) for span in children))
    rollout, rollout_key = _place(placer, call, state.attributes)
    explained = failure = None
    if verdict.outcome == "failed" or Attr.HIDDEN in state.attributes:
        explained = _explain_call(db, key, state, exits)
        ids = (call["trace_id"], call["span_id"], calls_around(db, call["owner"]))
        times = (call["start_ns"], call["end_ns"] or NOT_ENDED)
        place = Place(call["instance"], rollout, call["tool"], *ids, *times)
        failure = groups.of_call(place, state, verdict, *explained)
    _write(db, key, verdict, explained, command, rollout, rollout_key)
    if failure or call["reason"]:
        put_failure(db, Subject("call", key, call["worker"], key), failure)
    if call["outcome"] is None and len(children) < len(below):
        # Calls further down have now got one more around them.
        for (inner,) in db.execute(
            f"SELECT id FROM spans WHERE id IN ({SPANS_OF_CALL})"
            " AND +reason != '' AND tool IS NOT NULL AND id != ?",
            (key, key),
        ).fetchall():
            _settle_call(db, placer, inner)


def _settle_command(db: sqlite3.Connection, placer: Placer, key: int, has_calls: bool) -> None:
    """A process outside any call: the harness's own, or the command under `run`.

    Its failure counts in a run that has no calls. It also does where it decides a verdict.
    """
    span = _span_and_worker(db, key)
    subject = Subject("command", key, span["worker"], key)
    if span["owner"] is not None:  # Its call has arrived since.
        placer.unsettled.add(span["rollout_key"])
        db.execute("UPDATE spans SET rollout_key = NULL WHERE id = ?", (key,))
        put_failure(db, subject, None)
        return
    state = span_state(span)
    exits = _exits_on(db, key, state)
    verdict = _bounded(judge_span(state, exits, gone=span["exited"]))
    has_failed = verdict.outcome == "failed" or Attr.HIDDEN in state.attributes
    explained = _explain_call(db, key, state, exits) if has_failed else None
    _, rollout_key = _place(placer, span, state.attributes)
    _write(db, key, verdict, explained, command_of(state.attributes), None, rollout_key)
    if has_failed and not has_calls and Attr.HELPER not in state.attributes:
        put_failure(db, subject, command_failure(db, key))


def command_failure(db: sqlite3.Connection, key: int) -> Failure | None:
    """None where it is told of as a crash or as its worker's end, or was stopped on purpose."""
    span = _span_and_worker(db, key)
    state = span_state(span)
    is_worker = span["exit_span"] == span["id"] and span["workers_outcome"] == "failed"
    by_itself = all(e.kind in ("exited", "timeout", "spawn_failed") for e in state.exits)
    if is_worker or not by_itself or Attr.RECONSTRUCTED in state.attributes:
        return None
    ids, times = (span["trace_id"], span["span_id"], ()), (span["start_ns"], span["end_ns"])
    name, _ = rollout_name(state.attributes, span["resource"], span["instance"])
    place = Place(span["instance"], name, "", *ids, *times)
    verdict = Verdict(span["outcome"], span["cause"], span["explanation"])
    failure = groups.of_call(place, state, verdict, diagnosis_from(span), span["key_lines"])
    return failure._replace(kind="command")


def _place(placer: Placer, span: sqlite3.Row, attributes: Attributes) -> tuple[str, int]:
    if not attributes and span["rollout"] not in (None, span["instance"]):
        attributes = {Attr.ROLLOUT: span["rollout"]}  # It was stored in brief.
    name, is_named = rollout_name(attributes, span["resource"], span["instance"])
    if span["rollout_key"] is not None:
        placer.unsettled.add(span["rollout_key"])
    where = (span["worker"], span["trace_id"], span["parent_id"], span["start_ns"])
    return name, placer.place(name, is_named, *where)


def _write(
    db: sqlite3.Connection,
    key: int,
    verdict: Verdict,
    explained: tuple[Diagnosis, str] | None,
    command: str,
    rollout: str | None,
    rollout_key: int,
) -> None:
    diagnosis, key_lines = explained or (None, "")
    why = (*diagnosis, diagnosis.origin) if diagnosis else ("",) * 4
    is_hidden = bool(diagnosis) and verdict.outcome != "failed"
    db.execute(
        "UPDATE spans SET outcome = ?, cause = ?, explanation = ?, reason = ?, basis = ?,"
        " fingerprint = ?, origin = ?, key_lines = ?, hidden = ?, command = ?, rollout = ?,"
        " rollout_key = ? WHERE id = ?",
        (*verdict, *why, text(key_lines), is_hidden, command, rollout, rollout_key, key),
    )


def diagnosis_from(span: sqlite3.Row) -> Diagnosis:
    return Diagnosis(span["reason"], span["basis"], span["fingerprint"])


def _explain_call(
    db: sqlite3.Connection, key: int, state: SpanState, exits: list[ExitEvent]
) -> tuple[Diagnosis, str]:
    is_stated = stated_diagnosis(state.attributes) is not None
    if is_stated and (stated := explain_span(state, exits))[1]:
        return labelled(stated[0]), stated[1]
    diagnosis, key_lines = explain_span(state, exits, Output.of_span(db, key).kept())
    return labelled(diagnosis), key_lines


def labelled(diagnosis: Diagnosis) -> Diagnosis:
    """A sender can state anything, and these are repeated in indexes and answers."""
    return Diagnosis(*map(label, diagnosis))


def calls_around(db: sqlite3.Connection, innermost: int | None) -> list[str]:
    if innermost is None:
        return []
    query = (
        "WITH RECURSIVE above(id) AS (SELECT ? UNION SELECT owner FROM spans JOIN above USING (id))"
        " SELECT span_id FROM above JOIN spans USING (id)"
    )
    return [span_id for (span_id,) in db.execute(query, (innermost,))]


def _settle_worker(
    db: sqlite3.Connection, placer: Placer, key: int, changed: list[int], has_news: bool
) -> list[int]:
    """Returns the commands to judge again."""
    # A worker may have had thousands of children, so only what could change the verdict is read.
    worker = db.execute("SELECT * FROM workers WHERE id = ?", (key,)).fetchone()
    exits = _exits(db, key, {*changed, worker["exit_span"]} - {None})
    own = _own_end(db, key, exits)
    verdict = _bounded(judge_exit(own.exit)) if own else Verdict("running")
    db.execute(
        "UPDATE workers SET exited = ?, exit_span = ?, outcome = ?, explanation = ? WHERE id = ?",
        (own is not None, own.span if own else None, verdict.outcome, verdict.message, key),
    )
    # These are the calls whose outcome turns on whether the worker is still there.
    for (call,) in db.execute(
        "SELECT id FROM spans WHERE worker = ? AND outcome = ? AND tool IS NOT NULL",
        (key, "running" if own else "unknown"),
    ).fetchall():
        _settle_call(db, placer, call)
    if own and verdict.outcome == "failed" and own.exit.of_worker:
        failure = _of_exit(db, worker, own.exit, own.span)
        put_failure(db, Subject("worker", key, key, own.span), failure)
        name = failure.place.rollout  # It may have no call to make a rollout of it.
        placer.place(name, name != worker["instance"], key, "", "", own.exit.time_ns)
    elif worker["outcome"] == "failed":
        put_failure(db, Subject("worker", key, key, None), None)
    for row in exits:
        is_due = not (own and own.record == row["id"]) and (has_news or row["span"] is not None)
        if is_due and row["severity"] != INFO and (exit := _exit(row)).crashed:
            subject = Subject("process", row["id"], key, row["span"])
            put_failure(db, subject, _of_exit(db, worker, exit, row["span"]))
    if not (own or worker["exited"]):
        return []
    query = "SELECT id FROM rollouts WHERE worker = ? AND (span IS NULL OR end_ns IS NULL)"
    placer.unsettled.update(rollout for (rollout,) in db.execute(query, (key,)))
    query = "SELECT id FROM spans WHERE id = ? AND tool IS NULL AND rollout_key IS NOT NULL"
    return [command for (command,) in db.execute(query, (own and own.span,))]


def _exits(db: sqlite3.Connection, worker: int, spans: Iterable[int]) -> list[sqlite3.Row]:
    return db.execute(
        f"{_EXITS} AND span IS NULL UNION ALL {_EXITS} AND span IN {EACH} ORDER BY time_ns",
        (worker, Event.EXIT, worker, Event.EXIT, each(spans)),
    ).fetchall()


def own_end(db: sqlite3.Connection, worker: int) -> OwnEnd | None:
    """Of a worker that has been judged."""
    (span,) = db.execute("SELECT exit_span FROM workers WHERE id = ?", (worker,)).fetchone()
    return _own_end(db, worker, _exits(db, worker, [span] if span else []))


def _own_end(db: sqlite3.Connection, worker: int, exits: list[sqlite3.Row]) -> OwnEnd | None:
    query = "SELECT coalesce(max(start_ns), 0) FROM spans WHERE worker = ? AND tool IS NOT NULL"
    ends = [row for row in exits if _exit(row).of_worker]
    ends += db.execute(_EXITS, (worker, Event.CAPTURE_END))
    if ends and (end := worker_end(map(_exit, ends), db.execute(query, (worker,)).fetchone()[0])):
        return next(OwnEnd(end, row["span"], row["id"]) for row in ends if _exit(row) == end)
    return None


def explain_worker(db: sqlite3.Connection, worker: int, exit: ExitEvent) -> tuple[Diagnosis, str]:
    kept = Output.of_worker(db, worker).kept(stated_diagnosis(exit.attributes) is None)
    diagnosis, key_lines = explain_exit(exit, kept)
    return labelled(diagnosis), key_lines


def _of_exit(
    db: sqlite3.Connection, worker: sqlite3.Row, exit: ExitEvent, span_key: int | None
) -> Failure:
    span = db.execute(
        f"SELECT *, {CALL_OF_SPAN} AS call FROM spans WHERE id = ?", (span_key,)
    ).fetchone()
    around = calls_around(db, span["call"]) if span and span["standing"] > Standing.CHILD else []
    ids, times = ("", ""), (0, exit.time_ns)
    if exit.of_worker:
        diagnosis, key_lines = explain_worker(db, worker["id"], exit)
        if span and span["tool"] is not None:  # Its last words are in the call that it died in.
            key_lines = span["key_lines"]
    elif span is None:
        times = (exit.time_ns, exit.time_ns)
        diagnosis, key_lines = explain_exit(exit)
    else:
        # The relay records an exit later than the worker sees it, so the span's end is the time.
        # The span is the child's own, or for a session that of the call that was using it.
        ids = (span["trace_id"], span["span_id"])
        times = (min(span["start_ns"], exit.time_ns), span["end_ns"] or exit.time_ns)
        kept = Output.of_span(db, span["id"]).kept(stated_diagnosis(exit.attributes) is None)
        diagnosis, key_lines = explain_exit(exit, kept)
    marked = {**(json.loads(span["attributes"]) if span else {}), **exit.attributes}
    tool = label(exit.attributes.get(Attr.TOOL_NAME, ""))
    name, _ = rollout_name(marked, worker["resource"], worker["instance"])
    place = Place(worker["instance"], name, tool, *ids, around, *times)
    return groups.of_exit(place, exit, labelled(diagnosis), key_lines)


class Subject(NamedTuple):
    """What has failed, by the store's own ids."""

    kind: str
    key: int  # a call's span, a child's exit record, or a worker
    worker: int
    span: int | None


def failure_from(details: str) -> Failure:
    kind, place, *rest = json.loads(details)
    return Failure(kind, Place(*place), *rest)


def counted_failures(db: sqlite3.Connection) -> Iterator[Failure]:
    """Oldest first."""
    for (details,) in db.execute("SELECT details FROM failures WHERE counted ORDER BY time_ns"):
        yield failure_from(details)


def put_failure(db: sqlite3.Connection, subject: Subject, failure: Failure | None) -> None:
    """Replaces what was known of the subject. None means that it has not failed after all."""
    old = db.execute(
        "SELECT * FROM failures WHERE kind = ? AND subject = ?", subject[:2]
    ).fetchone()
    if old and failure and (old["details"], old["span"]) == (to_json(failure), subject.span):
        return
    affected = {}
    if old:
        db.execute("DELETE FROM failures WHERE id = ?", (old["id"],))
        before = failure_from(old["details"])
        for row, other in _neighbours(db, old["worker"], before):
            if not row["counted"] and repeats(other, before):
                affected[row["id"]] = row, other
    if failure:
        neighbours = _neighbours(db, subject.worker, failure)
        for row, other in neighbours:
            if row["counted"] and repeats(other, failure):
                affected[row["id"]] = row, other
        _insert_failure(
            db, subject, failure, not any(repeats(failure, other) for _, other in neighbours)
        )
    for row, other in affected.values():
        counts = not any(repeats(other, near) for _, near in _neighbours(db, row["worker"], other))
        if counts != row["counted"]:
            db.execute(
                "DELETE FROM failures WHERE kind = ? AND subject = ?", (row["kind"], row["subject"])
            )
            _insert_failure(
                db, Subject(row["kind"], row["subject"], row["worker"], row["span"]), other, counts
            )


def _neighbours(
    db: sqlite3.Connection, worker: int, failure: Failure
) -> list[tuple[sqlite3.Row, Failure]]:
    own = {"worker": worker, "reaches_far": bool(failure.is_process or failure.deaths)}
    query = _NEIGHBOURS_BY_DURATION if isinstance(db, TemporaryConnection) else _NEIGHBOURS
    rows = db.execute(query, failure.place._asdict() | own)
    return [(row, failure_from(row["details"])) for row in rows]


def _insert_failure(
    db: sqlite3.Connection, subject: Subject, failure: Failure, counts: bool
) -> None:
    place = failure.place
    times = (place.start_ns, place.end_ns, time_of(place))
    why = (failure.fingerprint, failure.reason, failure.origin)
    db.execute(
        "INSERT INTO failures (kind, subject, worker, span, counted, trace_id, start_ns, end_ns,"
        " time_ns, fingerprint, reason, origin, rollout, tool, cause, details)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            *subject,
            counts,
            place.trace_id,
            *times,
            *why,
            place.rollout,
            place.tool,
            failure.cause,
            to_json(failure),
        ),
    )
