"""Follows the store as it grows."""

from __future__ import annotations

import asyncio
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from otel_sandbox.host._model import Record
from otel_sandbox.host._store.database import open_for_reading
from otel_sandbox.host._store.order import Reorderer
from otel_sandbox.host._store.records import newest_number, read_page

_PAGE: Final = 2000
# A look at an idle store is one short query. Polling serves threads and any event loop alike.
_POLL_SECONDS: Final = 0.05


class Follower:
    """Records, each once. Use it with `for` or with `async for`."""

    def __init__(self, database: Path, history: bool, timeout: float | None) -> None:
        # A connection of its own lets it finish after a temporary store has been removed.
        self._db = open_for_reading(database)
        self._release = weakref.finalize(self, self._db.close)
        self._timeout = math.inf if timeout is None else timeout
        self._lock = threading.Lock()
        self._reorderer = Reorderer()
        self._ready: deque[Record] = deque()
        self._after = 0
        self._last = math.inf  # once it is closed, the number of the last record that it owes
        self._ended = False
        if not history:
            self._skip_history()

    def close(self) -> None:
        """Ends the iteration once the records stored so far have been given."""
        with self._lock:
            if self._last == math.inf:
                self._last = newest_number(self._db)

    def __iter__(self) -> Iterator[Record]:
        return self

    def __next__(self) -> Record:
        deadline = time.monotonic() + self._timeout
        while not self._ready:
            if self._is_over(deadline, self._look()):
                raise StopIteration
            if not self._ready:
                time.sleep(_POLL_SECONDS)
        return self._ready.popleft()

    def __aiter__(self) -> Follower:
        return self

    async def __anext__(self) -> Record:
        deadline = time.monotonic() + self._timeout
        while not self._ready:
            if self._is_over(deadline, await asyncio.to_thread(self._look)):
                raise StopAsyncIteration
            if not self._ready:
                await asyncio.sleep(_POLL_SECONDS)
        return self._ready.popleft()

    def _is_over(self, deadline: float, waiting_for_order: bool) -> bool:
        idle = not waiting_for_order and time.monotonic() >= deadline
        return not self._ready and (self._ended or idle)

    def _skip_history(self) -> None:
        with self._db as db:
            db.execute("BEGIN")
            self._after = newest_number(db)
            for run, counter in db.execute(
                "SELECT name, (SELECT max(position) FROM records WHERE run = runs.id AND run != 0)"
                " FROM runs"
            ):
                self._reorderer.resume(run, counter or 0)

    def _look(self) -> bool:
        """Reads until something is ready or nothing is left. True if records are held back."""
        with self._lock:
            while not self._ready and not self._ended:
                with self._db as db:
                    db.execute("BEGIN")
                    bounds = (self._after, self._last)
                    page = read_page(db, "id > ? AND id <= ?", bounds, "id", False, _PAGE)
                now = time.monotonic()
                for record in page.records:
                    self._ready += self._reorderer.add(record, now)
                    self._after = record.number
                if not page.more:
                    self._ended = self._last != math.inf
                    self._ready += self._reorderer.overdue(math.inf if self._ended else now)
                    if self._ended:
                        self._release()
                    break
            return self._reorderer.holding
