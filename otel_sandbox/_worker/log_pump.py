"""`logger_provider=`: a thread that takes the journal's log records to that provider."""

from __future__ import annotations

import functools
import itertools
import os
import shlex
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

from opentelemetry import trace
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags

from otel_sandbox import _clock
from otel_sandbox._diagnosis.length_limits import without_long_repeats
from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import Cursors, Lane, acknowledged, is_run
from otel_sandbox._journal.items import LogItem, line_items, log_item
from otel_sandbox._journal.reader import Damage, Entry, LaneReader, merge
from otel_sandbox._protocol import AskJournal
from otel_sandbox._schema import Lines, Span
from otel_sandbox._settings import Settings
from otel_sandbox._worker import faults, installed
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.sdk import private
from otel_sandbox._worker.sdk.private import mark_thread_as_exporting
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
        self._pipeline = _LogProvider(provider, self._patches)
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
        folders = self._link.ask(AskJournal(settle), _RELAY_TIMEOUT)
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


_SeverityNumber: Final = private.logs_api().SeverityNumber

# Half of the SDK's default batch, so that a batch of ours is one request.
_MAX_RECORDS: Final = 256
# The SDK never splits a request, and some receivers take no more than 1 MiB.
_MAX_CHARACTERS: Final = 256 * 1024


class _LogProvider:
    """The SDK drops records when a queue fills or an export fails, and `force_flush` says True
    all the same. It has no public way to ask, so this looks at its processors where it knows them.
    """

    def __init__(self, provider: Any, patches: Patches) -> None:
        self._provider = provider
        self._patches = patches
        self._logger = functools.lru_cache(maxsize=256)(provider.get_logger)
        self._processors: Sequence[Any] | None = ()
        self._exporters: list[Any] = []
        self._max_records = _MAX_RECORDS
        self._failures = 0
        self.sees_failures = True  # False if an exporter is not where we know to look

    def is_full(self, records: int, characters: int) -> bool:
        self._look_at_processors()
        return records >= self._max_records or characters >= _MAX_CHARACTERS

    def send(self, batch: Sequence[LogItem]) -> bool:
        """False if the batch must be sent again."""
        failures = self._failures
        for item in batch:
            try:
                self._emit(item)
            except Exception as error:  # The same record would make it raise again.
                faults.warn(
                    f"a processor of the logger provider raised {type(error).__name__}; "
                    "such records are not sent again, and `otel-sandbox export` has them"
                )
        try:
            flushed = self._provider.force_flush()
        except Exception:
            return False
        return flushed is not False and self._failures == failures

    def _emit(self, item: LogItem) -> None:
        span = NonRecordingSpan(
            SpanContext(
                int(item.trace_id or "0", 16),
                int(item.span_id or "0", 16),
                is_remote=False,
                trace_flags=TraceFlags(item.trace_flags),
            )
        )
        private.emit(
            self._logger(item.scope),
            timestamp=item.time_ns,
            context=trace.set_span_in_context(span),
            severity_number=_SeverityNumber(min(max(item.severity, 0), 24)),
            severity_text=item.severity_text,
            body=item.body,
            attributes=without_long_repeats(item.body, item.attributes),
            event_name=item.event_name or None,
        )

    def _look_at_processors(self) -> None:
        processors = private.log_processors(self._provider)
        if processors is self._processors:
            return
        self._processors = processors
        self.sees_failures &= processors is not None
        for exporter, queue in private.log_exporters(processors or (), set()):
            if queue:  # The other half is for the application's own records.
                self._max_records = min(self._max_records, max(queue // 2, 1))
            if not (hasattr(exporter, "__dict__") and hasattr(exporter, "export")):
                self.sees_failures = False
            elif all(exporter is not known for known in self._exporters):
                self._exporters.append(exporter)
                self._count_failures(exporter)

    def _count_failures(self, exporter: Any) -> None:
        export = exporter.export

        def export_and_count(*args: Any, **kwargs: Any) -> Any:
            failed = True
            try:
                result = export(*args, **kwargs)
                failed = getattr(result, "name", "") == "FAILURE"
                return result
            finally:
                self._failures += failed

        self._patches.set(exporter, "export", export_and_count)
