"""What an engine's answers say of a command that was killed, or whose container was lost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Final, NamedTuple

from otel_sandbox._diagnosis import limits
from otel_sandbox._schema import ProcessExit

KILLED: Final = 137  # 128 + SIGKILL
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
    code: int | None,
) -> Finding:
    """From Docker's `inspect`, which is None for no such container, and its recent events.

    `State.OOMKilled` stays true for every later command, so the events tell whose kill it was.
    They place the command too, since the engine's clock need not be ours.
    """
    state = {"Running": False} if inspected is None else inspected.get("State") or {}
    times: dict[str, float] = {}  # of the latest of each kind
    starts: dict[object, float] = {}  # of the container, and of each `exec` that may be this one
    for event in (each for each in events if "timeNano" in each):
        action, about = str(event.get("Action")), (event.get("Actor") or {}).get("Attributes") or {}
        times[action] = event["timeNano"] / 1e9
        if action.startswith(("exec_start", "start")):
            starts[about.get("execID")] = times[action]
        elif action == "exec_die" and about.get("exitCode") != str(KILLED):
            starts.pop(about.get("execID", ""), None)
    since = max(starts.values(), default=began)
    if code != KILLED:  # It was refused, so only a kill that ended the container counts.
        since = times.get("die", began) - _SLACK
    if is_gone := state.get("Running") is False:
        since = max(since, times.get("kill", since))
    is_oom = times.get("oom", 0) >= since if times else state.get("OOMKilled") is True
    memory = ((inspected or {}).get("HostConfig") or {}).get("Memory")
    return Finding(is_gone, is_oom, memory or None)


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
