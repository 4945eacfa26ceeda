"""What an integration of a harness or a sandbox client is made of. See docs/integrations.md.

An `Integration` says which functions to wrap. Its hooks tell what those do with `sample`,
`tool_use` and `command`, each of which joins what is open or watched already. None of them raises
for a value's size or type.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Awaitable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Final, SupportsIndex, TypeVar

from opentelemetry.trace import INVALID_SPAN, Span

from otel_sandbox._diagnosis.reasons import check_reason
from otel_sandbox._worker import calls, installed
from otel_sandbox._worker.children.engines import Engine
from otel_sandbox._worker.children.observer import Aside
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations import harness
from otel_sandbox._worker.integrations.declared import Integration
from otel_sandbox._worker.integrations.guard import Shielded, running_integration
from otel_sandbox._worker.reported import Text
from otel_sandbox._worker.tool_call import Expected, record_raised

__all__ = ["Call", "Command", "Integration", "Sample", "command", "helpers", "sample", "tool_use"]

T = TypeVar("T")

_SCALARS: Final = (str, bool, int, float)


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


class Command:
    """The command that `command` stands around."""

    def __init__(self, execution: harness.Execution | None) -> None:
        self._execution = execution

    def report(
        self,
        *,
        stdout: object = None,
        stderr: object = None,
        exit_code: object = None,
        signal: int | str | None = None,
        timed_out: bool = False,
        probe: bool = False,
        engine: Engine | None = None,
    ) -> None:
        """Tells what it printed, and how it ended. A bad end fails the integration's own call.

        A negative `exit_code` is a signal, as in `subprocess`, but -1 only says that there is none.
        For a `probe`, a code other than 0 is an answer and no failure.

        `engine` is for a command in a Docker container. It is called in a thread, with a deadline,
        if the code is 137 or there is none. It returns the container's `inspect` document, or None
        if there is no such container, and a list of its recent events.
        """
        if self._execution is None:
            return
        self._execution.report(
            stdout=_text(stdout),
            stderr=_text(stderr),
            exit_code=_code(exit_code),
            signal=signal or None,
            timed_out=bool(timed_out),
            is_probe=probe,
            engine=engine,
        )

    async def through(self, running: Awaitable[T]) -> T:
        """Use it as `await command.through(proceed())`, where a client such as `docker exec` runs.

        If the command was killed, this then waits for what the engine says, and blocks no loop.
        """
        return await (self._execution.through(running) if self._execution else running)


class Sample:
    """The rollout that `sample` has opened or joined. Tell it of an error before the reward."""

    def __init__(self, ending: harness.Ending) -> None:
        self._ending = ending

    @property
    def span(self) -> Span:
        """The rollout's span, for further results."""
        rollout = self._ending._rollout
        return rollout.span if rollout else INVALID_SPAN

    def fail(self, error: BaseException | str, reason: str | None = None) -> None:
        """Tells of an error that ended it, and that the harness has caught. The first one stands.

        A spent budget is known by its type or its words, and leaves the rollout valid, unless there
        is a `reason`. So does an error after the reward.
        """
        check_reason(reason)
        self._ending.fail(error if isinstance(error, BaseException) else str(error), reason)

    def raised(self, type: str, message: str = "", stack: str = "") -> None:
        """As `fail`, for an exception that the harness tells of in words."""
        self._ending.raised(str(type), str(message or ""), str(stack or ""))

    def set_reward(self, reward: Any) -> None:
        """The harness's one number for the result. What is no finite number is left out."""
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(reward)):
                self._ending.set_reward(number)

    def set_status(self, status: object) -> None:
        """The harness's own word for the end, as `sandbox.rollout.exit_status`."""
        self._ending.set_status(status)


class _Scope:
    """The block of a `command` or of `helpers`, as a library further down meets it."""

    def __init__(self, *, is_recorded: bool) -> None:
        self.is_recorded = is_recorded
        self.is_open = True  # A task that began in the block may outlive it.

    def __enter__(self) -> None:
        self._token = _scope.set(self)

    def __exit__(self, *_: object) -> None:
        self.is_open = False
        _scope.reset(self._token)


_scope: Final = contextvars.ContextVar[_Scope | None]("otel_sandbox.scope", default=None)


def _open_scope() -> _Scope | None:
    scope = _scope.get()
    return scope if scope and scope.is_open else None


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
    if _open_scope() and not installed.current_call():
        yield Call(calls.Call(INVALID_SPAN, ""))
        return
    owner = running_integration()
    with harness.tool_use(owner, name, call_id, expected=expected, nests=nests) as call:
        yield Call(call)


@contextlib.contextmanager
def command(command: object, *, remote: bool = False) -> Iterator[Command]:
    """One command, as a script or a list of words. Call `report` once it has ended.

    Where the library runs it as a child that is watched, or through a client that has its own
    integration, nothing is recorded twice. `remote` says that no child is the command: those that
    start in the block are helpers.
    """
    if (scope := _open_scope()) and not scope.is_recorded:
        yield Command(None)
        return
    piped: Any = "none" if remote else "all"
    execution = harness.Execution(running_integration(), command, piped=piped)
    with execution, _Scope(is_recorded=not remote):
        yield Command(execution)


@contextlib.contextmanager
def helpers(*, recorded: bool = False) -> Iterator[None]:
    """For what a harness runs for itself, as to set up or to poll. That has no say in a verdict.

    Its commands and their output are left out, unless they are to be `recorded`.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(Aside())
        if not recorded:
            stack.enter_context(command(None, remote=True))
        elif not _open_scope():
            stack.enter_context(_Scope(is_recorded=True))
        yield


def sample(id: object, *, own: bool = False, **attributes: Any) -> AbstractContextManager[Sample]:
    """A rollout, or the one that the program has opened around it. Without an `id`, one is made up.

    The `attributes` are those of `rollout()`, such as `task` and `attempt`. With `own`, it is a
    rollout in any case: the program cannot open one around this sample alone.
    """

    @contextlib.contextmanager
    def opened() -> Iterator[Sample]:
        plain = {name: _plain(value) for name, value in attributes.items()}
        with harness.sample(id, is_own=own, **plain) as ending:
            yield Sample(ending)

    return Shielded(opened())


def _plain(value: object) -> Any:
    if isinstance(value, list | tuple):
        return [each if isinstance(each, _SCALARS) else str(each) for each in value]
    return value if value is None or isinstance(value, _SCALARS) else str(value)


def _text(output: object) -> Text | None:
    return output if output is None or isinstance(output, Text) else str(output)


def _code(value: object) -> int | None:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, SupportsIndex | str | float) and int(value).bit_length() <= 32:
            return int(value)
    return None
