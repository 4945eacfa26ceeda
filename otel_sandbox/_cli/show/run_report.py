"""What happened in a run, read from its journal. Memory grows with its spans, not its lines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from otel_sandbox._diagnosis.call_tree import CallTree, Node
from otel_sandbox._diagnosis.failure import KEY_LINES_CHARS, Diagnosis, explain_exit, explain_span
from otel_sandbox._diagnosis.key_lines import key_lines
from otel_sandbox._diagnosis.last_lines import Line
from otel_sandbox._diagnosis.output_sample import Kept, kept_of
from otel_sandbox._diagnosis.reading import Reading
from otel_sandbox._diagnosis.snapshot import Snapshot, parse
from otel_sandbox._diagnosis.tail import Tail, output_of, tail_lines
from otel_sandbox._journal.folder import LANES, Lane, run_id_of, state_of, was_exporter_off
from otel_sandbox._journal.reader import Backlog, Damage, read_run, unacknowledged
from otel_sandbox._journal.recover import closing_spans, missing_ends
from otel_sandbox._journal.runs import parts_of
from otel_sandbox._schema import (
    CONTAINER_LOG,
    Attr,
    Attributes,
    Event,
    Log,
    Record,
    Span,
)

# A long tail holds a whole crash dump, and a sample. Thousands of calls cannot each have one.
_LONG_TAIL: Final = 16 * 1024
_LONG_TAILS: Final = 200


@dataclass(slots=True)
class Gap:
    """All that one node lost for one reason."""

    node: Node
    reason: str
    lines: int = 0
    size: int = 0
    spans: int = 0

    @property
    def is_recorded(self) -> bool:
        return self.reason == CONTAINER_LOG


@dataclass(slots=True)
class Unreadable:
    """All of one lane that cannot be read for one reason."""

    lane: Lane
    reason: str
    size: int = 0


class RunReport:
    def __init__(self, run: Path) -> None:
        self.parts = parts_of(run)
        self.run_id = run_id_of(run)
        self.state = state_of(self.parts[-1])
        self.tree = CallTree()
        self.start_ns = self.end_ns = 0
        self.gaps: dict[tuple[Node, str], Gap] = {}
        self.unreadable: dict[tuple[Lane, str], Unreadable] = {}
        self._stalls: dict[tuple[int, int], Attributes] = {}  # by the ids of the call
        self._read_nodes()

    def items(self, lanes: Iterable[Lane] = LANES) -> Iterator[Record | Damage]:
        for part in self.parts:
            yield from read_run(part, lanes)

    def nodes(self) -> list[Node]:
        return [node for worker in self.tree.workers for node, _ in worker.walk()]

    def backlog(self) -> Backlog:
        return Backlog.total(map(unacknowledged, self.parts))

    def overdue(self) -> Backlog:
        """The backlog, less what had no exporter and so was never meant to be sent."""
        logs, spans, _ = self.backlog()
        logs_off, spans_off = (
            any(was_exporter_off(part, signal) for part in self.parts)
            for signal in ("logs", "traces")
        )
        return Backlog(0 if logs_off else logs, 0 if spans_off else spans)

    def _read_nodes(self) -> None:
        # Events are read first: while a run is live, each then finds the span that it lies on.
        events = []
        for item in self.items(["events"]):
            if isinstance(item, Log) and item.event_name in (
                Event.EXIT,
                Event.CAPTURE_END,
                Event.GAP,
            ):
                events.append(item)
            elif isinstance(item, Log) and item.event_name == Event.SNAPSHOT:
                self._stalls[item.ids[:2]] = item.attributes
            self._note(item)
        for item in self.items(["spans"]):
            if isinstance(item, Span):
                self.tree.add(item)
            self._note(item)
        for span in closing_spans(self.parts[0]):
            self.tree.add(span)
        ends = (event for event in events if event.event_name != Event.GAP)
        self.tree.link([*ends, *missing_ends(self.parts[0])])
        for event in events:
            if event.event_name == Event.GAP:
                self._count_gap(event)

    def read_output(self, *, with_descendants: bool) -> None:
        """Counts each node's lines, and keeps the last ones of those that did not end well.

        A line is kept for the innermost such node or, `with_descendants`, as a span's tail has it.
        """
        tails = 0
        for item in self.items(["lines"]):
            self._note(item)
            if (output := output_of(item)) is None:
                continue
            owner = self.tree.owner(output.ids, output.resource, output.time_ns)
            owner.records += output.records
            for node in _quoted_on(owner, with_descendants):
                if node.tail is None:
                    tails += 1
                    node.tail = Tail(_LONG_TAIL) if tails <= _LONG_TAILS else Tail(sampled=False)
                node.tail.add(output.stream, output.text, output.is_grouped)
                if output.is_logged_error:
                    node.tail.add_logged_error(output.text)

    def last_lines(self, node: Node) -> list[Line]:
        """From the journal, which has both streams in order, unless it has lost some."""
        kept = node.tail.lines() if node.tail else []
        is_holed = node.has_gap or any(lane == "lines" for lane, _ in self.unreadable)
        is_shown_below = any(below.tail for below, depth in node.walk() if depth)
        if node.outcome != "ok" and (is_holed or not (kept or is_shown_below)):
            return tail_lines(node.output) or kept
        return kept

    def explain(self, node: Node) -> tuple[Diagnosis | None, str]:
        """Why it failed, and its key lines."""
        if node.outcome != "failed":
            return None, ""
        kept = node.tail.kept() if node.tail else None
        if node.exit is not None and (node.span is None or node.span.error is None):
            return explain_exit(node.exit, kept)
        if node.span is None:
            return None, ""
        exits = sorted((n.exit for n, _ in node.walk() if n.exit), key=lambda exit: exit.time_ns)
        return explain_span(node.span, exits, kept)

    def key_lines(self, node: Node, most: int) -> list[str]:
        """Of the lines that are not shown with a node below it."""
        kept = node.tail.kept() if node.tail else Kept()
        # The span's own were chosen from all the output, also from what the journal did not keep.
        if not kept.runs or any(below.has_gap for below, _ in node.walk()):
            kept = kept_of({"stdout": self.explain(node)[1]})
        return key_lines(Reading(kept), KEY_LINES_CHARS, most).splitlines()

    def snapshot(self, node: Node) -> Snapshot | None:
        """The latest: from when a child was stopped, or else from when the call stalled."""
        events = reversed(node.span.events) if node.span else ()
        stopped = next((e.attributes for e in events if e.name == Event.SNAPSHOT), None)
        attributes = stopped or self._stalls.get(node.ids[:2])
        return parse(attributes) if attributes else None

    def ambiguous_lines(self, node: Node) -> list[Line]:
        return tail_lines(node.output, ambiguous=True)

    def _count_gap(self, event: Log) -> None:
        node = self.tree.owner(event.ids, event.resource, event.time_ns)
        reason = str(event.attributes.get(Attr.GAP_REASON, "unknown"))
        gap = self.gaps.setdefault((node, reason), Gap(node, reason))
        node.has_gap |= not gap.is_recorded
        gap.lines += event.attributes.get(Attr.GAP_LINES, 0)
        gap.size += event.attributes.get(Attr.GAP_BYTES, 0)
        gap.spans += event.attributes.get(Attr.GAP_SPANS, 0)

    def _note(self, item: Record | Damage) -> None:
        if isinstance(item, Damage):
            key = (item.lane, item.reason)
            self.unreadable.setdefault(key, Unreadable(*key)).size += item.size
            return
        first, last = (item.start_ns, item.end_ns) if isinstance(item, Span) else (item.time_ns, 0)
        self.start_ns = min(self.start_ns or first, first)
        self.end_ns = max(self.end_ns, first, last)


def _quoted_on(owner: Node, with_descendants: bool) -> Iterator[Node]:
    is_in_call = False
    for node in owner.lineage():
        if is_in_call and node.kind != "call":
            continue  # What a call wrote is not the worker's.
        if node.outcome != "ok":
            yield node
        if not with_descendants and (node.outcome != "ok" or node.kind == "call"):
            return
        is_in_call |= node.kind == "call"
