"""Inspect: a sample is a rollout, a tool call is a call, and a sandbox's `exec` is its child."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import AsyncIterator
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker.integrations.harness import Execution, sample, tool_use
from otel_sandbox._worker.integrations.hooks import Hooks, parameters, require

_NAME: Final = "inspect"
# It looks for files and programs in a sandbox, and installs its own tools there.
_PROBING_MODULE: Final = "inspect_ai.util._sandbox.context"


def _hook_samples(hooks: Hooks, module: ModuleType) -> None:
    parameters(module, "active_sample", "task", "sample", "epoch", "model")
    hooks.replace(module, "active_sample", lambda old: functools.partial(_active_sample, old))


def _hook_tools(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(module, "call_tool", _call_tool, bind=["call"])


def _hook_sandboxes(hooks: Hooks, module: ModuleType) -> None:
    proxy = require(module, "SandboxEnvironmentProxy")  # It stands before every provider.
    require(proxy, "_events_enabled")
    hooks.wrap(proxy, "exec", _exec, bind=["self", "cmd"])
    hooks.wrap(proxy, "read_file", _unrecorded)
    hooks.wrap(proxy, "write_file", _unrecorded)


HOOKS: Final = {
    "inspect_ai._eval.task.run": _hook_samples,
    "inspect_ai.model._call_tools": _hook_tools,
    "inspect_ai.util._sandbox.events": _hook_sandboxes,
}


@contextlib.asynccontextmanager
async def _active_sample(original: Any, /, **keywords: Any) -> AsyncIterator[Any]:
    id, epoch = keywords["sample"].id, keywords["epoch"]
    about = {"task": keywords["task"], "model": keywords["model"], "sample": id, "epoch": epoch}
    with sample(id if epoch == 1 else f"{id}#{epoch}", is_own=True, **about):
        async with original(**keywords) as active:
            yield active


async def _call_tool(proceed: Any, arguments: dict[str, Any]) -> Any:
    call = arguments["call"]
    with tool_use(_NAME, call.function, call.id, nests=True):
        return await proceed()


async def _exec(proceed: Any, arguments: dict[str, Any]) -> Any:
    command = arguments["cmd"]
    # What Inspect keeps out of its own log is polling, whose output is a protocol.
    if not arguments["self"]._events_enabled():
        return await _unrecorded(proceed)
    with Execution(_NAME, _as_written(command, arguments.get("input"))) as execution:
        try:
            result = await proceed()
        except TimeoutError as error:
            execution.report(stdout=getattr(error, "truncated_output", None), timed_out=True)
            raise
        execution.report(
            stdout=result.stdout,
            stderr=result.stderr,
            exit_code=result.returncode,
            is_probe=result.returncode != 0 and _is_probing(),
        )
        return result


async def _unrecorded(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A provider's helpers, such as `docker cp`, are not the tool's commands, and fail no call."""
    with Execution(_NAME, None, piped="none"):
        return await original(*args, **kwargs)


def _as_written(command: Any, input: object) -> Any:
    """What the model gave to the `bash` tool, or to the `python` tool, which puts it on stdin."""
    match command:
        case ["bash", "--login", "-c", script]:
            return input if script == "python3 -" and isinstance(input, str) else script
    return command


def _is_probing() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == _PROBING_MODULE for frame, _ in frames)
