"""verifiers: each rollout, with its error and its reward, and the calls that the host can see.

From 0.4 the tool loop runs inside the runtime. The host sees only its messages to the model, so a
call is recorded as its result passes by, with no duration and no exit code. In 0.1, `ToolEnv` calls
its tools on the host.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import json
import os
import re
from collections.abc import Iterator
from typing import Any, Final

from opentelemetry import context

from otel_sandbox._integrations import Assigned
from otel_sandbox.integration import Integration, command, helpers, sample, tool_use

integration = Integration(
    library="verifiers",
    tested_with="verifiers 0.4.0 and 0.1.14",
    unseen="its rollouts and tool calls",
)
_wrap: Final = functools.partial(integration.wrap, optional="module")  # Each is of one version.

_ROLLOUT: Final = "verifiers.v1.rollout"
_RUNTIME: Final = "verifiers.v1.runtimes.base"
_CRASHED: Final = re.compile(r"harness \S+ exited (?:-(?:4|6|7|8|11)|13[24569]):")
_BUDGETS: Final = {
    "agent_timeout": "AgentTimeoutError",
    "max_turns": "MaxTurns",
    "max_input_tokens": "TokenLimit",
    "max_output_tokens": "TokenLimit",
    "max_total_tokens": "TokenLimit",
}


class _Open:
    """A rollout whose steps are taken by separate calls, between which others may take theirs."""

    def __init__(self, id: object, **attributes: Any) -> None:
        self._stack, around = contextlib.ExitStack(), context.get_current()
        self.sample = self._stack.enter_context(sample(id, **attributes))
        self._context = context.get_current()
        context.attach(around)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = context.attach(self._context)
        try:
            yield
        finally:
            context.detach(token)

    def close(self) -> None:
        with self.entered():
            self._stack.close()


class _Attempt(_Open):
    """One `Rollout` of 0.4. A retry has the id of the first attempt, so that it stands for that."""

    def __init__(self, run: Any) -> None:
        self._trace = trace = run.trace
        task, ids = _retries.get((None, []))
        ids = ids if task is run.task else []
        ids.append(trace.id)
        data = run.task.data
        name = next((each for each in (data.name, data.id, data.idx) if each is not None), None)
        about = {"task": name, "model": run.ctx.model, "attempt": len(ids), "trace": trace.id}
        super().__init__(ids[0], own=True, **about)
        self._asked: dict[str, Any] = {}
        self._nodes_read = 0

    def record_calls(self) -> None:
        nodes = self._trace.nodes[self._nodes_read :]
        self._nodes_read += len(nodes)
        for node in nodes:
            if node.sampled:
                self._asked |= {call.id: call for call in node.message.tool_calls or ()}
            else:
                self._answer(node.message)
        for message in self._trace.pending:
            self._answer(message)

    def _answer(self, message: Any) -> None:
        if call := self._asked.pop(getattr(message, "tool_call_id", ""), None):
            content = message.content
            if not isinstance(content, str):
                content = "\n".join(getattr(part, "text", "") for part in content)
            self._record(call, stdout=content)

    def time_out(self) -> None:
        """Of several calls that have no answer, it is not known which one hung."""
        self.record_calls()
        if len(self._asked) == 1:
            self._record(self._asked.popitem()[1], timed_out=True)

    def _record(self, call: Any, **end: Any) -> None:
        with self.entered(), tool_use(call.name, call.id):
            if script := _script_in(call.arguments):
                with command(script, remote=True) as running:
                    running.report(**end)

    def end(self) -> None:
        trace = self._trace
        self.record_calls()
        self.sample.set_status(trace.stop_condition)
        if budget := _BUDGETS.get(trace.stop_condition):
            self.sample.raised(budget, trace.stop_condition)
        if trace.ok and any(reward is not None for reward in trace.rewards.values()):
            self.sample.set_reward(trace.reward)
        self.close()


def _script_in(arguments: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(arguments), dict) and "path" not in given:
            return given.get("command") or given.get("cmd")
    return None


_attempts: Final[dict[str, _Attempt]] = {}  # by the id of the trace
_retries: Final = contextvars.ContextVar[tuple[object, list[str]]]("otel_sandbox.verifiers.retries")
_is_in_program: Final = contextvars.ContextVar("otel_sandbox.verifiers.program", default=False)


@_wrap("verifiers.v1.agent", "Agent.run", bind=["task"])
async def _run_agent(proceed: Any, arguments: dict[str, Any]) -> Any:
    with Assigned(_retries, (arguments["task"], [])):
        return await proceed()


@_wrap(_ROLLOUT, "Rollout.open")
async def _open(proceed: Any, arguments: dict[str, Any]) -> Any:
    run = arguments["self"]
    attempt = _attempts[run.trace.id] = _Attempt(run)
    try:
        with attempt.entered(), helpers(recorded=True):
            return await proceed()
    except BaseException as error:
        if _attempts.pop(run.trace.id, None):
            attempt.sample.fail(error)
            attempt.close()
        raise


def _inside(run: Any) -> contextlib.AbstractContextManager[None]:
    attempt = _attempts.get(run.trace.id)
    return attempt.entered() if attempt else contextlib.nullcontext()


@_wrap(_ROLLOUT, "Rollout.step")
async def _step(proceed: Any, arguments: dict[str, Any]) -> Any:
    with _inside(arguments["self"]):
        return await proceed()


@_wrap(_ROLLOUT, "Rollout.close")
async def _close(proceed: Any, arguments: dict[str, Any]) -> Any:
    if (attempt := _attempts.get(id := arguments["self"].trace.id)) is None:
        return await proceed()
    attempt.record_calls()  # before the grader's commands
    try:
        with attempt.entered():
            return await proceed()
    except BaseException as error:
        attempt.sample.fail(error)
        raise
    finally:
        if _attempts.pop(id, None):
            attempt.end()


@_wrap(_ROLLOUT, "Rollout.abort")
async def _abort(proceed: Any, arguments: dict[str, Any]) -> Any:
    if attempt := _attempts.pop(arguments["self"].trace.id, None):
        attempt.sample.fail("verifiers aborted the rollout before it had a result.", "killed")
        attempt.end()
    return await proceed()


@_wrap(_ROLLOUT, "Rollout.fail", bind=["error"])
def _fail(proceed: Any, arguments: dict[str, Any]) -> Any:
    if attempt := _attempts.get(arguments["self"].trace.id):
        attempt.sample.fail(arguments["error"], _reason(arguments["error"]))
    return proceed()


def _reason(error: BaseException) -> str | None:
    """Where its type says more than its words."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    status = getattr(error, "status_code", 0) if "ProviderError" in kinds else 0
    if "SandboxError" in kinds:
        return None if str(error).startswith(("read ", "write ")) else "sandbox_unavailable"
    if "HarnessError" in kinds and _CRASHED.match(str(error)):
        return "crash"
    if status == 429:
        return "rate_limit"
    return "network" if status >= 500 or kinds & {"InterceptionError", "TunnelError"} else None


