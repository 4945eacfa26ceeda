"""What `summary` and the first page both say of a run: its scores, what to rerun, what to mend.

Each function works on a store, and on the `Tally` of several.
"""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final, NamedTuple

from otel_sandbox._diagnosis.groups import Failure, FailureGroup, grouped, time_of
from otel_sandbox._diagnosis.panes import command_of
from otel_sandbox._diagnosis.verdicts import LACKS_IN_IMAGE, SEVERAL_TASKS
from otel_sandbox._schema import Attr, Event
from otel_sandbox.host._store.database import ROLLOUTS_TABLE
from otel_sandbox.host._store.outcomes import failure_from
from otel_sandbox.host._store.output import is_loss
from otel_sandbox.host._store.rollouts import RERUN, listed

_ORDER: Final = "ORDER BY verdict, start_ns"

_TABLES: Final = f"""
CREATE TABLE calls (id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE failures (
    id TEXT PRIMARY KEY, counted, time_ns, details, command, task, rollout, reason, fingerprint
);
CREATE INDEX failures_by_time ON failures (time_ns, id) WHERE counted;
CREATE TABLE gaps (id TEXT PRIMARY KEY, lines, spans, failed);
{ROLLOUTS_TABLE}
CREATE UNIQUE INDEX rollouts_by_identity ON rollouts (name, trace_id, span_id);
"""
# A store with only a part of a run may not know that a failure repeats another, or has ended.
_ADD_FAILURE: Final = (
    "INSERT INTO failures VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE"
    " SET counted = min(counted, excluded.counted), time_ns = max(time_ns, excluded.time_ns),"
    " command = coalesce(nullif(command, ''), excluded.command)"
) + "".join(
    f", {name} = CASE WHEN excluded.time_ns > time_ns THEN excluded.{name} ELSE {name} END"
    for name in ("details", "reason", "fingerprint")
)
_COUNTED: Final = "FROM failures WHERE counted"
_OF_ONE_STORE: Final = ("id", "span", "decided_by")


class Scores(NamedTuple):
    verdicts: Counter[str]
    mean_reward: float | None
    mean_valid_reward: float | None
    rewarded: int  # how many the mean is over


class Cause(NamedTuple):
    """The rollouts to rerun that have one verdict for one failure. The words are the first's."""

    verdict: str
    fingerprint: str
    reason: str
    why: str
    example: str
    total: int


def scores(db: sqlite3.Connection) -> Scores:
    rows = db.execute(
        "SELECT verdict, count(*) AS count, count(reward) AS rewarded, avg(reward) AS mean"
        f" FROM rollouts WHERE {listed(db)} GROUP BY 1"
    ).fetchall()
    rewarded = sum(row["rewarded"] for row in rows)
    of_all = sum(row["mean"] * (row["rewarded"] / rewarded) for row in rows if row["rewarded"])
    return Scores(
        Counter({row["verdict"]: row["count"] for row in rows}),
        of_all if rewarded else None,
        next((row["mean"] for row in rows if row["verdict"] == "valid"), None),
        rewarded,
    )


def causes(db: sqlite3.Connection) -> list[Cause]:
    """The invalid first, and then the commonest."""
    rows = db.execute(
        "SELECT verdict, fingerprint, reason, why, example, total FROM rollouts JOIN"
        " (SELECT id, min(start_ns), count(*) AS total FROM rollouts"
        f" WHERE {listed(db)} AND {RERUN} GROUP BY verdict, fingerprint) USING (id)"
        " ORDER BY verdict, total DESC, start_ns"
    )
    return [*map(Cause._make, rows)]


def to_rerun(
    db: sqlite3.Connection, limit: int = -1, cause: Cause | None = None
) -> list[sqlite3.Row]:
    """The invalid and then the suspect, oldest first."""
    of_cause = "AND verdict = ? AND fingerprint = ?" if cause else ""
    return db.execute(
        "SELECT *, 1 AS rerun FROM rollouts WHERE id IN"
        f" (SELECT id FROM rollouts WHERE {listed(db)} "
        f"AND {RERUN} {of_cause} {_ORDER} LIMIT ?) {_ORDER}, name",
        (*(cause[:2] if cause else ()), limit),
    ).fetchall()


def lacking(db: sqlite3.Connection, tasks: str) -> dict[str, int]:
    """By fingerprint, in how many tasks something was missing, where that is several.

    The most widespread comes first. `tasks` is the SQL that counts the tasks of the `failures`
    with one fingerprint and one rollout's id.
    """
    rows = db.execute(
        f"SELECT fingerprint, sum(tasks) FROM (SELECT fingerprint, {tasks} AS tasks FROM failures"
        f" WHERE counted AND reason IN {LACKS_IN_IMAGE} GROUP BY reason, fingerprint, rollout)"
        f" GROUP BY 1 HAVING sum(tasks) >= {SEVERAL_TASKS} ORDER BY 2 DESC, 1"
    )
    return dict(map(tuple, rows))


