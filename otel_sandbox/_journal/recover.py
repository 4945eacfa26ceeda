"""Closing the spans that a dead worker left open."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final

from otel_sandbox._journal.errors import JournalError
from otel_sandbox._journal.folder import is_live, run_id_of, state_of
from otel_sandbox._journal.reader import open_spans, read_run
from otel_sandbox._journal.runs import parts_of
from otel_sandbox._journal.tails import Tail, output_of
from otel_sandbox._journal.writer import JournalWriter
from otel_sandbox._schema import (
    SAMPLED,
    STATUS_ERROR,
    STREAMS,
    Attr,
    Event,
    Lines,
    Log,
    Span,
    SpanEvent,
    is_tool_call,
    output_attributes,
)
from otel_sandbox._settings import Settings

ABANDONED: Final = "The worker and its relay ended together, and the cause is unknown."

# Twice the SDK's default batch delay, and its default queue. The application's own are not known.
_RESEND_WINDOW_NS: Final = 10 * 10**9
MAX_QUEUED: Final = 2048

_Key = tuple[int, int]


def reconstruct(
    open_span: Span, end_ns: int, message: str, error_type: str, events: Iterable[SpanEvent] = ()
) -> Span:
    """The span as an error, under the same ids. A failure that it already has stands."""
    has_failed = open_span.status == STATUS_ERROR and bool(open_span.status_message)
    return open_span._replace(
        attributes={Attr.ERROR_TYPE: error_type, **open_span.attributes, Attr.RECONSTRUCTED: True},
        end_ns=max(end_ns, open_span.start_ns, 1),
        status=STATUS_ERROR,
        status_message=open_span.status_message if has_failed else message or error_type,
        events=(*open_span.events, *events),
        exported_by_application=False,
    )


def is_closed_late(span: Span) -> bool:
    """Whether the span is one of `closing_spans`."""
    return Attr.RECONSTRUCTED in span.attributes and any(
        event.attributes.get(Attr.EXIT_ABANDONED) for event in span.events
    )


def closing_spans(run: Path, *, with_output: bool = True) -> list[Span]:
    """What `close_abandoned` would write, innermost first. Empty unless the run is abandoned."""
    parts = parts_of(run)
    if state_of(parts[-1]) != "abandoned":
        return []
    return _close(parts, open_spans(parts), with_output)


def queued_spans(run: Path) -> list[Span]:
    """Copies to send of the spans that probably died in the queue of the application's exporter.

    Empty unless the run is abandoned: a relay that outlives its worker resends them itself.
    """
    parts = parts_of(run)
    if state_of(parts[-1]) != "abandoned":
        return []
    recent: deque[Span] = deque(maxlen=MAX_QUEUED)
    resent: set[_Key] = set()
    last_ns = 0
    for span in (item for part in parts for item in read_run(part, ["spans"])):
        if not isinstance(span, Span):
            continue
        last_ns = max(last_ns, span.start_ns, span.end_ns)
        if Attr.RESENT in span.attributes:
            resent.add(span.ids[:2])
        elif span.end_ns and span.exported_by_application and span.ids.flags & SAMPLED:
            recent.append(span)
    return [
        span._replace(
            attributes={**span.attributes, Attr.RESENT: True}, exported_by_application=False
        )
        for span in recent
        if span.end_ns >= last_ns - _RESEND_WINDOW_NS and span.ids[:2] not in resent
    ]


def close_abandoned(
    run: Path, warn: Callable[[str], None] = lambda _: None, *, with_output: bool = True
) -> list[Span]:
    """Close the open spans of a run whose writer died, and return them. A repeat closes none.

    They go to the last of the run's folders, after the `queued_spans`. If that is read-only, this
    raises `JournalError`.
    """
    run_id = run_id_of(run)
    parts = parts_of(run)
    last = parts[-1]
    queued = queued_spans(run)
    if state_of(last) != "abandoned" or not (queued or open_spans(parts)):
        return []
    if not os.access(last, os.W_OK):
        raise JournalError(f"cannot close the open spans of {last}: it is read-only")
    try:
        writer = JournalWriter(Settings(journal_limit=sys.maxsize), run_id, warn, directory=run)
    except JournalError:
        if is_live(last):
            return []  # A new relay has taken over.
        raise
    try:
        closed = _close(parts, writer.open_spans(), with_output)
        for span in (*queued, *closed):
            writer.append(span)
    finally:
        # Not finished: the run still did not end as it should, and readers go on saying so.
        writer.close(finished=False)
    return closed


def _close(parts: Sequence[Path], spans: list[Span], with_output: bool) -> list[Span]:
    if not spans:
        return []
    own = {span.ids[:2]: Tail() for span in spans}
    shared = {
        span.ids[:2]: (span.start_ns, Tail()) for span in spans if is_tool_call(span.attributes)
    }
    parents: dict[_Key, _Key] = {}
    last_ns = 0
    for item in (item for part in parts for item in read_run(part)):
        if isinstance(item, Span):
            last_ns = max(last_ns, item.start_ns, item.end_ns)
            # A call's tail has its children's output, not other calls'.
            if not is_tool_call(item.attributes):
                parents[item.ids[:2]] = (item.ids.trace_id, item.parent_id)
        elif isinstance(item, Lines):
            last_ns = max(last_ns, item.time_ns + item.line_count - 1)
        elif isinstance(item, Log):
            last_ns = max(last_ns, item.time_ns)
        if not with_output or (output := output_of(item)) is None:
            continue
        tails = [own[key] for key in _lineage(output.ids[:2], parents) if key in own]
        if output.is_ambiguous:
            tails += [tail for start_ns, tail in shared.values() if start_ns <= output.time_ns]
        for tail in tails:
            tail.add(output.stream, output.text)
    closed = []
    for span in reversed(spans):
        cause = {Attr.EXIT_CAUSE: "unknown", Attr.EXIT_ABANDONED: True}
        events = [SpanEvent(Event.EXIT, last_ns, cause)]
        key = span.ids[:2]
        unsure = {s: shared[key][1].text(s) for s in STREAMS if key in shared}
        if with_output:
            texts = output_attributes({s: own[key].text(s) for s in STREAMS}, unsure)
            events.append(SpanEvent(Event.OUTPUT, last_ns, texts))
        ended = reconstruct(span, last_ns, ABANDONED, "unknown", events)
        # As in the relay, a span that was not sampled is kept to be read, and nobody sends it.
        closed.append(ended._replace(exported_by_application=not span.ids.flags & SAMPLED))
    return closed


def _lineage(key: _Key, parents: dict[_Key, _Key]) -> Iterator[_Key]:
    seen = set()
    while key[1] and key not in seen:
        yield key
        seen.add(key)
        key = parents.get(key, key)
