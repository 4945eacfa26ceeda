"""The proxy that stands before every sandbox provider: each `exec` is a command."""

from __future__ import annotations

import ast
import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from typing import Any, Final

from otel_sandbox.integration import Integration, command, helpers

_CALLING: Final = "inspect_ai.model._call_tools"
_PROBING: Final = "inspect_ai.util._sandbox.context"  # It sets a sandbox up, and looks for files.
_INSTALLING: Final = "inspect_ai.tool._sandbox_tools_utils.sandbox"  # its own tools, in a sandbox

# The sandboxes that this task polls, by `no_events`. Up to 0.3.285 Inspect has one flag for all.
_polled: Final = contextvars.ContextVar[tuple[object, ...]]("otel_sandbox.polled", default=())
# Where it is set, it takes the result of each `exec` that has failed.
failures: Final = contextvars.ContextVar[list[Any] | None]("otel_sandbox.failures", default=None)


def add_hooks(integration: Integration) -> None:
    def wrap(method: str, *bind: str) -> Any:
        name = f"SandboxEnvironmentProxy.{method}"
        return integration.wrap("inspect_ai.util._sandbox.events", name, bind=bind)

    wrap("exec", "self", "cmd")(_exec)
    wrap("no_events", "self")(_no_events)
    wrap("read_file")(unrecorded)
    wrap("write_file")(unrecorded)


async def _exec(proceed: Any, arguments: dict[str, Any]) -> Any:
    callers = _modules_on_stack()
    # What Inspect keeps out of its own log is polling, whose output is a protocol.
    if _INSTALLING in callers or any(each is arguments["self"] for each in _polled.get()):
        return await unrecorded(proceed, arguments)
    is_probe = _PROBING in callers
    with (
        helpers(recorded=True) if is_probe else contextlib.nullcontext(),
        command(as_written(arguments["cmd"], arguments.get("input"))) as running,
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
    if result.returncode and (failed := failures.get()) is not None:
        failed.append(result)
    return result


async def unrecorded(proceed: Any, _: dict[str, Any]) -> Any:
    """A provider's helpers, such as `docker cp`, are not the tool's commands, and fail no call."""
    # Not `helpers`, which would set aside what the rollout's other tasks run meanwhile.
    with command(None, remote=True):
        return await proceed()


def _no_events(proceed: Any, arguments: dict[str, Any]) -> Any:
    return _polling(proceed(), arguments["self"])


@contextlib.contextmanager
def _polling(manager: Any, proxy: object) -> Iterator[None]:
    token = _polled.set((*_polled.get(), proxy))
    try:
        with manager:
            yield
    finally:
        _polled.reset(token)


def as_written(words: Any, input: object) -> Any:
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
