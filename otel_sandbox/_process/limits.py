"""Which limit a process has met: the evidence that the system has, beyond a wait status.

It lies in the process's own limits, and in the counters of its cgroup.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import resource
import signal
from typing import Final, NamedTuple

from otel_sandbox import _clock
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.limits import CPU, FILE_SIZE, FULL, MEMORY, NPROC, PIDS, named
from otel_sandbox._process import proc
from otel_sandbox._process.cgroup import OomLedger
from otel_sandbox._schema import ProcessExit

# A wrapper's usage has its child's measured time, and the limit goes by sampled ticks.
_CPU_SHARE: Final = 0.5

# The kernel sums its counts of pages lazily, so two readings of one peak differ a little.
_SLACK: Final = 1.125
_own_peak = 0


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