class Dropped(NamedTuple):
    """What the gaps count."""

    lines: int
    spans: int
    failed: int  # calls


class Tally:
    """The rollouts, calls and failures of several stores, each held once however many have it.

    It spills to a temporary file, so that memory does not grow with the run.
    """

    def __init__(self) -> None:
        self.db = sqlite3.connect("")
        self.db.row_factory = sqlite3.Row
        self.db.executescript(_TABLES)

    def close(self) -> None:
        self.db.close()

    def add(self, store: sqlite3.Connection) -> None:
        """All of the store, or nothing if it proves damaged."""
        calls = store.execute("SELECT trace_id || span_id FROM spans WHERE tool IS NOT NULL")
        with self.db as db:
            db.executemany("INSERT OR IGNORE INTO calls VALUES (?)", calls)
            db.executemany(_ADD_FAILURE, _failures(store))
            db.executemany("INSERT OR IGNORE INTO gaps VALUES (?, ?, ?, ?)", _gaps(store))
            self._add_rollouts(store)

    def _add_rollouts(self, store: sqlite3.Connection) -> None:
        """Of two accounts of one rollout, the one that has seen more stands."""
        columns = store.execute("SELECT name FROM pragma_table_info('rollouts')")
        names = [name for (name,) in columns if name not in _OF_ONE_STORE]
        self.db.executemany(
            f"INSERT INTO rollouts ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
            " ON CONFLICT (name, trace_id, span_id) DO UPDATE SET"
            f" {', '.join(f'{name} = excluded.{name}' for name in names)}"
            " WHERE (excluded.verdict != 'unknown', excluded.calls)"
            " > (verdict != 'unknown', calls)",
            store.execute(f"SELECT {', '.join(names)} FROM rollouts"),
        )

    def count_calls(self) -> int:
        return int(self.db.execute("SELECT count(*) FROM calls").fetchone()[0])

    def dropped(self) -> Dropped:
        query = "SELECT total(lines), total(spans), total(failed) FROM gaps"
        return Dropped(*map(int, self.db.execute(query).fetchone()))

    def failures(self) -> Iterator[tuple[Failure, str]]:
        """Those that count, oldest first, each with its command."""
        query = f"SELECT details, command {_COUNTED} ORDER BY time_ns, id"
        return ((failure_from(details), command) for details, command in self.db.execute(query))

    def groups(self, baseline: Tally | None = None) -> list[FailureGroup]:
        groups = grouped(failure for failure, _ in self.failures())
        if baseline is None:
            return groups
        known = {key for (key,) in baseline.db.execute(f"SELECT fingerprint {_COUNTED}")}
        return [replace(group, new=group.fingerprint not in known) for group in groups]

    def commands(self) -> dict[str, str]:
        """By fingerprint, the latest that is recorded."""
        query = f"SELECT fingerprint, command {_COUNTED} AND command != '' ORDER BY time_ns, id"
        return dict(map(tuple, self.db.execute(query)))


def dropped_in(store: sqlite3.Connection) -> Dropped:
    counts = [gap[1:] for gap in _gaps(store)]
    return Dropped(*map(sum, zip((0, 0, 0), *counts, strict=True)))


def _failures(store: sqlite3.Connection) -> Iterator[tuple[object, ...]]:
    for counted, details, command, attributes, task in store.execute(
        "SELECT counted, details, command, attributes, coalesce(task, '') FROM failures"
        " LEFT JOIN spans ON spans.id = failures.span"
        " LEFT JOIN rollouts ON rollouts.id = rollout_key"
    ):
        failure = failure_from(details)
        command = command or command_of(json.loads(attributes or "{}"))
        time_ns = time_of(failure.place)
        group = (failure.place.rollout, failure.reason, failure.fingerprint)
        yield _identity(failure), counted, time_ns, details, command, task, *group


def _identity(failure: Failure) -> str:
    place = failure.place
    if failure.kind != "worker" and place.span_id:
        return f"{failure.kind} {place.trace_id} {place.span_id}"
    return f"{failure.kind} {place.worker} {place.end_ns} {' '.join(failure.deaths)}"


def _gaps(store: sqlite3.Connection) -> Iterator[tuple[Any, ...]]:
    # From the few sources of gaps, so that no line is read.
    for uid, text in store.execute(
        "SELECT coalesce(uid, runs.name || ' ' || position), records.attributes"
        " FROM sources INDEXED BY sources_of_gaps CROSS JOIN records ON source = sources.id"
        f" LEFT JOIN runs ON runs.id = sources.run WHERE event = '{Event.GAP}'"
    ):
        if is_loss(gap := json.loads(text or "{}")):
            counts = map(gap.get, (Attr.GAP_LINES, Attr.GAP_SPANS, Attr.GAP_FAILED))
            yield uid, *(count if type(count) is int else 0 for count in counts)
