"""The way into the journal: redaction, timestamps, and waking the sender."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from otel_sandbox._journal.writer import JournalWriter
from otel_sandbox._otlp.sender import Sender
from otel_sandbox._schema import (
    SCOPE,
    STREAMS,
    Attributes,
    Log,
    Record,
    Span,
    SpanIds,
    Stream,
)
from otel_sandbox._settings import Settings
from otel_sandbox._text.redact import redactor_for


class Recorder:
    def __init__(self, settings: Settings, run_id: str, say: Callable[[str], None]) -> None:
        self.settings = settings
        self.redactor = redactor_for(settings, os.environ)
        self.journal = JournalWriter(settings, run_id, say)
        self.sender = Sender(lambda: self.journal.directories, os.environ, say)
        self._next_time = dict.fromkeys(STREAMS, 0)
        self._uncommitted = False

    def stamp(self, stream: Stream, time_ns: int, count: int) -> int:
        """The first of `count` timestamps. They rise strictly, so that backends can sort lines."""
        first = max(time_ns, self._next_time[stream])
        self._next_time[stream] = first + count
        return first

    def append(self, record: Record) -> None:
        """For a record that holds no text of the workload's, or is redacted already."""
        self.journal.append(record)
        self._uncommitted = True

    def event(
        self,
        resource: Attributes,
        ids: SpanIds,
        name: str,
        severity: int,
        body: str,
        attributes: Attributes,
        time_ns: int = 0,
    ) -> None:
        when = time_ns or time.time_ns()
        self.log(Log(resource, ids, SCOPE, when, severity, body, attributes, name))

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
                events=tuple(e._replace(attributes=attributes(e.attributes)) for e in span.events),
                links=tuple(k._replace(attributes=attributes(k.attributes)) for k in span.links),
            )
        )

    def commit(self, *, losses: bool = False) -> None:
        if self._uncommitted or losses:
            self._uncommitted = False
            self.journal.commit(losses=losses)
            self.sender.wake()
