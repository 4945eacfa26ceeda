"""Keeps the store within its size limit.

The oldest lines go first. The outline (spans, and the events that explain them) stays until it
takes half of the room, so that one flood of output does not erase every failure.
"""

from __future__ import annotations

import sqlite3
from typing import Final

from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.ingest import KEPT_EVENTS

# Each step removes this share. Senders wait while it runs, and a step has a fixed cost too.
_STEP: Final = 1 / 32

_IS_LINE: Final = (
    f"(SELECT event FROM sources WHERE id = source) NOT IN ({', '.join(map(repr, KEPT_EVENTS))})"
)


def trim(db: sqlite3.Connection, limit: int) -> None:
    """Call inside a transaction."""
    while _used(db) > limit:
        (outline,) = db.execute(
            "SELECT (SELECT total(size) FROM spans) + (SELECT total(size) FROM sources)"
            " + (SELECT total(length(resource)) FROM workers)"
        ).fetchone()
        steps = (
            (_drop_outline, _drop_lines) if outline > limit / 2 else (_drop_lines, _drop_outline)
        )
        if not any(step(db) for step in steps):
            break
        db.execute("UPDATE progress SET revision = revision + 1")


def shrink_file(db: sqlite3.Connection, limit: int) -> None:
    """Gives back the room that a higher limit, or one very large request, once took."""
    if _pragma(db, "page_count") * _pragma(db, "page_size") > limit * (1 + 2 * _STEP):
        db.executescript("PRAGMA incremental_vacuum")


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _used(db: sqlite3.Connection) -> int:
    return (_pragma(db, "page_count") - _pragma(db, "freelist_count")) * _pragma(db, "page_size")


def _drop_lines(db: sqlite3.Connection) -> bool:
    first, last = db.execute(
        "SELECT (SELECT min(id) FROM records WHERE id > trimmed_to),"
        " (SELECT max(id) FROM records) FROM progress"
    ).fetchone()
    if first is None:
        return False
    stretch = (first, first + int((last - first) * _STEP))
    oldest = f"FROM records NOT INDEXED WHERE id BETWEEN ? AND ? AND {_IS_LINE}"
    counts = db.execute(f"SELECT count(*), source {oldest} GROUP BY source", stretch).fetchall()
    db.executemany("UPDATE sources SET removed = removed + ? WHERE id = ?", map(tuple, counts))
    db.execute(f"DELETE {oldest}", stretch)
    db.execute("UPDATE progress SET trimmed_to = ?", stretch[1:])
    return True


def _drop_outline(db: sqlite3.Connection) -> bool:
    """Removes the calls and the other sources that have been quiet for longest, each one whole."""
    roots = (
        "SELECT touched FROM spans WHERE owner IS NULL"
        " UNION ALL SELECT touched FROM sources WHERE span IS NULL"
    )
    (count,) = db.execute(f"SELECT count(*) FROM ({roots})").fetchone()
    if not count:
        # Only spans whose parents go in a circle have no root.
        return bool(db.execute("UPDATE spans SET owner = NULL").rowcount)
    (cutoff,) = db.execute(f"{roots} ORDER BY 1 LIMIT 1 OFFSET ?", (int(count * _STEP),)).fetchone()
    spans = each(
        key
        for (key,) in db.execute(
            "WITH RECURSIVE old(id) AS (SELECT id FROM spans WHERE owner IS NULL AND touched <= ?"
            " UNION SELECT spans.id FROM spans JOIN old ON owner = old.id) SELECT id FROM old",
            (cutoff,),
        )
    )
    sources = f"FROM sources WHERE span IN {EACH} OR (span IS NULL AND touched <= ?)"
    db.execute(f"DELETE FROM records WHERE source IN (SELECT id {sources})", (spans, cutoff))
    db.execute(f"DELETE {sources}", (spans, cutoff))
    db.execute(f"DELETE FROM spans WHERE id IN {EACH}", (spans,))
    db.execute("DELETE FROM runs WHERE id NOT IN (SELECT run FROM sources)")
    db.execute(
        "DELETE FROM workers"
        " WHERE id NOT IN (SELECT worker FROM sources UNION SELECT worker FROM spans)"
    )
    return True
