"""Inspect: each attempt at a sample is a rollout, and each tool call is a call."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import AsyncIterator
from typing import Any, Final

from otel_sandbox._integrations import Assigned
from otel_sandbox._integrations.for_inspect import sandboxes
from otel_sandbox.integration import Integration, Sample, sample, tool_use

integration = Integration(
    library="inspect_ai",
    tested_with="Inspect 0.3.160 and 0.3.298",
    unseen="its samples, tool calls and commands",
)
sandboxes.add_hooks(integration)

_RUN: Final = "inspect_ai._eval.task.run"
# As its `value_to_float` has them. That is not called, since it logs what it cannot convert.
_GRADES: Final = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS: Final = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


@integration.wrap("inspect_ai.model._call_tools", "call_tool", bind=["call"])
async def _call_tool(proceed: Any, arguments: dict[str, Any]) -> Any:
    call = arguments["call"]
    with tool_use(call.function, call.id, nests=True):
        return await proceed()


class _Attempt:
    """One try at a sample. Inspect catches its errors, and writes them in its log.

    Only commands between the start of the solvers and the end of scoring bear on the verdict.
    """

    def __init__(self, rollout: Sample, around: Sample) -> None:
        self.rollout = rollout
        self._around = around  # the program's own rollout
        self._is_solving = self._has_one_scorer = self._is_over = False
        self._error: BaseException | None = None
        self._late_error: BaseException | None = None
        rollout._set_aside(True)

    def start_solving(self) -> bool:
        """False for a plan inside the task's own."""
        if self._is_solving:
            return False
        self._is_solving = True
        self.rollout._set_aside(False)
        return True

    def end_scoring(self, scorers: int) -> None:
        self._is_over, self._has_one_scorer = True, scorers <= 1
        self.rollout._set_aside(True)

    def note_error(self, error: BaseException) -> None:
        if self._is_over and self._error is None:
            self._late_error = self._late_error or error  # Its scores are still to be told.
        elif self._error is None:
            self._error = error
            _fail(self.rollout, error)

    def note_logged(self, scores: dict[str, Any], limit: Any) -> None:
        """An attempt that is to be retried is never logged."""
        if limit is not None:
            self.rollout.set_status(f"{limit.type}_limit")
            if limit.type != "operator":
                reason = getattr(limit, "reason", None) or f"{limit.type} limit"
                self.rollout.raised("LimitExceededError", reason)
        rewards = [_as_number(each.score.value) for each in scores.values()]
        if self._has_one_scorer and len(rewards) == 1 and math.isfinite(rewards[0]):
            self.rollout.set_reward(rewards[0])
        elif scores:
            self._late_error = None  # They stand, though there is no reward to show it.
        if error := self._error or (None if scores else self._late_error):
            _fail(self._around, error)

    def close(self) -> None:
        if self._late_error is not None:
            _fail(self.rollout, self._late_error)
        self._error = self._late_error = None  # Their frames hold the whole sample.


_attempt: Final = contextvars.ContextVar[_Attempt | None]("otel_sandbox.inspect", default=None)
_retries: Final = contextvars.ContextVar[Any]("otel_sandbox.inspect.retries", default=())


@integration.wrap(_RUN, "active_sample", bind=["task", "sample", "epoch", "model"])
def _active_sample(proceed: Any, arguments: dict[str, Any]) -> Any:
    id, epoch = arguments["sample"].id, arguments["epoch"]
    about = {"task": arguments["task"], "model": arguments["model"], "sample": id, "epoch": epoch}
    about["attempt"] = len(arguments.get("error_retries") or _retries.get()) + 1
    return _as_rollout(proceed(), id if epoch == 1 else f"{id}#{epoch}", about)


@contextlib.asynccontextmanager
async def _as_rollout(manager: Any, id: object, about: dict[str, Any]) -> AsyncIterator[Any]:
    around = Sample._around()
    with sample(id, own=True, **about) as rollout:
        attempt = _Attempt(rollout, around)
        try:
            with Assigned(_attempt, attempt), sandboxes.of_one_sample():
                async with manager as active:
                    yield active
        finally:
            attempt.close()


@integration.wrap(_RUN, "task_run_sample", bind=["cleanup", "scorers"])
async def _run_sample(proceed: Any, arguments: dict[str, Any]) -> Any:
    """A task's `cleanup` is what Inspect calls between scoring and the sandbox's teardown."""
    original = arguments["cleanup"]

    async def cleanup(state: Any) -> None:
        if attempt := _attempt.get():
            attempt.end_scoring(len(arguments["scorers"] or ()))
        if original is not None:
            await original(state)

    arguments["cleanup"] = cleanup
    # Earlier releases do not tell `active_sample` of them.
    with Assigned(_retries, arguments.get("error_retries") or ()):
        return await proceed()


@integration.wrap("inspect_ai.solver._plan", "Plan.__call__")
async def _solve(proceed: Any, _: dict[str, Any]) -> Any:
    attempt = _attempt.get()
    if attempt is None or not attempt.start_solving():
        return await proceed()
    try:
        return await proceed()
    except TimeoutError as error:
        # Inspect only warns of these, and scores the sample. A sandbox's is an error.
        if type(error).__name__ != "SandboxTimeoutError":
            attempt.rollout.raised("TimeoutError")
        raise


@integration.wrap(_RUN, "eval_error", bind=["exception"])
@integration.wrap("inspect_ai._eval.task.error", "eval_error", bind=["exception"])
def _eval_error(proceed: Any, arguments: dict[str, Any]) -> Any:
    if attempt := _attempt.get():
        attempt.note_error(arguments["exception"])
    return proceed()


@integration.wrap(_RUN, "create_eval_sample", bind=["scores", "limit"])
def _log_sample(proceed: Any, arguments: dict[str, Any]) -> Any:
    if attempt := _attempt.get():
        attempt.note_logged(arguments["scores"], arguments["limit"])
    return proceed()


def _fail(rollout: Sample, error: BaseException) -> None:
    if type(error).__name__ in ("CancelledError", "Cancelled"):  # asyncio's and Trio's
        rollout.fail("Inspect cancelled the sample before it had a result.", "killed")
    else:
        rollout.fail(error)


def _as_number(value: Any) -> float:
    """NaN if it is none, which is also Inspect's mark for a sample without a score."""
    if isinstance(value, str):
        value = _GRADES.get(value, _WORDS.get(value.lower(), value))
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
