"""What the harnesses' integrations share: a rollout, a call for a tool use, and its command."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Awaitable, Iterator
from typing import Any, Final, Literal, TypeVar

from opentelemetry import context

from otel_sandbox import _clock
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._schema import ROLLOUT_PREFIX, STREAMS, Attr, ProcessExit
from otel_sandbox._worker import installed, state
from otel_sandbox._worker.calls import ROLLOUT_IN_CONTEXT, Call, current_rollout
from otel_sandbox._worker.children import engines, observer, reads
from otel_sandbox._worker.children.telemetry import ChildTelemetry
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.reported import (
    Command,
    Report,
    Text,
    fail_if_abnormal,
    record_text,
    reported_child,
)
from otel_sandbox._worker.rollout import Rollout
from otel_sandbox._worker.rollout import current as open_rollout
from otel_sandbox._worker.tool_call import Expected, ToolCall, redacted_exception

T = TypeVar("T")

_NAME_CHARS: Final = 256  # A model may make up a tool's name, or its id.
_COMPARED_CHARS: Final = 1000  # of the end of a command's output, with what its children printed
# What a harness's decoding may have dropped from a line, or put in.
_UNSURE: Final = re.compile(r"\\x[0-9a-f]{2}|[\s\ufffd\ud800-\udfff]")


@contextlib.contextmanager
def tool_use(
    harness: str,
    name: object,
    call_id: object = None,
    *,
    expected: Expected = (),
    nests: bool = False,
) -> Iterator[Call]:
    """Opens a call, or gives the one that is open. `nests`: the harness's tools may use others."""
    outer = installed.current_call()
    if outer is not None and not (nests and outer.harness == harness):
        yield outer
        return
    identifier = str(call_id)[:_NAME_CHARS] if call_id else None
    with ToolCall(str(name)[:_NAME_CHARS] or "tool", identifier, expected) as opened:
        call = opened._entered()
        call.harness = harness
        yield call


class Ending:
    """Tells a rollout, if there is one, how the harness says that it has ended."""

    def __init__(self, rollout: Rollout | None) -> None:
        self._rollout = rollout

    @classmethod
    def of_open_rollout(cls) -> Ending:
        """An agent that runs inside a call is a tool, and its end is not the rollout's."""
        return cls(None if installed.current_call() else open_rollout())

    def fail(self, error: BaseException | str, reason: str | None = None) -> None:
        if self._rollout is not None:
            with contained:
                self._rollout.fail(error, reason)

    def raised(self, name: str, message: str = "", stack: str = "") -> None:
        """For an error or a spent budget that is known only in words. Its name tells which."""
        if self._rollout is not None:
            with contained:
                self._rollout.note_raised(redacted_exception(name, message, stack))

    def set_status(self, status: object) -> None:
        """The harness's own word for the end."""
        if self._rollout is not None and isinstance(status, str):
            with contained:
                word = state.redactor().text(status)[:_NAME_CHARS]
                self._rollout.span.set_attribute(ROLLOUT_PREFIX + "exit_status", word)

    def set_reward(self, reward: float) -> None:
        if self._rollout is not None:
            self._rollout.span.set_attribute(Attr.REWARD, reward)

    def set_aside(self, is_aside: bool) -> None:
        """While the harness runs helpers of its own, whose failure it raises or goes on from.

        They have no say in the verdict. Each True is undone by one False.
        """
        if self._rollout is not None:
            self._rollout.judge.is_aside += 1 if is_aside else -1


@contextlib.contextmanager
def sample(id: object, *, is_own: bool = False, **attributes: Any) -> Iterator[Ending]:
    """Opens a rollout, or gives the one that the program has. Without an `id`, one is made up.

    `is_own`: the program cannot open one around this sample alone, so its rollout does not count.
    """
    name = "" if id is None else str(id).strip()
    is_inside = context.get_value(ROLLOUT_IN_CONTEXT) if name else current_rollout()
    rollout = None
    if is_own or not is_inside:
        with contained:
            rollout = Rollout(name or os.urandom(8).hex(), attributes)
    with rollout or contextlib.nullcontext():
        ending = Ending(rollout) if rollout else Ending.of_open_rollout()
        try:
            yield ending
        except Exception as error:
            ending.fail(error)  # The program may catch it inside its rollout.
            raise


