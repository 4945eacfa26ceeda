"""What happened in a run, read from its journal, and the same as JSON.

Memory grows with its spans, not its lines.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from otel_sandbox import host
from otel_sandbox._diagnosis import hangs
from otel_sandbox._diagnosis.failure import KEY_LINES_CHARS, Diagnosis, explain_exit, explain_span
from otel_sandbox._diagnosis.groups import snapshot_of
from otel_sandbox._diagnosis.hangs import Snapshot, parse
from otel_sandbox._diagnosis.key_lines import key_lines
from otel_sandbox._diagnosis.output_sample import Kept, kept_of
from otel_sandbox._diagnosis.reading import Reading
from otel_sandbox._diagnosis.tail import Line, Output, Tail, output_of, tail_lines
from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import Lane, run_id_of, state_of, was_exporter_off
from otel_sandbox._journal.items import hex_id, plain
from otel_sandbox._journal.reader import Backlog, Damage, read_run, unacknowledged
from otel_sandbox._journal.runs import parts_of
from otel_sandbox._schema import CONTAINER_LOG, Attr, Attributes, Event, Lines, Log, Record
from otel_sandbox.host._model import values
from otel_sandbox.host._store.batch import Origins
from otel_sandbox.host._store.output import events_named
from otel_sandbox.host._store.rollouts import rollouts_in
from otel_sandbox.host._store.tree import CallTree, Node
from otel_sandbox.host._temporary import TemporaryStore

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


class RunReport:
    def __init__(self, run: Path) -> None:
        self.parts = parts_of(run)
        self.run_id = run_id_of(run)
        self.state = state_of(self.parts[-1])
        self._origins = Origins()
        self.gaps: dict[tuple[Node, str], Gap] = {}
        self.unreadable: Counter[tuple[Lane, str]] = Counter()  # bytes, by lane and reason
        self._stalls: dict[Node, Attributes] = {}
        self._read_nodes()

    def items(self, lanes: Iterable[Lane]) -> Iterator[Record | Damage]:
        for part in self.parts:
            yield from read_run(part, lanes)

    def nodes(self) -> list[Node]:
        return [node for worker in self.tree.workers for node, _ in worker.walk()]

    def backlog(self) -> Backlog:
        return Backlog.total(map(unacknowledged, self.parts))

    def overdue(self) -> Backlog:
        """The backlog, less what had no exporter and so was never meant to be sent."""
        logs_off, spans_off = (
            any(was_exporter_off(part, signal) for part in self.parts)
            for signal in ("logs", "traces")
        )
        # Counting reads all that is not delivered.
        logs, spans, _ = Backlog() if logs_off and spans_off else self.backlog()
        return Backlog(0 if logs_off else logs, 0 if spans_off else spans)

    def _read_nodes(self) -> None:
        def refuse(problems: list[str]) -> None:
            if len(problems) > len(store.damage):  # Damage is shown beside what is intact.
                raise JournalError(problems[-1])

        with closing(TemporaryStore()) as store:
            store.load(self.parts[:1], refuse)
            self.tree = CallTree(store.db)
            self.rollouts = list(rollouts_in(store.db))
            query = "SELECT min(first_ns), max(last_ns) FROM workers"
            self.start_ns, self.end_ns = (each or 0 for each in store.db.execute(query).fetchone())
            for event in events_named(store.db, Event.SNAPSHOT):
                self._stalls[self.tree.owner_of(event)] = event.attributes
            for event in events_named(store.db, Event.GAP):
                self._count_gap(event)
        for damage in store.damage:
            self.unreadable[damage.lane, damage.reason] += damage.size

    def owner(self, record: Output | Lines | Log) -> Node:
        return self.tree.owner(record.ids, self._origins.of(record.resource).instance)

    def read_output(self, *, with_descendants: bool) -> None:
        """Counts each node's lines, and keeps the last ones of those that did not end well.

        A line is kept for the innermost such node or, `with_descendants`, as a span's tail has it.
        """
        tails = 0
        for item in self.items(["lines"]):
            if (output := output_of(item)) is None:
                continue
            self.start_ns = min(self.start_ns or output.time_ns, output.time_ns)
            self.end_ns = max(self.end_ns, output.time_ns)
            owner = self.owner(output)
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
        if node.outcome == "ok" and not node.hidden:
            return kept
        is_holed = node.has_gap or any(lane == "lines" for lane, _ in self.unreadable)
        is_shown_below = any(below.tail for below, depth in node.walk() if depth)
        if is_holed or not (kept or is_shown_below):
            return tail_lines(node.output) or kept
        return kept

    def explain(self, node: Node) -> tuple[Diagnosis | None, str]:
        """Why it failed, and its key lines."""
        if node.explained and (node.outcome == "failed" or node.hidden):
            return node.explained
        if node.outcome != "failed" and not node.hidden:
            return None, ""
        kept = node.tail.kept() if node.tail else None
        if node.exit and not node.hidden and (node.span is None or node.span.error is None):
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
        """From when a child was stopped, or else from when the call stalled."""
        stopped = snapshot_of(node.span, node.verdict.message) if node.span else None
        attributes = stopped or self._stalls.get(node)
        return parse(attributes) if attributes else None

    def ambiguous_lines(self, node: Node) -> list[Line]:
        return tail_lines(node.output, ambiguous=True)

    def _count_gap(self, event: host.Record) -> None:
        node = self.tree.owner_of(event)
        reason = str(event.attributes.get(Attr.GAP_REASON, "unknown"))
        gap = self.gaps.setdefault((node, reason), Gap(node, reason))
        node.has_gap |= not gap.is_recorded
        gap.lines += event.attributes.get(Attr.GAP_LINES, 0)
        gap.size += event.attributes.get(Attr.GAP_BYTES, 0)
        gap.spans += event.attributes.get(Attr.GAP_SPANS, 0)


def _quoted_on(owner: Node, with_descendants: bool) -> Iterator[Node]:
    is_in_call = False
    for node in owner.lineage():
        if is_in_call and node.kind != "call":
            continue  # What a call wrote is not the worker's.
        if is_quoted := node.outcome != "ok" or node.hidden:
            yield node
        if not with_descendants and (is_quoted or node.kind == "call"):
            return
        is_in_call |= node.kind == "call"


def as_json(report: RunReport, shown: Container[Node]) -> dict[str, Any]:
    nodes = [node for node in report.nodes() if node in shown]
    lists = {"workers": "worker", "calls": "call", "processes": "process", "spans": "span"}
    logs, spans, _ = report.backlog()
    return {
        "run_id": report.run_id,
        "directories": [str(part) for part in report.parts],
        "state": report.state,
        "start_ns": report.start_ns or None,
        "end_ns": report.end_ns or None,
        **{
            name: [_node_as_json(report, node) for node in nodes if node.kind == kind]
            for name, kind in lists.items()
        },
        "rollouts": [*map(values, report.rollouts)],
        "gaps": [
            {
                "span_id": hex_id(gap.node.ids.span_id, 16) or None,
                "reason": gap.reason,
                "recorded": gap.is_recorded,
                "lines": gap.lines or None,
                "bytes": gap.size or None,
                "spans": gap.spans or None,
            }
            for gap in report.gaps.values()
        ],
        "damage": [
            {"lane": lane, "reason": reason, "bytes": size}
            for (lane, reason), size in report.unreadable.items()
        ],
        "undelivered": {"logs": logs, "spans": spans},
    }


def _node_as_json(report: RunReport, node: Node) -> dict[str, Any]:
    # A process that has no span lies on the span of the node above it.
    parent_id = node.parent_id or (node.parent.ids.span_id if node.parent else 0)
    is_timed = node.ids.span_id and node.end_ns
    diagnosis, key_lines = report.explain(node)
    fields = {
        "name": node.name,
        "outcome": node.outcome,
        "message": (node.outcome != "ok" and node.verdict.message) or None,
        "cause": node.verdict.cause or None,
        "reason": diagnosis and diagnosis.reason,
        "origin": diagnosis and diagnosis.origin,
        "basis": diagnosis and diagnosis.basis,
        "fingerprint": diagnosis and diagnosis.fingerprint,
        "hidden": node.hidden,
        "key_lines": key_lines or None,
        "error_type": node.attributes.get(Attr.ERROR_TYPE),
        "call_id": node.attributes.get(Attr.CALL_ID),
        "rollout": node.rollout or None,
        "command": node.command or None,
        "pid": node.pid,
        "trace_id": hex_id(node.ids.trace_id, 32) or None,
        "span_id": hex_id(node.ids.span_id, 16) or None,
        "parent_span_id": hex_id(parent_id, 16) or None,
        "start_ns": node.start_ns,
        "end_ns": node.end_ns or None,
        "duration_seconds": (node.end_ns - node.start_ns) / 1e9 if is_timed else None,
        "reconstructed": bool(node.attributes.get(Attr.RECONSTRUCTED)),
        "exit": node.exit and node.exit.attributes,
        "stuck": hangs.sentence(snapshot) if (snapshot := report.snapshot(node)) else None,
        "lines": node.records,
        "last_lines": report.last_lines(node),
        "ambiguous_lines": report.ambiguous_lines(node),
    }
    if node.kind == "worker":
        fields["resource"] = node.resource
    return {name: plain(value) for name, value in fields.items()}
