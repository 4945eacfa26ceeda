"""The SQLite file: its format version, and connections to it."""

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
