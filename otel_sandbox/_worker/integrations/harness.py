"""How a hook tells what its harness does: a use of a tool, its command, and their sample."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Awaitable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Final, TypeVar

from opentelemetry import context
from opentelemetry.trace import INVALID_SPAN, Span

from otel_sandbox import _clock
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._diagnosis.reasons import check_reason
from otel_sandbox._schema import ROLLOUT_PREFIX, STREAMS, Attr, ProcessExit
from otel_sandbox._worker import calls, installed, reported, state
from otel_sandbox._worker.calls import ROLLOUT_IN_CONTEXT, current_rollout
from otel_sandbox._worker.children import engines, observer, reads
from otel_sandbox._worker.children.telemetry import ChildTelemetry
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations.declared import Shielded, running_integration
from otel_sandbox._worker.reported import (
    Report,
    Text,
    fail_if_abnormal,
    record_text,
    reported_child,
)
from otel_sandbox._worker.rollout import Rollout
from otel_sandbox._worker.rollout import current as open_rollout
from otel_sandbox._worker.tool_call import Expected, ToolCall, record_raised, redacted_exception

T = TypeVar("T")

_NAME_CHARS: Final = 256  # A model may make up a tool's name, or its id.
_COMPARED_CHARS: Final = 1000  # of the end of a command's output, with what its children printed
# What a harness's decoding may have dropped from a line, or put in.
_UNSURE: Final = re.compile(r"\\x[0-9a-f]{2}|[\s\ufffd\ud800-\udfff]")
_SCALARS: Final = (str, bool, int, float)


def tool_use(
    name: object, call_id: object = None, *, expected: Expected = (), nests: bool = False
) -> AbstractContextManager[Call]:
    """A call of the tool `name`, or the call that is open already.

    `call_id` is the model's id for it. The exceptions in `expected` are control flow, and fail
    nothing. With `nests`, a call inside one of this integration's is a call of its own. Inside a
    `command` or `helpers` none is opened: there a client only serves the harness above it.
    """
    return Shielded(_tool_use(name, call_id, expected, nests))


@contextlib.contextmanager
def _tool_use(name: object, call_id: object, expected: Expected, nests: bool) -> Iterator[Call]:
    if (_open_command() or observer.is_aside()) and not installed.current_call():
        yield Call(calls.Call(INVALID_SPAN, ""))
        return
    with open_or_join(running_integration(), name, call_id, expected, nests) as call:
        yield Call(call)


@contextlib.contextmanager
def open_or_join(
    harness: str, name: object, call_id: object, expected: Expected = (), nests: bool = False
) -> Iterator[calls.Call]:
    outer = installed.current_call()
    if outer is not None and not (nests and outer.harness == harness):
        yield outer
        return
    identifier = str(call_id)[:_NAME_CHARS] if call_id else None
    with ToolCall(str(name)[:_NAME_CHARS] or "tool", identifier, expected) as opened:
        call = opened._entered()
        call.harness = harness
        yield call


class Call:
    """The tool call that `tool_use` has opened or joined."""

    def __init__(self, call: calls.Call) -> None:
        self._call = call
        self._is_own = call.harness == running_integration()

    @property
    def span(self) -> Span:
        """The call's span."""
        return self._call.span

    @property
    def is_own(self) -> bool:
        """False if the program or another library has opened it."""
        return self._is_own

    def fail(self, message: str, *, reason: str | None = None) -> None:
        """Marks the call as failed. `reason` is a value of `sandbox.failure.reason`."""
        check_reason(reason)
        with contained:
            self._call.catch_up(failing=True)
            self._call.fail(str(message), reason=reason)

    def raised(self, type: str, message: str = "", stack: str = "") -> None:
        """Fails the call with an exception that the harness has caught, and tells of in words."""
        with contained:
            record_raised(self._call, str(type), str(message or ""), str(stack or ""))


def command(command: object, *, remote: bool = False) -> AbstractContextManager[Command]:
    """One command, as a script or a list of words. Call `report` once it has ended.

    Where the library runs it as a child that is watched, or through a client that has its own
    integration, nothing is recorded twice. `remote` says that no child is the command: those that
    start in the block are helpers.
    """
    return Command(command, is_local=not remote)


