"""Opens someone else's store without changing it, whatever its format."""

from __future__ import annotations

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from otel_sandbox.host._store.database import FORMAT, DatabaseError, check_format
from otel_sandbox.host._store.upgrade import open_for_writing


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
