"""Keeps the store within its size limit, and counts what that removes.

The oldest lines go first. The outline (spans, and the events that explain them) stays until it
takes half of the room, so that one flood of output does not erase it. Failures go last.
"""

from __future__ import annotations

import sqlite3
from typing import Final

from otel_sandbox import _settings
from otel_sandbox._settings import KIB
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.ingest import KEPT_EVENTS

# Each step removes this share. Senders wait while it runs, and a step has a fixed cost too.
_STEP: Final = 1 / 32
_LEAST_LIMIT: Final = 256 * KIB
# A failure keeps a stream of up to this many lines for as long as it stays itself.
_SPARED_LINES: Final = 200

_IS_LINE: Final = (
    f"(SELECT event FROM sources WHERE id = source) NOT IN ({', '.join(map(repr, KEPT_EVENTS))})"
)


# Each failure's call with all that is above and below it, since a call is removed whole.
_FAILED_SPANS: Final = (
    "WITH RECURSIVE above(id) AS (SELECT span FROM failures WHERE span IS NOT NULL"
    " UNION SELECT owner FROM spans JOIN above USING (id) WHERE owner IS NOT NULL),"
    " below(id) AS (SELECT id FROM above UNION SELECT spans.id FROM spans JOIN below"
    " ON owner = below.id) SELECT id FROM below"
)
_FAILED_SOURCE: Final = (
    "CASE WHEN span IS NULL THEN worker IN (SELECT worker FROM failures)"
    f" ELSE span IN ({_FAILED_SPANS}) END"
)
_SPARED_SOURCES: Final = (
    f"SELECT id FROM sources WHERE received <= {_SPARED_LINES} AND {_FAILED_SOURCE}"
)


def checked_limit(limit: int | str) -> int:
    size: int = _settings.parse("journal_limit", limit, "the size limit")
    if size < _LEAST_LIMIT:
        raise _settings.SettingError(
            f"the size limit cannot be {limit!r}: the tables alone need most of"
            f" {_LEAST_LIMIT // KIB}KiB, so use at least that"
        )
    return size


def trim(db: sqlite3.Connection, limit: int) -> None:
    """Call inside a transaction."""
    while _used(db) > limit:
        outline, failed = db.execute(
            "SELECT (SELECT total(size) FROM spans) + (SELECT total(size) FROM sources)"
            " + (SELECT total(length(resource)) FROM workers),"
            f" (SELECT total(size) FROM spans WHERE id IN ({_FAILED_SPANS}))"
            f" + (SELECT total(size) FROM sources WHERE {_FAILED_SOURCE})"
        ).fetchone()
        steps = [_drop_lines, _drop_healthy, _drop_failed]
        if failed > limit / 2:
            steps = [_drop_healthy, _drop_failed, _drop_lines]
        elif outline > limit / 2:
            steps = [_drop_healthy, _drop_lines, _drop_failed]
        # Old failures must leave some room for what is new, or nothing could be followed live.
        if outline > limit / 2 and outline - failed < limit / 16:
            steps.append(steps.pop(0))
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
    oldest = (
        f"FROM records NOT INDEXED WHERE id BETWEEN ? AND ? AND {_IS_LINE}"
        f" AND source NOT IN ({_SPARED_SOURCES})"
    )
    counts = db.execute(f"SELECT sum(part IS NULL), source {oldest} GROUP BY 2", stretch).fetchall()
    db.executemany("UPDATE sources SET removed = removed + ? WHERE id = ?", map(tuple, counts))
    db.execute(f"DELETE {oldest}", stretch)
    db.execute(
        "UPDATE progress SET trimmed_to = ?, removed_lines = removed_lines + ?",
        (stretch[1], sum(count for count, _ in counts)),
    )
    return True


def _drop_healthy(db: sqlite3.Connection) -> bool:
    return _drop_outline(db, f"id NOT IN ({_FAILED_SPANS})", f"NOT {_FAILED_SOURCE}")


