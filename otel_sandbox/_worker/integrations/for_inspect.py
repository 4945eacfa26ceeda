"""Inspect: a sample is a rollout, a tool call is a call, and a sandbox's `exec` is its child."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import sys
import traceback
from collections.abc import AsyncIterator, Iterator
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations.harness import Ending, Execution, sample, tool_use
from otel_sandbox._worker.integrations.hooks import Hooks, parameters, require

_NAME: Final = "inspect"
# It looks for files and programs in a sandbox, and installs its own tools there.
_PROBING_MODULE: Final = "inspect_ai.util._sandbox.context"
# As its `value_to_float` has them. That is not called, since it logs what it cannot convert.
_GRADES: Final = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS: Final = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


class _Attempt:
    """One try at a sample. Inspect catches its errors, and writes them in its log.

    Only commands between the start of the solvers and the end of scoring bear on the verdict.
    """

    def __init__(self, ending: Ending, around: Ending) -> None:
        self.ending = ending
        self._around = around  # the program's own rollout
        self._is_solving = self._has_one_scorer = self._is_over = False
        self._error: BaseException | None = None
        self._late_error: BaseException | None = None
        ending.set_aside(True)

    def start_solving(self) -> bool:
        """False for a plan inside the task's own."""
        if self._is_solving:
            return False
        self._is_solving = True
        self.ending.set_aside(False)
        return True

    def end_scoring(self, scorers: int) -> None:
        self._is_over, self._has_one_scorer = True, scorers <= 1
        self.ending.set_aside(True)

    def note_error(self, error: BaseException) -> None:
        if self._is_over and self._error is None:
            self._late_error = self._late_error or error  # Its scores are still to be told.
        elif self._error is None:
            self._error = error
            _fail(self.ending, error)

    def note_logged(self, scores: dict[str, Any], limit: Any) -> None:
        """An attempt that is to be retried is never logged."""
        if limit is not None:
            self.ending.set_status(f"{limit.type}_limit")
            if limit.type != "operator":
                self.ending.raised("LimitExceededError", limit.reason or f"{limit.type} limit")
        rewards = [_as_number(each.score.value) for each in scores.values()]
        if self._has_one_scorer and len(rewards) == 1 and math.isfinite(rewards[0]):
            self.ending.set_reward(rewards[0])
        elif scores:
            self._late_error = None  # They stand, though there is no reward to show it.
        if error := self._error or (None if scores else self._late_error):
            _fail(self._around, error)

    def close(self) -> None:
        if self._late_error is not None:
            _fail(self.ending, self._late_error)
        self._error = self._late_error = None  # Their frames hold the whole sample.


_attempt: Final = contextvars.ContextVar[_Attempt | None]("otel_sandbox.inspect", default=None)


def _hook_samples(hooks: Hooks, module: ModuleType) -> None:
    parameters(module, "active_sample", "task", "sample", "epoch", "model")
    hooks.replace(module, "active_sample", lambda old: functools.partial(_active_sample, old))
    hooks.wrap(module, "task_run_sample", _run_sample, bind=["cleanup", "scorers"])
    hooks.wrap(module, "create_eval_sample", _log_sample, bind=["scores", "limit"])
    _hook_errors(hooks, module)


