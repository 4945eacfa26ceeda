"""The application's logger provider, as something that either takes a batch or does not."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Final

from opentelemetry import trace
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags

from otel_sandbox._diagnosis.length_limits import without_long_repeats
from otel_sandbox._journal.items import LogItem
from otel_sandbox._worker import faults
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.sdk import private

_SeverityNumber: Final = private.logs_api().SeverityNumber

# Half of the SDK's default batch, so that a batch of ours is one request.
MAX_RECORDS: Final = 256
# The SDK never splits a request, and some receivers take no more than 1 MiB.
MAX_CHARACTERS: Final = 256 * 1024


class LogProvider:
    """The SDK drops records when a queue fills or an export fails, and `force_flush` says True
    all the same. It has no public way to ask, so this looks at its processors where it knows them.
    """

    def __init__(self, provider: Any, patches: Patches) -> None:
        self._provider = provider
        self._patches = patches
        self._logger = functools.lru_cache(maxsize=256)(provider.get_logger)
        self._processors: Sequence[Any] | None = ()
        self._exporters: list[Any] = []
        self._max_records = MAX_RECORDS
        self._failures = 0
        self.sees_failures = True  # False if an exporter is not where we know to look

    def is_full(self, records: int, characters: int) -> bool:
        self._look_at_processors()
        return records >= self._max_records or characters >= MAX_CHARACTERS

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
