"""The store's workers, rollouts, calls and children as a tree, for `show` and the view.

The outcomes of workers and calls, and the verdicts, are the stored ones.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from otel_sandbox._diagnosis.failure import Diagnosis
from otel_sandbox._diagnosis.outcome import (
    ExitEvent,
    Outcome,
    SpanState,
    Verdict,
    judge_exit,
    judge_span,
)
from otel_sandbox._diagnosis.panes import command_of
from otel_sandbox._diagnosis.tail import Tail
from otel_sandbox._schema import NO_SPAN, Attr, Attributes, Event, SpanIds
from otel_sandbox.host._model import Record, Rollout
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.outcomes import diagnosis_from
from otel_sandbox.host._store.output import events_named
from otel_sandbox.host._store.rollouts import ROLLOUTS, rollout_from
from otel_sandbox.host._store.spans import Standing, span_state

Kind = Literal["worker", "call", "process", "span"]


@dataclass(eq=False, slots=True)
class Node:
    """A worker, a tool call, a process, or another span."""

    kind: Kind
    name: str
    resource: Attributes
    start_ns: int
    end_ns: int = 0
    ids: SpanIds = NO_SPAN
    parent_id: int = 0
    span: SpanState | None = None
    verdict: Verdict = Verdict("running")  # noqa: RUF009
    explained: tuple[Diagnosis, str] | None = None  # why it failed, if the store has judged it
    judged: Rollout | None = None  # of a rollout's span
    is_assumed: bool = False  # a child whose span has not arrived, so its call is a guess
    pid: int | None = None
    is_process: bool = False  # a worker is one, and so is a call under `run --tool`
    exit: ExitEvent | None = None  # of this very process
    records: int = 0
    has_gap: bool = False
    tail: Tail | None = None
    parent: Node | None = None
    children: list[Node] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome:
        return self.verdict.outcome

    @property
    def attributes(self) -> Attributes:
        return self.span.attributes if self.span else {}

    @property
    def hidden(self) -> bool:
        return self.outcome == "ok" and Attr.HIDDEN in self.attributes

    @property
    def rollout(self) -> str:
        return str(self.attributes.get(Attr.ROLLOUT, ""))

    @property
    def command(self) -> str:
        processes = (child.attributes for child in self.children if child.kind == "process")
        return command_of(self.attributes, processes if self.kind == "call" else ())

    @property
    def output(self) -> Attributes:
        """The attributes of its `sandbox.output` event."""
        return self.span.output if self.span else {}

    @property
    def dead_pid(self) -> int | None:
        """The process whose death ended it: its own, or its worker's."""
        deaths = [self.exit, *(e for e in (self.span.exits if self.span else ()) if e.of_worker)]
        return next((exit.attributes.get(Attr.PID) for exit in deaths if exit), None)

    @property
    def call(self) -> Node | None:
        """The nearest call above it."""
        above = self.parent.lineage() if self.parent else ()
        return next((node for node in above if node.kind == "call"), None)

    @property
    def outlived_call(self) -> bool:
        return (call := self.call) is not None and 0 < call.end_ns < self.end_ns

    def lineage(self) -> Iterator[Node]:
        """This node and those above it."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def walk(self) -> Iterator[tuple[Node, int]]:
        """This node and those below it, each with its depth, parents first."""
        stack = [(self, 0)]
        while stack:
            node, depth = stack.pop()
            yield node, depth
            stack += [(child, depth + 1) for child in reversed(node.children)]


class CallTree:
    def __init__(self, db: sqlite3.Connection, spans: Iterable[sqlite3.Row] | None = None) -> None:
        """Of these rows of `spans`, or else of the whole store."""
        self._db = db
        self._workers: dict[str, Node] = {}
        is_whole = spans is None
        query = "SELECT * FROM spans WHERE standing > ? ORDER BY id"
        rows = list(db.execute(query, (Standing.CHILD,)) if spans is None else spans)
        of_spans = f"WHERE id IN {EACH}" * (not is_whole)
        chosen = [each(row["worker"] for row in rows)] * (not is_whole)
        workers = {
            row["id"]: self._add_worker(row)
            for row in db.execute(f"SELECT * FROM workers {of_spans} ORDER BY id", chosen)
        }
        by_key = {row["id"]: _from_row(row, workers[row["worker"]].resource) for row in rows}
        self._by_span = {node.ids[:2]: node for node in by_key.values()}
        for row in rows:
            node = by_key[row["id"]]
            parent = self._by_span.get((node.ids.trace_id, node.parent_id))
            parent = parent or by_key.get(row["owner"])
            is_circle = parent is not None and node in parent.lineage()
            _add_child(workers[row["worker"]] if is_circle or not parent else parent, node)
        for row in db.execute(f"{ROLLOUTS} AND span IN {EACH}", (each(by_key),)):
            by_key[row["span"]].judged = rollout_from(row)
        for record in events_named(db, Event.EXIT, None if is_whole else by_key):
            self._place(record)
        for worker in self._workers.values():
            for node, _ in worker.walk():
                node.children.sort(key=lambda child: child.start_ns)
                if node.kind not in ("worker", "call"):
                    node.verdict = _judge(node, gone=worker.outcome != "running")

    @property
    def workers(self) -> list[Node]:
        return sorted(self._workers.values(), key=lambda worker: worker.start_ns)

    def owner(self, ids: SpanIds, instance: str) -> Node:
        """The node on whose span a record lies, or else its worker."""
        if node := self._by_span.get(ids[:2]):
            return node
        return self._workers.get(instance) or self._worker(instance, {}, 0)

    def owner_of(self, record: Record) -> Node:
        return self.owner(ids_of(record.trace_id, record.span_id), record.worker)

    def _add_worker(self, row: sqlite3.Row) -> Node:
        node = self._worker(row["instance"], json.loads(row["resource"]), row["first_ns"] or 0)
        query = "SELECT cause FROM failures WHERE kind = 'worker' AND subject = ?"
        failure = self._db.execute(query, (row["id"],)).fetchone()
        node.verdict = Verdict(row["outcome"], failure[0] if failure else "", row["explanation"])
        return node

    def _worker(self, instance: str, resource: Attributes, time_ns: int) -> Node:
        name = str(resource.get(Attr.SERVICE_NAME, ""))
        name = "worker" if name.startswith("unknown_service") else name or "worker"
        node = Node("worker", name, resource, time_ns, pid=resource.get(Attr.PID), is_process=True)
        return self._workers.setdefault(instance, node)

    def _place(self, record: Record) -> None:
        """Gives an exit to the node of its process."""
        attributes = {k: v for k, v in record.attributes.items() if k != Attr.UID}
        exit = ExitEvent(attributes, record.time_ns, record.body, record.severity)
        node, pid = self.owner_of(record), attributes.get(Attr.PID)
        if exit.of_worker:
            # The event lies on the call that the death cut short, and tells of what is around it.
            node = next(above for above in node.lineage() if above.is_process)
        is_unclaimed = node.pid is None and (node.exit is None or pid is None)
        if not node.is_process or not (is_unclaimed or node.pid == pid):
            # A process with no span of its own: a pool's, a session, or a worker under a shell.
            name = str(attributes.get(Attr.EXECUTABLE, "process"))
            node = _add_child(node, Node("process", name, node.resource, record.time_ns))
        node.exit, node.pid, node.end_ns = exit, pid, node.end_ns or record.time_ns


def ids_of(trace_id: str | None, span_id: str | None) -> SpanIds:
    return SpanIds(int(trace_id or "0", 16), int(span_id or "0", 16))


def _judge(node: Node, *, gone: bool) -> Verdict:
    span, exit = node.span, node.exit
    if span is not None and (exit is None or span.error is not None):
        # A session's span is under the call that started it, and its exit on the one it failed.
        is_session = not exit and node.pid and node.outlived_call
        if is_session and Attr.RECONSTRUCTED not in span.attributes:
            return Verdict("ok")
        return judge_span(span, gone=gone)
    assert exit is not None
    # Such a span knows better: a pool has stopped its worker, or `grep` has only answered.
    is_stopped = exit.attributes.get(Attr.KILLED_BY_WORKER)
    if span and span.ended and (is_stopped or Attr.EXIT_CODE in span.attributes):
        return Verdict("ok")
    return judge_exit(exit)


def _add_child(parent: Node, child: Node) -> Node:
    child.parent = parent
    parent.children.append(child)
    return child


def _from_row(row: sqlite3.Row, resource: Attributes) -> Node:
    span, ids = span_state(row), ids_of(row["trace_id"], row["span_id"])
    node = Node("span", row["name"], resource, row["start_ns"], row["end_ns"] or 0, ids, span=span)
    node.parent_id, node.pid = int(row["parent_id"] or "0", 16), span.attributes.get(Attr.PID)
    node.is_assumed = row["standing"] == Standing.CHILD
    if row["reason"]:
        node.explained = diagnosis_from(row), row["key_lines"]
    if row["tool"] is not None:
        node.kind, node.name = "call", row["tool"]
        node.verdict = Verdict(row["outcome"], row["cause"], row["explanation"])
    elif Attr.PID in span.attributes or Attr.EXECUTABLE in span.attributes or node.is_assumed:
        node.kind, node.exit = "process", next(iter(span.exits), None)
    node.is_process = node.pid is not None or node.kind == "process"
    return node
