"""The SQLite file: connections to it, and the tables of each format.

A new file is made as format 1, and upgraded like an old one.
"""

from __future__ import annotations

import json
import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Final

FORMAT: Final = 3
APPLICATION_ID: Final = int.from_bytes(b"otsv", "big")
# Long enough for another view of the same file to finish a transaction.
_BUSY_SECONDS: Final = 30.0

# For `column IN {EACH}`, with `each(ids)` as the parameter: any number of ids in one statement.
EACH: Final = "(SELECT value FROM json_each(?))"


class DatabaseError(RuntimeError):
    """The database cannot be used."""


class TemporaryConnection(sqlite3.Connection):
    """To a store that has had `FOR_TEMPORARY_USE`."""


def each(ids: Iterable[int]) -> str:
    return json.dumps(sorted(ids))


def folded(text: object) -> str:
    """Equal for texts that differ only in letter case, or in how their accents are encoded."""
    return unicodedata.normalize("NFD", str(text).casefold())


def check_format(db: sqlite3.Connection, path: Path) -> int:
    """The file's format, or 0 if it is still empty. Raises if this release cannot use it."""
    (application,) = db.execute("PRAGMA application_id").fetchone()
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if not application and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
        return 0
    if application != APPLICATION_ID:
        raise DatabaseError(f"{path} is another program's database: choose another file")
    if version > FORMAT:
        raise DatabaseError(
            f"{path} has format {version}, and this release reads up to format {FORMAT}: "
            "upgrade otel-sandbox, or choose another file"
        )
    return int(version)


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One consistent state of the store. Keep it short: it holds back checkpoints."""
    with closing(open_for_reading(path)) as db:
        db.execute("BEGIN")
        yield db


def open_for_reading(path: Path) -> sqlite3.Connection:
    db = connect(path)
    db.execute("PRAGMA query_only = ON")
    # SQLite's own `lower` knows ASCII letters only.
    db.create_function("casefold", 1, folded, deterministic=True)
    return db


def connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(
        f"{path.absolute().as_uri()}?mode=rw",
        uri=True,
        timeout=_BUSY_SECONDS,
        isolation_level=None,
        check_same_thread=False,
    )
    db.row_factory = sqlite3.Row
    return db


FORMAT_1: Final = """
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

