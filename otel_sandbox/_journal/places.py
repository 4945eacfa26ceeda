"""Where a run is written: its own folder first, and temporary ones when that fails."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Final

from otel_sandbox._journal.folder import Identity, identify, is_run
from otel_sandbox._journal.runs import fallback_parts, fallback_roots, is_private
from otel_sandbox._journal.store import Store

# With less free, a fallback would fail at once: it is probably on the disk that just filled up.
_LEAST_FREE: Final = 128 * 1024
# Limits of the process, which are the same in every folder.
_NOT_THE_FOLDER: Final = (errno.EFBIG, errno.EMFILE, errno.ENFILE)


class Places:
    """Owns every folder of one run. All stay locked, so each of them shows the run as live."""

    def __init__(self, home: Path, run_id: str, warn: Callable[[str], None]) -> None:
        self.home = home
        self._run_id = run_id
        self._warn = warn
        self._warned: set[str] = set()
        self._stores: dict[Path, Store] = {}
        self.store: Store | None = None  # the one being written
        earlier = {identify(run): run for run in filter(is_run, [*fallback_parts(run_id), home])}
        self._last_part = max((identity.part for identity in earlier), default=0)
        # Replaced and never changed, because another thread reads it.
        self.directories = [earlier[identity] for identity in sorted(earlier)]

    def open(self) -> None:
        """Take up the run where it was last written, or start it."""
        *earlier, last = self.directories or [self.home]
        for run in earlier:
            if run not in self._stores:
                with contextlib.suppress(OSError):
                    self._hold(run)
        self.store = self._hold(last)

    def fall_back(self, fault: OSError) -> bool:
        """Go on in a temporary folder, if there is one that could do better."""
        if fault.errno in _NOT_THE_FOLDER:
            return False
        failed = self.directories[-1] if self.directories else self.home
        for root in fallback_roots():
            run = root / self._run_id
            with contextlib.suppress(OSError):
                if run in self.directories or _free(root.parent) < _LEAST_FREE:
                    continue
                store = self._hold(run)
                for lane in self.store.lanes.values() if self.store else ():
                    lane.close()
                self.store = store
                self.warn_once(
                    "moved",
                    f"cannot write the journal in {failed} ({fault.strerror}); it goes on in {run}",
                )
                return True
        return False

    def _hold(self, run: Path) -> Store:
        if run.parent in fallback_roots():
            if not os.path.lexists(run.parent):
                run.parent.mkdir(0o700, exist_ok=True)
            if not is_private(run.parent):
                raise PermissionError(errno.EACCES, "the folder is not private")
        store = Store(run, Identity(self._run_id, part=self._last_part + 1))
        self._last_part = max(self._last_part, store.identity.part)
        self._stores[run] = store
        if run not in self.directories:
            self.directories = [*self.directories, run]
        return store

    def room(self, limit: int) -> int:
        """How much the current folder may hold, of a limit that is for the whole run."""
        if self.store is None or self.store.run == self.home:
            return limit
        earlier = sum(store.size for store in self._stores.values() if store is not self.store)
        # Whatever the earlier folders hold, there must be room to say what happened.
        limit = max(limit - earlier, limit // 4)
        with contextlib.suppress(OSError):
            # The workload needs its temporary folder too.
            return min(limit, (self.store.size + _free(self.store.run)) // 2)
        return limit

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(message)

    def close(self, finished: bool) -> None:
        stores, self._stores, self.store = self._stores, {}, None
        for store in stores.values():
            store.close(finished)


def _free(folder: Path) -> int:
    disk = os.statvfs(folder)
    # A file system that has no limit reports no blocks at all.
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize
