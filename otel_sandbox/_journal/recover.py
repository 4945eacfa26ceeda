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
from otel_sandbox._journal.errors import JournalError
from otel_sandbox._journal.folder import is_live, run_id_of, state_of
from otel_sandbox._journal.reader import Damage, open_spans, read_run
from otel_sandbox._journal.runs import parts_of
from otel_sandbox._journal.writer import JournalWriter
from otel_sandbox._schema import Attr, Attributes, Event, Lines, Log, Record, Span, is_tool_call
from otel_sandbox._settings import Settings

# Twice the SDK's default batch delay. The application's own is not known.
_RESEND_WINDOW_NS: Final = 10 * 10**9

_Key = tuple[int, int]


def output_options(settings: Settings) -> dict[str, bool]:
    """The keywords that say how much of its output a recovered span shows."""
    with_output, in_attribute = settings.span_output != "none", settings.span_output_attributes
    return {"with_output": with_output, "in_attribute": in_attribute}


def closing_spans(run: Path, *, with_output: bool = True, in_attribute: bool = False) -> list[Span]:
    """What `close_abandoned` would write, innermost first. Empty unless the run is abandoned."""
    parts = parts_of(run)
    if state_of(parts[-1]) != "abandoned":
        return []
    return _close(parts, open_spans(parts), with_output, in_attribute)


def queued_spans(run: Path) -> list[Span]:
    """Copies to send of the spans that probably died in the queue of the application's exporter.

    Empty unless the run is abandoned: a relay that outlives its worker resends them itself.
    """
    parts = parts_of(run)
    if state_of(parts[-1]) != "abandoned":
        return []
    recent: deque[Span] = deque(maxlen=MAX_QUEUED)
    sent: set[_Key] = set()
    last_ns = 0
    for span in (item for part in parts for item in read_run(part, ["spans"])):
        if not isinstance(span, Span):
            continue
        last_ns = max(last_ns, span.start_ns, span.end_ns)
        if Attr.RESENT in span.attributes:
            sent.add(span.ids[:2])
        elif span.end_ns and span.exported_by_application:
            recent.append(span)
    return resent((s for s in recent if s.ids[:2] not in sent), last_ns - _RESEND_WINDOW_NS)


def missing_ends(run: Path) -> list[Log]:
    """A `sandbox.capture.end` for each worker of an ended run that has no record of its end."""
    parts = parts_of(run)
    if (state := state_of(parts[-1])) == "live":
        return []
    resources: dict[object, Attributes] = {}
    ended = set()
    last_ns = sequence = 0
    for item in (item for part in parts for item in read_run(part)):
        if isinstance(item, Damage):
            continue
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


def _cgroup_of(parts: Sequence[Path]) -> Attributes | None:
    events = (item for part in parts for item in read_run(part, ["events"]))
    found = (e.attributes for e in events if isinstance(e, Log) and e.event_name == Event.CGROUP)
    return next(found, None)


def _last_ns(record: Record) -> int:
    if isinstance(record, Span):
        return max(record.start_ns, record.end_ns)
    return record.time_ns + (record.line_count - 1 if isinstance(record, Lines) else 0)


def close_abandoned(
    run: Path,
    warn: Callable[[str], None] = lambda _: None,
    *,
    with_output: bool = True,
    in_attribute: bool = False,
) -> list[Span]:
    """Close the open spans of a run whose writer died, and return them. A repeat closes none.

    They go to the last of the run's folders, after the `queued_spans` and before the
    `missing_ends`. If that folder is read-only, this raises `JournalError`.
    """
    run_id = run_id_of(run)
    parts = parts_of(run)
    last = parts[-1]
    if state_of(last) != "abandoned":
        return []
    queued, ends = queued_spans(run), missing_ends(run)
    if not (queued or ends or open_spans(parts)):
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
        closed = _close(parts, writer.open_spans(), with_output, in_attribute)
        records: list[Record] = [*queued, *closed, *ends]
        for record in records:
            writer.append(record)
    finally:
        # Not finished: the run still did not end as it should, and readers go on saying so.
        writer.close(finished=False)
    return closed


def _close(
    parts: Sequence[Path], spans: list[Span], with_output: bool, in_attribute: bool
) -> list[Span]:
    if not spans:
        return []
    own = {span.ids[:2]: Tail() for span in spans}
    shared = {
        span.ids[:2]: (span.start_ns, Tail(sampled=False))
        for span in spans
        if is_tool_call(span.attributes)
    }
    parents: dict[_Key, _Key] = {}
    last_child: dict[_Key, Attributes] = {}
    last_ns = 0
    for item in (item for part in parts for item in read_run(part)):
        if isinstance(item, Damage):
            continue
        last_ns = max(last_ns, _last_ns(item))
        if isinstance(item, Span):
            parents[item.ids[:2]] = parent = (item.ids.trace_id, item.parent_id)
            if parent in own:
                last_child[parent] = item.attributes
        if (output := output_of(item)) is None:
            continue
        tails = [own[key] for key in _lineage(output.ids[:2], parents) if key in own]
        if output.is_ambiguous:
            tails += [tail for start_ns, tail in shared.values() if start_ns <= output.time_ns]
        for tail in tails:
            # The journal does not say where a handler printed a `logging` record.
            tail.add(output.stream or "stderr", output.text, output.is_grouped)
            if output.is_logged_error:
                tail.add_logged_error(output.text)

    cgroup = _cgroup_of(parts)

    def closed(span: Span) -> Span:
        tail, (_, ambiguous) = own[span.ids[:2]], shared.get(span.ids[:2], (0, None))
        shown = output_attributes(tail, ambiguous) if with_output else None
        output, child = digest(tail.kept()), last_child.get(span.ids[:2])
        return reconstruct(
            span,
            last_ns,
            None,
            shown,
            output,
            in_attribute=in_attribute,
            cgroup=cgroup,
            last_child=child,
        )

    return [*map(closed, reversed(spans))]


def _lineage(key: _Key, parents: dict[_Key, _Key]) -> Iterator[_Key]:
    seen = set()
    while key[1] and key not in seen:
        yield key
        seen.add(key)
        key = parents.get(key, key)
