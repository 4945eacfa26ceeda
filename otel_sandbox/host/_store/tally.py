"""The calls and failures of several stores, each held once however many of them have it."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from otel_sandbox._diagnosis.commands import command_of
from otel_sandbox._diagnosis.groups import Failure, time_of
from otel_sandbox.host._store.failures import failure_from

_TABLES: Final = """
PRAGMA synchronous = OFF;
CREATE TABLE calls (id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE rollouts (name TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE failures (id TEXT PRIMARY KEY, counted, time_ns, details, command);
CREATE INDEX failures_by_time ON failures (time_ns, id) WHERE counted;
"""
# A store with only a part of a run may not know that a failure repeats another, or has ended.
_ADD_FAILURE: Final = (
    "INSERT INTO failures VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE"
    " SET counted = min(counted, excluded.counted), time_ns = max(time_ns, excluded.time_ns),"
    " details = CASE WHEN excluded.time_ns > time_ns THEN excluded.details ELSE details END,"
    " command = coalesce(nullif(command, ''), excluded.command)"
)


class Tally:
    """It lies in a file, so that memory does not grow with the run."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path)
        self._db.executescript(_TABLES)

    def close(self) -> None:
        self._db.close()

    def add(self, store: sqlite3.Connection) -> None:
        """All of the store, or nothing if it proves damaged."""
        calls = store.execute("SELECT trace_id || span_id FROM spans WHERE tool IS NOT NULL")
        rollouts = store.execute("SELECT name FROM rollout_totals")
        with self._db as db:
            db.executemany("INSERT OR IGNORE INTO calls VALUES (?)", calls)
            db.executemany("INSERT OR IGNORE INTO rollouts VALUES (?)", rollouts)
            db.executemany(_ADD_FAILURE, _failures(store))

    def count_calls(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM calls").fetchone()[0])

    def count_rollouts(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM rollouts").fetchone()[0])

    def failures(self) -> Iterator[tuple[Failure, str]]:
        """Those that count, oldest first, each with its command."""
        query = "SELECT details, command FROM failures WHERE counted ORDER BY time_ns, id"
        for details, command in self._db.execute(query):
            yield failure_from(details), command


def _failures(store: sqlite3.Connection) -> Iterator[tuple[str, int, int, str, str]]:
    for counted, details, command, attributes in store.execute(
        "SELECT counted, details, command, attributes FROM failures"
        " LEFT JOIN spans ON spans.id = span"
    ):
        failure = failure_from(details)
        command = command or command_of(json.loads(attributes or "{}"))
        yield _identity(failure), counted, time_of(failure.place), details, command


def _identity(failure: Failure) -> str:
    place = failure.place
    if failure.kind != "worker" and place.span_id:
        return f"{failure.kind} {place.trace_id} {place.span_id}"
    return f"{failure.kind} {place.worker} {place.end_ns} {' '.join(failure.deaths)}"
