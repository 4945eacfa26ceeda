"""`logger_provider=`: a thread that takes the journal's log records to that provider."""

from __future__ import annotations

import functools
import itertools
import os
import shlex
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from otel_sandbox import _clock
from otel_sandbox._journal.cursors import Cursors, acknowledged
from otel_sandbox._journal.errors import JournalError
from otel_sandbox._journal.folder import Lane, is_run
from otel_sandbox._journal.items import LogItem, line_items, log_item
from otel_sandbox._journal.reader import Damage, Entry, LaneReader, merge
from otel_sandbox._protocol import AskJournal
from otel_sandbox._schema import Lines, Span
from otel_sandbox._settings import Settings
from otel_sandbox._worker import faults, installed
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.sdk.exporting import mark_thread_as_exporting
from otel_sandbox._worker.sdk.log_provider import LogProvider
from otel_sandbox._worker.transport.link import Link

_LOG_LANES: Final[tuple[Lane, ...]] = ("lines", "events")
_POLL: Final = 0.2
_RELAY_TIMEOUT: Final = 10.0
_LONGEST_BACKOFF: Final = 30.0


class LogPump:
    """Works in rounds. A cursor moves only past what the provider has flushed."""

    def __init__(self, provider: Any, link: Link, settings: Settings, *, asked_for: bool) -> None:
        """`asked_for` says that the user named the provider, and should hear if it goes unused."""
        self._provider = provider
        self._link = link
        self._settings = settings
        self._pid = os.getpid()
        self._asked_for = asked_for
        self._patches = Patches()
        self._pipeline = LogProvider(provider, self._patches)
        self._positions: dict[Path, dict[Lane, int]] = {}
        self._changed = threading.Condition()
        self._wanted = self._met = 0  # how many flushes were asked for, and how many are done
        self._hurried = self._stopped = self._refused = False
        self._progress_at = 0.0
        self._thread = threading.Thread(target=self._run, name="otel-sandbox-logs", daemon=True)

    def start(self) -> None:
        self._thread.start()
        if shutdown := getattr(self._provider, "shutdown", None):

            def finish_and_shut_down(*args: Any, **kwargs: Any) -> Any:
                self.finish()
                return shutdown(*args, **kwargs)

            self._patches.set(self._provider, "shutdown", finish_and_shut_down)

    def flush(self, timeout: float, quiet_timeout: float | None = None) -> bool:
        """Gives up after `timeout`, or once nothing has been flushed for `quiet_timeout`."""
        if os.getpid() != self._pid:
            return True  # A forked child's records are its parent's to deliver.
        began = _clock.monotonic()
        with self._changed:
            self._wanted = wanted = self._wanted + 1
            self._hurried = True
            self._changed.notify_all()
            while self._met < wanted and not self._stopped:
                limit = began + timeout
                if quiet_timeout is not None:
                    limit = min(limit, max(began, self._progress_at) + quiet_timeout)
                if (left := limit - _clock.monotonic()) <= 0:
                    break
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            return (self._met >= wanted and self._pipeline.sees_failures) or self._refused

    def finish(self) -> None:
        """Waits within the exit deadlines, and stops."""
        if os.getpid() != self._pid or self._stopped:
            self._patches.undo()
            return
        if session := installed.live_session():
            session.taps.flush()
        if not self.flush(self._settings.drain_timeout, self._settings.exit_timeout):
            run = next((shlex.quote(str(run.absolute())) for run in self._positions), "")
            problem = "the logger provider has not flushed every record"
            if not self._pipeline.sees_failures:
                problem = (
                    "this version of the SDK hides whether the logger provider's exports failed"
                )
            faults.warn(
                f"{problem}; to send the rest over OTLP, "
                f"without its processors, run: otel-sandbox replay {run}".rstrip()
            )
        self._stop()
        self._patches.undo()

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _run(self) -> None:
        try:
            mark_thread_as_exporting()
            while not self._stopped and not self._link.closed:
                wanted = self._wanted
                if self._round(settle=wanted > self._met):
                    with self._changed:
                        self._met = wanted
                        self._changed.notify_all()
                self._pause(_POLL)
        except Exception as error:
            faults.report_fault(error)
        finally:
            self._stop()

    def _pause(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._hurried or self._stopped, seconds)
            self._hurried = False

    def _round(self, *, settle: bool) -> bool:
        folders = self._link.ask(functools.partial(AskJournal, settle=settle), _RELAY_TIMEOUT)
        if folders is False:
            if self._asked_for:
                faults.warn("logger_provider is not used: another process delivers this run's logs")
            self._refused = True
            self._stop()
        if not folders:
            return False
        try:
            return all(self._send(run) for run in map(Path, folders) if is_run(run))
        except (JournalError, OSError):
            return False  # A folder has just been removed, and the relay moves to another.

    def _send(self, run: Path) -> bool:
        positions = self._positions.setdefault(run, acknowledged(run))
        readers = [LaneReader(run, lane, positions[lane]) for lane in _LOG_LANES]
        batch: list[LogItem] = []
        size = 0
        reached: dict[Lane, int] = {}
        for entry in merge(readers):
            for item in _items(entry, readers[0].run_id):
                if self._pipeline.is_full(len(batch), size):
                    if not self._deliver(batch, run, reached):
                        return False
                    batch, size = [], 0
                batch.append(item)
                size += len(item.body)
            reached[entry.lane] = entry.position
        return not batch or self._deliver(batch, run, reached)

    def _deliver(self, batch: list[LogItem], run: Path, reached: dict[Lane, int]) -> bool:
        """False only if the pump stops first."""
        backoff = 1.0
        while not self._stopped:
            if self._pipeline.send(batch):
                self._progress_at = _clock.monotonic()
                self._positions[run].update(reached)
                if not self._pipeline.sees_failures:
                    return True  # Not sent twice, but left unacknowledged for `replay`.
                with Cursors(run, "harness") as cursors:
                    for lane, position in reached.items():
                        cursors.move(lane, position)
                return True
            self._pause(backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
        return False


def _items(entry: Entry, run_id: str) -> Iterator[LogItem]:
    item = entry.item
    if isinstance(item, Lines):
        yield from line_items(item, run_id, 0, itertools.repeat(""))
    elif not isinstance(item, Span):
        yield log_item(item.gap if isinstance(item, Damage) else item, run_id, "")
