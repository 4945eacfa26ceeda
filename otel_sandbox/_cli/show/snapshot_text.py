"""A snapshot for a person to read: its sentence, and its processes as a tree."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from otel_sandbox._console import DIM, YELLOW, Terminal, escaped, size
from otel_sandbox._diagnosis import hangs
from otel_sandbox._diagnosis.hangs import Snapshot

_MAX_PROCESSES: Final = 12
_MAX_FRAMES: Final = 5


def snapshot_lines(snapshot: Snapshot, terminal: Terminal) -> Iterator[str]:
    label = "Stalled: " if snapshot.trigger == "stall" else "Stuck: "
    yield terminal.paint(escaped(label + hangs.sentence(snapshot)), YELLOW)
    culprit = next(iter(hangs.culprits(snapshot)), None)
    for process, depth in list(snapshot.tree())[:_MAX_PROCESSES]:
        indent = "  " * (depth + 1)
        facts = (
            f"{process.name} (pid {process.pid})",
            hangs.wait_words(process.wait),
            f"{process.cpu_time:.2f} s of CPU",
            size(process.memory),
        )
        dot = terminal.glyphs(" · ", DIM)
        yield indent + dot.join(terminal.paint(escaped(fact), DIM) for fact in facts)
        if process is culprit:
            for function, file, line in hangs.main_frames(process)[:_MAX_FRAMES]:
                yield terminal.paint(escaped(f"{indent}  at {function} ({file}:{line})"), DIM)
