"""Telling an out-of-memory kill from any other SIGKILL, by the cgroup's `oom_kill` counter."""

from __future__ import annotations

import functools
import os
import signal
from typing import Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis.exit_report import likely_signal
from otel_sandbox._process.cgroup import FOLDER_VARIABLE, Cgroup
from otel_sandbox._schema import ProcessExit

# Deaths are noticed within a second, so one noticed later than this did not share an increment.
_SHARING_SECONDS: Final = 2.0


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


def shared_ledger() -> OomLedger:
    return _ledger(os.environ.get(FOLDER_VARIABLE))


@functools.cache
def _ledger(folder: str | None) -> OomLedger:
    return OomLedger(folder)
