"""The table of failures, in which each is marked as counting or as repeating another."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.groups import Failure, Place, repeats, time_of
from otel_sandbox.host._store.batch import to_json

# `repeats` holds only for failures that overlap in time, in one worker or one trace.
_OVERLAPPING: Final = "end_ns >= :start_ns AND start_ns <= :end_ns"
_NEIGHBOURS: Final = (
    f"SELECT * FROM failures WHERE worker = :worker AND {_OVERLAPPING} UNION ALL SELECT * FROM"
    f" failures WHERE trace_id = nullif(:trace_id, '') AND {_OVERLAPPING} AND worker != :worker"
)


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
        _insert(db, subject, failure, not any(repeats(failure, other) for _, other in neighbours))
    for row, other in affected.values():
        counts = not any(repeats(other, near) for _, near in _neighbours(db, row["worker"], other))
        if counts != row["counted"]:
            db.execute(
                "DELETE FROM failures WHERE kind = ? AND subject = ?", (row["kind"], row["subject"])
            )
            _insert(
                db, Subject(row["kind"], row["subject"], row["worker"], row["span"]), other, counts
            )


def _neighbours(
    db: sqlite3.Connection, worker: int, failure: Failure
) -> list[tuple[sqlite3.Row, Failure]]:
    rows = db.execute(_NEIGHBOURS, failure.place._asdict() | {"worker": worker})
    return [(row, failure_from(row["details"])) for row in rows]


def _insert(db: sqlite3.Connection, subject: Subject, failure: Failure, counts: bool) -> None:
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
