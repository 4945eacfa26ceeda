"""A command that runs elsewhere: what its client's end, and its engine, say of its own end.

The engine is asked in a thread, and within a deadline.
"""

from __future__ import annotations

import contextlib
import functools
import json
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis import clients, exit_report, reasons
from otel_sandbox._diagnosis.clients import KILLED, Client, Events, Finding
from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._schema import ProcessExit
from otel_sandbox._worker import waiting
from otel_sandbox._worker.children.observer import start_unwatched
from otel_sandbox._worker.children.stops import current_task

DEADLINE: Final = max(5.0, waiting.PATIENCE)
_POLL: Final = 0.01
_LATE_EVENTS: Final = 0.1  # That of an OOM kill may come after the command's end.
_SECOND_LOOK: Final = 0.4  # after the first began: on a busy host, it may come later still
_NO_ANSWER: Final = "[]"
# A process that is on its way out has only its name left, which `ps` puts in brackets.
_NOBODY_LEFT: Final = LazyPattern(r".*PID.*\n(?:.*\d:\d\d +\[\S+\](?: <defunct>)? *\n)*\Z")

# Gives the arguments of `clients.of_container`: a container's description, and its events.
Engine = Callable[[], tuple[Mapping[str, Any] | None, Events]]

_BY_TIMEOUT: Final = (124, KILLED, 143)  # GNU's code, that after its `-k`, and BusyBox's
_REFUSAL_BYTES: Final = 1024


class RemoteCommand:
    def __init__(self, client: Client, env: Mapping[Any, Any] | None, cwd: object) -> None:
        self.client = client
        self.is_dismissed = False  # the worker has told the engine to stop its container
        self.inquiry: Inquiry | None = None
        self._env, self._cwd = env, cwd
        self._began, self._ended = _clock.time_ns() / 1e9, 0.0
        self._said = b""

    def note_output(self, data: bytes) -> None:
        if len(self._said) <= _REFUSAL_BYTES:  # A client that is refused says little else.
            self._said += data[: _REFUSAL_BYTES + 1]

    def ask_engine(self, exit: ProcessExit) -> Inquiry | None:
        """Once, if this end of the client raises the question."""
        self._ended = self._ended or _clock.time_ns() / 1e9
        if self.inquiry is None and self.client.engine and self._is_in_question(exit):
            about = self.client, self._env, self._cwd, self._began, exit.code
            self.inquiry = Inquiry(_ask_through(*about))
        return self.inquiry

    def _is_in_question(self, exit: ProcessExit) -> bool:
        if exit.cause != "exited" or not exit.code or self._has_timed_out(exit):
            return False
        if self.client.verb == "run":
            return exit.code == KILLED and not (self.is_dismissed or self.client.compose)
        is_brief = len(self._said) <= _REFUSAL_BYTES
        return exit.code == KILLED or bool(
            is_brief and reasons.GONE.search(self._said.decode(errors="replace"))
        )

    def _has_timed_out(self, exit: ProcessExit) -> bool:
        limit = self.client.time_limit
        return limit is not None and exit.code in _BY_TIMEOUT and self._ended - self._began >= limit

    def end(self, exit: ProcessExit, *, was_signalled: bool, is_in_use: bool) -> ProcessExit:
        """From the client's `exit`. `is_in_use`: by a call that is open."""
        its = ProcessExit(None, exit.executable, "exited", reported=True)
        if not exit_report.is_abnormal(exit):
            return its._replace(code=exit.code)
        if exit.cause in ("timeout", "cancelled"):
            return its._replace(cause=exit.cause, detail=exit.detail, may_run_on=True)
        if (was_signalled or self.is_dismissed) and not is_in_use:
            return its._replace(detail=exit_report.DISMISSED)
        if was_signalled:
            return its._replace(cause="cancelled", may_run_on=True)
        of_client = exit._replace(executable=self.client.program, cpu_time=None, peak_memory=None)
        if exit.cause != "exited" or self.client.is_own_code(exit.code):
            return of_client
        inquiry = self.ask_engine(exit)
        if self._has_timed_out(exit):
            return its._replace(cause="timeout", detail=f"{self.client.time_limit:g}s")
        finding = inquiry.finding() if inquiry else Finding()
        if self.client.verb == "run":  # Its container ends with it.
            finding = finding._replace(is_gone=False)
        is_refused = reasons.REFUSAL.match(self._said.decode(errors="replace"))
        if (finding.is_gone or is_refused) and exit.code != KILLED:  # It never began.
            its = its._replace(executable=self.client.program)
        return finding.added_to(its._replace(code=exit.code))


