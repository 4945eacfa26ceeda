"""E2B: each command in a sandbox is a call. One in the background is so while it is waited for."""

from __future__ import annotations

import contextlib
import contextvars
import signal
import sys
import weakref
from collections.abc import Iterator
from typing import Any, Final

from otel_sandbox._integrations import Assigned
from otel_sandbox.integration import Command, Integration, command, tool_use

integration = Integration(library="e2b", tested_with="e2b 2.68.0", unseen="its commands")

_RESULTS: Final = "e2b.sandbox.commands.command_handle"
integration.require(_RESULTS, "CommandExitException")

# The sandbox's daemon gives -1 for a code, and names the signal as Go does.
_SIGNALS: Final = {
    "segmentation fault": signal.SIGSEGV,
    "aborted": signal.SIGABRT,
    "bus error": signal.SIGBUS,
    "illegal instruction": signal.SIGILL,
    "floating point exception": signal.SIGFPE,
    "killed": signal.SIGKILL,
    "terminated": signal.SIGTERM,
    "interrupt": signal.SIGINT,
}


class _Run:
    def __init__(self) -> None:
        self.handle: Any = None  # It alone has the output of a command that did not end.
        self.result: Any = None


_run: Final = contextvars.ContextVar[_Run | None]("otel_sandbox.e2b", default=None)
_in_background: Final[weakref.WeakKeyDictionary[Any, object]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _recorded(script: object) -> Iterator[_Run]:
    has_ended = sys.modules[_RESULTS].CommandExitException
    with (
        tool_use("commands.run", expected=has_ended),
        command(script, remote=True) as running,
        Assigned(_run, run := _Run()),
    ):
        try:
            yield run
        except has_ended as error:
            _report(running, error)
            raise
        except Exception as error:
            # Its subclasses, and its other messages, say that the sandbox is gone.
            if type(error).__name__ == "TimeoutException" and "exceeding 'timeout'" in str(error):
                stdout, stderr = (_so_far(run.handle, name) for name in ("stdout", "stderr"))
                running.report(stdout=stdout, stderr=stderr, timed_out=True)
            raise
        _report(running, run.result)


def _report(running: Command, result: Any) -> None:
    words = (result.error or "").removeprefix("signal: ").removesuffix(" (core dumped)")
    number = _SIGNALS.get(words) if result.exit_code == -1 else None
    running.report(
        stdout=result.stdout, stderr=result.stderr, exit_code=result.exit_code, signal=number
    )


def _so_far(handle: Any, stream: str) -> str:
    return "".join(getattr(handle, f"_{stream}_chunks", None) or ())


def _waited_for(handle: Any) -> contextlib.AbstractContextManager[_Run]:
    if handle in _in_background:
        return _recorded(_in_background.pop(handle))
    return contextlib.nullcontext(_run.get() or _Run())


@integration.wrap("e2b.sandbox_sync.commands.command", "Commands.run", bind=["cmd", "background"])
def _run_command(proceed: Any, arguments: dict[str, Any]) -> Any:
    if arguments["background"]:
        _in_background[proceed()] = arguments["cmd"]
        return None
    with _recorded(arguments["cmd"]) as run:
        run.result = proceed()


@integration.wrap("e2b.sandbox_async.commands.command", "Commands.run", bind=["cmd", "background"])
async def _run_command_async(proceed: Any, arguments: dict[str, Any]) -> Any:
    if arguments["background"]:
        _in_background[await proceed()] = arguments["cmd"]
        return None
    with _recorded(arguments["cmd"]) as run:
        run.result = await proceed()


@integration.wrap("e2b.sandbox_sync.commands.command_handle", "CommandHandle.wait")
def _wait(proceed: Any, arguments: dict[str, Any]) -> Any:
    with _waited_for(arguments["self"]) as run:
        run.handle = arguments["self"]
        run.result = proceed()


@integration.wrap("e2b.sandbox_async.commands.command_handle", "AsyncCommandHandle.wait")
async def _wait_async(proceed: Any, arguments: dict[str, Any]) -> Any:
    with _waited_for(arguments["self"]) as run:
        run.handle = arguments["self"]
        run.result = await proceed()
