"""Harbor: a trial is a rollout, each command of its agent is a call, and its verifier counts."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import re
import stat
from typing import Any, Final, Literal

from otel_sandbox._integrations import Assigned
from otel_sandbox.integration import (
    Command,
    Integration,
    Sample,
    command,
    helpers,
    sample,
    tool_use,
)

integration = Integration(
    library="harbor", tested_with="Harbor 0.26.0", unseen="its trials and commands"
)

_ENVIRONMENTS: Final = "harbor.environments.base"
_TERMINUS: Final = "harbor.agents.terminus_2"
_PIPEFAIL: Final = "(set -o pipefail) 2>/dev/null && set -o pipefail; "  # before an agent's command
_TIMED_OUT: Final = "Command timed out after"
_PROMPT: Final = re.compile(r"\n[^\n]*[$#]\s*\Z")
_SCREEN_TITLE: Final = re.compile(r"\A(?:New Terminal Output|Current Terminal Screen):\n")
_LOG_BYTES: Final = 4 * 1024 * 1024
# The account's quota is no budget of the policy's, though their names read so.
_QUOTAS: Final = ("ApiUsageLimitError", "BudgetExceededError")


class _Trial:
    """Harbor catches every error, and goes on to grade after most."""

    def __init__(self, trial: Any, rollout: Sample) -> None:
        self._trial, self._rollout = trial, rollout
        self._graded: BaseException | None = None  # one that Harbor takes for the agent's own end

    def note_error(self, error: BaseException, policy: Any = None) -> None:
        name = type(error).__name__
        if self._trial.result.verifier_result is not None:
            return  # The result stands, whatever happens in teardown.
        if policy is not None and policy.has_valid_reward and not policy.should_retry:
            self._graded = self._graded or error
        elif isinstance(error, asyncio.CancelledError):
            self._rollout.fail("Harbor cancelled the trial before it had a result.", "killed")
        else:
            self._rollout.fail(error, "rate_limit" if name in _QUOTAS else None)

    def end(self, result: Any) -> None:
        rewards = result.verifier_result and result.verifier_result.rewards
        if result.exception_info is not None:
            self._rollout.set_status(result.exception_info.exception_type)
        if self._graded is not None and not (rewards or self._trial.config.verifier.disable):
            self._rollout.fail("The verifier gave no reward.")
        elif type(self._graded).__name__ == "AgentTimeoutError":
            self._rollout.raised("AgentTimeoutError", str(self._graded))
        if rewards and ("reward" in rewards or len(rewards) == 1):
            self._rollout.set_reward(rewards.get("reward", next(iter(rewards.values()))))


class _Tests:
    """The verifier's script, whose output goes to a file that may be fetched only afterwards."""

    def __init__(self) -> None:
        self.end: dict[str, Any] | None = None


# Who is running commands. Outside any trial, it is the program's own agent.
_Actor = Literal["agent", "harbor", "verifier", "environment"] | _Tests
_actor: Final = contextvars.ContextVar[_Actor]("otel_sandbox.harbor.actor", default="agent")
_trial: Final = contextvars.ContextVar[_Trial | None]("otel_sandbox.harbor.trial", default=None)


@integration.wrap("harbor.trial.trial", "Trial.run")
async def _run_trial(proceed: Any, arguments: dict[str, Any]) -> Any:
    trial = arguments["self"]
    name, model = trial.config.trial_name, trial.config.agent.model_name
    with sample(name, task=trial.task.name, model=model) as rollout:
        with Assigned(_trial, state := _Trial(trial, rollout)), Assigned(_actor, "harbor"):
            result = await proceed()
        state.end(result)
        return result


@integration.wrap("harbor.models.trial.result", "ExceptionInfo.from_exception", bind=["e"])
def _describe_error(proceed: Any, arguments: dict[str, Any]) -> Any:
    described = proceed()
    if trial := _trial.get():
        trial.note_error(arguments["e"], getattr(described, "policy", None))
    return described