class Inquiry:
    def __init__(self, findings: Iterator[Finding]) -> None:
        """Each of the `findings` replaces the one before."""
        self._finding = Finding()
        # After the asker's own: a worker that exits before that would leave the client running.
        self._deadline = _clock.monotonic() + DEADLINE + 1
        self._answered = threading.Event()
        threading.Thread(target=self._run, args=[findings], name="otel-engine", daemon=True).start()

    def _run(self, findings: Iterator[Finding]) -> None:
        with contextlib.suppress(Exception):  # An engine may be down, or answer with anything.
            for finding in findings:
                self._finding = finding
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
        with waiting.loop_budget(left, spare=waiting.PATIENCE / 2) as seconds:
            try:
                self._answered.wait(seconds)
            except BaseException:  # The program's interrupt must not be held up by another wait.
                self._deadline = 0
                raise
        return self._finding


def explained(exit: ProcessExit, engine: Engine, began: float) -> ProcessExit:
    """For a command that an engine's library has run. Without a code, the engine refused it."""
    if exit.cause != "exited" or exit.code not in (None, clients.KILLED):
        return exit
    finding = Inquiry(_ask_library(engine, began, exit.code)).finding()
    is_refused = finding.is_gone and exit.code is None
    return finding.added_to(exit._replace(cause="spawn_failed") if is_refused else exit)


def _ask_library(engine: Engine, began: float, code: int | None) -> Iterator[Finding]:
    asked = _clock.monotonic()
    inspected, events = engine()
    own = functools.partial(clients.events_of, (inspected or {}).get("Id", ""))
    yield (finding := clients.of_container(inspected, own(events), began, code))
    if code == KILLED:
        yield _second_look(finding, own(events), lambda: own(engine()[1]), asked)


def _second_look(
    first: Finding, seen: Events, again: Callable[[], Events], asked: float
) -> Finding:
    if first.is_oom or not seen:
        return first
    waiting.pause(max(asked + _SECOND_LOOK - _clock.monotonic(), 0))
    return first._replace(is_oom=clients.has_late_oom(seen, again()))


def _ask_through(
    client: Client, env: Mapping[Any, Any] | None, cwd: Any, began: float, code: int | None
) -> Iterator[Finding]:
    """With the program, options and environment of that client, so that it is the same engine."""
    asked = _clock.monotonic()
    deadline = asked + DEADLINE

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

    def events_of(name: str) -> Events:
        """Without a name, those of all containers of its image."""
        chosen = f"container={name}" if name else f"image={client.image}"
        # An engine keeps only its latest events. "0s" would be rounded down to a whole second.
        period = ("--since", "1", "--until", f"{_clock.time_ns() / 1e9 + _LATE_EVENTS:.9f}")
        text = ask(*client.engine, "events", *period, "--filter", chosen, "--format", "{{json .}}")
        lines = (line for line in (text or "").splitlines() if line.startswith("{"))
        return clients.events_of(name, [*map(json.loads, lines)])

    if client.is_cluster:
        pod = ask(*client.engine, "get", "pod", client.target.removeprefix("pod/"), "-o", "json")
        yield clients.of_pod(None if pod is None else json.loads(pod), client.container, began)
        return

    name = client.target
    if client.compose:
        names = (ask(*client.compose, "ps", "--all", "--quiet", name) or "").split()
        # Of several replicas, it is not known which one was used.
        if len(names) != 1 or names == [_NO_ANSWER]:
            yield Finding(is_gone=not names)
            return
        name = names[0]
    inspected = ask(*client.engine, "inspect", "--type", "container", name) if name else None
    events = events_of(name)
    if not name:  # It is the last of that image to have died.
        name = [event["Actor"]["ID"] for event in events if event["Action"] == "die"][-1]
        events = clients.events_of(name, events)
    document: Any = None if inspected is None else next(iter(json.loads(inspected or "[]")), {})
    finding = clients.of_container(document, events, began, code)
    if client.verb == "exec" and code == KILLED and not finding.is_gone:
        # An engine says "running" for a while after the end of PID 1 has killed all the others.
        table = ask(*client.engine, "top", name)
        finding = finding._replace(is_gone=table is None or bool(_NOBODY_LEFT.match(table)))
    yield finding
    if code == KILLED:
        yield _second_look(finding, events, lambda: events_of(name), asked)
