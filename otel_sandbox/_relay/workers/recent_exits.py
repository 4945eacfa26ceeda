"""A worker's death is learned from the system and from its parent, and is told only once."""

from __future__ import annotations

from collections import OrderedDict
from typing import Final

from otel_sandbox._relay.workers.identity import ProcessKey
from otel_sandbox._schema import ProcessExit

MAX_EXITS: Final = 1024


class RecentExits:
    """The exits that one source has reported, kept until the other source comes to them."""

    def __init__(self) -> None:
        self._by_process: OrderedDict[ProcessKey, tuple[int, ProcessExit]] = OrderedDict()

    def add(self, process: ProcessKey, exit: ProcessExit, time_ns: int) -> None:
        self._by_process.pop(process, None)
        self._by_process[process] = (time_ns, exit)
        if len(self._by_process) > MAX_EXITS:
            self._by_process.popitem(last=False)

    def take(self, process: ProcessKey, since_ns: int) -> ProcessExit | None:
        """An exit from before `since_ns` was that of an earlier process with the same pid."""
        time_ns, exit = self._by_process.pop(process, (0, None))
        return exit if time_ns >= since_ns else None
