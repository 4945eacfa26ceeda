"""Each `exec` of the proxy that stands before every sandbox provider is a command.

`bash_session`, `text_editor` and `exec_remote` speak JSON-RPC through it. What a request asks for
is the command, and its answer has the lines. Neither is recorded as JSON.
"""

from __future__ import annotations

import ast
import contextlib
import contextvars
import functools
import inspect
import json
import re
import shlex
import signal
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis.shell import Shape
from otel_sandbox._integrations import Assigned
from otel_sandbox._worker import installed, reported, state
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.faults import contained
from otel_sandbox.integration import Command, Integration, command, helpers

_CALLING: Final = "inspect_ai.model._call_tools"
_PROBING: Final = "inspect_ai.util._sandbox.context"  # It sets a sandbox up, and looks for files.
_INSTALLING: Final = "inspect_ai.tool._sandbox_tools_utils.sandbox"  # its own tools, in a sandbox
_TRANSPORTS: Final = (
    "inspect_ai.util._sandbox._json_rpc_transport",
    "inspect_ai.tool._sandbox_tools_utils._runtime_helpers",  # before `exec_remote` came
)

# The sandboxes that this task polls, by `no_events`. Up to 0.3.285 Inspect has one flag for all.
_polled: Final = contextvars.ContextVar[tuple[object, ...]]("otel_sandbox.polled", default=())
# Where it is set, it takes the result of each `exec` that has failed.
_failures: Final = contextvars.ContextVar[list[Any] | None]("otel_sandbox.failures", default=None)


def add_hooks(integration: Integration) -> None:
    def wrap(method: str, *bind: str) -> Any:
        name = f"SandboxEnvironmentProxy.{method}"
        return integration.wrap("inspect_ai.util._sandbox.events", name, bind=bind)

    wrap("exec", "self", "cmd")(_exec)
    wrap("no_events", "self")(_no_events)
    wrap("read_file")(_unrecorded)
    wrap("write_file")(_unrecorded)
    if_there = functools.partial(integration.wrap, optional=True)
    request = ["self", "method", "params"]
    for module in _TRANSPORTS:
        if_there(module, "SandboxJSONRPCTransport.__call__", bind=request)(_request)
    if_there("inspect_ai.util._sandbox.environment", "exec_remote_awaitable")(_await)


async def _exec(proceed: Any, arguments: dict[str, Any]) -> Any:
    callers = _modules_on_stack()
    # What Inspect keeps out of its own log is polling, whose output is a protocol.
    if _INSTALLING in callers or any(each is arguments["self"] for each in _polled.get()):
        return await _unrecorded(proceed, arguments)
    is_probe = _PROBING in callers
    with (
        helpers(recorded=True) if is_probe else contextlib.nullcontext(),
        command(_as_written(arguments["cmd"], arguments.get("input"))) as running,
    ):
        try:
            result = await running.through(proceed())
        except TimeoutError as error:
            quoted = _quoted_result(error)
            stdout = quoted.get("stdout", getattr(error, "truncated_output", None))
            running.report(stdout=stdout, stderr=quoted.get("stderr"), timed_out=True)
            raise
        except PermissionError as error:
            if quoted := _quoted_result(error):
                running.report(stderr=quoted.get("stderr"), exit_code=quoted.get("returncode"))
            raise
        running.report(
            stdout=result.stdout, stderr=result.stderr, exit_code=result.returncode, probe=is_probe
        )
    if result.returncode and (failed := _failures.get()) is not None:
        failed.append(result)
    return result


async def _unrecorded(proceed: Any, _: dict[str, Any]) -> Any:
    """A provider's helpers, such as `docker cp`, are not the tool's commands, and fail no call."""
    # Not `helpers`, which would set aside what the rollout's other tasks run meanwhile.
    with command(None, remote=True):
        return await proceed()


def _no_events(proceed: Any, arguments: dict[str, Any]) -> Any:
    return _polling(proceed(), arguments["self"])


@contextlib.contextmanager
def _polling(manager: Any, proxy: object) -> Iterator[None]:
    with Assigned(_polled, (*_polled.get(), proxy)), manager:
        yield


def _as_written(words: Any, input: object) -> Any:
    """What the model gave to the `bash` tool, or to the `python` tool, which puts it on stdin."""
    match words:
        case ["bash", "--login", "-c", script]:
            return input if script == "python3 -" and isinstance(input, str) else script
    return words


def _modules_on_stack() -> set[object]:
    """Up to the tool call, if there is one."""
    modules, frame = set(), inspect.currentframe()
    while frame is not None and (name := frame.f_globals.get("__name__")) != _CALLING:
        modules.add(name)
        frame = frame.f_back
    return modules


def _quoted_result(error: Exception) -> dict[str | None, Any]:
    """The Kubernetes provider tells of an `ExecResult` only by its `repr`, at a message's end."""
    _, start, rest = str(error).partition("ExecResult(")
    with contextlib.suppress(SyntaxError, ValueError):
        if start and isinstance(call := ast.parse(start + rest, mode="eval").body, ast.Call):
            return {field.arg: ast.literal_eval(field.value) for field in call.keywords}
    return {}