def _hook_errors(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(module, "eval_error", _eval_error, bind=["exception"])


def _hook_plans(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(require(module, "Plan"), "__call__", _solve)


def _hook_tools(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(module, "call_tool", _call_tool, bind=["call"])


def _hook_sandboxes(hooks: Hooks, module: ModuleType) -> None:
    proxy = require(module, "SandboxEnvironmentProxy")  # It stands before every provider.
    if "_events" not in proxy.__init__.__code__.co_names:  # a flag, up to 0.3.285
        require(proxy, "_events_enabled")
    hooks.wrap(proxy, "exec", _exec, bind=["self", "cmd"])
    hooks.wrap(proxy, "read_file", _unrecorded)
    hooks.wrap(proxy, "write_file", _unrecorded)


HOOKS: Final = {
    "inspect_ai._eval.task.run": _hook_samples,
    "inspect_ai._eval.task.error": _hook_errors,
    "inspect_ai.solver._plan": _hook_plans,
    "inspect_ai.model._call_tools": _hook_tools,
    "inspect_ai.util._sandbox.events": _hook_sandboxes,
}


@contextlib.asynccontextmanager
async def _active_sample(original: Any, /, **keywords: Any) -> AsyncIterator[Any]:
    id, epoch = keywords["sample"].id, keywords["epoch"]
    about = {"task": keywords["task"], "model": keywords["model"], "sample": id, "epoch": epoch}
    about["attempt"] = len(keywords.get("error_retries") or ()) + 1
    around = Ending.of_open_rollout()
    with sample(id if epoch == 1 else f"{id}#{epoch}", is_own=True, **about) as ending:
        token = _attempt.set(attempt := _Attempt(ending, around))
        try:
            async with original(**keywords) as active:
                yield active
        finally:
            _attempt.reset(token)
            attempt.close()


async def _run_sample(proceed: Any, arguments: dict[str, Any]) -> Any:
    """A task's `cleanup` is what Inspect calls between scoring and the sandbox's teardown."""
    original = arguments["cleanup"]

    async def cleanup(state: Any) -> None:
        if attempt := _attempt.get():
            attempt.end_scoring(len(arguments["scorers"] or ()))
        if original is not None:
            await original(state)

    arguments["cleanup"] = cleanup
    return await proceed()


async def _solve(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    attempt = _attempt.get()
    if attempt is None or not attempt.start_solving():
        return await original(*args, **kwargs)
    try:
        return await original(*args, **kwargs)
    except TimeoutError as error:
        # Inspect only warns of these, and scores the sample. A sandbox's is an error.
        if type(error).__name__ != "SandboxTimeoutError":
            attempt.ending.raised("TimeoutError")
        raise


def _eval_error(proceed: Any, arguments: dict[str, Any]) -> Any:
    if attempt := _attempt.get():
        attempt.note_error(arguments["exception"])
    return proceed()


def _log_sample(proceed: Any, arguments: dict[str, Any]) -> Any:
    if attempt := _attempt.get():
        with contained:
            attempt.note_logged(arguments["scores"], arguments["limit"])
    return proceed()


def _fail(ending: Ending, error: BaseException) -> None:
    if type(error).__name__ in ("CancelledError", "Cancelled"):  # asyncio's and Trio's
        ending.fail("Inspect cancelled the sample before it had a result.", "killed")
    else:
        ending.fail(error)


def _as_number(value: Any) -> float:
    """NaN if it is none, which is also Inspect's mark for a sample without a score."""
    if isinstance(value, str):
        value = _GRADES.get(value, _WORDS.get(value.lower(), value))
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


async def _call_tool(proceed: Any, arguments: dict[str, Any]) -> Any:
    call = arguments["call"]
    with tool_use(_NAME, call.function, call.id, nests=True):
        return await proceed()


async def _exec(proceed: Any, arguments: dict[str, Any]) -> Any:
    command, proxy = arguments["cmd"], arguments["self"]
    # What Inspect keeps out of its own log is polling, whose output is a protocol.
    if not (proxy._events_enabled() if hasattr(proxy, "_events_enabled") else proxy._events):
        return await _unrecorded(proceed)
    is_probe = _is_probing()
    with (
        _aside() if is_probe else contextlib.nullcontext(),
        Execution(_NAME, _as_written(command, arguments.get("input"))) as execution,
    ):
        try:
            result = await proceed()
        except TimeoutError as error:
            execution.report(stdout=getattr(error, "truncated_output", None), timed_out=True)
            raise
        execution.report(
            stdout=result.stdout,
            stderr=result.stderr,
            exit_code=result.returncode,
            is_probe=is_probe,
        )
        return result


async def _unrecorded(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A provider's helpers, such as `docker cp`, are not the tool's commands, and fail no call."""
    with _aside(), Execution(_NAME, None, piped="none"):
        return await original(*args, **kwargs)


@contextlib.contextmanager
def _aside() -> Iterator[None]:
    ending = Ending.of_open_rollout()
    ending.set_aside(True)
    try:
        yield
    finally:
        ending.set_aside(False)


def _as_written(command: Any, input: object) -> Any:
    """What the model gave to the `bash` tool, or to the `python` tool, which puts it on stdin."""
    match command:
        case ["bash", "--login", "-c", script]:
            return input if script == "python3 -" and isinstance(input, str) else script
    return command


def _is_probing() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == _PROBING_MODULE for frame, _ in frames)
