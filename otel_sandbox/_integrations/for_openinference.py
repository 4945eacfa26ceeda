"""OpenInference says what a LangChain span is only as it ends, and never makes one current.

Here it says so at the start, and a tool's span is current while the tool runs.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Final

from opentelemetry import context, trace

from otel_sandbox.integration import Integration

_LIBRARY: Final = "openinference.instrumentation.langchain"
_KIND: Final = "openinference.span.kind"
_SESSION_KEYS: Final = ("session_id", "conversation_id", "thread_id")  # in OpenInference's order

integration: Final = Integration(
    library=_LIBRARY,
    tested_with="OpenInference for LangChain 0.1.90",
    unseen="which of its tool calls a line or a child belongs to",
)
integration.require(_LIBRARY, "LangChainInstrumentor", "get_current_span")


@integration.wrap(f"{_LIBRARY}._tracer", "OpenInferenceTracer._start_trace", bind=["run"])
def _start_trace(proceed: Any, arguments: dict[str, Any]) -> None:
    proceed()
    run = arguments["run"]
    if (span := arguments["self"].get_span(run.id)) is None:
        return
    span, about = getattr(span, "__wrapped__", span), {}  # Its wrapper holds the kind back.
    if session := next(filter(None, map(run.metadata.get, _SESSION_KEYS)), None):
        about["session.id"] = str(session)
    if run.run_type == "tool":
        span.set_attributes({**about, "tool.name": run.name, _KIND: "TOOL"})
    elif run.run_type == "chain" and run.parent_run_id is None:
        span.set_attributes({**about, _KIND: "AGENT"})  # Its own word for it replaces this.


@integration.wrap("langchain_core.tools.base", "set_config_context")
def _tools_context(proceed: Any, _: dict[str, Any]) -> Any:
    from openinference.instrumentation.langchain import LangChainInstrumentor, get_current_span

    @contextlib.contextmanager
    def with_span(original: AbstractContextManager[contextvars.Context]) -> Iterator[Any]:
        with original as copy:  # of the variables, for this tool alone
            if (span := copy.run(get_current_span)) is not None:
                copy.run(lambda: context.attach(trace.set_span_in_context(span)))
            yield copy

    is_on = LangChainInstrumentor().is_instrumented_by_opentelemetry
    return with_span(proceed()) if is_on else proceed()
