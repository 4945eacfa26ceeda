"""Inspect: a sample is a rollout, a tool call is a call, and a sandbox's command is its child."""

from __future__ import annotations

from typing import Any

from otel_sandbox._integrations.for_inspect import samples, sandbox_tools, sandboxes
from otel_sandbox.integration import Integration, tool_use

integration = Integration(
    library="inspect_ai",
    tested_with="Inspect 0.3.160 and 0.3.298",
    unseen="its samples, tool calls and commands",
)
samples.add_hooks(integration)
sandboxes.add_hooks(integration)
sandbox_tools.add_hooks(integration)


@integration.wrap("inspect_ai.model._call_tools", "call_tool", bind=["call"])
async def _call_tool(proceed: Any, arguments: dict[str, Any]) -> Any:
    call = arguments["call"]
    with tool_use(call.function, call.id, nests=True):
        return await proceed()