@_wrap(_ROLLOUT, "Rollout.timeout", bind=["stage"])
def _time_out(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Only the agent's time is the policy's to spend."""
    if attempt := _attempts.get(arguments["self"].trace.id):
        if (stage := arguments["stage"]) == "agent":
            attempt.time_out()
        else:
            attempt.sample.fail(f"The rollout's {stage} stage timed out.", "timeout")
    return proceed()


@_wrap("verifiers.v1.trace", "Trace.preview")
def _preview(proceed: Any, arguments: dict[str, Any]) -> Any:
    proceed()
    if attempt := _attempts.get(arguments["self"].id):
        attempt.record_calls()


@_wrap(_RUNTIME, "Runtime.run_program", bind=["argv"], subclasses=True)
async def _run_program(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Its arguments hold the prompt. Where its end is a failure, verifiers raises that."""
    with helpers(recorded=True), Assigned(_is_in_program, True):
        return await _reported(proceed, arguments["argv"][:1])


@_wrap(_RUNTIME, "Runtime.run", bind=["argv"])
async def _run_command(proceed: Any, arguments: dict[str, Any]) -> Any:
    return await (proceed() if _is_in_program.get() else _reported(proceed, arguments["argv"]))


async def _reported(proceed: Any, argv: object) -> Any:
    with command(argv) as running:
        result = await proceed()
        running.report(stdout=result.stdout, stderr=result.stderr, exit_code=result.exit_code)
        return result


@_wrap(_RUNTIME, "Runtime.alive", subclasses=True)
@_wrap(_RUNTIME, "Runtime.read", subclasses=True)
@_wrap(_RUNTIME, "Runtime.write", subclasses=True)
@_wrap(_RUNTIME, "Runtime.stop", subclasses=True)
async def _help(proceed: Any, arguments: dict[str, Any]) -> Any:
    with helpers():
        return await proceed()


# In 0.1, a group's rollouts are scored together, so each stays open until then.
_ENVIRONMENT: Final = "verifiers.envs.environment"


class _Group:
    def __init__(self) -> None:
        self.unscored: list[tuple[_Open, Any]] = []  # with its state
        self.is_open = True  # If one of its rollouts raises, the others run on.


_group: Final = contextvars.ContextVar[_Group | None]("otel_sandbox.verifiers.group", default=None)


@_wrap(_ENVIRONMENT, "Environment._run_rollout_state")
@_wrap(_ENVIRONMENT, "Environment._run_group_states")
async def _run_and_score(proceed: Any, arguments: dict[str, Any]) -> Any:
    token = _group.set(group := _Group())
    try:
        return await proceed()
    except BaseException as error:
        for rollout, _ in group.unscored:
            rollout.sample.fail(error)
        raise
    finally:
        _group.reset(token)
        group.is_open = False
        for rollout, state in group.unscored:
            if arguments["self"].score_rollouts:
                rollout.sample.set_reward(state.get("reward"))
            rollout.close()


@_wrap(_ENVIRONMENT, "Environment.rollout", bind=["input", "model"])
async def _roll_out(proceed: Any, arguments: dict[str, Any]) -> Any:
    example = arguments["input"].get("example_id")
    rollout = _Open(f"{example}-{os.urandom(4).hex()}", task=example, model=arguments["model"])
    try:
        with rollout.entered():
            state = await proceed()
    except BaseException as error:
        rollout.sample.fail(error)
        rollout.close()
        raise
    rollout.sample.set_status(state.get("stop_condition"))
    if isinstance(caught := state.get("error"), BaseException):
        rollout.sample.fail(caught, _reason(caught))
    elif state.get("timed_out"):
        rollout.sample.raised("AgentTimeoutError")
    if (group := _group.get()) and group.is_open:
        group.unscored.append((rollout, state))
    else:
        rollout.close()
    return state


@_wrap("verifiers.envs.tool_env", "ToolEnv.call_tool", bind=["tool_name"], subclasses=True)
async def _call_tool(proceed: Any, arguments: dict[str, Any]) -> Any:
    with tool_use(arguments["tool_name"], arguments.get("tool_call_id")):
        return await proceed()
