"""The one thread that changes the store. It keeps the size limit, and counts what that removes.

The oldest lines go first. The outline (spans, and the events that explain them) stays until it
takes half of the room, so that one flood of output does not erase it. Failures go after the
rest of it, and verdicts and open calls last.
"""

from __future__ import annotations

import sqlite3
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from pathlib import Path
from typing import Final, NamedTuple

from otel_sandbox import _settings
from otel_sandbox._settings import KIB
from otel_sandbox.host._store.batch import Batch
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.ingest import KEPT_EVENTS, Ingestion
from otel_sandbox.host._store.opening import open_for_writing
from otel_sandbox.host._store.spans import Standing

# Requests that wait together share a commit, and so the cost of its flush to disk.
_RECORDS_PER_COMMIT: Final = 10_000

# Each step removes this share. Senders wait while it runs, and a step has a fixed cost too.
_STEP: Final = 1 / 32
_LEAST_LIMIT: Final = 256 * KIB
_SMALL_STORE: Final = 1024 * KIB
# A failure keeps a stream of up to this many lines for as long as it stays itself.
_SPARED_LINES: Final = 200
# A row and its index entries, apart from its text: a rollout's or a worker's, and a line's.
_ROW_OVERHEAD: Final = 250
_LINE_OVERHEAD: Final = 64
_NEWEST_LINES: Final = 16 * KIB  # of them outlast old calls
_WAIT_FOR_READERS_MS: Final = 100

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
_OPEN_SPANS: Final = (
    "SELECT id FROM spans WHERE worker IN (SELECT id FROM workers WHERE NOT exited)"
    f" AND end_ns IS NULL AND standing >= {Standing.RUNNING.value}"
)
_HAS_NOTHING: Final = (
    "NOT EXISTS (SELECT 1 FROM sources WHERE worker = workers.id)"
    " AND NOT EXISTS (SELECT 1 FROM spans WHERE worker = workers.id)"
)


class Bookmark(NamedTuple):
    """How far a journal or a file has been read, once this batch is stored."""

    name: str
    place: str


class _Job(NamedTuple):
    decode: Callable[[], Batch]
    bookmark: Bookmark | None
    done: Future[None]


