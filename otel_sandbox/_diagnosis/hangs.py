"""Where a call was stuck: a snapshot of the processes below it, as data, in words and as an event.

Each process and each stack is one JSON text in an array. So a limit on an attribute's length
costs the longest stacks, and not the whole snapshot.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, Literal, NamedTuple

from otel_sandbox._diagnosis.reading import PYTHON_LIBRARY
from otel_sandbox._schema import Attr, Attributes

Trigger = Literal["timeout", "cancelled", "stall"]

# For each kind of wait: the words, and those that bring in its target. The first kinds are the
# likeliest to be the cause of a hang, and the last ones to be only its effect.
_WORDS: Final = {
    "stopped": ("stopped by a signal", ""),
    "computing": ("computing", ""),
    "disk": ("waiting for a disk or a file system", ""),
    "elsewhere": ("waiting for a command that runs elsewhere", ""),
    "terminal": ("waiting for input from a terminal", ""),
    "connect": ("waiting for a socket to connect", " to {}"),
    "socket": ("waiting on a socket", " to {}"),
    "file_lock": ("waiting for a file lock", " on {}"),
    "stdin": ("waiting for input on stdin", ""),
    "lock": ("waiting for a lock", ""),
    "accept": ("waiting for a connection", " on {}"),
    "sleep": ("sleeping", ""),
    "full_pipe": ("waiting to write to a full pipe", " ({})"),
    "signal": ("waiting for a signal", ""),
    "events": ("waiting for events", ""),
    "": ("waiting", ""),
    "pipe": ("waiting on a pipe", " ({})"),
    "child": ("waiting for a child", ""),
}
_RANK: Final = {kind: rank for rank, kind in enumerate(_WORDS)}
# What a thread pool's idle members, and a runtime's own threads, do all day.
_IDLE: Final = ("lock", "sleep", "signal", "events", "")
_MAX_NAMED: Final = 3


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


def sentence(snapshot: Snapshot) -> str:
    """Such as "python (pid 41) was waiting for a lock in main (job.py:3), and had been silent for
    28 s." Empty if the snapshot holds nothing.
    """
    silence = "" if (snapshot.silent_for or 0) < 0.1 else _seconds(snapshot.silent_for or 0)
    if not (stuck := culprits(snapshot)):
        return silence and f"It had been silent for {silence}."
    first, *others = (f"{p.name} (pid {p.pid}) was {activity(p)}" for p in stuck[:_MAX_NAMED])
    text = first + (silence and f", and had been silent for {silence}")
    if more := len(stuck[_MAX_NAMED:]) + snapshot.omitted:
        others.append(f"{more} more {'process was' if more == 1 else 'processes were'} alive")
    return "; ".join([text, *others]) + "."


def gist(snapshot: Snapshot) -> str:
    """What tells one hang from another, with or without stacks: who waited, and for what."""
    return "".join(f"{process.name} {process.wait.kind}" for process in culprits(snapshot)[:1])


def culprits(snapshot: Snapshot) -> list[Process]:
    """The processes that are not merely waiting for their children, the likeliest cause first."""
    parents = {process.parent for process in snapshot.processes}
    for_children = ("child", "pipe", "signal", "")

    def rank(process: Process) -> tuple[bool, int]:
        # A parent that sleeps or polls may be waiting for its children too.
        may_wait = process.pid in parents and process.wait.kind in ("sleep", "events")
        return may_wait, _RANK.get(process.wait.kind, _RANK[""])

    stuck = (
        p for p in snapshot.processes if not (p.pid in parents and p.wait.kind in for_children)
    )
    return sorted(stuck, key=rank)


def activity(process: Process) -> str:
    """Such as "waiting for a lock in acquire_twice (job.py:3)"."""
    text = wait_words(process.wait)
    if frame := _own_frame(process):
        text += f" in {frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})"
    busy = [wait for wait in process.other_waits if wait.kind not in _IDLE]
    if busy and process.wait.kind in _IDLE:
        other = min(busy, key=lambda wait: _RANK.get(wait.kind, _RANK[""]))
        text += f", with another thread {wait_words(other)}"
    return text


def wait_words(wait: Wait) -> str:
    words, target = _WORDS.get(wait.kind, _WORDS[""])
    return words + (wait.target and target.format(wait.target))


def _own_frame(process: Process) -> Frame | None:
    """The main thread's innermost frame that is no library's, or else its innermost."""
    frames = main_frames(process)
    own = (frame for frame in frames if not PYTHON_LIBRARY.search(frame.file))
    return next(own, frames[0] if frames else None)


def main_frames(process: Process) -> tuple[Frame, ...]:
    frames = next((stack.frames for stack in process.stacks if stack.thread == process.pid), ())
    # A forked child's outer frames are its parent's, and say nothing of where the child is.
    fork = next((n for n, f in enumerate(frames) if f.file.endswith("/popen_fork.py")), None)
    return frames[:fork]


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"


def event_attributes(snapshot: Snapshot) -> dict[str, Any]:
    """Those of `sandbox.process.snapshot`, with the sentence for whoever reads the raw event."""
    stacks = [
        _encode({"pid": process.pid, "thread": stack.thread, "frames": stack.frames})
        for process in snapshot.processes
        for stack in process.stacks
    ]
    values = {
        Attr.SNAPSHOT_SUMMARY: sentence(snapshot),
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
