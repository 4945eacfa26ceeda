"""Records of a worker's `logging` module, and the lines that its handlers printed for them."""

from __future__ import annotations

import time
import weakref
from typing import TYPE_CHECKING, Final

from otel_sandbox._diagnosis.tail import output_of
from otel_sandbox._protocol import WORKER, Bridged, Frame, LoggingRecord
from otel_sandbox._relay.output.owner import Origin, Owner
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import ERROR, Attr, Attribution, Log, SpanIds, Stream, severity_text
from otel_sandbox._text.cleaning import without_escapes
from otel_sandbox._text.pieces import Skipped

if TYPE_CHECKING:
    from otel_sandbox._text.redact.finder import StreamRedactor
    from otel_sandbox._text.stream import TextStream

_SITE: Final = (
    Attr.CODE_FILE,
    Attr.CODE_FUNCTION,
    Attr.CODE_LINE,
    Attr.THREAD_NAME,
    Attr.PID,
)
_EXCEPTION_TEXTS: Final = (Attr.EXCEPTION_MESSAGE, Attr.EXCEPTION_STACKTRACE)


class LoggingRecords:
    """Takes a run of records with no other output between them as one batch."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._recorder = worker.context.recorder
        self._batch: list[Bridged] = []
        self._place: object = None
        self._texts: dict[Stream, tuple[Owner, TextStream]] = {}
        self._used: weakref.WeakKeyDictionary[Owner, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._bodies: StreamRedactor | None = None

    def end_batch(self) -> None:
        self._place = None

    def add(self, message: Bridged, frame: Frame) -> None:
        worker, key, stream = self._worker, message.key, message.stream
        if stream is None:
            owner = worker.owner(key) if key != WORKER else worker.sole_call
            if owner is None:
                owner = worker.ambiguous if _has_open_calls(worker) else worker.base
            alone = key == WORKER and owner is worker.sole_call
            self._take([message], owner, "sole_call" if alone else owner.attribution, frame.time_ns)
            return
        offset = frame.offsets[stream == "stderr"]
        if self._place == (key, stream, offset) and self._batch:
            self._batch.append(message)
            return
        self._place, self._batch = (key, stream, offset), [message]
        batch, pipe = self._batch, worker.pipe_of[stream]
        call = None if key == WORKER else worker.owner(key)

        def emit() -> None:
            messages = batch.copy()
            batch.clear()
            owner = call or pipe.owner
            attribution = call.attribution if call else pipe.attribution
            printed = b"".join([each.printed for each in messages])
            pipe.pass_on(printed)
            self._take(messages, owner, attribution, frame.time_ns)

        pipe.mark(offset, frame.time_ns, emit)

    def _take(
        self, messages: list[Bridged], owner: Owner, attribution: Attribution, time_ns: int
    ) -> None:
        """Past a call's limit its records become lines, of which the owner keeps the last."""
        stream = messages[0].stream
        owner.note_activity()
        records, printed, lines = [], [], []
        for message in messages:
            record = LoggingRecord._make(message.record) if message.record else None
            if record and not self._fits(owner, record):
                lines.append(_as_lines(record))
                continue
            printed.append(message.printed)
            if record:
                records.append(record)
        self._record(records, owner, attribution)
        if stream is not None:
            self._add_to_tail(owner, stream, b"".join(printed))
        if lines:
            owner.feed(Origin(stream or "stderr", attribution), "".join(lines).encode(), time_ns)

    def _fits(self, owner: Owner, record: LoggingRecord) -> bool:
        if not owner.tool:
            return True
        count, size = self._used.get(owner, (0, 0))
        count += 1
        size += len(record.body) + sum(len(str(value)) for value in record.attributes.values())
        self._used[owner] = count, size
        limit = self._recorder.settings.call_limit
        return count <= (limit.lines or count) and size <= (limit.size or size)

    def _record(self, records: list[LoggingRecord], owner: Owner, attribution: Attribution) -> None:
        recorder, redactor = self._recorder, self._recorder.redactor
        for ids, (logger, *site), time_ns, severity, body, own in records:
            # No `log.iostream`: readers count such records against a stream's total of lines.
            attributes: dict[str, object] = {k: v for k, v in zip(_SITE, site, strict=True) if v}
            attributes |= own
            for name in _EXCEPTION_TEXTS:
                if isinstance(text := attributes.get(name), str):
                    attributes[name] = self._cleaned(text)
            attributes = redactor.attributes(attributes)
            attributes[Attr.ATTRIBUTION] = "context" if ids[1] else attribution
            log = Log(
                self._worker.context.resource,
                SpanIds._make(ids) if ids[1] else owner.ids,
                redactor.text(logger),
                time_ns,
                severity,
                self._redacted_body(self._cleaned(body)),
                attributes,
            )
            recorder.append(log)
            if severity >= ERROR and (output := output_of(log)) is not None:
                owner.add_logged_error(output.text, time_ns)

    def _cleaned(self, text: str) -> str:
        if "\x1b" in text and self._recorder.settings.clean:
            return without_escapes(text.encode()).decode()
        return text

    def _redacted_body(self, body: str) -> str:
        """As one stream: a program that logs a child's output logs a private key row by row."""
        redactor = self._recorder.redactor
        if redactor.finder is None:
            return body
        if self._bodies is None:
            # Not at the top: a passthrough-only relay runs without the text stages.
            from otel_sandbox._text.redact.finder import StreamRedactor

            self._bodies = StreamRedactor(redactor.finder)
        if "\x1b" in body:
            body = redactor.text(body)  # which also looks between the colour codes
        return self._bodies.lines(body.encode() + b"\n")[:-1].decode()

    def _add_to_tail(self, owner: Owner, stream: Stream, printed: bytes) -> None:
        """A trace UI that shows no logs must still show what a failed call logged."""
        last_owner, text = self._texts.get(stream, (None, None))
        if text is None or last_owner is not owner:
            if self._recorder.new_text_stream is None:
                return
            text = self._recorder.new_text_stream()
            self._texts[stream] = owner, text
        for piece in text.feed(printed, time.monotonic()) + text.flush():
            if not isinstance(piece, Skipped):
                owner.add_to_tails(stream, piece)


def _as_lines(record: LoggingRecord) -> str:
    text = f"{severity_text(record.severity)}:{record.site[0]}:{record.body}\n"
    traceback = record.attributes.get(Attr.EXCEPTION_STACKTRACE)
    return f"{text}{traceback}\n" if traceback else text


def _has_open_calls(worker: Worker) -> bool:
    return any(owner.tool for owner in worker.owners.values())
