"""The table of rollouts: which one a call belongs to, and what is listed of each.

A rollout is its span. Calls that have only an id, or only a worker, get a row with no span.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from typing import Final

from otel_sandbox._diagnosis.groups import NOT_ENDED, rollout_of
from otel_sandbox._schema import ROLLOUT_PREFIX, Attr, Attributes, Event
from otel_sandbox.host._model import Rollout
from otel_sandbox.host._store.batch import label

# One sample under another model, or in another epoch, is no further attempt at the same result.
_VARIANT_KEYWORDS: Final = ("model", "epoch")
_MAX_DEPTH: Final = 64

# A worker's id stands in only where no rollout has one of its own.
IS_LISTED: Final = "(is_named OR NOT EXISTS (SELECT 1 FROM rollouts WHERE is_named))"
RERUN: Final = (
    "(verdict IN ('invalid', 'suspect') AND NOT EXISTS (SELECT 1 FROM rollouts AS later"
    " WHERE later.name = rollouts.name AND later.start_ns >= rollouts.end_ns"
    " AND later.verdict = 'valid' AND later.task = rollouts.task"
    " AND later.variant = rollouts.variant))"
)
ROLLOUTS: Final = f"SELECT *, {RERUN} AS rerun FROM rollouts WHERE {IS_LISTED}"
# The sources of a rollout's snapshots on a span that has not arrived. Takes its worker and name.
STALLS_WITHOUT_SPAN: Final = (
    "SELECT sources.id FROM sources JOIN spans ON spans.id = span JOIN records"
    f" ON source = sources.id WHERE sources.worker = ? AND event = '{Event.SNAPSHOT}'"
    f""" AND spans.name = '' AND json_extract(records.attributes, '$."{Attr.ROLLOUT}"') = ?"""
)


def listed(db: sqlite3.Connection) -> str:
    """`IS_LISTED` as it stands now, in a form that an index can serve."""
    (are_named,) = db.execute(
        "SELECT EXISTS (SELECT 1 FROM rollouts WHERE is_named = 1)"
    ).fetchone()
    return f"is_named = {are_named}"


class Placer:
    """Finds the rollouts of one transaction's calls, and collects those to judge again."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._by_parent: dict[tuple[str, str, str], int | None] = {}
        self.unsettled: set[int] = set()

    def register(self, span: sqlite3.Row) -> list[int]:
        """For a rollout's own span. Returns the spans that may have been placed elsewhere."""
        attributes = json.loads(span["attributes"])
        keywords = {name: _keyword(attributes, name) for name in _VARIANT_KEYWORDS}
        values = {
            **{name: span[name] for name in ("trace_id", "span_id", "start_ns", "end_ns")},
            "span": span["id"],
            "name": span["rollout"],
            "worker": span["worker"],
            "task": _keyword(attributes, "task"),
            "attempt": _keyword(attributes, "attempt"),
            "variant": json.dumps({name: value for name, value in keywords.items() if value}),
        }
        changes = ", ".join(f"{name} = excluded.{name}" for name in values)
        self._db.execute(
            f"INSERT INTO rollouts ({', '.join(values)}) VALUES (:{', :'.join(values)})"
            f" ON CONFLICT (span) DO UPDATE SET {changes}",
            values,
        )
        self._by_parent.clear()
        values["end_ns"] = values["end_ns"] or NOT_ENDED
        rivals = self._db.execute(
            "SELECT id, span, trace_id FROM rollouts WHERE name = :name AND (span IS NULL"
            " OR trace_id = :trace_id OR start_ns <= :end_ns AND coalesce(end_ns, :start_ns)"
            " >= :start_ns)",
            values,
        ).fetchall()
        moved: list[sqlite3.Row] = []
        for key, its_span, its_trace in rivals:
            if its_span in (None, span["id"]):
                self.unsettled.add(key)
            is_doubtful = (
                "trace_id != :its_trace"
                if its_span == span["id"]
                else (
                    "trace_id = :trace_id OR trace_id != :its_trace"
                    " AND start_ns BETWEEN :start_ns AND :end_ns"
                )
            )
            moved += self._db.execute(
                f"SELECT id FROM spans WHERE rollout_key = :key AND ({is_doubtful})",
                values | {"key": key, "its_trace": its_trace},
            )
        return [key for (key,) in moved]

    def place(
        self, name: str, is_named: bool, worker: int, trace_id: str, parent_id: str, time_ns: int
    ) -> int:
        """The rollout of something that began then, under that parent."""
        key = is_named and (
            self._above(name, trace_id, parent_id) or self._covering(name, trace_id, time_ns)
        )
        key = key or self._without_span(name, is_named, worker, time_ns)
        self.unsettled.add(key)
        return key

    def _above(self, name: str, trace_id: str, parent_id: str) -> int | None:
        if (name, trace_id, parent_id) not in self._by_parent:
            key, span_id = None, parent_id
            for _ in range(_MAX_DEPTH):
                row = self._db.execute(
                    "SELECT parent_id, rollouts.id FROM spans LEFT JOIN rollouts"
                    " ON span = spans.id AND rollouts.name = ?"
                    " WHERE spans.trace_id = ? AND spans.span_id = ?",
                    (name, trace_id, span_id),
                ).fetchone()
                if row is None or (key := row["id"]):
                    break
                span_id = row["parent_id"]
            self._by_parent[name, trace_id, parent_id] = key
        return self._by_parent[name, trace_id, parent_id]

    def _covering(self, name: str, trace_id: str, time_ns: int) -> int | None:
        """In its own trace the time need not fit, since another machine's clock may be off."""
        row = self._db.execute(
            "SELECT id, :time BETWEEN start_ns AND coalesce(end_ns, :time) AS covers FROM rollouts"
            " WHERE name = :name AND span IS NOT NULL AND (covers OR trace_id = :trace)"
            " ORDER BY trace_id = :trace DESC, covers DESC, start_ns DESC LIMIT 1",
            {"name": name, "trace": trace_id, "time": time_ns},
        ).fetchone()
        return int(row["id"]) if row else None

    def _without_span(self, name: str, is_named: bool, worker: int, time_ns: int) -> int:
        """The worker that began something last is the one whose end ends it."""
        self._db.execute(
            "INSERT INTO rollouts (name, is_named, worker, start_ns, last_ns)"
            " VALUES (:name, :is_named, :worker, :time, :time)"
            " ON CONFLICT (name) WHERE span IS NULL DO UPDATE SET start_ns = min(start_ns, :time),"
            " worker = CASE WHEN :time >= last_ns THEN :worker ELSE worker END,"
            " last_ns = max(last_ns, :time), is_named = max(is_named, :is_named)",
            {"name": name, "is_named": is_named, "worker": worker, "time": time_ns},
        )
        query = "SELECT id FROM rollouts WHERE name = ? AND span IS NULL"
        return int(self._db.execute(query, (name,)).fetchone()["id"])