class Writer:
    """Small requests and bulky ones queue apart, and the two queues take turns to commit.

    So however long the floods of lines have to wait, an exit or a span waits for one commit.
    """

    def __init__(self, path: Path, size_limit: int) -> None:
        self._db = open_for_writing(path)
        _fit_pages(self._db, size_limit)
        self._log = Path(f"{path.resolve()}-wal")
        self._size_limit = size_limit
        self._small: deque[_Job] = deque()
        self._bulky: deque[_Job] = deque()
        self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="otel-sandbox-store", daemon=True)
        self._thread.start()
        self.submit(Batch)  # applies a limit that is lower than it was last time

    def submit(
        self, decode: Callable[[], Batch], bookmark: Bookmark | None = None, bulky: bool = False
    ) -> Future[None]:
        """Resolves after the commit. Decoding is done here so that few batches exist at once."""
        job = _Job(decode, bookmark, Future())
        with self._changed:
            (self._bulky if bulky else self._small).append(job)
            self._changed.notify()
        return job.done

    def close(self) -> None:
        """Stores what was submitted first."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        with closing(self._db):
            while self._wait_for_jobs():
                for jobs in (self._small, self._bulky):
                    if group := _decode_next(jobs):
                        self._store(group)

    def _wait_for_jobs(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._small or self._bulky or self._closed)
            return bool(self._small or self._bulky)

    def _store(self, group: list[tuple[_Job, Batch]]) -> None:
        try:
            self._commit(group)
        except Exception as error:
            if len(group) == 1:
                group[0][0].done.set_exception(error)
            else:
                # One sender's batch must not fail the others that happened to wait with it.
                for member in group:
                    self._store([member])
        else:
            for job, _ in group:
                job.done.set_result(None)

    def _commit(self, group: list[tuple[_Job, Batch]]) -> None:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            ingestion = Ingestion(self._db)
            for job, batch in group:
                ingestion.add(batch)
                if job.bookmark:
                    self._db.execute("INSERT OR REPLACE INTO bookmarks VALUES (?, ?)", job.bookmark)
            ingestion.finish()
            _trim(self._db, self._size_limit)
        _shrink_files(self._db, self._log, self._size_limit)


def _decode_next(jobs: deque[_Job]) -> list[tuple[_Job, Batch]]:
    """What one commit takes, of the jobs that are waiting now."""
    group = []
    records = 0
    for _ in range(len(jobs)):
        job = jobs.popleft()
        if not job.done.set_running_or_notify_cancel():
            continue
        try:
            batch = job.decode()
        except Exception as error:
            job.done.set_exception(error)
            break  # it may have taken as long as a full commit
        group.append((job, batch))
        records += len(batch)
        if records >= _RECORDS_PER_COMMIT:
            break
    return group


def checked_limit(limit: int | str) -> int:
    with suppress(_settings.SettingError):
        if (size := int(_settings.parse("journal_limit", limit, ""))) >= _LEAST_LIMIT:
            return size
    raise _settings.SettingError(
        f"the size limit cannot be {limit!r}: use a size such as 64MiB or 1GiB,"
        f" at least {_LEAST_LIMIT // KIB}KiB"
    )


def _fit_pages(db: sqlite3.Connection, limit: int) -> None:
    """Each table and index takes a page, and in the usual size those would fill a small store."""
    is_small = max(limit, _used(db)) <= _SMALL_STORE
    if is_small and _pragma(db, "page_size") > KIB:
        with suppress(sqlite3.OperationalError):  # Another view has it open.
            db.executescript(f"PRAGMA journal_mode = DELETE; PRAGMA page_size = {KIB}; VACUUM")
        db.execute("PRAGMA journal_mode = WAL")


def _trim(db: sqlite3.Connection, limit: int) -> None:
    """Call inside a transaction."""
    while _used(db) > limit:
        if not any(step(db) for step in _steps(db, limit)):
            break
        db.execute("UPDATE progress SET revision = revision + 1")


def _steps(db: sqlite3.Connection, limit: int) -> list[Callable[[sqlite3.Connection], bool]]:
    """The ways to make room, the least harmful first."""
    tables, outline, failed, verdicts, silent, lines = db.execute(
        "SELECT (SELECT count(*) FROM sqlite_master WHERE rootpage),"
        " (SELECT total(size) FROM spans) + (SELECT total(size) FROM sources),"
        f" (SELECT total(size) FROM spans WHERE id IN ({_FAILED_SPANS}))"
        f" + (SELECT total(size) FROM sources WHERE {_FAILED_SOURCE}),"
        f" (SELECT total({_ROW_OVERHEAD} + 3 * length(name) + length(why)) FROM rollouts),"
        f" (SELECT total({_ROW_OVERHEAD} + length(resource)) FROM workers WHERE {_HAS_NOTHING}),"
        f" (SELECT total({_LINE_OVERHEAD} + length(body)) FROM (SELECT body FROM records"
        f" WHERE id > (SELECT trimmed_to FROM progress) LIMIT {_NEWEST_LINES // _LINE_OVERHEAD}))"
    ).fetchone()
    room = limit - tables * _pragma(db, "page_size")  # An empty table takes a page.
    steps = [_drop_lines, _drop_healthy, _drop_failed]
    if failed > room / 2:
        steps = [_drop_healthy, _drop_failed, _drop_lines]
    elif outline > room / 2:
        steps = [_drop_healthy, _drop_lines, _drop_failed]
    # What is old must leave some room for what is new, or nothing could be followed live.
    for step, is_little in (
        (_drop_lines, lines < min(room / 16, _NEWEST_LINES)),
        (_drop_healthy, outline - failed < room / 8),
    ):
        if is_little:
            steps.append(steps.pop(steps.index(step)))
    steps.insert(0 if silent > room / 16 else len(steps), _drop_silent_workers)
    steps.insert(0 if verdicts > room / 4 else len(steps), _drop_verdicts)
    return [*steps, _drop_open]


def _shrink_files(db: sqlite3.Connection, log: Path, limit: int) -> None:
    """Gives back the room that a higher limit, a large request or the write-ahead log took."""
    is_over = _pragma(db, "page_count") * _pragma(db, "page_size") > limit * (1 + 2 * _STEP)
    if is_over:
        db.executescript("PRAGMA incremental_vacuum")
    if is_over or (log.exists() and log.stat().st_size > limit * 2 * _STEP):
        patience = _pragma(db, "busy_timeout")
        db.execute(f"PRAGMA busy_timeout = {_WAIT_FOR_READERS_MS}")
        try:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            db.execute(f"PRAGMA busy_timeout = {patience}")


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


def _drop_open(db: sqlite3.Connection) -> bool:
    return _drop_outline(db, "1", "1", spared="")


def _drop_outline(
    db: sqlite3.Connection, which_spans: str, which_sources: str, spared: str = _OPEN_SPANS
) -> bool:
    """Removes the oldest calls, each one whole, and what the oldest workers wrote outside any."""
    # By the time, since one call's lines, counts and span arrive apart and in any order.
    roots = (
        "SELECT coalesce(end_ns, start_ns) AS time_ns, 0 AS is_source, id FROM spans"
        f" WHERE (owner IS NULL OR owner IN ({spared})) AND id NOT IN ({spared}) AND {which_spans}"
        " UNION ALL SELECT (SELECT last_ns FROM workers WHERE id = worker), 1, id FROM sources"
        f" WHERE span IS NULL AND {which_sources}"
    )
    oldest = _oldest(db, roots)
    if not oldest:
        return False
    spans = _ids(
        db,
        f"WITH RECURSIVE old(id) AS (SELECT id FROM spans WHERE id IN {EACH}"
        " UNION SELECT spans.id FROM spans JOIN old ON owner = old.id)"
        f" SELECT id FROM old WHERE id NOT IN ({spared})",
        each(row["id"] for row in oldest if not row["is_source"]),
    )
    query = f"SELECT id FROM sources WHERE id IN {EACH} OR span IN {EACH}"
    sources = each(row["id"] for row in oldest if row["is_source"])
    _remove(db, spans, _ids(db, query, sources, spans))
    return True


def _drop_verdicts(db: sqlite3.Connection) -> bool:
    """Of rollouts whose calls have gone already."""
    has_calls = "SELECT 1 FROM spans WHERE rollout_key = rollouts.id"
    oldest = _oldest(
        db, f"SELECT start_ns, is_named, id FROM rollouts WHERE NOT EXISTS ({has_calls})"
    )
    db.execute(f"DELETE FROM rollouts WHERE id IN {EACH}", (each(row["id"] for row in oldest),))
    named = sum(row["is_named"] for row in oldest)
    db.execute("UPDATE progress SET removed_rollouts = removed_rollouts + ?", (named,))
    return bool(oldest)


def _drop_silent_workers(db: sqlite3.Connection) -> bool:
    """Those that have not ended may send more, and would then be counted twice."""
    oldest = _oldest(db, f"SELECT last_ns, exited, id FROM workers WHERE {_HAS_NOTHING}")
    _remove_workers(db, each(row["id"] for row in oldest))
    return bool(oldest)


def _oldest(db: sqlite3.Connection, query: str) -> list[sqlite3.Row]:
    """One step's share of its rows, which have three columns to sort by."""
    (count,) = db.execute(f"SELECT count(*) FROM ({query})").fetchone()
    return db.execute(f"{query} ORDER BY 1, 2, 3 LIMIT ?", (int(count * _STEP) + 1,)).fetchall()