@contextlib.contextmanager
def helpers(*, recorded: bool = False) -> Iterator[None]:
    """For what a harness runs for itself, as to set up or to poll. That has no say in a verdict.

    Its commands and their output are left out, unless they are to be `recorded`.
    """
    with observer.Aside(), contextlib.nullcontext() if recorded else command(None, remote=True):
        yield


def _open_command() -> observer.Observer | None:
    """A task that began in a command's block may outlive it."""
    around = observer.current.get()
    return around if around and around.is_open else None


class Command:
    """The command that `command` stands around."""

    # The harness may run it as a child that we watch, or through one such as `docker exec`, or out
    # of sight. A watched child knows more than the harness tells, so where the two agree, that
    # child is the command. Only what it has not shown is recorded from the harness's report.

    def __init__(self, given: object, *, is_local: bool) -> None:
        self._given, self._is_local = given, is_local
        self._command = reported.Command()

    def __enter__(self) -> Command:
        # Inside a remote command, this one only serves it, and is not recorded.
        self._is_helper = (around := _open_command()) is not None and not around.is_local
        self._harness, self._call = running_integration(), installed.current_call()
        if self._given is not None and not self._is_helper:
            with contained:
                self._show()
        line = self._command.line if self._is_local else ""
        self._observer = observer.Observer(line, observer.current.get(), is_local=self._is_local)
        self._start_ns = _clock.time_ns()
        if not self._is_helper:
            self._token = observer.current.set(self._observer)
            self._reads = reads.recorded("all" if self._is_local else "none")
            self._reads.__enter__()
        return self

    def _show(self) -> None:
        with contextlib.suppress(TypeError):  # The harness will refuse it too.
            self._command = reported.Command.of(self._given)
        if self._call is not None:
            self._command.show_on(self._call)
            if (session := installed.live_session()) and self._call.span.is_recording():
                session.refresh(self._call.span)  # so that a crash leaves the command

    def __exit__(self, *_: object) -> None:
        if not self._is_helper:
            self._report_clients()
            self._observer.is_open, self._observer.last = False, None
            self._reads.__exit__(None, None, None)
            observer.current.reset(self._token)

    def report(
        self,
        *,
        stdout: object = None,
        stderr: object = None,
        exit_code: object = None,
        signal: int | str | None = None,
        timed_out: bool = False,
        probe: bool = False,
        engine: engines.Engine | None = None,
    ) -> None:
        """Tells what it printed, and how it ended. A bad end fails the integration's own call.

        A negative `exit_code` is a signal, as in `subprocess`, but -1 only says that there is none.
        For a `probe`, a code other than 0 is an answer and no failure.

        `engine` is for a command in a Docker container. It is called in a thread, with a deadline,
        if the code is 137 or there is none, and perhaps twice. It returns the container's `inspect`
        document, or None if there is no such container, and a list of its recent events.
        """
        if self._is_helper:
            return
        self._report_clients()
        told = _text(stdout), _text(stderr), _code(exit_code), signal or None, bool(timed_out)
        with contained:
            if self._call is not None:
                self._call.catch_up()
            report = Report.of(*told)
            if engine is not None:
                explained = engines.explained(report.exit, engine, self._start_ns / 1e9)
                report = report._replace(exit=explained)
            exit = self._record(report)
            if not probe:
                self._judge(exit)

    async def through(self, running: Awaitable[T]) -> T:
        """Use it as `await command.through(proceed())`, where a client such as `docker exec` runs.

        If the command was killed, this then waits for what the engine says, and blocks no loop.
        """
        # The engine comes last, so that it counts against none of the harness's deadlines.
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

    def _judge(self, exit: ProcessExit) -> None:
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
        watched = self._observer.last if self._is_local else None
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
        lines = _lines(text[-_COMPARED_CHARS:])
        if (first := next(lines, None)) is None:
            return True
        seen = {line for recent in self._observer.recent.values() for line in _lines(recent)}
        is_cut = len(text) > _COMPARED_CHARS
        has_first = any(line.endswith(first) for line in seen) if is_cut else first in seen
        return has_first and seen.issuperset(lines)


