"""What `summary` and the first page both say of a run: its scores, what to rerun, what to mend.

Each works on a store, and on the tally of several.
"""

from __future__ import annotations

import sqlite3
from collections import Counter
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.verdicts import LACKS_IN_IMAGE, SEVERAL_TASKS
from otel_sandbox.host._store.rollouts import RERUN, listed

_ORDER: Final = "ORDER BY verdict, start_ns"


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
