"""A sandboxed worker's output and process deaths, on the right OpenTelemetry tool-call span."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from otel_sandbox._version import __version__ as __version__

if TYPE_CHECKING:
    from otel_sandbox._journal import JournalError as JournalError
    from otel_sandbox._journal.follow import follow as follow
    from otel_sandbox._journal.items import LogItem as LogItem
    from otel_sandbox._journal.items import SpanItem as SpanItem
    from otel_sandbox._schema import ProcessExit as ProcessExit
    from otel_sandbox._worker.errors import ToolDied as ToolDied
    from otel_sandbox._worker.errors import ToolError as ToolError
    from otel_sandbox._worker.errors import ToolTimeout as ToolTimeout
    from otel_sandbox._worker.install import flush as flush
    from otel_sandbox._worker.install import install as install
    from otel_sandbox._worker.install import uninstall as uninstall
    from otel_sandbox._worker.instrumentor import SandboxInstrumentor as SandboxInstrumentor
    from otel_sandbox._worker.journal_spans import JournalSpanProcessor as JournalSpanProcessor
    from otel_sandbox._worker.rollout import rollout as rollout
    from otel_sandbox._worker.tool_call import tool as tool
    from otel_sandbox._worker.tool_call import tool_call as tool_call
    from otel_sandbox._worker.tools.command import Result as Result
    from otel_sandbox._worker.tools.command import arun as arun
    from otel_sandbox._worker.tools.command import run as run
    from otel_sandbox._worker.tools.function import acall as acall
    from otel_sandbox._worker.tools.function import call as call

# Each name is imported on first use: the relay and the command share this package, and start
# faster without the worker's side.
_HOMES = {
    "JournalError": "_journal",
    "JournalSpanProcessor": "_worker.journal_spans",
    "LogItem": "_journal.items",
    "ProcessExit": "_schema",
    "Result": "_worker.tools.command",
    "SandboxInstrumentor": "_worker.instrumentor",
    "SpanItem": "_journal.items",
    "ToolDied": "_worker.errors",
    "ToolError": "_worker.errors",
    "ToolTimeout": "_worker.errors",
    "acall": "_worker.tools.function",
    "arun": "_worker.tools.command",
    "call": "_worker.tools.function",
    "flush": "_worker.install",
    "follow": "_journal.follow",
    "install": "_worker.install",
    "rollout": "_worker.rollout",
    "run": "_worker.tools.command",
    "tool": "_worker.tool_call",
    "tool_call": "_worker.tool_call",
    "uninstall": "_worker.install",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"{__name__}.{_HOMES[name]}"), name
        )
        return value

    def __dir__():
        return [*__all__, "__version__"]