TO_FORMAT_2: Final = """
CREATE TABLE new_workers (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    instance TEXT NOT NULL UNIQUE,
    service TEXT NOT NULL,
    resource TEXT NOT NULL,
    first_ns INTEGER,
    last_ns INTEGER,
    exited INTEGER NOT NULL DEFAULT 0,
    exit_span INTEGER,  -- the span that its own exit is on, if any
    outcome TEXT NOT NULL DEFAULT 'running',
    explanation TEXT NOT NULL DEFAULT '',
    removed_calls INTEGER NOT NULL DEFAULT 0
);
INSERT INTO new_workers SELECT id, instance, service, resource, first_ns, last_ns, exited,
    exit_span, outcome, explanation, 0 FROM workers;
DROP TABLE workers;
ALTER TABLE new_workers RENAME TO workers;

ALTER TABLE spans ADD reason TEXT NOT NULL DEFAULT '';
ALTER TABLE spans ADD origin TEXT NOT NULL DEFAULT '';
ALTER TABLE spans ADD fingerprint TEXT NOT NULL DEFAULT '';
ALTER TABLE spans ADD key_lines TEXT NOT NULL DEFAULT '';
ALTER TABLE spans ADD command TEXT NOT NULL DEFAULT '';
-- Of a call, or of a rollout's own span. A call that names none has its worker's id.
ALTER TABLE spans ADD rollout TEXT;
CREATE INDEX calls_by_reason ON spans (reason, start_ns) WHERE reason != '';
CREATE INDEX calls_by_origin ON spans (origin, start_ns) WHERE origin != '';
CREATE INDEX calls_by_fingerprint ON spans (fingerprint, start_ns) WHERE fingerprint != '';
CREATE INDEX spans_by_rollout ON spans (rollout, start_ns) WHERE rollout IS NOT NULL;

-- A line that came in fragments is shown at its last one. See `ingest.py`.
ALTER TABLE records ADD part INTEGER;
ALTER TABLE records ADD line TEXT;
ALTER TABLE sources ADD joined INTEGER NOT NULL DEFAULT 0;

-- What was removed to make room.
ALTER TABLE progress ADD removed_lines INTEGER NOT NULL DEFAULT 0;
ALTER TABLE progress ADD removed_calls INTEGER NOT NULL DEFAULT 0;
ALTER TABLE progress ADD removed_failures INTEGER NOT NULL DEFAULT 0;
ALTER TABLE progress ADD removed_workers INTEGER NOT NULL DEFAULT 0;
UPDATE progress SET removed_lines = (SELECT total(removed) FROM sources WHERE stream != '');

-- Every failed call, crashed child and failed worker. Rows are added and deleted, never changed.
CREATE TABLE failures (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    subject INTEGER NOT NULL,  -- a call's span, a child's exit record, or a worker
    counted INTEGER NOT NULL,  -- or else it repeats another
    worker INTEGER NOT NULL,
    span INTEGER,
    trace_id TEXT NOT NULL,
    start_ns INTEGER NOT NULL,
    end_ns INTEGER NOT NULL,
    time_ns INTEGER NOT NULL,
    fingerprint TEXT NOT NULL,
    reason TEXT NOT NULL,
    origin TEXT NOT NULL,
    rollout TEXT NOT NULL,
    tool TEXT NOT NULL,
    cause TEXT NOT NULL,
    details TEXT NOT NULL,  -- the whole `Failure`, as JSON
    UNIQUE (kind, subject)
);
CREATE INDEX failures_by_worker ON failures (worker, end_ns);
CREATE INDEX failures_by_trace ON failures (trace_id, end_ns);
CREATE INDEX failures_by_span ON failures (span);
CREATE INDEX failures_by_time ON failures (time_ns) WHERE counted;
CREATE INDEX failures_by_group ON failures (fingerprint, time_ns) WHERE counted;
CREATE INDEX failures_by_rollout ON failures (rollout, fingerprint) WHERE counted;

-- Running totals, so that the first page takes no longer on a large store than on a small one.
CREATE TABLE call_totals (
    outcome TEXT NOT NULL,
    tool TEXT NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (outcome, tool)
) WITHOUT ROWID;
CREATE TABLE group_totals (
    fingerprint TEXT PRIMARY KEY,
    reason TEXT NOT NULL,
    origin TEXT NOT NULL,
    count INTEGER NOT NULL,
    rollouts INTEGER NOT NULL
) WITHOUT ROWID;
CREATE TABLE rollout_totals (
    name TEXT PRIMARY KEY,
    start_ns INTEGER NOT NULL,
    calls INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,
    of_environment INTEGER NOT NULL DEFAULT 0  -- how many of those failures
) WITHOUT ROWID;

CREATE TRIGGER call_changed AFTER UPDATE OF tool, outcome, rollout ON spans
WHEN new.tool IS NOT NULL AND new.rollout IS NOT NULL AND new.outcome IS NOT NULL
    AND (old.tool, old.outcome, old.rollout) IS NOT (new.tool, new.outcome, new.rollout)
BEGIN
    INSERT INTO call_totals VALUES (new.outcome, new.tool, 1)
        ON CONFLICT (outcome, tool) DO UPDATE SET count = count + 1;
    INSERT INTO rollout_totals (name, start_ns, calls) VALUES (new.rollout, new.start_ns, 1)
        ON CONFLICT (name) DO UPDATE SET calls = calls + 1, start_ns = min(start_ns, new.start_ns);
    UPDATE call_totals SET count = count - 1
        WHERE outcome = old.outcome AND tool = old.tool AND old.rollout IS NOT NULL;
    UPDATE rollout_totals SET calls = calls - 1 WHERE name = old.rollout AND old.outcome NOTNULL;
END;
CREATE TRIGGER call_removed AFTER DELETE ON spans WHEN old.outcome IS NOT NULL BEGIN
    UPDATE call_totals SET count = count - 1 WHERE outcome = old.outcome AND tool = old.tool;
    UPDATE rollout_totals SET calls = calls - 1 WHERE name = old.rollout;
END;
CREATE TRIGGER failure_added AFTER INSERT ON failures WHEN new.counted BEGIN
    INSERT INTO group_totals VALUES (new.fingerprint, new.reason, new.origin, 1, 1)
        ON CONFLICT (fingerprint) DO UPDATE
        SET count = count + 1, rollouts = rollouts + 1 - EXISTS (
            SELECT 1 FROM failures WHERE counted AND rollout = new.rollout
                AND fingerprint = new.fingerprint AND id != new.id);
    INSERT INTO rollout_totals VALUES (new.rollout, new.time_ns, 0, 1, new.origin = 'environment')
        ON CONFLICT (name) DO UPDATE
        SET failures = failures + 1, of_environment = of_environment + excluded.of_environment;
END;
CREATE TRIGGER failure_removed AFTER DELETE ON failures WHEN old.counted BEGIN
    UPDATE group_totals SET count = count - 1, rollouts = rollouts - 1 + EXISTS (
        SELECT 1 FROM failures WHERE counted AND rollout = old.rollout
            AND fingerprint = old.fingerprint
    ) WHERE fingerprint = old.fingerprint;
    DELETE FROM group_totals WHERE fingerprint = old.fingerprint AND NOT count;
    UPDATE rollout_totals SET failures = failures - 1,
        of_environment = of_environment - (old.origin = 'environment') WHERE name = old.rollout;
END;
CREATE TRIGGER tool_emptied AFTER UPDATE ON call_totals WHEN NOT new.count BEGIN
    DELETE FROM call_totals WHERE outcome = new.outcome AND tool = new.tool;
END;
CREATE TRIGGER rollout_emptied AFTER UPDATE ON rollout_totals
WHEN new.calls + new.failures = 0 BEGIN
    DELETE FROM rollout_totals WHERE name = new.name;
END;
"""

