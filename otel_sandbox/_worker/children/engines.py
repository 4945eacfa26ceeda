"""Asks a container engine what has become of a command: in a thread, and within a deadline."""

from __future__ import annotations

import contextlib
import json
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis import clients, reasons
from otel_sandbox._diagnosis.clients import Client, Finding
from otel_sandbox._schema import ProcessExit
from otel_sandbox._worker import loop_budget
from otel_sandbox._worker.children.stops import current_task
from otel_sandbox._worker.children.unwatched import start_unwatched

DEADLINE: Final = max(5.0, loop_budget.PATIENCE)
_POLL: Final = 0.01
_LATE_EVENTS: Final = 0.1  # That of an OOM kill may come after the command's end.
_NO_ANSWER: Final = "[]"

# Gives the arguments of `containers.of_container`: a container's description, and its events.
Engine = Callable[[], tuple[Mapping[str, Any] | None, Sequence[Mapping[str, Any]]]]


class Inquiry:
    def __init__(self, ask: Callable[[], Finding]) -> None:
        self._finding = Finding()
        self._deadline = _clock.monotonic() + DEADLINE
        self._answered = threading.Event()
        threading.Thread(target=self._run, args=[ask], name="otel-engine", daemon=True).start()

    def _run(self, ask: Callable[[], Finding]) -> None:
        with contextlib.suppress(Exception):  # An engine may be down, or answer with anything.
            self._finding = ask()
        self._answered.set()

    @property
    def is_pending(self) -> bool:
        return not self._answered.is_set() and _clock.monotonic() < self._deadline

    async def answered(self) -> None:
        """Returns at once on any loop but asyncio's."""
        if current_task() is not None:
            import asyncio

            while self.is_pending:
                await asyncio.sleep(_POLL)

    def finding(self) -> Finding:
        """An empty one if no answer has come, for which an event loop's thread hardly waits."""
        left = max(self._deadline - _clock.monotonic(), 0)
        with loop_budget.spending(left, spare=loop_budget.PATIENCE / 2) as seconds:
            self._answered.wait(seconds)
        return self._finding


def explained(exit: ProcessExit, engine: Engine, began: float) -> ProcessExit:
    """For a command that an engine's library has run. Without a code, the engine refused it."""
    if exit.cause != "exited" or exit.code not in (None, clients.KILLED):
        return exit
    finding = Inquiry(lambda: clients.of_container(*engine(), began, exit.code)).finding()
    is_refused = finding.is_gone and exit.code is None
    return finding.added_to(exit._replace(cause="spawn_failed") if is_refused else exit)


def ask_through(
    client: Client, env: Mapping[Any, Any] | None, cwd: Any, began: float, code: int | None
) -> Finding:
    """With the program, options and environment of that client, so that it is the same engine."""
    deadline = _clock.monotonic() + DEADLINE

    def ask(*words: str) -> str | None:
        """None if the engine says that there is no such thing, or is gone itself."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        with start_unwatched(words, env=env, cwd=cwd, **pipes) as process:
            try:
                answer, complaint = process.communicate(timeout=deadline - _clock.monotonic())
            finally:
                process.kill()
        if process.returncode == 0:
            return answer.decode(errors="replace")
        return None if reasons.GONE.search(complaint.decode(errors="replace")) else _NO_ANSWER

    if client.is_cluster:
        pod = ask(*client.engine, "get", "pod", client.target.removeprefix("pod/"), "-o", "json")
        return clients.of_pod(None if pod is None else json.loads(pod), client.container, began)

    name = client.target
    if client.compose:
        names = (ask(*client.compose, "ps", "--all", "--quiet", name) or "").split()
        # Of several replicas, it is not known which one was used.
        if len(names) != 1 or names == [_NO_ANSWER]:
            return Finding(is_gone=not names)
        name = names[0]
    chosen = f"container={name}" if name else f"image={client.image}"
    inspected = ask(*client.engine, "inspect", "--type", "container", name) if name else None
    # An engine keeps only its latest events. "0s" would be rounded down to a whole second.
    period = ("--since", "1", "--until", f"{_clock.time_ns() / 1e9 + _LATE_EVENTS:.9f}")
    listed = ask(*client.engine, "events", *period, "--filter", chosen, "--format", "{{json .}}")
    lines = (listed or "").splitlines()
    events = [json.loads(line) for line in lines if line.startswith("{")]
    if not name:  # It is the last of that image to have died.
        name = [event["id"] for event in events if event["Action"] == "die"][-1]
        events = [event for event in events if event["id"] == name]
    document: Any = None if inspected is None else next(iter(json.loads(inspected or "[]")), {})
    finding = clients.of_container(document, events, began, code)
    if client.verb == "exec" and code == clients.KILLED and not finding.is_gone:
        # An engine says "running" for a while after the end of PID 1 has killed all the others.
        table = ask(*client.engine, "top", name)
        if table is None or (table.count("\n") == 1 and "PID" in table):
            return finding._replace(is_gone=True)
    return finding
