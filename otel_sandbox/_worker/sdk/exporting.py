"""What a worker's own pipeline means for its relay and its streams."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from opentelemetry import context

from otel_sandbox._process.working_directory import absolute_paths
from otel_sandbox._settings import exporter_variables
from otel_sandbox._worker.sdk.private import EXPORTING_KEY


class ExportPlan(NamedTuple):
    takes_logs: bool = False  # for the application's logger provider
    exporter_variables: Mapping[str, str] = {}
    # What exporters print is passed through and not recorded, or it would be exported again.
    hides_exports: bool = False


def plan_exports(*, takes_logs: bool, automatic: bool) -> ExportPlan:
    signals = ("TRACES", "LOGS", "METRICS")
    console = any("console" in os.environ.get(f"OTEL_{s}_EXPORTER", "").lower() for s in signals)
    variables = exporter_variables(os.environ | absolute_paths(os.environ)) if automatic else {}
    return ExportPlan(takes_logs, variables, takes_logs or console)


def is_exporting() -> bool:
    return bool(context.get_value(EXPORTING_KEY))


def mark_thread_as_exporting() -> None:
    """What this thread prints or requests from now on is not the workload's."""
    context.attach(context.set_value(EXPORTING_KEY, True))
