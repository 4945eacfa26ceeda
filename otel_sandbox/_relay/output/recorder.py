"""The way into the journal: redaction, timestamps, and waking the sender."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Final

from otel_sandbox._journal.folder import LANES, note_exporter
from otel_sandbox._journal.writer import JournalWriter
from otel_sandbox._otlp import endpoint
from otel_sandbox._otlp.sender import Sender
from otel_sandbox._relay.loop import Loop
from otel_sandbox._schema import STREAMS, Attr, Log, Record, Span, Stream
from otel_sandbox._settings import MIB, Settings
from otel_sandbox._text.redact import redactor_for

if TYPE_CHECKING:
    from otel_sandbox._text.stream import TextStream

_UPKEEP_DELAY: Final = 1.0
# One turn of the relay may serve thousands of calls, and a record is held three times over until
# it is written. So that much does not wait for the end of the turn.
_MAX_BUFFERED: Final = 2 * MIB


class Recorder:
    def __init__(
        self,
        settings: Settings,
        run_id: str,
        loop: Loop,
        warn: Callable[[str], None],
        *,
        passthrough_only: bool,
    ) -> None:
        self._loop = loop
        self._will_retry = False
        self.passthrough_only = passthrough_only
        self.settings = settings
        self.redactor = redactor_for(
            settings._replace(redact=False) if passthrough_only else settings, os.environ
        )
        # None when passthrough-only, which must work even if the text stages cannot be imported.
        self.new_text_stream: Callable[[], TextStream] | None = None
        if not passthrough_only:
            from otel_sandbox._text import stream

            self.new_text_stream = lambda: stream.TextStream(settings, self.redactor)
        self.journal = JournalWriter(settings, run_id, warn)
        # Spans that an earlier relay of this run saw start and not end.
        self.inherited_spans = {s.ids.span_id: s for s in self.journal.open_spans()}
        self._warn = warn
        self.sender = self.new_sender(os.environ)
        self.worker_ids: set[object] = set()  # that have records, and no end yet
        self.has_missed_records = False  # some never reached the relay
        self._next_time = dict.fromkeys(STREAMS, 0)
        self._uncommitted = False

    def new_sender(self, environ: Mapping[str, str]) -> Sender:
        journal = self.journal
        for signal in endpoint.SIGNALS:
            is_off = bool(endpoint.load(signal, environ).off)
            note_exporter(journal.directory, signal, is_off=is_off)
        return Sender(lambda: journal.directories, environ, self._warn, memory=journal.memory)

    def deliver(self, timeout: float) -> bool:
        """Whether all that is committed has been acknowledged, and nothing was ever dropped.

        It blocks, and any thread may call it.
        """
        memory, sender = self.journal.memory, self.sender
        ends = {lane: memory.end(lane) for lane in LANES}
        if not sender.flush(timeout) or self.passthrough_only:
            return False
        # The sender passes over a signal that is not exported, though memory is no journal.
        is_held = any(memory.position(lane) < end for lane, end in ends.items())
        is_lost = self.has_missed_records or self.journal.has_dropped or sender.totals().given_up
        return not (is_held or is_lost)

    def stamp(self, stream: Stream, time_ns: int, count: int) -> int:
        """The first of `count` timestamps. They rise strictly, so that backends can sort lines."""
        first = max(time_ns, self._next_time[stream])
        self._next_time[stream] = first + count
        return first

    def next_stamp(self, stream: Stream) -> int:
        """All text so far has an earlier timestamp, and no later text has."""
        return self._next_time[stream]

    def append(self, record: Record) -> None:
        """For a record that holds no text of the workload's, or is redacted already."""
        if not self.passthrough_only:
            self.journal.append(record)
            self.worker_ids.add(record.resource.get(Attr.INSTANCE_ID))
            self._uncommitted = True
            if self.journal.buffered > _MAX_BUFFERED:
                self.commit()

    def log(self, log: Log) -> None:
        redactor = self.redactor
        self.append(
            log._replace(
                body=redactor.text(log.body), attributes=redactor.attributes(log.attributes)
            )
        )

    def span(self, span: Span) -> None:
        text, attributes = self.redactor.text, self.redactor.attributes
        self.append(
            span._replace(
                name=text(span.name),
                attributes=attributes(span.attributes),
                status_message=span.status_message and text(span.status_message),
                events=tuple(
                    e._replace(name=text(e.name), attributes=attributes(e.attributes))
                    for e in span.events
                ),
                links=tuple(k._replace(attributes=attributes(k.attributes)) for k in span.links),
            )
        )

    def commit(self, *, losses: bool = False) -> None:
        if self._uncommitted or losses:
            self._uncommitted = False
            self.journal.commit(losses=losses)
            self.sender.wake()
            if self.journal.has_unwritten and not self._will_retry:
                self._will_retry = True
                self._loop.later(_UPKEEP_DELAY, self._commit_again)

    def _commit_again(self) -> None:
        """Writes loss counts, and retries a failed disk, even when no new output comes."""
        self._will_retry = False
        self.commit(losses=True)