def _ids(db: sqlite3.Connection, query: str, *parameters: object) -> str:
    return each(key for (key,) in db.execute(query, parameters))


def _remove(db: sqlite3.Connection, spans: str, sources: str) -> None:
    calls = db.execute(
        "SELECT count(tool), max(coalesce(end_ns, start_ns)), worker FROM spans"
        f" WHERE id IN {EACH} GROUP BY worker UNION ALL SELECT 0, 1, worker FROM sources"
        f" WHERE id IN {EACH} AND span IS NULL",
        (spans, sources),
    ).fetchall()
    db.executemany(
        "UPDATE workers SET removed_calls = removed_calls + ?, removed_ns = max(removed_ns, ?)"
        " WHERE id = ?",
        map(tuple, calls),
    )
    db.execute(
        "UPDATE rollouts SET stated_calls = max(stated_calls, calls),"
        " stated_failed = max(stated_failed, failed)"
        f" WHERE id IN (SELECT rollout_key FROM spans WHERE id IN {EACH})",
        (spans,),
    )
    (lines,) = db.execute(
        f"SELECT total(received - joined - removed) FROM sources WHERE id IN {EACH} AND event = ''",
        (sources,),
    ).fetchone()
    db.execute(f"DELETE FROM records WHERE source IN {EACH}", (sources,))
    db.execute(f"DELETE FROM sources WHERE id IN {EACH}", (sources,))
    db.execute(f"DELETE FROM spans WHERE id IN {EACH}", (spans,))
    db.execute("DELETE FROM runs WHERE id NOT IN (SELECT run FROM sources)")
    _remove_failures(
        db,
        f"span IN {EACH} OR kind = 'process'"
        " AND NOT EXISTS (SELECT 1 FROM records WHERE id = subject)",
        spans,
    )
    db.execute(
        "UPDATE progress SET removed_lines = removed_lines + ?, removed_calls = removed_calls + ?",
        (lines, sum(row[0] for row in calls)),
    )
    _remove_workers(db, _ids(db, f"SELECT id FROM workers WHERE exited AND {_HAS_NOTHING}"))


def _remove_workers(db: sqlite3.Connection, workers: str) -> None:
    _remove_failures(db, f"worker IN {EACH}", workers)
    count = db.execute(f"DELETE FROM workers WHERE id IN {EACH}", (workers,)).rowcount
    db.execute("UPDATE progress SET removed_workers = removed_workers + ?", (count,))


def _remove_failures(db: sqlite3.Connection, where: str, ids: str) -> None:
    counted = f"SELECT total(counted) FROM failures WHERE {where}"
    db.execute(f"UPDATE progress SET removed_failures = removed_failures + ({counted})", (ids,))
    db.execute(f"DELETE FROM failures WHERE {where}", (ids,))
