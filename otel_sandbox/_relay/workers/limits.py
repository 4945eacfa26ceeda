"""Which limit a worker has met. What a child's report has explained is not laid on a worker too."""

from __future__ import annotations

import signal

from otel_sandbox._diagnosis import exit_report, limits
from otel_sandbox._process.cgroup import OomLedger
from otel_sandbox._process.limits import Counts, LimitWatch, counts
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import INFO, Attr, Event, ProcessExit


class WorkerLimits:
    def __init__(self) -> None:
        self._ledger = OomLedger(from_now=False)
        self._watches: dict[Worker, LimitWatch] = {}
        self._explained = Counts(-1, -1)
        self._has_noted_cgroup = False

    def watch(self, worker: Worker) -> None:
        self._watches[worker] = LimitWatch(self._ledger, Counts(*worker.hello.cgroup_counts))
        self.look_at(worker)
        if not self._has_noted_cgroup:
            self._has_noted_cgroup = True
            self._note_cgroup(worker)

    def _note_cgroup(self, worker: Worker) -> None:
        """An OOM kill of the whole group takes us too, so its only evidence is written now."""
        cgroup = self._ledger.cgroup
        if cgroup.kills_as_group():
            most = cgroup.memory_limit()
            attributes = {Attr.OOM_GROUP: True} | ({Attr.MEMORY_LIMIT: most} if most else {})
            body = f"T{limits.group_kill_words(most)[1:]}."
            worker.base.event(Event.CGROUP, INFO, body, attributes)

    def look_at(self, worker: Worker) -> None:
        if (pid := worker.identity.local_pid) is not None:
            self._watches[worker].look_at(pid)

    def forget(self, worker: Worker) -> None:
        self._watches.pop(worker, None)

    def judge(self, worker: Worker, exit: ProcessExit) -> ProcessExit:
        return self.without_explained(self._watches[worker].judge(exit))

    def note_report(self, exit: ProcessExit) -> None:
        """A worker has told how its child ended."""
        if exit.cause == "oom" or exit.oom_suspected:
            self._ledger.forget()
            self._explained = self._explained._replace(oom_kills=self._ledger.count())
        if exit.limit.startswith(limits.PIDS):
            refused = self._ledger.cgroup.refused_forks.count()
            self._explained = self._explained._replace(refused_forks=refused)

    def without_explained(self, exit: ProcessExit) -> ProcessExit:
        now = counts(self._ledger)
        was_killed = signal.SIGKILL in (exit.signal, exit_report.likely_signal(exit))
        if exit.oom_suspected and now.oom_kills == self._explained.oom_kills and not was_killed:
            return exit._replace(oom_suspected=False, limit="")
        if (
            exit.limit.startswith(limits.PIDS)
            and now.refused_forks == self._explained.refused_forks
        ):
            return exit._replace(limit="")
        return exit
