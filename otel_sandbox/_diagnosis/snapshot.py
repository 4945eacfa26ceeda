"""A snapshot of the processes below a call: as data, and as the attributes of its event.

Each process and each stack is one JSON text in an array. So a limit on an attribute's length
costs the longest stacks, and not the whole snapshot.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from otel_sandbox._schema import Attr, Attributes

Trigger = Literal["timeout", "cancelled", "stall"]


class Frame(NamedTuple):
    function: str
    file: str
    line: int


class Wait(NamedTuple):
    """What a thread is doing. An empty `kind` means that the system does not show it."""

    # computing, stdin, terminal, socket, connect, accept, pipe, full_pipe, lock, file_lock, sleep,
    # child, signal, events, disk, stopped, or elsewhere for a client such as `docker exec`
    kind: str = ""
    target: str = ""  # a socket's `address:port`, or a file's path


class Stack(NamedTuple):
    thread: int
    frames: tuple[Frame, ...]  # innermost first


class Process(NamedTuple):
    pid: int
    parent: int
    name: str
    state: str  # running, sleeping, disk or stopped
    cpu_time: float  # seconds, with those of the children that it has reaped
    memory: int  # resident bytes
    wait: Wait = Wait()  # of its main thread
    other_waits: tuple[Wait, ...] = ()  # of its other threads, each once
    stacks: tuple[Stack, ...] = ()  # the main thread's first


class Snapshot(NamedTuple):
    trigger: str
    processes: tuple[Process, ...]
    silent_for: float | None = None  # seconds since the last output
    omitted: int = 0  # processes that are not listed

    def tree(self) -> Iterator[tuple[Process, int]]:
        """Each process with its depth, parents first."""
        left = {process.pid: process for process in self.processes}
        tops = [process for process in left.values() if process.parent not in left]
        stack = [(process, 0) for process in reversed(tops)]
        while stack:
            process, depth = stack.pop()
            yield left.pop(process.pid), depth
            stack += [(p, depth + 1) for p in reversed(left.values()) if p.parent == process.pid]

    def with_text(self, change: Callable[[str], str]) -> Snapshot:
        """With `change` applied to all text that the workload chose, as for redaction."""

        def wait(old: Wait) -> Wait:
            return Wait(old.kind, old.target and change(old.target))

        def stack(old: Stack) -> Stack:
            frames = (Frame(change(f.function), change(f.file), f.line) for f in old.frames)
            return Stack(old.thread, tuple(frames))

        processes = (
            old._replace(
                name=change(old.name),
                wait=wait(old.wait),
                other_waits=tuple(map(wait, old.other_waits)),
                stacks=tuple(map(stack, old.stacks)),
            )
            for old in self.processes
        )
        return self._replace(processes=tuple(processes))


def to_attributes(snapshot: Snapshot) -> dict[str, Any]:
    stacks = [
        _encode({"pid": process.pid, "thread": stack.thread, "frames": stack.frames})
        for process in snapshot.processes
        for stack in process.stacks
    ]
    values = {
        Attr.SNAPSHOT_TRIGGER: snapshot.trigger,
        Attr.SNAPSHOT_PROCESSES: [*map(_encode_process, snapshot.processes)],
        Attr.SNAPSHOT_STACKS: stacks or None,
        Attr.SNAPSHOT_SILENT_FOR: snapshot.silent_for,
        Attr.SNAPSHOT_OMITTED: snapshot.omitted or None,
    }
    return {name: value for name, value in values.items() if value is not None}


def _encode_process(process: Process) -> str:
    fields = {name: getattr(process, name) for name in Process._fields[:6]}
    waits = {
        "wait": process.wait.kind,
        "target": process.wait.target,
        "other_waits": process.other_waits,
    }
    return _encode(fields | {name: value for name, value in waits.items() if value})


def _encode(fields: dict[str, Any]) -> str:
    return json.dumps(fields, ensure_ascii=False)


def parse(attributes: Attributes) -> Snapshot:
    """Never raises: whatever is cut short or malformed is left out."""
    stacks = _decoded(attributes.get(Attr.SNAPSHOT_STACKS), _stack)
    processes = (
        process._replace(stacks=tuple(stack for pid, stack in stacks if pid == process.pid))
        for process in _decoded(attributes.get(Attr.SNAPSHOT_PROCESSES), _process)
    )
    silent_for = attributes.get(Attr.SNAPSHOT_SILENT_FOR)
    omitted = attributes.get(Attr.SNAPSHOT_OMITTED)
    return Snapshot(
        str(attributes.get(Attr.SNAPSHOT_TRIGGER, "")),
        tuple(processes),
        silent_for if isinstance(silent_for, int | float) and 0 <= silent_for < 1e9 else None,
        omitted if isinstance(omitted, int) else 0,
    )


def _decoded(texts: object, build: Callable[[Any], Any]) -> list[Any]:
    items = []
    for text in texts if isinstance(texts, Sequence) else ():
        try:
            items.append(build(json.loads(text, parse_constant=int)))
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            continue
    return items


def _process(fields: Any) -> Process:
    return Process(
        int(fields["pid"]),
        int(fields["parent"]),
        str(fields["name"]),
        str(fields["state"]),
        float(fields["cpu_time"]),
        int(fields["memory"]),
        Wait(str(fields.get("wait", "")), str(fields.get("target", ""))),
        tuple(Wait(str(kind), str(target)) for kind, target in fields.get("other_waits", ())),
    )


def _stack(fields: Any) -> tuple[int, Stack]:
    frames = (Frame(str(name), str(file), int(line)) for name, file, line in fields["frames"])
    return int(fields["pid"]), Stack(int(fields["thread"]), tuple(frames))
