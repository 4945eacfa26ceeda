"""Where a run is written: its own folder first, and temporary ones when that fails."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from otel_sandbox._journal.folder import is_run
from otel_sandbox._journal.runs import fallback_parts, fallback_roots, is_private
from otel_sandbox._journal.store import Store


class Places:
    """Owns every folder of one run. All stay locked, so each of them shows the run as live."""

    def __init__(self, home: Path, run_id: str, say: Callable[[str], None]) -> None:
        self.home = home
        self._run_id = run_id
        self._say = say
        self._said: set[str] = set()
        self._stores: list[Store] = []
        self.store: Store | None = None  # the one being written
        earlier = [*filter(is_run, [home]), *fallback_parts(run_id)]
        # Replaced and never changed, because another thread reads it.
        self.directories = list(dict.fromkeys(earlier))

    def open(self) -> OSError | None:
        """Take up the run where it was last written, or start it. Returns what went wrong."""
        fault = None
        for run in self.directories or [self.home]:
            try:
                self._enter(run)
                fault = None
            except OSError as error:
                self.store, fault = None, error
        return fault

    def fall_back(self, fault: OSError) -> bool:
        """Go on in a temporary folder, if there is one that could do better."""
        failed = self.directories[-1] if self.directories else self.home
        for run in self._candidates(failed, fault):
            with contextlib.suppress(OSError):
                self._enter(run)
                self.say_once(
                    "moved",
                    f"cannot write the journal in {failed} ({fault.strerror}); it goes on in {run}",
                )
                return True
        return False

    def _candidates(self, failed: Path, fault: OSError) -> Iterator[Path]:
        roots = fallback_roots()
        # Only onwards, so that readers know the order of the folders from their names.
        if self.directories and failed.parent in roots:
            roots = roots[roots.index(failed.parent) + 1 :]
        for root in roots:
            with contextlib.suppress(OSError):
                if self.store and fault.errno != errno.ENOENT and _same_disk(root.parent, failed):
                    continue
                root.mkdir(0o700, exist_ok=True)
                if is_private(root):
                    yield root / self._run_id

    def _enter(self, run: Path) -> None:
        if run.parent in fallback_roots():
            run.parent.mkdir(0o700, exist_ok=True)
            if not is_private(run.parent):
                raise PermissionError(errno.EACCES, "other users can reach it")
        store = Store(run, self._run_id)
        if self.store is not None:
            for lane in self.store.lanes.values():
                lane.close()
        self._stores.append(store)
        self.store = store
        if run not in self.directories:
            self.directories = [*self.directories, run]

    def room(self, limit: int) -> int:
        """How much the current folder may hold, of a limit that is for the whole run."""
        if self.store is None or self.store.run == self.home:
            return limit
        # Whatever the earlier folders hold, there must be room to say what happened.
        limit = max(limit - sum(store.size for store in self._stores[:-1]), limit // 4)
        try:
            disk = os.statvfs(self.store.run)
        except OSError:
            return limit
        # The workload needs its temporary folder too.
        return min(limit, self.store.size + disk.f_bavail * disk.f_frsize // 2 or limit)

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(message)

    def close(self, finished: bool) -> None:
        stores, self._stores, self.store = self._stores, [], None
        for store in stores:
            store.close(finished)


def _same_disk(first: Path, second: Path) -> bool:
    one, other = os.statvfs(first), os.statvfs(second)
    # A read-only mount and a writable one can share a device.
    return os.stat(first).st_dev == os.stat(second).st_dev and one.f_flag == other.f_flag
