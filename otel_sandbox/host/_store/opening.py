"""Opens a store: to write, for a moment, or someone else's. An older format is upgraded."""

from __future__ import annotations

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Final

from otel_sandbox._schema import Attr
from otel_sandbox.host._store.batch import MAX_INTEGER
from otel_sandbox.host._store.database import (
    APPLICATION_ID,
    FOR_TEMPORARY_USE,
    FORMAT,
    FORMAT_1,
    TO_FORMAT_2,
    TO_FORMAT_3,
    DatabaseError,
    TemporaryConnection,
    check_format,
    connect,
)
from otel_sandbox.host._store.ingest import Ingestion, join_fragments

_TEMPORARY_CACHE_KIB: Final = 16 * 1024


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Creates the file if need be. A file that is not ours to change is left as it is."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        db = connect(path)
        try:
            _prepare(db, path)
        except BaseException:
            db.close()
            raise
    except (OSError, sqlite3.Error) as error:
        raise DatabaseError(f"cannot use {path} as the view's database: {error}") from error
    return db


def open_temporary() -> sqlite3.Connection:
    """A store with no name, which SQLite keeps in memory while it is small, and then in TMPDIR."""
    db = sqlite3.connect("", isolation_level=None, factory=TemporaryConnection)
    db.row_factory = sqlite3.Row
    db.execute("PRAGMA journal_mode = OFF")
    db.execute(f"PRAGMA cache_size = -{_TEMPORARY_CACHE_KIB}")
    _upgrade(db, 0)
    db.executescript(FOR_TEMPORARY_USE)
    return db


@contextmanager
def read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """One state of the store, in today's format. An older one is upgraded in a temporary copy."""
    real = path.resolve()
    # Even a read-only connection leaves files beside a database that is not in use.
    is_in_use = any(Path(f"{real}-{side}").exists() for side in ("wal", "journal"))
    uri = f"{real.as_uri()}?{'mode=ro' if is_in_use else 'immutable=1'}"
    with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as db:
        db.row_factory = sqlite3.Row
        db.execute("BEGIN")
        version = check_format(db, path)
        # SQLite notices pages that are missing, but reads the rest of a cut one as zeros.
        if real.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0]:
            raise DatabaseError(f"{path} is cut short")
        if version == FORMAT:
            yield db
            return
        with tempfile.TemporaryDirectory(prefix="otel-sandbox-upgrade-") as folder:
            copy = Path(folder, path.name)
            with closing(sqlite3.connect(copy)) as target:
                db.backup(target)
            try:
                upgraded = open_for_writing(copy)
            except DatabaseError as error:
                raise DatabaseError(f"cannot read {path}: {error.__cause__}") from None
            with closing(upgraded):
                yield upgraded


def _prepare(db: sqlite3.Connection, path: Path) -> None:
    version = check_format(db, path)
    if not version:
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    if version < FORMAT:
        # One transaction, so an upgrade that is cut short leaves the old format whole.
        with db:
            db.execute("BEGIN IMMEDIATE")
            _upgrade(db, check_format(db, path))  # Another view may have done it meanwhile.
    db.execute("PRAGMA journal_mode = WAL")
    # A sender forgets what we acknowledge, so a commit must outlast a power cut.
    db.execute("PRAGMA synchronous = FULL")
    db.execute(f"PRAGMA journal_size_limit = {8 * 2**20}")


def _upgrade(db: sqlite3.Connection, version: int) -> None:
    if version < 1:
        _run(db, FORMAT_1)
    if version < 2:
        _run(db, TO_FORMAT_2)
        _fill_format_2(db)
    if version < 3:
        _run(db, TO_FORMAT_3)
        _judge_again(db)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT}")


def _run(db: sqlite3.Connection, script: str) -> None:
    """`executescript` would commit first."""
    statement = ""
    for line in script.splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            db.execute(statement)
            statement = ""


def _fill_format_2(db: sqlite3.Connection) -> None:
    """Works out what format 1 did not store: whole lines, and the totals of calls."""
    for source in db.execute(
        "SELECT * FROM sources WHERE instr(attributes, ?)", (Attr.PARTIAL,)
    ).fetchall():
        join_fragments(db, source, 0, MAX_INTEGER)
    db.execute(
        "UPDATE spans SET rollout = (SELECT instance FROM workers WHERE id = worker)"
        " WHERE tool IS NOT NULL"
    )


def _judge_again(db: sqlite3.Connection) -> None:
    """Works out what earlier formats did not store: rollouts, verdicts, reasons and commands."""
    ingestion = Ingestion(db)
    ingestion.revisit_all()
    ingestion.finish()
