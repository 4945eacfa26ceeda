"""A run's workers, calls and children as a tree, from its spans and exit events."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from otel_sandbox._diagnosis.commands import command_of
from otel_sandbox._diagnosis.outcome import (
    ExitEvent,
    Outcome,
    SpanState,
    Verdict,
    judge_exit,
    judge_span,
    worker_end,
)
from otel_sandbox._diagnosis.tail import Tail
from otel_sandbox._schema import (
    NO_SPAN,
    STATUS_ERROR,
    Attr,
    Attributes,
    Event,
    Log,
    Span,
    SpanIds,
    called_tool,
    is_tool_call,
)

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
    def rollout(self) -> str:
        return str(self.attributes.get(Attr.ROLLOUT, ""))

    @property
    def command(self) -> str:
        processes = (child.attributes for child in self.children if child.kind == "process")
        return command_of(self.attributes, processes if self.kind == "call" else ())

    @property
    def output(self) -> Attributes:
        """The attributes of its `sandbox.output` event."""
        events = self.span.events if self.span else ()
        return {k: v for e in events if e.name == Event.OUTPUT for k, v in e.attributes.items()}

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
    """Give it every span, and then `link` it."""

    def __init__(self) -> None:
        self._by_span: dict[tuple[int, int], Node] = {}
        self._workers: dict[str, Node] = {}
        self._failed_processes: dict[tuple[object, object], list[Node]] = {}  # by worker and pid

    @property
    def workers(self) -> list[Node]:
        return sorted(self._workers.values(), key=lambda worker: worker.start_ns)

    def add(self, span: Span) -> None:
        known = self._by_span.get(span.ids[:2])
        # A start can be repeated, and an end resent. The first failure stands.
        has_failed = known and known.span and known.span.error is not None
        if not (known and known.end_ns and (has_failed or span.status != STATUS_ERROR)):
            self._by_span[span.ids[:2]] = _from_span(span)

    def owner(self, ids: SpanIds, resource: Attributes, time_ns: int) -> Node:
        """The node on whose span a record lies, or else its worker."""
        return self._by_span.get(ids[:2]) or self._worker(resource, time_ns)

    def link(self, ends: Iterable[Log]) -> None:
        """Judges every node. `ends` are the events of exits and of the ends of capture."""
        for node in self._by_span.values():
            parent = self._by_span.get((node.ids.trace_id, node.parent_id))
            if parent is None or node in parent.lineage():
                parent = self._worker(node.resource, node.start_ns)
            _add_child(parent, node)
            if node.kind == "process" and node.span and node.span.error is not None:
                key = (node.resource.get(Attr.INSTANCE_ID), node.pid)
                self._failed_processes.setdefault(key, []).append(node)
        # For a worker, its own ends. For a call, its children's.
        bearing: dict[Node | None, list[ExitEvent]] = {}
        for log in ends:
            exit = ExitEvent(log.attributes, log.time_ns, log.body, log.severity)
            process = self._place(log, exit) if log.event_name == Event.EXIT else None
            if process is None or process.kind == "worker" or exit.of_worker:
                bearing.setdefault(self._worker(log.resource, log.time_ns), []).append(exit)
            else:
                bearing.setdefault(process.call, []).append(exit)
        for worker in self.workers:
            nodes = [node for node, _ in worker.walk()]
            last_call_ns = max((node.start_ns for node in nodes if node.kind == "call"), default=0)
            if end := worker_end(bearing.get(worker, ()), last_call_ns):
                worker.verdict = judge_exit(end)
            for node in nodes:
                node.children.sort(key=lambda child: child.start_ns)
                if node is not worker:
                    node.verdict = _judge(node, bearing.get(node, []), gone=end is not None)

    def _worker(self, resource: Attributes, time_ns: int) -> Node:
        key = str(resource.get(Attr.INSTANCE_ID, ""))
        if key not in self._workers:
            name = str(resource.get(Attr.SERVICE_NAME, ""))
            name = "worker" if name.startswith("unknown_service") else name or "worker"
            pid = resource.get(Attr.PID)
            self._workers[key] = Node("worker", name, resource, time_ns, pid=pid, is_process=True)
        return self._workers[key]

    def _place(self, log: Log, exit: ExitEvent) -> Node:
        """Gives the exit to the node of its process."""
        node = self.owner(log.ids, log.resource, log.time_ns)
        pid = log.attributes.get(Attr.PID)
        if exit.of_worker:
            # The event lies on the call that the death cut short, and tells of what is around it.
            node = next(above for above in node.lineage() if above.is_process)
        elif node.kind == "call" and pid is not None:
            self._clear_session(node, pid, log)
        is_unclaimed = node.pid is None and (node.exit is None or pid is None)
        if not node.is_process or not (is_unclaimed or node.pid == pid):
            # A process with no span of its own: a pool's, or a worker under a shell.
            name = str(log.attributes.get(Attr.EXECUTABLE, "process"))
            node = _add_child(node, Node("process", name, log.resource, log.time_ns))
        node.exit, node.pid, node.end_ns = exit, pid, node.end_ns or log.time_ns
        return node

    def _clear_session(self, call: Node, pid: int, log: Log) -> None:
        """A session's death is this call's. Its span stays, with the lines of the first call."""
        for node in self._failed_processes.get((log.resource.get(Attr.INSTANCE_ID), pid), ()):
            died_in_call = node.start_ns <= log.time_ns and call.start_ns <= node.end_ns
            if died_in_call and node.span and not node.exit and node not in call.lineage():
                node.span = node.span._replace(error=None)


def _judge(node: Node, exits: list[ExitEvent], *, gone: bool) -> Verdict:
    if node.span is not None and (node.exit is None or node.span.error is not None):
        return judge_span(node.span, exits, gone=gone)
    assert node.exit is not None
    if node.span and node.span.ended and node.exit.attributes.get(Attr.KILLED_BY_WORKER):
        return Verdict("ok")  # A pool stops its workers so, and their spans say that it is fine.
    return judge_exit(node.exit)


def _add_child(parent: Node, child: Node) -> Node:
    child.parent = parent
    parent.children.append(child)
    return child


def _from_span(span: Span) -> Node:
    attributes = span.attributes
    node = Node("span", span.name, span.resource, span.start_ns, span.end_ns, span.ids)
    error = span.status_message if span.status == STATUS_ERROR else None
    node.span = SpanState(bool(span.end_ns), error, attributes, span.events)
    node.parent_id, node.pid = span.parent_id, attributes.get(Attr.PID)
    if is_tool_call(attributes):
        node.kind, node.name = "call", called_tool(span.name, attributes)
    elif Attr.PID in attributes or Attr.EXECUTABLE in attributes:
        node.kind, node.exit = "process", next(iter(node.span.exits), None)
    node.is_process = node.pid is not None or node.kind == "process"
    return node
