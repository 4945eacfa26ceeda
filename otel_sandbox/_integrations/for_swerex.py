"""SWE-ReX: each action in a session, and each command, is a call. The runtime may be remote."""

from __future__ import annotations

import ast
import contextlib
import re
import sys
import weakref
from typing import Any, Final

from otel_sandbox.integration import Integration, command, helpers, tool_use

integration = Integration(
    library="swerex", tested_with="SWE-ReX 1.4.0", unseen="its actions and commands"
)

_LOCAL: Final = "swerex.runtime.local"
_recorded: Final[weakref.WeakKeyDictionary[Any, str]] = weakref.WeakKeyDictionary()
# With `check`, the code and the output reach the caller only inside the exception's message. A
# repr has no line break, so the command that is quoted before these cannot be taken for them.
_FAILED: Final = re.compile(
    r"failed with exit code (-?\d+)\. (?:Here is the output|Stdout):\n(.+)(?:\nStderr:\n(.+))?\Z"
)


async def _create_session(proceed: Any, arguments: dict[str, Any]) -> Any:
    with helpers():  # The terminal also carries prompts, and markers for exit codes.
        return await proceed()


async def _run_in_session(proceed: Any, arguments: dict[str, Any]) -> Any:
    action = arguments["action"]
    session = getattr(arguments["self"], "sessions", {}).get(action.session)  # if it is local
    with (
        tool_use(action.action_type),
        command(getattr(action, "command", None), remote=True) as running,
    ):
        try:
            observation = await proceed()
        except Exception as error:
            result = _result_in(error)
            if session and (isinstance(error, TimeoutError) or type(error).__name__ == "EOF"):
                result["stdout"] = _so_far(session)
            if result:
                is_kept = "timed_out" in result
                result["stdout"] = _new_part(session, result.get("stdout"), is_kept=is_kept)
                running.report(**result)
            raise
        output = _new_part(session, observation.output, is_kept=False)
        running.report(stdout=output, exit_code=observation.exit_code)
        return observation


async def _execute(proceed: Any, arguments: dict[str, Any]) -> Any:
    with tool_use("execute"), command(arguments["command"].command) as running:
        try:
            response = await proceed()
        except Exception as error:
            if result := _result_in(error):
                running.report(**result)
            raise
        stdout, stderr = response.stdout, response.stderr
        running.report(stdout=stdout, stderr=stderr, exit_code=response.exit_code)
        return response


integration.require(_LOCAL, "_strip_control_chars")
for _module, _kind in ((_LOCAL, "LocalRuntime"), ("swerex.runtime.remote", "RemoteRuntime")):
    integration.wrap(_module, f"{_kind}.create_session")(_create_session)
    integration.wrap(_module, f"{_kind}.run_in_session", bind=["action"])(_run_in_session)
    integration.wrap(_module, f"{_kind}.execute", bind=["command"])(_execute)


def _result_in(error: Exception) -> dict[str, Any]:
    """As keywords of `record`. Empty if the exception is not about the command's end."""
    if isinstance(error, TimeoutError):
        return {"timed_out": True}
    if type(error).__name__ == "NonZeroExitCodeError" and (found := _FAILED.search(str(error))):
        with contextlib.suppress(ValueError, SyntaxError):
            stdout, stderr = (ast.literal_eval(text or "None") for text in found.groups()[1:])
            return {"stdout": stdout, "stderr": stderr, "exit_code": int(found[1])}
    return {}


def _so_far(session: Any) -> str:
    """What a local shell printed before it hung or died. A remote runtime does not tell."""
    return str(sys.modules[_LOCAL]._strip_control_chars(session.shell.before or ""))


def _new_part(session: Any, output: str | None, *, is_kept: bool) -> str | None:
    """After a timeout the shell's output `is_kept`, and the next action's begins with it."""
    if session is None or output is None:
        return output
    recorded = _recorded.pop(session, "")
    if is_kept:
        _recorded[session] = output.strip()
    return output.lstrip().removeprefix(recorded).lstrip("\r\n") if recorded else output
