"""mini-swe-agent: an agent's run is a rollout, and each action in its environment is a call."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations.harness import Ending, Execution, sample, tool_use
from otel_sandbox._worker.integrations.hooks import Hooks, ShapeError, parameters, require
from otel_sandbox._worker.tool_call import record_raised

_NAME: Final = "minisweagent"
_BUDGETS: Final = {
    "LimitsExceeded": "the limit on steps or on cost",
    "TimeExceeded": "the limit on time",
}
_CAUGHT: Final = "extra_info"  # the variable in which a batch runner keeps what it has caught
_ENVIRONMENTS: Final = {
    "local": "LocalEnvironment",
    "docker": "DockerEnvironment",
    "singularity": "SingularityEnvironment",
    "extra.bubblewrap": "BubblewrapEnvironment",
    "extra.contree": "ContreeEnvironment",
    "extra.swerex_docker": "SwerexDockerEnvironment",
    "extra.swerex_modal": "SwerexModalEnvironment",
}


def _hook_environment(name: str, hooks: Hooks, module: ModuleType) -> None:
    kind = require(module, name)
    parameters(kind, "execute", "self", "action")

    def make(original: Any) -> Any:
        @functools.wraps(original)
        def execute(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return _execute(functools.partial(original, self), *args, **kwargs)

        vars(execute)["is_hooked"] = True
        return execute

    hooks.replace(kind, "execute", make)


def _hook_agent(hooks: Hooks, module: ModuleType) -> None:
    agent = require(module, "DefaultAgent")
    hooks.wrap(agent, "run", _run, bind=["self"])
    hooks.wrap(agent, "step", _step, bind=["self"])


def _hook_runner(hooks: Hooks, module: ModuleType) -> None:
    needed = ["instance", "config", "progress_manager"]
    hooks.wrap(module, "process_instance", _process_instance, bind=needed)
    if _CAUGHT not in inspect.unwrap(module.process_instance).__code__.co_varnames:
        raise ShapeError(f"{module.__name__}.process_instance has no {_CAUGHT}")


HOOKS: Final[dict[str, Callable[[Hooks, ModuleType], None]]] = {
    "minisweagent.exceptions": lambda _, module: require(module, "InterruptAgentFlow"),
    "minisweagent.agents.default": _hook_agent,
    "minisweagent.run.benchmarks.swebench": _hook_runner,
    "minisweagent.run.benchmarks.programbench": _hook_runner,
} | {
    f"minisweagent.environments.{module}": functools.partial(_hook_environment, name)
    for module, name in _ENVIRONMENTS.items()
}
OPTIONAL: Final = (  # Earlier releases lack them.
    "minisweagent.run.benchmarks.programbench",
    "minisweagent.environments.extra.contree",
)


class _Progress:
    """Stands before a runner's progress manager, which is all that it tells of an error."""

    def __init__(self, manager: Any, ending: Ending) -> None:
        self._manager, self._ending = manager, ending

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def on_instance_end(self, instance_id: str, exit_status: str | None) -> Any:
        with contained:
            caught = sys._getframe(1).f_locals.get(_CAUGHT) or {}
            self._ending.set_status(exit_status)
            if "traceback" in caught:
                self._ending.raised(str(exit_status), caught["exception_str"], caught["traceback"])
            elif "submission_copy_error" in caught:
                self._ending.fail(f"Cannot copy the submission: {caught['submission_copy_error']}")
        return self._manager.on_instance_end(instance_id, exit_status)


def _process_instance(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Around the agent's run, so that the container's start is in the rollout too."""
    model = (arguments["config"].get("model") or {}).get("model_name")
    with sample(arguments["instance"].get("instance_id"), model=model) as ending:
        arguments["progress_manager"] = _Progress(arguments["progress_manager"], ending)
        return proceed()


def _run(proceed: Any, arguments: dict[str, Any]) -> Any:
    agent = arguments["self"]
    config = getattr(getattr(agent, "model", None), "config", None)
    model = getattr(config, "model_name", None)
    with sample(getattr(agent, "instance_id", None), model=model and str(model)) as ending:
        result = proceed()
        status = result.get("exit_status") if isinstance(result, dict) else None
        ending.set_status(status)
        if isinstance(status, str) and status in _BUDGETS:
            ending.raised(status, _BUDGETS[status])
        return result


def _step(proceed: Any, arguments: dict[str, Any]) -> Any:
    """A program's own environment has no base class to patch, so it is hooked for the step."""
    environment = getattr(arguments["self"], "env", None)
    execute, own = getattr(environment, "execute", None), getattr(environment, "__dict__", None)
    if execute is None or own is None or "execute" in own or hasattr(execute, "is_hooked"):
        return proceed()
    own["execute"] = functools.partial(_execute, execute)
    try:
        return proceed()
    finally:
        own.pop("execute", None)


def _execute(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    from minisweagent.exceptions import InterruptAgentFlow  # type: ignore[import-not-found]

    action = args[0] if args else kwargs.get("action")
    if not isinstance(action, dict):
        return original(*args, **kwargs)
    with (
        tool_use(_NAME, "bash", action.get("tool_call_id"), expected=InterruptAgentFlow) as call,
        Execution(_NAME, action.get("command")) as execution,
    ):
        try:
            result = original(*args, **kwargs)
        except InterruptAgentFlow as flow:
            extra = flow.messages[0].get("extra", {}) if flow.messages else {}
            if "submission" in extra:  # which only a command that has succeeded can make
                execution.report(stdout=extra["submission"], exit_code=0)
            raise
        if not isinstance(result, dict):
            return result
        # An environment catches every exception, and gives -1 for a code.
        raised = (result.get("extra") or {}).get("exception_type") or ""
        if not raised:
            execution.report(stdout=result.get("output"), exit_code=result.get("returncode"))
        elif "timeout" in raised.lower():
            execution.report(stdout=result.get("output"), timed_out=True)
        elif call.harness == _NAME:
            record_raised(call, raised, str(result["extra"].get("exception", "")), "")
        return result