# `summary` makes a table like it, for the rollouts of several stores.
ROLLOUTS_TABLE: Final = """
CREATE TABLE rollouts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    is_named INTEGER NOT NULL DEFAULT 1,  -- or else a worker's id stands in
    span INTEGER UNIQUE,
    trace_id TEXT NOT NULL DEFAULT '',
    span_id TEXT NOT NULL DEFAULT '',
    worker INTEGER NOT NULL,
    task TEXT NOT NULL DEFAULT '',
    attempt TEXT NOT NULL DEFAULT '',
    variant TEXT NOT NULL DEFAULT '{}',  -- its model and epoch
    start_ns INTEGER NOT NULL,
    last_ns INTEGER NOT NULL DEFAULT 0,  -- with no span: when its latest call began
    end_ns INTEGER,
    verdict TEXT NOT NULL DEFAULT 'unknown',
    why TEXT NOT NULL DEFAULT '',
    reason TEXT NOT NULL DEFAULT '',
    basis TEXT NOT NULL DEFAULT '',
    fingerprint TEXT NOT NULL DEFAULT '',
    example TEXT NOT NULL DEFAULT '',
    decided_by INTEGER,  -- the span of a call or a command
    reward REAL,
    calls INTEGER NOT NULL DEFAULT 0,  -- in the store
    failed INTEGER NOT NULL DEFAULT 0,
    stated_calls INTEGER NOT NULL DEFAULT 0,  -- by its span
    stated_failed INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX rollouts_by_name ON rollouts (name, start_ns, verdict);
CREATE INDEX rollouts_by_verdict ON rollouts (is_named, verdict, start_ns, reward);
CREATE INDEX rollouts_by_cause ON rollouts (is_named, verdict, fingerprint, start_ns, end_ns, name)
    WHERE verdict IN ('invalid', 'suspect');
"""

TO_FORMAT_3: Final = f"""
DROP TRIGGER call_changed;
DROP TRIGGER call_removed;
DROP TRIGGER failure_added;
DROP TRIGGER failure_removed;
DROP TABLE rollout_totals;
{ROLLOUTS_TABLE}
CREATE UNIQUE INDEX rollouts_without_span ON rollouts (name) WHERE span IS NULL;
CREATE INDEX rollouts_by_worker ON rollouts (worker);

-- A command outside any call is judged too, and has these and the columns of format 2.
ALTER TABLE spans ADD basis TEXT NOT NULL DEFAULT '';
ALTER TABLE spans ADD hidden INTEGER NOT NULL DEFAULT 0;  -- its outcome is then 'ok'
ALTER TABLE spans ADD rollout_key INTEGER;
CREATE INDEX spans_by_rollout_key ON spans (rollout_key, end_ns) WHERE rollout_key IS NOT NULL;
CREATE INDEX sources_of_gaps ON sources (run) WHERE event = 'sandbox.output.gap';
-- Nothing reads `touched` any more. It stays, since SQLite before 3.35 cannot drop a column.
DROP INDEX spans_by_age;
CREATE INDEX spans_by_age ON spans (worker, end_ns, size);
CREATE INDEX failures_by_reason ON failures (reason, fingerprint, rollout, span) WHERE counted;

ALTER TABLE progress ADD removed_rollouts INTEGER NOT NULL DEFAULT 0;
-- The time of the latest span that was removed to make room.
ALTER TABLE workers ADD removed_ns INTEGER NOT NULL DEFAULT 0;

CREATE TRIGGER call_added AFTER INSERT ON spans WHEN new.tool IS NOT NULL BEGIN
    INSERT INTO call_totals VALUES (new.outcome, new.tool, 1)
        ON CONFLICT (outcome, tool) DO UPDATE SET count = count + 1;
    UPDATE rollouts SET calls = calls + 1 WHERE id = new.rollout_key;
END;
CREATE TRIGGER call_changed AFTER UPDATE OF tool, outcome, rollout ON spans
WHEN new.tool IS NOT NULL AND new.rollout IS NOT NULL AND new.outcome IS NOT NULL
    AND (old.tool, old.outcome, old.rollout) IS NOT (new.tool, new.outcome, new.rollout)
BEGIN
    INSERT INTO call_totals VALUES (new.outcome, new.tool, 1)
        ON CONFLICT (outcome, tool) DO UPDATE SET count = count + 1;
    UPDATE call_totals SET count = count - 1
        WHERE outcome = old.outcome AND tool = old.tool AND old.rollout IS NOT NULL;
END;
CREATE TRIGGER call_placed AFTER UPDATE OF tool, rollout_key, reason ON spans
WHEN (old.tool, old.rollout_key, old.reason) IS NOT (new.tool, new.rollout_key, new.reason)
BEGIN
    UPDATE rollouts SET calls = calls - 1, failed = failed - (old.reason != '')
        WHERE id = old.rollout_key AND old.tool IS NOT NULL;
    UPDATE rollouts SET calls = calls + 1, failed = failed + (new.reason != '')
        WHERE id = new.rollout_key AND new.tool IS NOT NULL;
END;
CREATE TRIGGER call_removed AFTER DELETE ON spans WHEN old.tool IS NOT NULL BEGIN
    UPDATE call_totals SET count = count - 1 WHERE outcome = old.outcome AND tool = old.tool;
    UPDATE rollouts SET calls = calls - 1, failed = failed - (old.reason != '')
        WHERE id = old.rollout_key;
END;
CREATE TRIGGER failure_added AFTER INSERT ON failures WHEN new.counted BEGIN
    INSERT INTO group_totals VALUES (new.fingerprint, new.reason, new.origin, 1, 1)
        ON CONFLICT (fingerprint) DO UPDATE
        SET count = count + 1, rollouts = rollouts + 1 - EXISTS (
            SELECT 1 FROM failures WHERE counted AND rollout = new.rollout
                AND fingerprint = new.fingerprint AND id != new.id);
END;
CREATE TRIGGER failure_removed AFTER DELETE ON failures WHEN old.counted BEGIN
    UPDATE group_totals SET count = count - 1, rollouts = rollouts - 1 + EXISTS (
        SELECT 1 FROM failures WHERE counted AND rollout = old.rollout
            AND fingerprint = old.fingerprint
    ) WHERE fingerprint = old.fingerprint;
    DELETE FROM group_totals WHERE fingerprint = old.fingerprint AND NOT count;
END;
"""

# A temporary store serves no page. Its failures are judged again when all of them are in, so the
# search for those that overlap must stop short of the later ones. It can, among failures whose
# durations have as many digits.
DURATION_DIGITS: Final = "length(max(end_ns - start_ns, 0))"
FOR_TEMPORARY_USE: Final = f"""
DROP INDEX calls_by_start;
DROP INDEX calls_by_outcome;
DROP INDEX calls_by_reason;
DROP INDEX calls_by_origin;
DROP INDEX calls_by_fingerprint;
DROP INDEX spans_by_rollout;
DROP INDEX spans_by_age;
DROP INDEX failures_by_time;
DROP INDEX failures_by_group;
DROP INDEX failures_by_reason;
DROP INDEX failures_by_rollout;
DROP TRIGGER failure_added;
DROP TRIGGER failure_removed;
DROP INDEX failures_by_worker;
DROP INDEX failures_by_trace;
CREATE INDEX failures_by_worker ON failures (worker, {DURATION_DIGITS}, end_ns, start_ns);
CREATE INDEX failures_by_trace ON failures (trace_id, {DURATION_DIGITS}, end_ns, start_ns);
CREATE TABLE durations (digits INTEGER PRIMARY KEY, longest_ns INTEGER NOT NULL);
CREATE TRIGGER duration_met AFTER INSERT ON failures BEGIN
    INSERT INTO durations SELECT {DURATION_DIGITS}, end_ns - start_ns FROM failures
        WHERE id = new.id ON CONFLICT (digits) DO UPDATE SET longest_ns = excluded.longest_ns
        WHERE longest_ns < excluded.longest_ns;
END;
"""
