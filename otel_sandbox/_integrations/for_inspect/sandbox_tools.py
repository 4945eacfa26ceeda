"""`bash_session`, `text_editor` and `exec_remote`, which speak JSON-RPC through a sandbox's `exec`.

What a request asks for is the command, and its answer has the lines. Neither is recorded as JSON.
"""

from __future__ import annotations

import contextlib
import contextvars
import json
import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Final

from otel_sandbox._integrations.for_inspect import sandboxes
from otel_sandbox._integrations.for_inspect.shell import Shell
from otel_sandbox._worker.integrations.long_command import LongCommand
from otel_sandbox.integration import Command, Integration, command

_TRANSPORTS: Final = (
    "inspect_ai.util._sandbox._json_rpc_transport",
    "inspect_ai.tool._sandbox_tools_utils._runtime_helpers",  # before `exec_remote` came
)


class _Job:
    """A command of `exec_remote`. Polls bring its output, and may bring a piece twice."""

    def __init__(self, running: LongCommand, *, is_awaited: bool) -> None:
        self.running = running
        self._is_awaited = is_awaited  # Then only its caller knows whether a kill is a timeout.
        self._last_piece = 0

    def note_answer(self, answer: dict[str, Any], *, to_kill: bool) -> None:
        for piece in answer.get("chunks", [answer]):
            if (number := piece.get("seq", self._last_piece + 1)) > self._last_piece:
                self._last_piece = number
                self.running.write(stdout=piece.get("stdout"), stderr=piece.get("stderr"))
        state = "killed" if to_kill else answer.get("state")
        if state == "completed" or (state == "killed" and not self._is_awaited):
            self.running.end(exit_code=answer.get("exit_code"))


class _Open:
    """What one sample has running, by sandbox and by the name that it has there."""

    def __init__(self) -> None:
        self.shells: defaultdict[tuple[int, object], Shell] = defaultdict(Shell)
        self.jobs: dict[tuple[int, object], _Job] = {}


_open: Final = contextvars.ContextVar[_Open | None]("otel_sandbox.inspect.open", default=None)
_awaited: Final = contextvars.ContextVar[list[_Job] | None]("otel_sandbox.awaited", default=None)


def add_hooks(integration: Integration) -> None:
    wrap, bind = integration.wrap, ["self", "method", "params"]
    for module in _TRANSPORTS:
        wrap(module, "SandboxJSONRPCTransport.__call__", bind=bind, optional=True)(_request)
    wrap("inspect_ai.util._sandbox.environment", "exec_remote_awaitable", optional=True)(_await)


@contextlib.contextmanager
def of_one_sample() -> Iterator[None]:
    token = _open.set(opened := _Open())
    try:
        yield
    finally:
        _open.reset(token)
        for job in opened.jobs.values():
            job.running.end()


async def _request(proceed: Any, arguments: dict[str, Any]) -> Any:
    method, params = arguments["method"], arguments["params"]
    params = params if isinstance(params, dict) else {}
    opened, sandbox = _open.get() or _Open(), id(arguments["self"].sandbox)
    if method == "bash_session":
        await _type(proceed, params, opened.shells[sandbox, params.get("session_name")])
    elif method == "text_editor":
        await _edit(proceed, params)
    elif method == "exec_remote_start":
        await _start_job(proceed, params, opened, sandbox)
    else:
        response = await sandboxes.unrecorded(proceed, arguments)
        if job := opened.jobs.get(key := (sandbox, params.get("pid"))):
            if isinstance(answer := _result(response), dict):
                job.note_answer(answer, to_kill=method == "exec_remote_kill")
            if job.running.has_ended:
                opened.jobs.pop(key, None)


async def _answer(proceed: Any, running: Command) -> Any:
    """A request that gets none has ended as the program that carried it."""
    failed: list[Any] = []
    token = sandboxes.failures.set(failed)
    try:
        return _result(await running.through(proceed()))
    except TimeoutError:
        running.report(timed_out=True)
        raise
    except RuntimeError:
        for result in failed[:1]:
            running.report(stderr=result.stderr or result.stdout, exit_code=result.returncode)
        raise
    finally:
        sandboxes.failures.reset(token)


def _result(response: str) -> Any:
    """None for an error, which Inspect is about to raise."""
    try:
        return json.loads(response)["result"]
    except (ValueError, LookupError, TypeError):
        return None


async def _type(proceed: Any, params: dict[str, Any], shell: Shell) -> None:
    if params.get("restart"):
        shell.restart()
        await sandboxes.unrecorded(proceed, params)
        return
    with command(shell.command_for(params.get("input")), remote=True) as running:
        if isinstance(screen := await _answer(proceed, running), str):
            output, signal = shell.read(screen)
            running.report(stdout=output, signal=signal)


async def _edit(proceed: Any, params: dict[str, Any]) -> None:
    words = ["text_editor", *(str(params.get(name, "")) for name in ("command", "path"))]
    with command(words, remote=True) as running:
        if isinstance(text := await _answer(proceed, running), str):
            running.report(stdout=text, exit_code=0)


async def _start_job(proceed: Any, params: dict[str, Any], opened: _Open, sandbox: int) -> None:
    words = sandboxes.as_written(shlex.split(params.get("command", "")), params.get("input"))
    with command(words, remote=True) as starting:
        answer = await _answer(proceed, starting)
    if isinstance(answer, dict):
        awaited = _awaited.get()
        job = _Job(LongCommand(words, params.get("env")), is_awaited=awaited is not None)
        opened.jobs[sandbox, answer.get("pid")] = job
        if awaited is not None:
            awaited.append(job)


async def _await(proceed: Any, _: dict[str, Any]) -> Any:
    jobs: list[_Job] = []
    token, timed_out = _awaited.set(jobs), False
    try:
        return await proceed()
    except TimeoutError:
        timed_out = True
        raise
    finally:
        _awaited.reset(token)
        for job in jobs:
            job.running.end(timed_out=timed_out)
