"""A run's calls, children and workers as a tree, from its spans and exit events. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final, Literal

from otel_sandbox._journal.folder import State
from otel_sandbox._journal.tails import Tail
from otel_sandbox._schema import (
    INFO,
    NO_SPAN,
    STATUS_ERROR,
    Attr,
    Attributes,
    Event,
    Log,
    Span,
    SpanIds,
    called_tool,
    fails_call,
    is_tool_call,
)

Kind = Literal["worker", "call", "process", "span"]
Outcome = Literal["ok", "failed", "running", "unknown"]

# What a worker with no exit event is taken to be. One that uninstalled has none.
_UNTOLD: Final[Mapping[State, Outcome]] = {
    "live": "running",
    "finished": "ok",
    "abandoned": "unknown",
}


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
    outcome: Outcome = "ok"
    message: str = ""
    error_type: str = ""
    call_id: str = ""
    pid: int | None = None
    is_process: bool = False  # a worker is one, and so is a call under `run --tool`
    is_reconstructed: bool = False
    exit: Attributes | None = None
    recorded_tails: Attributes = field(default_factory=dict)  # of its `sandbox.output` event
    records: int = 0
    has_gap: bool = False
    tail: Tail | None = None
    parent: Node | None = None
    children: list[Node] = field(default_factory=list)

    def fail(self, message: str) -> None:
        self.outcome = "failed"
        self.message = self.message or message

    def lineage(self) -> Iterator[Node]:
        """This step and those above it."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def walk(self) -> Iterator[tuple[Node, int]]:
        """This step and those below it, each with its depth, in the order they are shown."""
        stack = [(self, 0)]
        while stack:
            node, depth = stack.pop()
            yield node, depth
            stack += [(child, depth + 1) for child in reversed(node.children)]


class Tree:
    """Give it every span, then `link` it with the exit events."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._by_span: dict[tuple[int, int], Node] = {}
        self._workers: dict[str, Node] = {}

    @property
    def workers(self) -> list[Node]:
        return sorted(self._workers.values(), key=lambda worker: worker.start_ns)

    def add(self, span: Span) -> None:
        known = self._by_span.get(span.ids[:2])
        # A start can be repeated, and an end resent. The first failure stands.
        if known and known.end_ns and (known.outcome == "failed" or span.status != STATUS_ERROR):
            return
        self._by_span[span.ids[:2]] = _from_span(span, self._state)

    def owner(self, ids: SpanIds, resource: Attributes, time_ns: int) -> Node:
        """The step on whose span a record lies, or else its worker."""
        return self._by_span.get(ids[:2]) or self._worker(resource, time_ns)

    def link(self, exits: Iterable[Log]) -> None:
        for node in self._by_span.values():
            parent = self._by_span.get((node.ids.trace_id, node.parent_id))
            if parent is None or node in parent.lineage():
                parent = self._worker(node.resource, node.start_ns)
            _add_child(parent, node)
        for exit in exits:
            self._add_exit(exit)
        for node in [node for worker in self.workers for node, _ in worker.walk()]:
            node.children.sort(key=lambda child: child.start_ns)
            if node.kind == "process" and node.exit and fails_call(node.exit):
                call = next((above for above in node.lineage() if above.kind == "call"), None)
                if call is not None:
                    call.fail(node.message)

    def _worker(self, resource: Attributes, time_ns: int) -> Node:
        key = str(resource.get(Attr.INSTANCE_ID, ""))
        if key not in self._workers:
            name = str(resource.get(Attr.SERVICE_NAME, ""))
            name = "worker" if name.startswith("unknown_service") else name or "worker"
            worker = self._workers[key] = Node("worker", name, resource, time_ns, is_process=True)
            worker.outcome, worker.pid = _UNTOLD[self._state], resource.get(Attr.PID)
        return self._workers[key]

    def _add_exit(self, exit: Log) -> None:
        node = self.owner(exit.ids, exit.resource, exit.time_ns)
        pid = exit.attributes.get(Attr.PID)
        if exit.attributes.get(Attr.EXIT_OF_WORKER):
            # The event lies on the call that the death cut short, and tells of what is around it.
            node = next(above for above in node.lineage() if above.is_process)
        is_unclaimed = node.pid is None and (node.exit is None or pid is None)
        if not node.is_process or not (is_unclaimed or node.pid == pid):
            # A process with no span of its own: a pool's, or a worker under a shell.
            name = str(exit.attributes.get(Attr.EXECUTABLE, "process"))
            node = _add_child(
                node, Node("process", name, exit.resource, exit.time_ns, exit.time_ns)
            )
        node.exit, node.pid = exit.attributes, pid
        node.end_ns = node.end_ns or exit.time_ns
        if exit.severity > INFO:
            node.fail(exit.body)
        elif node.outcome != "failed":
            node.outcome = "ok"


def _add_child(parent: Node, child: Node) -> Node:
    child.parent = parent
    parent.children.append(child)
    return child


def _from_span(span: Span, state: State) -> Node:
    attributes = span.attributes
    node = Node("span", span.name, span.resource, span.start_ns, span.end_ns, span.ids)
    if is_tool_call(span.attributes):
        node.kind = "call"
        node.name = called_tool(span.name, attributes)
    elif Attr.PID in attributes or Attr.EXECUTABLE in attributes:
        node.kind = "process"
    node.parent_id = span.parent_id
    node.pid = attributes.get(Attr.PID)
    node.is_process = node.pid is not None or node.kind == "process"
    node.call_id = str(attributes.get(Attr.CALL_ID, ""))
    node.error_type = str(attributes.get(Attr.ERROR_TYPE, ""))
    node.is_reconstructed = bool(attributes.get(Attr.RECONSTRUCTED))
    if span.status == STATUS_ERROR:
        node.fail(span.status_message or node.error_type)
    elif not span.end_ns:
        node.outcome = "running" if state == "live" else "unknown"
    for event in span.events:
        if event.name == Event.OUTPUT:
            node.recorded_tails = {**node.recorded_tails, **event.attributes}
        elif event.name == Event.EXIT and node.kind == "process":
            node.exit = node.exit or event.attributes
        elif event.name == Event.EXIT and node.kind == "call" and fails_call(event.attributes):
            node.outcome = "failed"  # The library that owns the span may have called it OK.
    return node
