"""GraphARC: an agent's run is a rollout, and each use of its `Harness` is a call.

Only the hooks on its executor reach below the public API, since each tool runs in a fork.
"""

from __future__ import annotations

import contextvars
import re
from typing import Any, Final

from otel_sandbox._integrations import Assigned
from otel_sandbox._worker import installed
from otel_sandbox._worker.children.child import Child
from otel_sandbox.integration import Integration, command, sample, tool_use

integration = Integration(
    library="grapharc", tested_with="GraphARC 0.1.7", unseen="its runs and tool calls"
)

_EXECUTOR: Final = "grapharc.harness.executor"
_BUDGETS: Final = {"max_iterations": "MaxIterations", "budget_exhausted": "BudgetExceeded"}
_REPR: Final = re.compile(r"""(\w+)\((['"]?)(.*)\2\)""", re.DOTALL)
# `Harness.call` is not told the model's id for a call, nor `_kill` the limit that has passed.
_call_id: Final = contextvars.ContextVar[object]("otel_sandbox.grapharc.id", default=None)
_limit: Final = contextvars.ContextVar[float | None]("otel_sandbox.grapharc.limit", default=None)


@integration.wrap("grapharc.harness.agent", "AgentNode.run", bind=["ctx"])
def _run(proceed: Any, arguments: dict[str, Any]) -> Any:
    """The agents of one graph share its id, so each is a task: none is a retry of another."""
    node = getattr(arguments["self"], "name", None)
    with sample(getattr(arguments["ctx"], "run_id", None), task=node) as rollout:
        result = proceed()
        reason = result.termination_reason.value
        rollout.set_status(reason)
        if reason in _BUDGETS:
            rollout.raised(_BUDGETS[reason], result.note)
        elif reason == "error" and (caught := _REPR.fullmatch(result.note)):
            rollout.raised(caught[1], caught[3])
        elif reason == "error":
            rollout.fail(result.note)
        return result


@integration.wrap("grapharc.harness.agent", "AgentNode._execute", bind=["call"])
def _execute(proceed: Any, arguments: dict[str, Any]) -> Any:
    with Assigned(_call_id, arguments["call"].get("id")):
        return proceed()


@integration.wrap("grapharc.harness.core", "Harness.call", bind=["tool_name"])
def _call(proceed: Any, arguments: dict[str, Any]) -> Any:
    with tool_use(arguments["tool_name"], _call_id.get(), nests=True):
        return proceed()


@integration.wrap(_EXECUTOR, "SandboxedExecutor.run", bind=["spec"])
def _run_sandboxed(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Once the fork has sent its result, its exit code says nothing of the tool.

    A fork of a `ThreadPoolExecutor`'s thread, for one, exits with 1 as it tries to join itself.
    """
    limit = getattr(arguments["spec"], "timeout_seconds", None)
    with Assigned(_limit, limit), command(None) as running:
        try:
            return proceed()
        except Exception as error:
            sent_nothing = isinstance(error.__context__, EOFError)
            if (fork := running._observer.last) and (sent_nothing or fork[1].cause == "timeout"):
                running._judge(fork[1])
            raise


@integration.wrap(_EXECUTOR, "SandboxedExecutor._kill", bind=["proc"])
def _kill(proceed: Any, arguments: dict[str, Any]) -> Any:
    """It waited on a pipe, not on the process, so nothing else shows that this is a timeout."""
    if child := Child.of(arguments["proc"]._popen):
        child.note_expired_wait(_limit.get())
    return proceed()


@integration.wrap(_EXECUTOR, "_child_main")
def _child_main(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Its audit hook forbids sockets, so the fork must never try to join the relay."""
    if installed.installation is not None:
        installed.installation.join = None
    return proceed()
