"""A sender's hold on a run: the locks of its folders, and their cursors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from otel_sandbox._journal.folder import Cursors, Lane, SenderLock, acknowledged, is_run, lane_end
from otel_sandbox._journal.memory import MemoryLanes, Source


class Claims:
    """The folders of one run, each held under its sender lock with its cursors open."""

    def __init__(
        self, directories: Callable[[], Sequence[Path]], memory: MemoryLanes | None
    ) -> None:
        self.memory = memory
        self._directories = directories
        self._lock = threading.Lock()
        self._held = ExitStack()
        self._cursors: dict[Path, Cursors] = {}
        self._released = False

    def folders(self) -> list[Path]:
        """Those that still exist: a workload can delete one, and the writer then goes elsewhere."""
        return [run for run in list(self._directories()) if is_run(run)]

    def ends(self, lanes: Sequence[Lane]) -> dict[tuple[Source, Lane], int]:
        """How far each of these lanes has been written, in each folder and in memory."""
        ends: dict[tuple[Source, Lane], int] = {}
        for lane in lanes:
            ends |= {(run, lane): lane_end(run, lane) for run in self.folders()}
            if self.memory is not None:
                ends[self.memory, lane] = self.memory.end(lane)
        return ends

    def claim(self) -> dict[Source, Cursors | MemoryLanes]:
        """Every folder's cursors, oldest first. Raises `SenderBusy` if another sender has one."""
        folders = self.folders()
        with self._lock:
            if self._released:
                return {}
            for run in folders:
                if run not in self._cursors:
                    with ExitStack() as stack:
                        stack.enter_context(SenderLock(run))
                        self._cursors[run] = stack.enter_context(Cursors(run))
                        self._held.push(stack.pop_all())
            claimed: dict[Source, Cursors | MemoryLanes] = {r: self._cursors[r] for r in folders}
            if self.memory is not None:
                claimed[self.memory] = self.memory
            return claimed

    def position(self, run: Source, lane: Lane) -> int:
        if isinstance(run, MemoryLanes):
            return run.position(lane)
        cursors = self._cursors.get(run)
        return cursors.position(lane) if cursors else acknowledged(run)[lane]

    def release(self) -> None:
        with self._lock:
            self._released = True
            self._held.close()
