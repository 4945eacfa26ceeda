"""Where a call was stuck, in words: which process of a snapshot matters, and what it waited for."""

from __future__ import annotations

from typing import Any, Final

from otel_sandbox._diagnosis import snapshot as snapshots
from otel_sandbox._diagnosis.line_kinds import PYTHON_LIBRARY
from otel_sandbox._diagnosis.snapshot import Frame, Process, Snapshot, Wait
from otel_sandbox._schema import Attr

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


def event_attributes(snapshot: Snapshot) -> dict[str, Any]:
    """Those of `sandbox.process.snapshot`, with the sentence for whoever reads the raw event."""
    return {Attr.SNAPSHOT_SUMMARY: sentence(snapshot), **snapshots.to_attributes(snapshot)}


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
    if frame := own_frame(process):
        text += f" in {frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})"
    busy = [wait for wait in process.other_waits if wait.kind not in _IDLE]
    if busy and process.wait.kind in _IDLE:
        other = min(busy, key=lambda wait: _RANK.get(wait.kind, _RANK[""]))
        text += f", with another thread {wait_words(other)}"
    return text


def wait_words(wait: Wait) -> str:
    words, target = _WORDS.get(wait.kind, _WORDS[""])
    return words + (wait.target and target.format(wait.target))


def own_frame(process: Process) -> Frame | None:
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
