"""mini-swe-agent: an agent's run is a rollout, and each action in its environment is a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker.integrations.harness import Execution, sample, tool_use
from otel_sandbox._worker.integrations.hooks import Hooks, parameters, require

_NAME: Final = "minisweagent"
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


def _hook_swebench(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(module, "process_instance", _process_instance, bind=["instance"])


HOOKS: Final[dict[str, Callable[[Hooks, ModuleType], None]]] = {
    "minisweagent.exceptions": lambda _, module: require(module, "InterruptAgentFlow"),
    "minisweagent.agents.default": _hook_agent,
    "minisweagent.run.benchmarks.swebench": _hook_swebench,
} | {
    f"minisweagent.environments.{module}": functools.partial(_hook_environment, name)
    for module, name in _ENVIRONMENTS.items()
}


def _process_instance(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Around the agent's run, so that the container's start is in the rollout too."""
    with sample(arguments["instance"].get("instance_id")):
        return proceed()


def _run(proceed: Any, arguments: dict[str, Any]) -> Any:
    with sample(getattr(arguments["self"], "instance_id", None)):
        return proceed()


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
            call.fail(f"{raised}: {result['extra'].get('exception', '')}", raised)
        return result
