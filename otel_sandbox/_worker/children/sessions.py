"""Children that the program names by their pid, or by anything that has one."""

from __future__ import annotations

from otel_sandbox._worker.calls import Call
from otel_sandbox._worker.children.child import unreported


def attach(call: Call, pid: int) -> None:
    """`call` uses that child from now on. A process that is not watched is left alone."""
    if (child := unreported.get(pid)) is not None:
        child.use(call)
