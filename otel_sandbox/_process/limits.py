"""Which limit a process has met: the evidence that the system has, beyond a wait status.

It lies in the process's own limits, and in the counters of the cgroup, v2 or v1. Only the
`oom_kill` counter tells an out-of-memory kill from any other SIGKILL.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import resource
import signal
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from otel_sandbox import _clock
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.exit_report import likely_signal
from otel_sandbox._diagnosis.limits import CPU, FILE_SIZE, FULL, MEMORY, NPROC, PIDS, named
from otel_sandbox._process import proc
from otel_sandbox._schema import ProcessExit

# A wrapper's usage has its child's measured time, and the limit goes by sampled ticks.
_CPU_SHARE: Final = 0.5

# The kernel sums its counts of pages lazily, so two readings of one peak differ a little.
_SLACK: Final = 1.125
_own_peak = 0

# Names a folder to read in place of the process's own cgroup, so that tests need not make one.
_FOLDER_VARIABLE: Final = "_OTEL_SANDBOX_CGROUP"
_NO_LIMIT: Final = 2**60  # v1 has no word for it, and gives a number beyond this
# Deaths are noticed within a second, so one noticed later than this did not share an increment.
_SHARING_SECONDS: Final = 2.0


class Counts(NamedTuple):
    """Of the cgroup's counters."""

    oom_kills: int = 0
    refused_forks: int = 0


def counts(ledger: OomLedger) -> Counts:
    return Counts(ledger.count(), ledger.cgroup.refused_forks.count())


class LimitWatch:
    """Of one process. Make it before the process starts, or give it the counts from `before`."""

    def __init__(self, ledger: OomLedger, before: Counts | None = None) -> None:
        self._ledger, self._cgroup = ledger, ledger.cgroup
        self.before = before or counts(ledger)
        self._limits: dict[int, tuple[int, int]] = {}
        self._own_cpu_time: float | None = None

    def look_at(self, pid: int) -> None:
        """Best once it has ended, and before it is reaped: it may have set limits of its own."""
        with contextlib.suppress(AttributeError, OSError):
            for kind in (resource.RLIMIT_CPU, resource.RLIMIT_FSIZE):
                self._limits[kind] = resource.prlimit(pid, kind)
            if self._limits[resource.RLIMIT_CPU][0] >= 0 and (stat := proc.stat(pid)):
                self._own_cpu_time = _sampled_cpu_time(pid) if stat.ended else None

    def judge(self, exit: ProcessExit, rivals: int = 0, *, alone: bool = True) -> ProcessExit:
        """`alone`: no other watched process ran meanwhile, so what the cgroup counted is its own.

        For `rivals`, see `OomLedger.judge`.
        """
        if exit.cause == "spawn_failed":
            return exit._replace(limit=self._refused_start(exit))
        if exit.code != 0 and (limit := self._own_limit(exit)):
            return exit._replace(limit=limit)
        exit = self._ledger.judge(exit, self.before.oom_kills, rivals)
        if not exit_report.is_abnormal(exit):
            return exit
        if exit.cause == "oom" or (alone and exit.oom_suspected):
            most = self._cgroup.memory_limit()
            return exit._replace(limit=named(MEMORY, most)) if most or exit.oom_suspected else exit
        if alone and self._has_refused_forks():
            return exit._replace(limit=named(PIDS, self._cgroup.process_limit()))
        return exit

    def _has_refused_forks(self) -> bool:
        return self._cgroup.refused_forks.count() > self.before.refused_forks

    def _refused_start(self, exit: ProcessExit) -> str:
        if not exit_report.failed_with(exit, errno.EAGAIN):
            return ""
        if self._has_refused_forks() or self._cgroup.is_full_of_processes():
            return named(PIDS, self._cgroup.process_limit())
        most = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        return named(NPROC, most) if most >= 0 else ""

    def _own_limit(self, exit: ProcessExit) -> str:
        match None if exit.killed_by_worker else exit.signal or exit_report.likely_signal(exit):
            case signal.SIGXCPU:
                # The kernel raises the soft limit by a second each time that it sends this.
                soft = self._limit(resource.RLIMIT_CPU)[0]
                was_raised = exit.signal is not None and self._own_cpu_time is not None
                return named(CPU, soft - was_raised if soft > was_raised else None)
            case signal.SIGXFSZ:
                soft = self._limit(resource.RLIMIT_FSIZE)[0]
                return named(FILE_SIZE, soft if soft >= 0 else None)
            case signal.SIGKILL:
                # A wrapper's time includes that of the child whose death it reports.
                used = (
                    (exit.cpu_time or 0) / _CPU_SHARE if exit.signal is None else self._own_cpu_time
                )
                hard = self._limit(resource.RLIMIT_CPU)[1]
                is_spent = hard > 0 and (used or 0) >= hard
                is_oom = self._ledger.count() > self.before.oom_kills
                return named(CPU, hard) if is_spent and not is_oom else ""
            case signal.SIGBUS:
                return named(FULL, folder) if (folder := _full_tmpfs()) else ""
        return ""

    def _limit(self, kind: int) -> tuple[int, int]:
        """Unless its own were seen, those that it has inherited. Negative stands for none."""
        return self._limits.get(kind) or resource.getrlimit(kind)


def _sampled_cpu_time(pid: int) -> float:
    """The clock that RLIMIT_CPU goes by. On a busy machine it is far from the time in /proc."""
    return _clock.clock_gettime(~pid << 3)  # the process's CPUCLOCK_PROF, from linux/posix-timers.h


def _full_tmpfs() -> str:
    """A write to a mapped file there is SIGBUS. Other file systems might hang when asked."""
    mounts = (line.split() for line in proc.lines("/proc/self/mounts"))
    folders = [
        re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), mount[1])
        for mount in mounts
        if mount[2:3] == ["tmpfs"] and mount[3].startswith("rw")
    ]
    for folder in sorted(folders, key=lambda folder: folder != "/dev/shm"):
        with contextlib.suppress(OSError):
            space = os.statvfs(folder)
            if space.f_blocks and not space.f_bavail:
                return folder
    return ""


def inherited_peak(usage: resource.struct_rusage) -> int:
    """The peak of memory that a child starts with, in bytes, which says nothing about the child.

    A peak only rises, so it is read again only for a child whose `usage` seems above it.
    """
    global _own_peak
    if exit_report.peak_memory(usage) > _own_peak:
        # This one starts at the peak of whatever started us, which our children do not inherit.
        peak = exit_report.peak_memory(resource.getrusage(resource.RUSAGE_SELF))
        since_exec = [int(int(kib) * 1024 * _SLACK) for kib in proc.status_fields("self", "VmHWM")]
        _own_peak = min([peak, *since_exec])
    return _own_peak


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
        self._kept_open: tuple[int, os.stat_result] | None = None

    @property
    def exists(self) -> bool:
        return self.path is not None

    def read_through(self, fd: int) -> None:
        """For as long as the caller keeps `fd` open on `path`. Opening costs more than reading."""
        self._kept_open = fd, os.fstat(fd)

    def count(self) -> int:
        if self.path is None:
            return 0
        text = self._kept_open and proc.read_again(*self._kept_open)
        found = self._find(text or proc.read(self.path))
        return int(found[1]) if found else 0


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
