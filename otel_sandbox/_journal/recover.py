"""The records that a run lacks because its worker and its relay died together."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Final

from otel_sandbox._diagnosis.failure import digest
from otel_sandbox._diagnosis.spans import MAX_QUEUED, capture_end, reconstruct, resent
from otel_sandbox._diagnosis.tail import Tail, output_attributes, output_of
from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import is_live, run_id_of, state_of
from otel_sandbox._journal.reader import open_spans, read_records, read_spans
from otel_sandbox._journal.runs import parts_of
from otel_sandbox._journal.writer import JournalWriter
from otel_sandbox._schema import Attr, Attributes, Event, Lines, Log, Record, Span, is_tool_call
from otel_sandbox._settings import Settings

# Twice the SDK's default batch delay. The application's own is not known.
_RESEND_WINDOW_NS: Final = 10 * 10**9
# A reader shows a recovered span's output once. Only a backend needs it in an attribute too.
_FOR_READING: Final = Settings(span_output_attributes=False)

_Key = tuple[int, int]


def close_abandoned(
    run: Path, warn: Callable[[str], None] = lambda _: None, settings: Settings = _FOR_READING
) -> list[Span]:
    """Writes what an abandoned run lacks, and returns the spans that it closed.

    A repeat closes none. If the run's last folder is read-only, this raises `JournalError`.
    """
    run_id, last = run_id_of(run), parts_of(run)[-1]
    closed = closing_spans(run, settings)
    records = lacking(run, closed)
    if not records or state_of(last) != "abandoned":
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
        if not {span.ids for span in writer.open_spans()} >= {span.ids for span in closed}:
            return []  # Another replay wrote all this while we read.
        for record in records:
            writer.append(record)
    finally:
        # Not finished: the run still did not end as it should, and readers go on saying so.
        writer.close(finished=False)
    return closed


def lacking(run: Path, closed: Sequence[Span]) -> list[Record]:
    """All that an abandoned run has yet to send beyond its journal, with its `closing_spans`."""
    parts = parts_of(run)
    if state_of(parts[-1]) != "abandoned":
        return []  # A relay that outlives its worker sends these itself.
    return [*_queued_spans(parts), *closed, *missing_ends(run)]


def closing_spans(run: Path, settings: Settings = _FOR_READING) -> list[Span]:
    """An end for each open span of an abandoned run, innermost first."""
    parts = parts_of(run)
    if state_of(parts[-1]) != "abandoned" or not (spans := open_spans(parts)):
        return []
    own = {span.ids[:2]: Tail() for span in spans}
    calls = [span for span in spans if is_tool_call(span.attributes)]
    shared = {call.ids[:2]: Tail(sampled=False) for call in calls}
    parents: dict[_Key, _Key] = {}
    last_child: dict[_Key, Attributes] = {}
    last_ns = 0
    for item in read_records(parts):
        last_ns = max(last_ns, _last_ns(item))
        if isinstance(item, Span):
            parents[item.ids[:2]] = parent = (item.ids.trace_id, item.parent_id)
            if parent in own:
                last_child[parent] = item.attributes
        if (output := output_of(item)) is None:
            continue
        tails = [own[key] for key in _lineage(output.ids[:2], parents) if key in own]
        if output.is_ambiguous:
            tails += [shared[call.ids[:2]] for call in calls if call.start_ns <= output.time_ns]
        for tail in tails:
            # The journal does not say where a handler printed a `logging` record.
            tail.add(output.stream or "stderr", output.text, output.is_grouped)
            if output.is_logged_error:
                tail.add_logged_error(output.text)

    cgroup, with_output = _cgroup_of(parts), settings.span_output != "none"

    def closed(span: Span) -> Span:
        key = span.ids[:2]
        return reconstruct(
            span,
            last_ns,
            None,
            output_attributes(own[key], shared.get(key)) if with_output else None,
            digest(own[key].kept()),
            in_attribute=settings.span_output_attributes,
            cgroup=cgroup,
            last_child=last_child.get(key),
        )

    return [*map(closed, reversed(spans))]


def missing_ends(run: Path) -> list[Log]:
    """A `sandbox.capture.end` for each worker of an ended run that has no record of its end."""
    parts = parts_of(run)
    if (state := state_of(parts[-1])) == "live":
        return []
    resources: dict[object, Attributes] = {}
    ended = set()
    last_ns = sequence = 0
    for item in read_records(parts):
        worker = item.resource.get(Attr.INSTANCE_ID)
        resources[worker], last_ns = item.resource, max(last_ns, _last_ns(item))
        if not isinstance(item, Span):
            count = item.line_count if isinstance(item, Lines) else 1
            sequence = max(sequence, item.sequence + count)
        if isinstance(item, Log) and (
            item.event_name == Event.CAPTURE_END or item.attributes.get(Attr.EXIT_OF_WORKER)
        ):
            ended.add(worker)
    # The journal's own gap records have no resource, and are no worker's.
    open_ended = (resources[worker] for worker in resources if worker and worker not in ended)
    abandoned = state == "abandoned"
    cgroup = _cgroup_of(parts) if abandoned else None
    return [
        capture_end(resource, last_ns, abandoned=abandoned, cgroup=cgroup)._replace(sequence=number)
        for number, resource in enumerate(open_ended, sequence)
    ]


def _queued_spans(parts: Sequence[Path]) -> list[Span]:
    """Copies of the spans that probably died in the queue of the application's exporter."""
    recent: deque[Span] = deque(maxlen=MAX_QUEUED)
    sent: set[_Key] = set()
    last_ns = 0
    for span in read_spans(parts):
        last_ns = max(last_ns, _last_ns(span))
        if Attr.RESENT in span.attributes:
            sent.add(span.ids[:2])
        elif span.end_ns and span.exported_by_application:
            recent.append(span)
    return resent((s for s in recent if s.ids[:2] not in sent), last_ns - _RESEND_WINDOW_NS)


def _cgroup_of(parts: Sequence[Path]) -> Attributes | None:
    events = read_records(parts, ["events"])
    found = (e.attributes for e in events if isinstance(e, Log) and e.event_name == Event.CGROUP)
    return next(found, None)


def _last_ns(record: Record) -> int:
    if isinstance(record, Span):
        return max(record.start_ns, record.end_ns)
    return record.time_ns + (record.line_count - 1 if isinstance(record, Lines) else 0)


def _lineage(key: _Key, parents: dict[_Key, _Key]) -> Iterator[_Key]:
    seen = set()
    while key[1] and key not in seen:
        yield key
        seen.add(key)
        key = parents.get(key, key)
