"""OpenHands makes spans only if it has a backend. Without one, this makes the standard ones."""

from __future__ import annotations

import contextlib
import json
from contextlib import AbstractContextManager
from typing import Any, Final

from opentelemetry import trace

from otel_sandbox.integration import Integration

_CONVERSATION: Final = "openhands.sdk.conversation.impl.local_conversation"

integration: Final = Integration(
    library="openhands.sdk",
    tested_with="OpenHands SDK 1.58.2",
    unseen="its conversations and tool calls, unless it has an OTLP endpoint",
)
integration.require("openhands.sdk.observability.laminar", "should_enable_observability")


def _span(name: str, conversation: Any, about: dict[str, str]) -> AbstractContextManager[Any]:
    """The program's own provider gets none, since it would export a tool's whole result."""
    from openhands.sdk.observability.laminar import should_enable_observability

    has_provider = not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    if has_provider or should_enable_observability():
        return contextlib.nullcontext(trace.INVALID_SPAN)
    about["gen_ai.conversation.id"] = str(getattr(conversation, "id", ""))
    return trace.get_tracer("openhands").start_as_current_span(name, attributes=about)


def _turn(conversation: Any) -> AbstractContextManager[Any]:
    return _span("invoke_agent", conversation, {"gen_ai.operation.name": "invoke_agent"})


@integration.wrap(_CONVERSATION, "LocalConversation.run")
def _run(proceed: Any, arguments: dict[str, Any]) -> None:
    with _turn(arguments["self"]):
        proceed()


@integration.wrap(_CONVERSATION, "LocalConversation.arun", optional=True)
async def _arun(proceed: Any, arguments: dict[str, Any]) -> None:
    with _turn(arguments["self"]):
        await proceed()


@integration.wrap("openhands.sdk.tool.tool", "ToolDefinition.__call__", bind=["action"])
def _call(proceed: Any, arguments: dict[str, Any]) -> None:
    action, name = arguments["action"], f"execute_tool {arguments['self'].name}"
    given = {key: getattr(action, key) for key in ("command", "path") if hasattr(action, key)}
    about = {"gen_ai.tool.call.arguments": json.dumps({"action": given}, default=str)}
    with _span(name, arguments.get("conversation"), about) as span:
        observation = proceed()
        if span.is_recording() and hasattr(observation, "exit_code"):
            result = json.dumps(observation.model_dump(), default=str)
            span.set_attribute("gen_ai.tool.call.result", result)
