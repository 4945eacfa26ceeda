"""Follows the store as it grows, in the order of writing, and hands records to `logging`."""

from __future__ import annotations

import asyncio
import heapq
import logging
import math
import threading
import time
import traceback
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

from opentelemetry import context, trace

from otel_sandbox._schema import DEBUG, ERROR, FATAL, INFO, WARN, Attr, Event
from otel_sandbox.host._model import Record, visible
from otel_sandbox.host._store.batch import split_uid
from otel_sandbox.host._store.database import open_for_reading
from otel_sandbox.host._store.output import HIDDEN_EVENTS, newest_number, read_page

_PAGE: Final = 2000
# A look at an idle store is one short query. Polling serves threads and any event loop alike.
_POLL_SECONDS: Final = 0.05

# How long a run may stand still at a hole: longer than a sender's first retry. A record that
# is later still is given when it comes.
HOLE_SECONDS: Final = 2.0
# Beyond this, memory matters more than order.
_MAX_HELD: Final = 50_000
_FIRST_COUNTER: Final = 1

_SEVERITIES: Final = (DEBUG, INFO, WARN, ERROR, FATAL)
_LEVELS: Final = (5, logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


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


class Reorderer:
    """Puts a run's records back in the order of their counters.

    A sandbox sends lines and other records in separate requests, so either can overtake the other.
    """

    def __init__(self) -> None:
        self._next: dict[str, int] = {}
        self._held: dict[str, list[tuple[int, int, Record]]] = {}
        self._moved: dict[str, float] = {}
        self._count = 0

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def resume(self, run: str, counter: int) -> None:
        """Nothing up to this counter is to be waited for."""
        self._next[run] = counter + 1

    def add(self, record: Record, now: float) -> Iterator[Record]:
        if (counted := split_uid(record.uid or "")) is None:
            yield record
            return
        run, counter = counted
        heapq.heappush(self._held.setdefault(run, []), (counter, record.number, record))
        self._moved.setdefault(run, now)
        self._count += 1
        yield from self._release(run, now, skip_hole=self._count > _MAX_HELD)

    def overdue(self, now: float) -> Iterator[Record]:
        """All that the runs hold which have stood still for too long."""
        for run in [run for run, moved in self._moved.items() if now >= moved + HOLE_SECONDS]:
            while run in self._held:
                yield from self._release(run, now, skip_hole=True)

    def _release(self, run: str, now: float, skip_hole: bool) -> Iterator[Record]:
        held = self._held[run]
        expected = max(self._next.get(run, _FIRST_COUNTER), held[0][0] if skip_hole else 0)
        while held and held[0][0] <= expected:
            counter, _, record = heapq.heappop(held)
            self._next[run] = expected = max(expected, counter + 1)
            self._moved[run] = now
            self._count -= 1
            yield record
        if not held:
            del self._held[run], self._moved[run]


def forward_all(records: Iterable[Record], prefix: str) -> None:
    """Hands them to the `logging` module of the program that runs the receiver."""
    for record in records:
        try:
            _forward(record, prefix)
        except Exception:
            # One filter or handler that raises must not end the forwarding.
            if logging.raiseExceptions:
                traceback.print_exc()


def _forward(record: Record, prefix: str) -> None:
    if record.stream or record.event or not record.scope:
        name = ".".join(filter(None, (prefix, record.stream or ("events" if record.event else ""))))
    else:
        name = visible(record.scope)
    level = _LEVELS[bisect_right(_SEVERITIES, record.severity or INFO)]
    if record.event in HIDDEN_EVENTS or (record.event == Event.EXIT and level == logging.INFO):
        level = logging.DEBUG
    logger = _nearest_logger(name)
    if not logger.isEnabledFor(level):
        return
    made = _log_record(record, name, level)
    if not (record.trace_id and record.span_id):
        logger.handle(made)
        return
    # A handler that feeds OpenTelemetry takes the ids from the current span.
    ids = trace.SpanContext(
        int(record.trace_id, 16),
        int(record.span_id, 16),
        True,
        trace.TraceFlags(record.trace_flags),
    )
    token = context.attach(trace.set_span_in_context(trace.NonRecordingSpan(ids)))
    try:
        logger.handle(made)
    finally:
        context.detach(token)


def _nearest_logger(name: str) -> logging.Logger:
    """`getLogger` would keep a logger for ever for each name that a sandbox makes up."""
    while name:
        if isinstance(found := logging.root.manager.loggerDict.get(name), logging.Logger):
            return found
        name = name.rpartition(".")[0]
    return logging.root


def _log_record(record: Record, name: str, level: int) -> logging.LogRecord:
    attributes = record.attributes
    line = attributes.get(Attr.CODE_LINE)
    made = logging.getLogRecordFactory()(
        name,
        level,
        visible(str(attributes.get(Attr.CODE_FILE, ""))),
        line if isinstance(line, int) else 0,
        visible(record.body),
        (),
        None,
        visible(str(attributes.get(Attr.CODE_FUNCTION, ""))),
    )
    created = record.time_ns / 10**9
    made.relativeCreated += (created - made.created) * 1000
    made.created, made.msecs = created, float(record.time_ns // 1_000_000 % 1000)
    if isinstance(pid := attributes.get(Attr.PID), int):
        made.process = pid
    stack = attributes.get(Attr.EXCEPTION_STACKTRACE)
    if isinstance(stack, str) and not record.stream:
        made.exc_text = visible(stack.rstrip())
    made.__dict__.update(
        worker=visible(record.worker),
        trace_id=record.trace_id,
        span_id=record.span_id,
        # The names that OpenTelemetry's logging instrumentation gives them.
        otelTraceID=record.trace_id or "0",
        otelSpanID=record.span_id or "0",
        sandbox=record,
    )
    return made
