"""The SQLite file: its tables, its format version, and connections to it."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Final

FORMAT: Final = 1
_APPLICATION_ID: Final = int.from_bytes(b"otsv", "big")
# Long enough for another view of the same file to finish a transaction.
_BUSY_SECONDS: Final = 30.0

_TABLES: Final = """
CREATE TABLE workers (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    instance TEXT NOT NULL UNIQUE,
    service TEXT NOT NULL,
    resource TEXT NOT NULL,
    first_ns INTEGER,
    last_ns INTEGER,
    exited INTEGER NOT NULL DEFAULT 0,
    exit_span INTEGER,  -- the span that its own exit is on, if any
    outcome TEXT NOT NULL DEFAULT 'running',
    cause TEXT NOT NULL DEFAULT '',  -- set if it failed outside any call
    explanation TEXT NOT NULL DEFAULT '',
    tool TEXT,  -- and the tool, if the process that failed named one
    culprit INTEGER  -- that process's span
);

CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE);

-- Every span that was mentioned, whether or not it has arrived.
CREATE TABLE spans (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    trace_id TEXT NOT NULL,
    span_id TEXT NOT NULL,
    worker INTEGER NOT NULL,
    standing INTEGER NOT NULL,
    parent_id TEXT,
    owner INTEGER,  -- the nearest tool span above it
    tool TEXT,
    name TEXT NOT NULL DEFAULT '',
    start_ns INTEGER NOT NULL,
    end_ns INTEGER,
    outcome TEXT,
    cause TEXT NOT NULL DEFAULT '',
    explanation TEXT NOT NULL DEFAULT '',
    error TEXT,  -- the status message, if the status is an error
    touched INTEGER NOT NULL,
    size INTEGER NOT NULL DEFAULT 0,
    attributes TEXT NOT NULL DEFAULT '{}',
    events TEXT NOT NULL DEFAULT '[]',
    UNIQUE (trace_id, span_id)
);
CREATE INDEX spans_by_parent ON spans (trace_id, parent_id, standing, start_ns);
CREATE INDEX spans_by_owner ON spans (owner) WHERE owner IS NOT NULL;
CREATE INDEX spans_by_age ON spans (touched, size, worker);
CREATE INDEX calls_by_start ON spans (start_ns) WHERE tool IS NOT NULL;
CREATE INDEX calls_by_end ON spans (trace_id, end_ns) WHERE tool IS NOT NULL;
CREATE INDEX calls_by_worker ON spans (worker, outcome, start_ns) WHERE tool IS NOT NULL;
CREATE INDEX calls_by_outcome ON spans (outcome, tool, cause, start_ns) WHERE tool IS NOT NULL;

-- What a series of records have in common.
CREATE TABLE sources (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    digest BLOB NOT NULL UNIQUE,
    worker INTEGER NOT NULL,
    run INTEGER NOT NULL,  -- 0 for none
    span INTEGER,
    flags INTEGER NOT NULL,
    scope TEXT NOT NULL,
    event TEXT NOT NULL,
    stream TEXT NOT NULL,
    attributes TEXT NOT NULL,
    received INTEGER NOT NULL DEFAULT 0,
    removed INTEGER NOT NULL DEFAULT 0,
    touched INTEGER NOT NULL DEFAULT 0,
    size INTEGER NOT NULL
);
CREATE INDEX sources_by_span ON sources (span);
CREATE INDEX sources_by_worker ON sources (worker, event, span);

CREATE TABLE records (
    id INTEGER PRIMARY KEY AUTOINCREMENT,  -- in order of arrival, and never used twice
    source INTEGER NOT NULL,
    run INTEGER NOT NULL,
    position INTEGER NOT NULL,
    time_ns INTEGER NOT NULL,
    severity INTEGER NOT NULL,
    body TEXT NOT NULL,
    attributes TEXT,
    uid TEXT
);
CREATE INDEX records_by_source ON records (source, position);
CREATE UNIQUE INDEX records_by_counter ON records (run, position) WHERE run != 0;
CREATE UNIQUE INDEX records_by_uid ON records (uid) WHERE uid IS NOT NULL;

-- How far each journal and exported file has been read.
CREATE TABLE bookmarks (name TEXT PRIMARY KEY, place TEXT NOT NULL);

CREATE TABLE progress (revision INTEGER NOT NULL, trimmed_to INTEGER NOT NULL);
INSERT INTO progress VALUES (0, 0);
"""

# For `column IN {EACH}`, with `each(ids)` as the parameter: any number of ids in one statement.
EACH: Final = "(SELECT value FROM json_each(?))"


class DatabaseError(RuntimeError):
    """The database cannot be used."""


def each(ids: Iterable[int]) -> str:
    return json.dumps(sorted(ids))


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Creates the file if need be. A file that is not ours to change is left as it is."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        db = _connect(path)
        try:
            _prepare(db, path)
        except BaseException:
            db.close()
            raise
    except (OSError, sqlite3.Error) as error:
        raise DatabaseError(f"cannot use {path} as the view's database: {error}") from error
    return db


def _prepare(db: sqlite3.Connection, path: Path) -> None:
    (application,) = db.execute("PRAGMA application_id").fetchone()
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if not application and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        db.executescript(
            f"PRAGMA auto_vacuum = INCREMENTAL; BEGIN IMMEDIATE; {_TABLES}"
            f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT}; COMMIT"
        )
    elif application != _APPLICATION_ID:
        raise DatabaseError(f"{path} is another program's database: choose another file")
    elif version > FORMAT:
        raise DatabaseError(
            f"{path} has format {version}, and this release reads up to format {FORMAT}: "
            "upgrade otel-sandbox, or choose another file"
        )
    db.execute("PRAGMA journal_mode = WAL")
    # A sender forgets what we acknowledge, so a commit must outlast a power cut.
    db.execute("PRAGMA synchronous = FULL")
    db.execute(f"PRAGMA journal_size_limit = {8 * 2**20}")


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One consistent state of the store. Keep it short: it holds back checkpoints."""
    with closing(open_for_reading(path)) as db:
        db.execute("BEGIN")
        yield db


def open_for_reading(path: Path) -> sqlite3.Connection:
    db = _connect(path)
    db.execute("PRAGMA query_only = ON")
    return db


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(
        f"{path.absolute().as_uri()}?mode=rw",
        uri=True,
        timeout=_BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )
    db.row_factory = sqlite3.Row
    return db