class _Job:
    """A command of `exec_remote`, which may outlive its call. Polls bring its output in pieces."""

    def __init__(self, words: object, env: object, *, is_awaited: bool) -> None:
        if session := installed.live_session():
            session.learn_secrets(environment.as_text(env))
        call, command = installed.current_call(), reported.Command.of(words)
        self.child = reported.reported_child(call, command, _clock.time_ns())
        self._is_awaited = is_awaited  # Then only its caller knows whether a kill is a timeout.
        self._last_piece = 0  # A poll may bring one twice.

    def note_answer(self, answer: dict[str, Any], *, to_kill: bool) -> None:
        for piece in answer.get("chunks", [answer]):
            if (number := piece.get("seq", self._last_piece + 1)) > self._last_piece:
                self._last_piece = number
                self._write(reported.Report.of(piece.get("stdout"), piece.get("stderr")))
        now = "killed" if to_kill else answer.get("state")
        if now == "completed" or (now == "killed" and not self._is_awaited):
            self.end(exit_code=answer.get("exit_code"))

    def _write(self, piece: reported.Report) -> None:
        if not self.child.closed and state.settings().piped != "none":
            for stream, text in piece.output.items():
                reported.record_text(self.child, stream, text)

    def end(self, *, exit_code: object = None, timed_out: bool = False) -> None:
        """The first end stands. With neither, it was stopped or left, which is no failure."""
        if not self.child.closed:
            with contained:
                exit = reported.Report.of(exit_code=exit_code, timed_out=timed_out).exit
                self.child.ended(exit._replace(executable=self.child.executable))


class _Open:
    """What one sample has running, by sandbox and by the name that it has there."""

    def __init__(self) -> None:
        self.shells: defaultdict[tuple[int, object], _Shell] = defaultdict(_Shell)
        self.jobs: dict[tuple[int, object], _Job] = {}


_open: Final = contextvars.ContextVar[_Open | None]("otel_sandbox.inspect.open", default=None)
_awaited: Final = contextvars.ContextVar[list[_Job] | None]("otel_sandbox.awaited", default=None)


@contextlib.contextmanager
def of_one_sample() -> Iterator[None]:
    token = _open.set(opened := _Open())
    try:
        yield
    finally:
        _open.reset(token)
        for job in opened.jobs.values():
            job.end()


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
        response = await _unrecorded(proceed, arguments)
        if job := opened.jobs.get(key := (sandbox, params.get("pid"))):
            if isinstance(answer := _result(response), dict):
                job.note_answer(answer, to_kill=method == "exec_remote_kill")
            if job.child.closed:
                opened.jobs.pop(key, None)


async def _answer(proceed: Any, running: Command) -> Any:
    """A request that gets none has ended as the program that carried it."""
    failed: list[Any] = []
    try:
        with Assigned(_failures, failed):
            return _result(await running.through(proceed()))
    except TimeoutError:
        running.report(timed_out=True)
        raise
    except RuntimeError:
        for result in failed[:1]:
            running.report(stderr=result.stderr or result.stdout, exit_code=result.returncode)
        raise


def _result(response: str) -> Any:
    """None for an error, which Inspect is about to raise."""
    try:
        return json.loads(response)["result"]
    except (ValueError, LookupError, TypeError):
        return None


async def _type(proceed: Any, params: dict[str, Any], shell: _Shell) -> None:
    if params.get("restart"):
        shell.restart()
        await _unrecorded(proceed, params)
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
    words = _as_written(shlex.split(params.get("command", "")), params.get("input"))
    with command(words, remote=True) as starting:
        answer = await _answer(proceed, starting)
    if isinstance(answer, dict):
        awaited = _awaited.get()
        job = _Job(words, params.get("env"), is_awaited=awaited is not None)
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
            job.end(timed_out=timed_out)


_ENVIRONMENT: Final = r"(?:\([\w.-]+\) )*"  # as conda and venv put it before a prompt
_PLACE: Final = r"[^\n$#]{0,1024}[$#] "
_FIRST_PROMPT: Final = rf"(?m)^{_ENVIRONMENT}([\w.-]+@[\w.-]+:|bash-\d){_PLACE}"
_QUESTION: Final = r"(?i)[:?\]] *\Z|pass(?:word|phrase).*\s*\Z"
_END_CHARS: Final = 1024
_DEATHS: Final = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Killed": signal.SIGKILL,
}


class _Shell:
    """The terminal of `bash_session`, which shows prompts and output, and no exit code."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._prompt = ""  # a pattern, once one has been seen
        self._command: str | None = None  # until a prompt shows that it has ended
        self._is_asking = False

    def command_for(self, typed: object) -> str | None:
        """An answer to a program's question may be a password, and is no command."""
        if isinstance(typed, str):
            if not self._is_asking and (line := typed.strip("\x03\x04 \n")):
                self._command = line
            self._is_asking &= not typed.endswith(("\n", "\x03"))
        return self._command

    def read(self, screen: str) -> tuple[str, int | None]:
        """The output without prompts, and the signal that the shell says its command died of."""
        if not self._prompt and (first := re.search(_FIRST_PROMPT, screen[: 4 * _END_CHARS])):
            self._prompt = _ENVIRONMENT + re.escape(first[1]) + _PLACE
        output = re.sub(self._prompt, "", screen) if self._prompt else screen
        if not (self._prompt and re.search(self._prompt + r"\Z", screen[-2 * _END_CHARS :])):
            self._is_asking |= bool(re.search(_QUESTION, output[-_END_CHARS:]))
            return output, None
        command, self._command, self._is_asking = self._command, None, False
        return output, _signal_of(command, output) if command else None


def _signal_of(command: str, output: str) -> int | None:
    last_line = output[-_END_CHARS:].rstrip().rpartition("\n")[2]
    words = re.split(r"  | \(core dumped\)", last_line)[0]
    # The command may only have printed them.
    if words not in _DEATHS or words in command or Shape.of(command).shows_a_file:
        return None
    return _DEATHS[words]
