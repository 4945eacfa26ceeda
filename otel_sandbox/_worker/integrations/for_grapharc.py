"""GraphARC: an agent's run is a rollout, and each use of its `Harness` is a call."""

from __future__ import annotations

import contextvars
import re
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker import installed
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations.harness import Execution, sample, tool_use
from otel_sandbox._worker.integrations.hooks import Hooks, parameters, require

_NAME: Final = "grapharc"
_BUDGETS: Final = {"max_iterations": "MaxIterations", "budget_exhausted": "BudgetExceeded"}
_REPR: Final = re.compile(r"""(\w+)\((['"]?)(.*)\2\)""", re.DOTALL)
# `Harness.call` is not told the model's id for a call, nor `_kill` the limit that has passed.
_call_id: Final = contextvars.ContextVar[object]("otel_sandbox.grapharc.id", default=None)
_limit: Final = contextvars.ContextVar[float | None]("otel_sandbox.grapharc.limit", default=None)


def _hook_harness(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(require(module, "Harness"), "call", _call, bind=["tool_name"])


def _hook_agent(hooks: Hooks, module: ModuleType) -> None:
    agent = require(module, "AgentNode")
    hooks.wrap(agent, "run", _run, bind=["self", "ctx"])
    hooks.wrap(agent, "_execute", _execute, bind=["call"])


def _hook_executor(hooks: Hooks, module: ModuleType) -> None:
    executor = require(module, "SandboxedExecutor")
    hooks.wrap(module, "_child_main", _child_main)
    hooks.wrap(executor, "run", _run_sandboxed, bind=["spec"])
    parameters(executor, "_kill", "proc")
    hooks.replace(executor, "_kill", lambda old: staticmethod(lambda proc: _kill(old, proc)))


HOOKS: Final = {
    "grapharc.harness.core": _hook_harness,
    "grapharc.harness.agent": _hook_agent,
    "grapharc.harness.executor": _hook_executor,
}


def _run(proceed: Any, arguments: dict[str, Any]) -> Any:
    """The agents of one graph share its id, so each is a task: none is a retry of another."""
    node = getattr(arguments["self"], "name", None)
    with sample(getattr(arguments["ctx"], "run_id", None), task=node) as ending:
        result = proceed()
        with contained:
            reason = result.termination_reason.value
            ending.set_status(reason)
            if reason in _BUDGETS:
                ending.raised(_BUDGETS[reason], result.note)
            elif reason == "error" and (caught := _REPR.fullmatch(result.note)):
                ending.raised(caught[1], caught[3])
            elif reason == "error":
                ending.fail(result.note)
        return result


def _execute(proceed: Any, arguments: dict[str, Any]) -> Any:
    token = _call_id.set(arguments["call"].get("id"))
    try:
        return proceed()
    finally:
        _call_id.reset(token)


def _call(proceed: Any, arguments: dict[str, Any]) -> Any:
    with tool_use(_NAME, arguments["tool_name"], _call_id.get(), nests=True):
        return proceed()


def _run_sandboxed(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Once the fork has sent its result, its exit code says nothing of the tool.

    A fork of a `ThreadPoolExecutor`'s thread, for one, exits with 1 as it tries to join itself.
    """
    token = _limit.set(getattr(arguments["spec"], "timeout_seconds", None))
    with Execution(_NAME, None) as execution:
        try:
            return proceed()
        except Exception as error:
            sent_nothing = isinstance(error.__context__, EOFError)
            if (exit := execution.last_exit) and (sent_nothing or exit.cause == "timeout"):
                execution.judge(exit)
            raise
        finally:
            _limit.reset(token)


def _kill(original: Any, process: Any) -> Any:
    """It waited on a pipe, not on the process, so nothing else shows that this is a timeout."""
    with contained:
        if child := Child.of(process._popen):
            child.note_expired_wait(_limit.get())
    return original(process)


def _child_main(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Its audit hook forbids sockets, so the fork must never try to join the relay."""
    if installed.installation is not None:
        installed.installation.join = None
    return original(*args, **kwargs)
