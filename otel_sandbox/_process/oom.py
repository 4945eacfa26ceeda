"""Telling an out-of-memory kill from any other SIGKILL, by the cgroup's `oom_kill` counter."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator
from typing import Final

from otel_sandbox._diagnosis.exit_report import likely_signal
from otel_sandbox._schema import ProcessExit

# Names a folder to read in place of the process's own cgroup, so that tests need not make one.
FOLDER_VARIABLE: Final = "_OTEL_SANDBOX_CGROUP"

_COUNTER_FILES: Final = ("memory.events", "memory.oom_control")  # cgroup v2, v1
# Deaths are noticed within a second, so one noticed later than this did not share an increment.
_SHARING_SECONDS: Final = 2.0


class OomLedger:
    """Lets each increment of the counter explain one death. Without a counter it explains none."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        folder = folder or os.environ.get(FOLDER_VARIABLE)
        folders = [os.fspath(folder)] if folder else _own_cgroups()
        paths = (os.path.join(place, name) for place in folders for name in _COUNTER_FILES)
        self._path = next((path for path in paths if _read_counter(path) is not None), None)
        self._explained = self.count()
        self._shared_until = 0.0

    def count(self) -> int:
        return (self._path and _read_counter(self._path)) or 0

    def forget(self) -> None:
        """Take the counter's present value as already explained."""
        self._explained = max(self._explained, self.count())
        self._shared_until = 0.0

    def judge(self, exit: ProcessExit, since: int = 0, rivals: int = 0) -> ProcessExit:
        """`exit`, as an OOM kill or a suspected one if the counter says so.

        `since` is `count()` from when the process started: earlier kills were not its own.
        `rivals` counts other processes that have died of SIGKILL and are yet to be judged.
        """
        killed = exit.cause == "signaled" and exit.signal == signal.SIGKILL
        shell_says_killed = exit.cause == "exited" and likely_signal(exit) == signal.SIGKILL
        if exit.killed_by_worker or not (killed or shell_says_killed):
            return exit
        count = self.count()
        explained = max(self._explained, since)
        if count > explained:
            self._explained = explained + 1
            self._shared_until = time.monotonic() + _SHARING_SECONDS
            if killed and count - explained > rivals:
                return exit._replace(cause="oom")
            return exit._replace(oom_suspected=True)
        if count > since and time.monotonic() < self._shared_until:
            return exit._replace(oom_suspected=True)
        return exit


def _read_counter(path: str) -> int | None:
    """Without file objects, since every spawn passes here."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            text = os.read(fd, 4096)
        finally:
            os.close(fd)
    except OSError:
        return None
    value = (b"\n" + text).partition(b"\noom_kill ")[2].partition(b"\n")[0]
    return int(value) if value.isdigit() else None


def _own_cgroups() -> Iterator[str]:
    return cgroup_folders(_lines("/proc/self/cgroup"), _lines("/proc/self/mountinfo"))


def cgroup_folders(memberships: list[str], mounts: list[str]) -> Iterator[str]:
    """Where the counter may be, nearest first, from the lines of `cgroup` and `mountinfo`."""
    paths = {}
    for line in memberships:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            paths["cgroup2"] = path
        elif "memory" in controllers.split(","):
            paths["cgroup"] = path
    for line in mounts:
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or not filesystem or filesystem[0] not in paths:
            continue
        if filesystem[0] == "cgroup" and "memory" not in filesystem[-1].split(","):
            continue
        root, mount_point = mount[3:5]
        steps = os.path.relpath(paths[filesystem[0]] or "/", root).split("/")
        if steps[0] in (".", ".."):
            steps = []
        # A cgroup without the memory controller is counted in the nearest ancestor that has it.
        for depth in range(len(steps), -1, -1):
            yield os.path.join(mount_point, *steps[:depth])


def _lines(path: str) -> list[str]:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read()).splitlines()
    except OSError:
        return []