def _lines(text: Text) -> Iterator[str]:
    decoded = text if isinstance(text, str) else str(text, errors="ignore")
    return (bare for line in decoded.splitlines() if (bare := _UNSURE.sub("", line)))


def _agree(watched: ProcessExit, told: ProcessExit) -> bool:
    if "timeout" in (watched.cause, told.cause):
        return watched.cause == told.cause
    return _returncode(watched) == _returncode(told)


def _returncode(exit: ProcessExit) -> int | None:
    return -exit.signal if exit.signal else exit.code


def _text(output: object) -> Text | None:
    return output if output is None or isinstance(output, Text) else str(output)


def _code(value: Any) -> int | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (code := int(value)).bit_length() <= 32:
            return code
    return None


def sample(id: object, *, own: bool = False, **attributes: Any) -> AbstractContextManager[Sample]:
    """A rollout, or the one that the program has opened around it. Without an `id`, one is made up.

    The `attributes` are those of `rollout()`, such as `task` and `attempt`. With `own`, it is a
    rollout in any case: the program cannot open one around this sample alone.
    """
    return Shielded(_sample(id, own, attributes))


@contextlib.contextmanager
def _sample(id: object, own: bool, attributes: dict[str, Any]) -> Iterator[Sample]:
    name = "" if id is None else str(id).strip()
    is_inside = context.get_value(ROLLOUT_IN_CONTEXT) if name else current_rollout()
    rollout = None
    if own or not is_inside:
        plain = {key: _plain(value) for key, value in attributes.items()}
        with contained:
            rollout = Rollout(name or os.urandom(8).hex(), plain)
    with rollout or contextlib.nullcontext():
        opened = Sample(rollout) if rollout else Sample._around()
        try:
            yield opened
        except Exception as error:
            opened.fail(error)  # The program may catch it inside its rollout.
            raise


def _plain(value: object) -> Any:
    if isinstance(value, list | tuple):
        return [each if isinstance(each, _SCALARS) else str(each) for each in value]
    return value if value is None or isinstance(value, _SCALARS) else str(value)


class Sample:
    """The rollout that `sample` has opened or joined. Tell it of an error before the reward."""

    def __init__(self, rollout: Rollout | None) -> None:
        self._rollout = rollout

    @classmethod
    def _around(cls) -> Sample:
        """An agent that runs inside a call is a tool, and its end is not the rollout's."""
        return cls(None if installed.current_call() else open_rollout())

    @property
    def span(self) -> Span:
        """The rollout's span, for further results."""
        return self._rollout.span if self._rollout else INVALID_SPAN

    def fail(self, error: BaseException | str, reason: str | None = None) -> None:
        """Tells of an error that ended it, and that the harness has caught. The first one stands.

        A spent budget is known by its type or its words, and leaves the rollout valid, unless there
        is a `reason`. So does an error after the reward.
        """
        check_reason(reason)
        if self._rollout is not None:
            with contained:
                told = error if isinstance(error, BaseException) else str(error)
                self._rollout.fail(told, reason)

    def raised(self, type: str, message: str = "", stack: str = "") -> None:
        """As `fail`, for an exception that the harness tells of in words."""
        if self._rollout is not None:
            with contained:
                words = str(type), str(message or ""), str(stack or "")
                self._rollout.note_raised(redacted_exception(*words))

    def set_reward(self, reward: Any) -> None:
        """The harness's one number for the result. What is no finite number is left out."""
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(reward)):
                self.span.set_attribute(Attr.REWARD, number)

    def set_status(self, status: object) -> None:
        """The harness's own word for the end, as `sandbox.rollout.exit_status`."""
        if self._rollout is not None and isinstance(status, str):
            with contained:
                word = state.redactor().text(status)[:_NAME_CHARS]
                self._rollout.span.set_attribute(ROLLOUT_PREFIX + "exit_status", word)

    def _set_aside(self, is_aside: bool) -> None:
        """While the harness runs helpers of its own, whose failure it raises or goes on from.

        They have no say in the verdict. Each True is undone by one False.
        """
        if self._rollout is not None:
            self._rollout.judge.is_aside += 1 if is_aside else -1
