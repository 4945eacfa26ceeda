"""This process's cgroup, v2 or v1: its limits, and the counters that say when they were met.

Only the `oom_kill` counter tells an out-of-memory kill from any other SIGKILL.
"""

from __future__ import annotations

import functools
import os
import re
import signal
from collections.abc import Iterator, Sequence
from typing import Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis.exit_report import likely_signal
from otel_sandbox._process import proc
from otel_sandbox._schema import ProcessExit

# Names a folder to read in place of the process's own cgroup, so that tests need not make one.
_FOLDER_VARIABLE: Final = "_OTEL_SANDBOX_CGROUP"
_NO_LIMIT: Final = 2**60  # v1 has no word for it, and gives a number beyond this
# Deaths are noticed within a second, so one noticed later than this did not share an increment.
_SHARING_SECONDS: Final = 2.0


class Cgroup:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        if folder := folder or os.environ.get(_FOLDER_VARIABLE):
            self._memory = self._pids = [os.fspath(folder)]
        else:
            own, mounts = ([*proc.lines(f"/proc/self/{name}")] for name in ("cgroup", "mountinfo"))
            self._memory = [*cgroup_folders(own, mounts, "memory")]
            self._pids = [*cgroup_folders(own, mounts, "pids")]
        self.oom_kills = Counter(self._memory, ("memory.events", "memory.oom_control"), "oom_kill")
        self.refused_forks = Counter(self._pids, ("pids.events",), "max")

    def memory_limit(self) -> int | None:
        return _tightest(self._memory, ("memory.max", "memory.limit_in_bytes"))

    def process_limit(self) -> int | None:
        return _tightest(self._pids, ("pids.max",))

    def is_full_of_processes(self) -> bool:
        pairs = ((_number(f, "pids.current"), _number(f, "pids.max")) for f in self._pids)
        return any(now is not None and most is not None and now >= most for now, most in pairs)

    def kills_as_group(self) -> bool:
        """Whether one OOM kill takes every process, as Kubernetes has it."""
        return any(_number(folder, "memory.oom.group") for folder in self._memory)


class Counter:
    """A line of the nearest file that has it. Without one, it stays at 0."""

    def __init__(self, folders: Sequence[str], files: Sequence[str], name: str) -> None:
        self._find = re.compile(rf"^{name} (\d+)$".encode(), re.MULTILINE).search
        paths = (os.path.join(folder, file) for folder in folders for file in files)
        self.path = next((path for path in paths if self._find(proc.read(path))), None)
        self.fd = -1  # A caller may keep `path` open here, since opening costs more than reading.
        self._last = b"", 0  # the file's text, and the count in it

    @property
    def exists(self) -> bool:
        return self.path is not None

    def count(self) -> int:
        if self.path is None:
            return 0
        text, count = self._last
        # Any other text is read again by name, as the program may have reused the descriptor.
        if not text or self.fd < 0 or proc.read_again(self.fd) != text:
            found = self._find(text := proc.read(self.path))
            self._last = text, count = text, int(found[1]) if found else 0
        return count


def _number(folder: str, file: str) -> int | None:
    text = proc.read(os.path.join(folder, file)).strip()
    return int(text) if text.isdigit() and int(text) < _NO_LIMIT else None


def _tightest(folders: Sequence[str], files: Sequence[str]) -> int | None:
    limits = (_number(folder, file) for folder in folders for file in files)
    return min((limit for limit in limits if limit is not None), default=None)


def cgroup_folders(
    memberships: list[str], mounts: list[str], controller: str = "memory"
) -> Iterator[str]:
    """Where its files may be, nearest first, from the lines of `cgroup` and `mountinfo`."""
    paths = {}
    for line in memberships:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            paths["cgroup2"] = path
        elif controller in controllers.split(","):
            paths["cgroup"] = path
    for line in mounts:
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or not filesystem or filesystem[0] not in paths:
            continue
        if filesystem[0] == "cgroup" and controller not in filesystem[-1].split(","):
            continue
        root, mount_point = mount[3:5]
        steps = os.path.relpath(paths[filesystem[0]] or "/", root).split("/")
        if steps[0] in (".", ".."):
            steps = []
        # A cgroup without the controller is counted in the nearest ancestor that has it.
        for depth in range(len(steps), -1, -1):
            yield os.path.join(mount_point, *steps[:depth])


class OomLedger:
    """Lets each increment of the counter explain one death. Without a counter it explains none."""

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, *, from_now: bool = True
    ) -> None:
        """Unless `from_now`, kills before this moment are yet to be explained too."""
        self.cgroup = Cgroup(folder)
        self.count = self.cgroup.oom_kills.count
        self._explained = self.count() if from_now else 0
        self._shared_until = 0.0

    def forget(self) -> None:
        """Take the counter's present value as already explained."""
        self._explained = max(self._explained, self.count())
        self._shared_until = 0.0

    def has_unexplained(self, since: int) -> bool:
        """Whether there is a kill after the count was `since` that no death has been found for."""
        return self.count() > max(self._explained, since)

    def judge(self, exit: ProcessExit, since: int = 0, rivals: int = 0) -> ProcessExit:
        """`exit`, as an OOM kill or a suspected one if the counter says so.

        `since` is `count()` from when the process started: earlier kills were not its own.
        `rivals` counts other processes that have died of SIGKILL and are yet to be judged.
        """
        killed = exit.cause == "signaled" and exit.signal == signal.SIGKILL
        shell_says_killed = exit.cause == "exited" and likely_signal(exit) == signal.SIGKILL
        if exit.killed_by_worker or not (killed or shell_says_killed):
            # The victim may be a descendant. It may be a sibling, so the increment is left for it.
            return exit._replace(oom_suspected=True) if self.has_unexplained(since) else exit
        count = self.count()
        explained = max(self._explained, since)
        if count > explained:
            self._explained = explained + 1
            self._shared_until = _clock.monotonic() + _SHARING_SECONDS
            if killed and count - explained > rivals:
                return exit._replace(cause="oom")
            return exit._replace(oom_suspected=True)
        if count > since and _clock.monotonic() < self._shared_until:
            return exit._replace(oom_suspected=True)
        return exit


@functools.cache
def shared_ledger() -> OomLedger:
    return OomLedger()
