"""mini-swe-agent: an agent's run is a rollout, and each action in its environment is a call."""

from __future__ import annotations

import functools
import inspect
import sys
from types import ModuleType
from typing import Any, Final

from otel_sandbox.integration import Integration, Sample, command, sample, tool_use

integration = Integration(
    library="minisweagent", tested_with="mini-swe-agent 2.4.6", unseen="its runs and actions"
)
integration.require("minisweagent.exceptions", "InterruptAgentFlow")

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
_LATER: Final = ("programbench", "extra.contree")  # Earlier releases lack these modules.


class _Progress:
    """Stands before a runner's progress manager, which is all that it tells of an error."""

    def __init__(self, manager: Any, rollout: Sample) -> None:
        self._manager, self._rollout = manager, rollout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def on_instance_end(self, instance_id: str, exit_status: str | None) -> Any:
        caught = sys._getframe(1).f_locals.get(_CAUGHT) or {}
        self._rollout.set_status(exit_status)
        if stack := caught.get("traceback"):
            self._rollout.raised(str(exit_status), caught.get("exception_str", ""), stack)
        elif error := caught.get("submission_copy_error"):
            self._rollout.fail(f"Cannot copy the submission: {error}")
        return self._manager.on_instance_end(instance_id, exit_status)


def _process_instance(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Around the agent's run, so that the container's start is in the rollout too."""
    model = (arguments["config"].get("model") or {}).get("model_name")
    with sample(arguments["instance"].get("instance_id"), model=model) as rollout:
        arguments["progress_manager"] = _Progress(arguments["progress_manager"], rollout)
        return proceed()


@integration.wrap("minisweagent.agents.default", "DefaultAgent.run")
def _run(proceed: Any, arguments: dict[str, Any]) -> Any:
    agent = arguments["self"]
    config = getattr(getattr(agent, "model", None), "config", None)
    model = getattr(config, "model_name", None)
    with sample(getattr(agent, "instance_id", None), model=model) as rollout:
        result = proceed()
        status = result.get("exit_status") if isinstance(result, dict) else None
        rollout.set_status(status)
        if isinstance(status, str) and status in _BUDGETS:
            rollout.raised(status, _BUDGETS[status])
        return result


@integration.wrap("minisweagent.agents.default", "DefaultAgent.step")
def _step(proceed: Any, arguments: dict[str, Any]) -> Any:
    """A program's own environment has no base class to patch, so it is hooked for the step."""
    environment = getattr(arguments["self"], "env", None)
    execute, own = getattr(environment, "execute", None), getattr(environment, "__dict__", None)
    home = str(getattr(execute, "__module__", "")).removeprefix("minisweagent.environments.")
    if execute is None or own is None or "execute" in own or home in _ENVIRONMENTS:
        return proceed()

    def hooked(*args: Any, **kwargs: Any) -> Any:
        action = args[0] if args else kwargs.get("action")
        return _execute(functools.partial(execute, *args, **kwargs), {"action": action})

    own["execute"] = hooked
    try:
        return proceed()
    finally:
        own.pop("execute", None)


def _execute(proceed: Any, arguments: dict[str, Any]) -> Any:
    if not isinstance(action := arguments["action"], dict):
        return proceed()
    interruption = sys.modules["minisweagent.exceptions"].InterruptAgentFlow
    with (
        tool_use("bash", action.get("tool_call_id"), expected=interruption) as call,
        command(action.get("command")) as running,
    ):
        try:
            result = proceed()
        except interruption as flow:
            extra = flow.messages[0].get("extra", {}) if flow.messages else {}
            if "submission" in extra:  # which only a command that has succeeded can make
                running.report(stdout=extra["submission"], exit_code=0)
            raise
        if not isinstance(result, dict):
            return result
        # An environment catches every exception, and gives -1 for a code.
        raised = (result.get("extra") or {}).get("exception_type") or ""
        if not raised:
            running.report(stdout=result.get("output"), exit_code=result.get("returncode"))
        elif "timeout" in raised.lower():
            running.report(stdout=result.get("output"), timed_out=True)
        elif call.is_own:
            call.raised(raised, result["extra"].get("exception", ""))
        return result


def _check_runner(module: ModuleType) -> None:
    if _CAUGHT not in inspect.unwrap(module.process_instance).__code__.co_varnames:
        raise LookupError(f"process_instance has no {_CAUGHT}")


for _name in ("swebench", "programbench"):
    _module = f"minisweagent.run.benchmarks.{_name}"
    integration.wrap(
        _module,
        "process_instance",
        bind=["instance", "config", "progress_manager"],
        optional=_name in _LATER and "module",
    )(_process_instance)
    integration.check(_module, _check_runner)
for _name, _kind in _ENVIRONMENTS.items():
    integration.wrap(
        f"minisweagent.environments.{_name}",
        f"{_kind}.execute",
        bind=["action"],
        optional=_name in _LATER and "module",
    )(_execute)
