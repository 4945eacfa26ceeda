"""Records of a worker's `logging` module, and the lines that its handlers printed for them."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, Final

from otel_sandbox._protocol import WORKER, Bridged, Frame, LoggingRecord
from otel_sandbox._relay.owner import Owner
from otel_sandbox._schema import Attr, Attributes, Attribution, Log, SpanIds, Stream
from otel_sandbox._text.pieces import Skipped

if TYPE_CHECKING:
    from otel_sandbox._relay.worker import Worker
    from otel_sandbox._text.stream import TextStream
from otel_sandbox._text.terminal import without_escapes

_SITE: Final = (
    Attr.CODE_FILE,
    Attr.CODE_FUNCTION,
    Attr.CODE_LINE,
    Attr.THREAD_NAME,
    Attr.PID,
)


class BridgedRecords:
    """Takes a run of records with no other output between them as one batch."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._recorder = worker.desk.recorder
        self._batch: list[Bridged] = []
        self._place: object = None
        self._texts: dict[Stream, tuple[Owner, TextStream]] = {}

    def end_batch(self) -> None:
        self._place = None

    def add(self, message: Bridged, frame: Frame) -> None:
        worker, key, stream = self._worker, message.key, message.stream
        if stream is None:
            owner = worker.owner(key) if key != WORKER else worker.sole_call
            if owner is None:
                owner = worker.ambiguous if _has_open_calls(worker) else worker.base
            alone = key == WORKER and owner is worker.sole_call
            self._record([message], owner, "sole_call" if alone else owner.attribution)
            return
        offset = frame.offsets[stream == "stderr"]
        if self._place == (key, stream, offset) and self._batch:
            self._batch.append(message)
            return
        self._place, self._batch = (key, stream, offset), [message]
        batch, pipe = self._batch, worker.pipes[stream]
        call = None if key == WORKER else worker.owner(key)

        def emit() -> None:
            messages = batch.copy()
            batch.clear()
            owner = call or pipe.owner
            attribution = call.attribution if call else pipe.attribution
            printed = b"".join([each.printed for each in messages])
            pipe.write(None, attribution, printed, frame.time_ns)
            self._record(messages, owner, attribution)
            self._add_to_tail(owner, stream, printed)

        pipe.mark(offset, frame.time_ns, emit)

    def _record(self, messages: list[Bridged], owner: Owner, attribution: Attribution) -> None:
        recorder, redactor = self._recorder, self._recorder.redactor
        # Kept for one batch only, since the redactor goes on learning.
        sites: dict[tuple[Any, ...], tuple[str, Attributes]] = {}
        for message in messages:
            if message.record is None:
                continue
            ids, site, time_ns, severity, body, own = LoggingRecord._make(message.record)
            if site not in sites:
                logger, *values = site
                known = {k: v for k, v in zip(_SITE, values, strict=True) if v}
                # No `log.iostream`: readers count such records against a stream's total of lines.
                sites[site] = redactor.text(logger), redactor.attributes(known)
            scope, common = sites[site]
            if "\x1b" in body and recorder.settings.clean:
                body = without_escapes(body.encode()).decode()
            attributes = {**common, **redactor.attributes(own)} if own else dict(common)
            attributes[Attr.ATTRIBUTION] = "context" if ids[1] else attribution
            recorder.append(
                Log(
                    self._worker.desk.resource,
                    SpanIds._make(ids) if ids[1] else owner.ids,
                    scope,
                    time_ns,
                    severity,
                    redactor.text(body),
                    attributes,
                )
            )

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


def _has_open_calls(worker: Worker) -> bool:
    return any(owner.tool for owner in worker.owners.values())
