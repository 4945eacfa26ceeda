"""What an engine's answers say of a command that was killed, or whose container was lost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Final, NamedTuple

from otel_sandbox._diagnosis import limits
from otel_sandbox._schema import ProcessExit

KILLED: Final = 137  # 128 + SIGKILL
_DEATHS: Final = ("exec_die", "die")
# How long before a container's end the kill that caused it may have been, and a pod's clock off.
_SLACK: Final = 2.0


class Finding(NamedTuple):
    is_gone: bool = False
    is_oom: bool = False
    memory_limit: int | None = None

    def added_to(self, exit: ProcessExit) -> ProcessExit:
        limit = limits.named(limits.MEMORY, self.memory_limit) * (exit.code == KILLED)
        return exit._replace(
            container_gone=self.is_gone, oom_suspected=self.is_oom, limit=limit * self.is_oom
        )


def of_container(
    inspected: Mapping[str, Any] | None,
    events: Sequence[Mapping[str, Any]],
    began: float,
    ended: float,
) -> Finding:
    """From Docker's `inspect`, which is None for no such container, and its recent events.

    `State.OOMKilled` stays true for every later command, so the events tell whose kill it was.
    """
    state = {"Running": False} if inspected is None else inspected.get("State") or {}
    times: dict[str, float] = {}
    for event in events:
        action = event.get("Action")
        code = ((event.get("Actor") or {}).get("Attributes") or {}).get("exitCode")
        if "timeNano" in event and (action != "exec_die" or code == str(KILLED)):
            times[str(action)] = event["timeNano"] / 1e9
    is_gone = state.get("Running") is False
    # The engine's clock need not be ours, so the command is placed by the death that it saw.
    end = max((times[action] for action in _DEATHS if action in times), default=ended)
    since = end - max(ended - began, _SLACK * is_gone)
    is_oom = times.get("oom", 0) >= max(since, times.get("kill", 0) * is_gone)
    memory = ((inspected or {}).get("HostConfig") or {}).get("Memory")
    return Finding(is_gone, is_oom if times else state.get("OOMKilled") is True, memory or None)


def of_pod(pod: Mapping[str, Any] | None, container: str, began: float) -> Finding:
    """Kubernetes tells only of a kill that took a whole container, as from 1.28 on each does."""
    if pod is None:
        return Finding(is_gone=True)
    statuses = (pod.get("status") or {}).get("containerStatuses") or ()
    for status in (each for each in statuses if container in ("", each.get("name"))):
        for key in ("state", "lastState"):
            if end := (status.get(key) or {}).get("terminated"):
                time = datetime.fromisoformat(
                    (end.get("finishedAt") or "1970-01-02")[:19] + "+00:00"
                )
                if key == "state" or time.timestamp() >= began - _SLACK:
                    return Finding(True, end.get("reason") == "OOMKilled")
    return Finding()