class Execution:
    """One command of a harness, as a context manager around the function that runs it.

    The harness may run it as a child that we watch, or through one such as `docker exec`, or out
    of sight. A watched child knows more than the harness tells, so where the two agree, that child
    is the command. Only what it has not shown is recorded from the harness's report.
    """

    def __init__(
        self, harness: str, command: object, *, piped: Literal["all", "none"] = "all"
    ) -> None:
        """`piped` is `none` where no child is the command, though helpers may run beside it."""
        self._harness = harness
        self._call = installed.current_call()
        self._command = Command()
        self._piped = piped
        with contained, contextlib.suppress(TypeError):  # The harness will refuse it too.
            self._command = Command.of(command)
        line = self._command.line if piped == "all" else ""
        self._observer = observer.Observer(line, observer.current.get(), is_local=piped == "all")
        self._start_ns = _clock.time_ns()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Execution:
        if self._call is not None:
            with contained:
                self._command.show_on(self._call)
                if (session := installed.live_session()) and self._call.span.is_recording():
                    session.refresh(self._call.span)  # so that a crash leaves the command
        self._stack.callback(observer.current.reset, observer.current.set(self._observer))
        self._stack.enter_context(reads.recorded(self._piped))
        return self

    def __exit__(self, *_: object) -> None:
        self._report_clients()
        self._observer.is_open, self._observer.last = False, None
        self._stack.close()

    async def through(self, running: Awaitable[T]) -> T:
        """Awaits the harness's function, and then what an engine says of a command that was killed.

        That comes last, so that it counts against none of the harness's deadlines.
        """
        try:
            result = await running
        except Exception:
            await self._engines_answered()
            raise
        await self._engines_answered()
        return result

    async def _engines_answered(self) -> None:
        for child in self._observer.clients:
            await child.engine_answered()

    def _report_clients(self) -> None:
        while self._observer.clients:
            with contained:
                self._observer.clients.pop(0).report_if_ended(patient=False)

    @property
    def last_exit(self) -> ProcessExit | None:
        """Of the children that have started in the block."""
        return self._observer.last and self._observer.last[1]

    def report(
        self, *, is_probe: bool = False, engine: engines.Engine | None = None, **result: Any
    ) -> None:
        """Takes the keywords of `record`. `is_probe`: a non-zero code is only an answer."""
        self._report_clients()
        with contained:
            if self._call is not None:
                self._call.catch_up()
            report = Report.of(**result)
            if engine is not None:
                explained = engines.explained(report.exit, engine, self._start_ns / 1e9)
                report = report._replace(exit=explained)
            exit = self._record(report)
            if not is_probe:
                self.judge(exit)

    def judge(self, exit: ProcessExit) -> None:
        """Any bad end fails the harness's own call. For another's, FAIL_ON decides."""
        if (call := self._call) is None:
            return
        self._command.show_on(call)
        event = ExitEvent(exit_report.attributes(exit))
        if call.harness == self._harness or event.fails_call(state.settings().fail_on):
            fail_if_abnormal(call, exit)

    def _record(self, report: Report) -> ProcessExit:
        wanted = report.output.items() if state.settings().piped != "none" else ()
        unseen = [(stream, text) for stream, text in wanted if not self._was_seen(text)]
        watched = self._observer.last if self._piped == "all" else None
        # Each provider has its own codes and errors for what befalls its client.
        is_command = watched and watched[0].is_remote and exit_report.is_abnormal(watched[1])
        is_command = is_command and exit_report.is_abnormal(report.exit)
        if watched is not None and not (is_command or _agree(watched[1], report.exit)):
            held, is_told = watched[0].held_at_end, self._call and self._call.aside
            if held and report.exit.cause == "timeout" and not is_told:
                watched[0].held_open(watched[1], held, self._call)
            watched = None
        child: ChildTelemetry = (
            watched[0] if watched else reported_child(self._call, self._command, self._start_ns)
        )
        for stream, text in unseen:
            record_text(child, stream, text)
        if watched:
            child.end_of_late_output(*STREAMS)
            return watched[1]
        exit, explained = report.exit, self._observer.explained
        if explained is not None and explained.code == exit.code and exit.cause == "exited":
            exit = explained  # A helper has carried the command.
        return child.ended(exit._replace(executable=child.executable))

    def _was_seen(self, text: Text) -> bool:
        """Whether its children have printed each of its last lines. It may have joined streams."""
        seen = {line for recent in self._observer.recent.values() for line in _lines(recent)}
        lines = _lines(text[-_COMPARED_CHARS:])
        if len(text) > _COMPARED_CHARS and lines:
            cut = lines.pop(0)
            if not any(line.endswith(cut) for line in seen):
                return False
        return seen.issuperset(lines)


def _lines(text: Text) -> list[str]:
    decoded = text if isinstance(text, str) else str(text, errors="ignore")
    return [bare for line in decoded.splitlines() if (bare := _UNSURE.sub("", line))]


def _agree(watched: ProcessExit, told: ProcessExit) -> bool:
    if "timeout" in (watched.cause, told.cause):
        return watched.cause == told.cause
    return _returncode(watched) == _returncode(told)


def _returncode(exit: ProcessExit) -> int | None:
    return -exit.signal if exit.signal else exit.code
