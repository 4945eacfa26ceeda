"""The one thread that changes the store."""

from __future__ import annotations

import itertools
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Final, NamedTuple

from otel_sandbox._settings import MIB
from otel_sandbox.host._batch import Batch
from otel_sandbox.host._database import open_for_writing
from otel_sandbox.host._ingest import Ingestion
from otel_sandbox.host._trim import shrink_file, trim

# Requests that wait together share a commit, and so the cost of its flush to disk.
_RECORDS_PER_COMMIT: Final = 10_000
# A request of 1 MiB or more lets smaller ones pass for this long, so that exits and spans do not
# wait behind floods of lines.
_LONGEST_YIELD_SECONDS: Final = 3.0


class Bookmark(NamedTuple):
    """How far a journal or a file has been read, once this batch is stored."""

    name: str
    place: str


class _Job(NamedTuple):
    decode: Callable[[], Batch]
    bookmark: Bookmark | None
    done: Future[None]


class Writer:
    def __init__(self, path: Path, size_limit: int) -> None:
        self._db = open_for_writing(path)
        self._size_limit = size_limit
        self._jobs: queue.PriorityQueue[tuple[float, int, _Job | None]] = queue.PriorityQueue()
        self._tickets = itertools.count()
        self._thread = threading.Thread(target=self._work, name="otel-sandbox-store", daemon=True)
        self._thread.start()
        self.submit(Batch)  # applies a limit that is lower than it was last time

    def submit(
        self, decode: Callable[[], Batch], bookmark: Bookmark | None = None, size: int = 0
    ) -> Future[None]:
        """Resolves after the commit. Decoding is done here so that few batches exist at once."""
        job = _Job(decode, bookmark, Future())
        due = time.monotonic() + _LONGEST_YIELD_SECONDS * min(size / MIB, 1)
        self._jobs.put((due, next(self._tickets), job))
        return job.done

    def close(self) -> None:
        """Stores what was submitted first."""
        self._jobs.put((math.inf, next(self._tickets), None))
        self._thread.join()

    def _work(self) -> None:
        with closing(self._db):
            stopping = False
            while not stopping:
                group: list[tuple[_Job, Batch]] = []
                records = 0
                while not group or (records < _RECORDS_PER_COMMIT and not self._jobs.empty()):
                    if (job := self._jobs.get()[2]) is None:
                        stopping = True
                        break
                    if not job.done.set_running_or_notify_cancel():
                        continue
                    try:
                        group.append((job, job.decode()))
                    except Exception as error:
                        job.done.set_exception(error)
                    else:
                        records += len(group[-1][1])
                self._store(group)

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
        shrink_file(self._db, self._size_limit)
