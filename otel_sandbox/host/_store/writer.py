"""The one thread that changes the store."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Final, NamedTuple

from otel_sandbox.host._store.batch import Batch
from otel_sandbox.host._store.ingest import Ingestion
from otel_sandbox.host._store.trim import fit_pages, shrink_files, trim
from otel_sandbox.host._store.upgrade import open_for_writing

# Requests that wait together share a commit, and so the cost of its flush to disk.
_RECORDS_PER_COMMIT: Final = 10_000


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
        fit_pages(self._db, size_limit)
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
            trim(self._db, self._size_limit)
        shrink_files(self._db, self._log, self._size_limit)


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
