"""The peak of memory that this process's children start with, which says nothing about them."""

from __future__ import annotations

import contextlib
import resource
from typing import Final

from otel_sandbox._diagnosis.exit_report import peak_memory

# The kernel sums its counts of pages lazily, so two readings of one peak differ a little.
_SLACK: Final = 1.125


class InheritedPeak:
    def __init__(self) -> None:
        self._known = 0

    def compared_with(self, usage: resource.struct_rusage) -> int:
        """In bytes. A peak only rises, so it is read again only for a child that seems above it."""
        if peak_memory(usage) > self._known:
            self._known = _own_peak()
        return self._known


def _own_peak() -> int:
    # This one starts at the peak of whatever started us, which our children do not inherit.
    peak = peak_memory(resource.getrusage(resource.RUSAGE_SELF))
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"VmHWM:"):
                return min(peak, int(int(line.split()[1]) * 1024 * _SLACK))
    return peak