def _drop_failed(db: sqlite3.Connection) -> bool:
    # Only spans whose parents go in a circle have no root.
    return (
        _drop_outline(db, f"id IN ({_FAILED_SPANS})", _FAILED_SOURCE)
        or _drop_healthy(db)
        or bool(db.execute("UPDATE spans SET owner = NULL WHERE owner IS NOT NULL").rowcount)
    )


def _drop_outline(db: sqlite3.Connection, which_spans: str, which_sources: str) -> bool:
    """Removes the calls and the other sources that have been quiet for longest, each one whole."""
    top_spans = f"FROM spans WHERE owner IS NULL AND {which_spans}"
    top_sources = f"FROM sources WHERE span IS NULL AND {which_sources}"
    roots = f"SELECT touched {top_spans} UNION ALL SELECT touched {top_sources}"
    (count,) = db.execute(f"SELECT count(*) FROM ({roots})").fetchone()
    if not count:
        return False
    (cutoff,) = db.execute(f"{roots} ORDER BY 1 LIMIT 1 OFFSET ?", (int(count * _STEP),)).fetchone()
    spans = _ids(
        db,
        f"WITH RECURSIVE old(id) AS (SELECT id {top_spans} AND touched <= ?"
        " UNION SELECT spans.id FROM spans JOIN old ON owner = old.id) SELECT id FROM old",
        cutoff,
    )
    query = (
        f"SELECT id {top_sources} AND touched <= ?"
        f" UNION SELECT id FROM sources WHERE span IN {EACH}"
    )
    _remove(db, spans, _ids(db, query, cutoff, spans))
    return True


def _ids(db: sqlite3.Connection, query: str, *parameters: object) -> str:
    return each(key for (key,) in db.execute(query, parameters))


def _remove(db: sqlite3.Connection, spans: str, sources: str) -> None:
    calls = db.execute(
        f"SELECT count(*), worker FROM spans WHERE id IN {EACH} AND tool IS NOT NULL GROUP BY 2",
        (spans,),
    ).fetchall()
    db.executemany(
        "UPDATE workers SET removed_calls = removed_calls + ? WHERE id = ?", map(tuple, calls)
    )
    (lines,) = db.execute(
        f"SELECT total(received - joined - removed) FROM sources WHERE id IN {EACH} AND event = ''",
        (sources,),
    ).fetchone()
    db.execute(f"DELETE FROM records WHERE source IN {EACH}", (sources,))
    db.execute(f"DELETE FROM sources WHERE id IN {EACH}", (sources,))
    db.execute(f"DELETE FROM spans WHERE id IN {EACH}", (spans,))
    db.execute("DELETE FROM runs WHERE id NOT IN (SELECT run FROM sources)")
    workers = db.execute(
        "DELETE FROM workers"
        " WHERE id NOT IN (SELECT worker FROM sources UNION SELECT worker FROM spans)"
    ).rowcount
    gone = (
        f"FROM failures WHERE span IN {EACH} OR worker NOT IN (SELECT id FROM workers)"
        " OR kind = 'process' AND NOT EXISTS (SELECT 1 FROM records WHERE id = subject)"
    )
    (failures,) = db.execute(f"SELECT total(counted) {gone}", (spans,)).fetchone()
    db.execute(f"DELETE {gone}", (spans,))
    db.execute(
        "DELETE FROM rollouts WHERE NOT EXISTS (SELECT 1 FROM spans WHERE id = span)"
        " AND NOT EXISTS (SELECT 1 FROM spans WHERE rollout_key = rollouts.id)"
        " AND NOT EXISTS (SELECT 1 FROM failures WHERE counted AND rollout = rollouts.name)"
    )
    db.execute(
        "UPDATE progress SET removed_lines = removed_lines + ?, removed_calls = removed_calls + ?,"
        " removed_failures = removed_failures + ?, removed_workers = removed_workers + ?",
        (lines, sum(count for count, _ in calls), failures, workers),
    )
