"""What a worker's own pipeline means for its relay and its streams."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Final, NamedTuple

from opentelemetry import context

from otel_sandbox._protocol import exporter_variables

# The SDK sets this private key around every call of an exporter. Without it, ours still covers the
# exporters that run in the thread which feeds the application's logger provider.
_EXPORTING: Final[str] = getattr(
    context, "_SUPPRESS_INSTRUMENTATION_KEY", None
) or context.create_key("otel_sandbox.exporting")


class ExportPlan(NamedTuple):
    takes_logs: bool = False  # for the application's logger provider
    exporter_variables: Mapping[str, str] = {}
    # What exporters print is passed through and not recorded, or it would be exported again.
    hides_exports: bool = False


def plan_exports(*, takes_logs: bool, automatic: bool) -> ExportPlan:
    signals = ("TRACES", "LOGS", "METRICS")
    console = any("console" in os.environ.get(f"OTEL_{s}_EXPORTER", "").lower() for s in signals)
    variables = exporter_variables(os.environ) if automatic else {}
    return ExportPlan(takes_logs, variables, takes_logs or console)


def is_exporting() -> bool:
    return bool(context.get_value(_EXPORTING))


def mark_thread_as_exporting() -> None:
    """What this thread prints or requests from now on is not the workload's."""
    context.attach(context.set_value(_EXPORTING, True))