@integration.wrap("harbor.trial.trial", "Trial._record_exception", bind=["exc"], optional=True)
def _record_error(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Harbor drops a second error, such as the verifier's after the agent's timeout."""
    if (trial := _trial.get()) and arguments["self"].result.exception_info is not None:
        trial.note_error(arguments["exc"])
    return proceed()


@integration.wrap("harbor.agents.base", "BaseAgent.run")
@integration.wrap("harbor.agents.base", "BaseAgent.resume", subclasses=True, optional=True)
@integration.wrap("harbor.agents.base", "BaseAgent.load", subclasses=True, optional=True)
async def _run_agent(proceed: Any, arguments: dict[str, Any]) -> Any:
    with Assigned(_actor, "agent"):
        return await proceed()


@integration.wrap("harbor.verifier.base", "BaseVerifier.verify")
async def _verify(proceed: Any, arguments: dict[str, Any]) -> Any:
    verifier = arguments["self"]
    if not any(kind.__module__ == "harbor.verifier.verifier" for kind in type(verifier).__mro__):
        with Assigned(_actor, "verifier"):
            return await proceed()
    script = "/tests/test.bat" if verifier.environment.os == "windows" else "/tests/test.sh"
    tests = _Tests()
    with command(script, remote=True) as running, Assigned(_actor, tests):
        try:
            return await proceed()
        finally:
            if tests.end is not None:
                running.report(stdout=_end_of(verifier.trial_paths.test_stdout_path), **tests.end)


def _end_of(path: str) -> bytes | None:
    """The sandbox made the file, so it may be a link to one of the host's, or a pipe."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    with (
        contextlib.suppress(OSError),
        open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as file,
    ):
        if stat.S_ISREG((about := os.fstat(file.fileno())).st_mode):
            if about.st_size > _LOG_BYTES:
                file.seek(-_LOG_BYTES, os.SEEK_END)
                file.readline(_LOG_BYTES)  # A cut may split a secret.
            return file.read(_LOG_BYTES)
    return None


@integration.wrap(_ENVIRONMENTS, "BaseEnvironment.exec", bind=["command"])
async def _exec(proceed: Any, arguments: dict[str, Any]) -> Any:
    actor, script = _actor.get(), str(arguments["command"]).removeprefix(_PIPEFAIL)
    if actor == "environment":
        return await proceed()
    with contextlib.ExitStack() as stack:
        stack.enter_context(Assigned(_actor, "environment"))
        if isinstance(actor, _Tests):
            stack.enter_context(helpers())
            return await (_run_tests(proceed, actor) if "test-stdout" in script else proceed())
        if actor == "agent":
            stack.enter_context(tool_use("exec"))
        elif actor == "harbor":
            stack.enter_context(helpers(recorded=True))
        return await _reported(proceed, stack.enter_context(command(script)))


async def _reported(proceed: Any, running: Command) -> Any:
    try:
        result = await running.through(proceed())
    except Exception as error:
        if _is_timeout(error):
            running.report(timed_out=True)
        raise
    running.report(stdout=result.stdout, stderr=result.stderr, **_end(result))
    return result


async def _run_tests(proceed: Any, tests: _Tests) -> Any:
    try:
        result = await proceed()
    except asyncio.CancelledError:  # by the verifier's deadline
        tests.end = {"timed_out": True}
        raise
    tests.end = {"stderr": result.stderr or result.stdout, **_end(result)}  # the engine's words
    return result


def _is_timeout(error: Exception) -> bool:
    return isinstance(error, TimeoutError) or str(error).startswith(_TIMED_OUT)


def _end(result: Any) -> dict[str, Any]:
    """Some environments raise for a timeout, and others only say so."""
    if result.return_code != 0 and str(result.stderr or "").startswith(_TIMED_OUT):
        return {"timed_out": True}
    return {"exit_code": result.return_code}


async def _help(proceed: Any, arguments: dict[str, Any]) -> Any:
    with helpers(), Assigned(_actor, "environment"):
        return await proceed()


async def _start_or_stop(proceed: Any, arguments: dict[str, Any]) -> Any:
    """What a failed build has printed is worth keeping."""
    with helpers(recorded=True), Assigned(_actor, "environment"):
        return await proceed()


for _name in ("start", "stop"):
    integration.wrap(_ENVIRONMENTS, f"BaseEnvironment.{_name}")(_start_or_stop)
for _name in ("upload_file", "upload_dir", "download_file", "download_dir", "is_file", "is_dir"):
    integration.wrap(_ENVIRONMENTS, f"BaseEnvironment.{_name}", subclasses=True)(_help)
for _name in ("is_session_alive", "capture_pane", "send_keys", "stop"):
    integration.wrap(f"{_TERMINUS}.tmux_session", f"TmuxSession.{_name}", optional=True)(_help)


@integration.wrap(
    f"{_TERMINUS}.terminus_2", "Terminus2._execute_commands", bind=["commands"], optional=True
)
async def _type(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Terminus types into a terminal and reads the screen, which has no exit code."""
    keys = "".join(each.keystrokes for each in arguments["commands"]).strip()
    if not keys:
        return await proceed()
    with tool_use("terminal"), command(keys, remote=True) as running:
        timed_out, screen = result = await proceed()
        running.report(stdout=_PROMPT.sub("\n", _SCREEN_TITLE.sub("", screen)), timed_out=timed_out)
        return result