def rollout_name(attributes: Attributes, resource: str, instance: str) -> tuple[str, bool]:
    """And whether it is a rollout's own. Otherwise the worker's id stands in."""
    named = rollout_of(attributes) or (
        Attr.ROLLOUT in resource and rollout_of(json.loads(resource))
    )
    return label(named or instance), bool(named)


def _keyword(attributes: Attributes, name: str) -> str:
    return label(attributes.get(ROLLOUT_PREFIX + name))


def rollouts_in(db: sqlite3.Connection) -> Iterator[Rollout]:
    """Oldest first."""
    return map(rollout_from, db.execute(f"{ROLLOUTS} ORDER BY start_ns, name"))


def rollout_from(row: sqlite3.Row) -> Rollout:
    return Rollout(
        row["name"],
        row["task"] or None,
        row["verdict"],
        bool(row["rerun"]),
        row["reason"] or None,
        row["basis"] or None,
        row["why"],
        row["reward"],
        max(row["calls"], row["stated_calls"]),
        max(row["failed"], row["stated_failed"]),
        row["trace_id"] or None,
        row["span_id"] or None,
    )


def rollout_label(db: sqlite3.Connection, row: sqlite3.Row) -> str:
    """Its id, and as much more as tells it from the others with that id."""
    namesakes = db.execute(
        "SELECT id, task, variant, attempt FROM rollouts WHERE name = ? ORDER BY start_ns, id",
        (row["name"],),
    ).fetchall()
    details = []
    if any(other["task"] != row["task"] for other in namesakes):
        details.append(row["task"] or "no task")
        namesakes = [other for other in namesakes if other["task"] == row["task"]]
    for keyword, value in json.loads(row["variant"]).items():
        alike = [other for other in namesakes if json.loads(other["variant"]).get(keyword) == value]
        if len(alike) < len(namesakes):
            details.append(f"{keyword} {value}")
            namesakes = alike
    if len(namesakes) > 1:
        position = [other["id"] for other in namesakes].index(row["id"]) + 1
        details.append(f"attempt {row['attempt'] or position}")
    return f"{row['name']} ({'; '.join(details)})" if details else str(row["name"])
