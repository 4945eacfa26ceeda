"""What an integration of a harness or a sandbox client is made of. See docs/integrations.md.

An `Integration` says which functions to wrap. Its hooks tell what those do with `sample`,
`tool_use` and `command`, each of which joins what is open or watched already. None of them raises
for a value's size or type.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Final, SupportsIndex

from opentelemetry.trace import Span

from otel_sandbox._diagnosis.reasons import check_reason
from otel_sandbox._worker import calls
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations import harness
from otel_sandbox._worker.integrations.declared import Integration
from otel_sandbox._worker.integrations.guard import Shielded, running_integration
from otel_sandbox._worker.reported import Text
from otel_sandbox._worker.tool_call import Expected, record_raised

__all__ = ["Call", "Command", "Integration", "command", "sample", "tool_use"]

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

    def __init__(self, execution: harness.Execution) -> None:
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
    ) -> None:
        """Tells what it printed, and how it ended. A bad end fails the integration's own call.

        A negative `exit_code` is a signal, as in `subprocess`, but -1 only says that there is none.
        For a `probe`, a code other than 0 is an answer and no failure.
        """
        self._execution.report(
            stdout=_text(stdout),
            stderr=_text(stderr),
            exit_code=_code(exit_code),
            signal=signal or None,
            timed_out=bool(timed_out),
            is_probe=probe,
        )


def tool_use(
    name: object, call_id: object = None, *, expected: Expected = (), nests: bool = False
) -> AbstractContextManager[Call]:
    """A call of the tool `name`, or the call that is open already.

    `call_id` is the model's id for it. The exceptions in `expected` are control flow, and fail
    nothing. With `nests`, a call inside one of this integration's is a call of its own.
    """

    @contextlib.contextmanager
    def opened() -> Iterator[Call]:
        owner = running_integration()
        with harness.tool_use(owner, name, call_id, expected=expected, nests=nests) as call:
            yield Call(call)

    return Shielded(opened())


@contextlib.contextmanager
def command(command: object, *, remote: bool = False) -> Iterator[Command]:
    """One command, as a script or a list of words. Call `report` once it has ended.

    Where the library runs it as a child that is watched, that child is the command, and nothing is
    recorded twice. `remote` says that no child is: those that start in the block are helpers.
    """
    piped: Any = "none" if remote else "all"
    with harness.Execution(running_integration(), command, piped=piped) as execution:
        yield Command(execution)


def sample(id: object, *, own: bool = False, **attributes: object) -> AbstractContextManager[Any]:
    """A rollout, or the one that the program has opened around it. Without an `id`, one is made up.

    The `attributes` are those of `rollout()`, such as `task` and `attempt`. With `own`, it is a
    rollout in any case: the program cannot open one around this sample alone.
    """
    plain = {name: _plain(value) for name, value in attributes.items()}
    return Shielded(harness.sample(id, is_own=own, **plain))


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
