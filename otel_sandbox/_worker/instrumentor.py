"""`install`, for `opentelemetry-instrument`."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from typing import Any, Final

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from otel_sandbox._worker import faults, install
from otel_sandbox._worker.sdk import private

# What the relay does itself. Any other exporter of logs exists only in the application's provider.
_RELAY_EXPORTERS: Final = {"", "none", "otlp", "otlp_proto_grpc", "otlp_proto_http"}


class SandboxInstrumentor(BaseInstrumentor):  # type: ignore[misc, unused-ignore]
    """`instrument` takes the keywords of `install`, and `uninstrument` is `uninstall`."""

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def _instrument(self, **keywords: Any) -> None:
        keywords.pop("meter_provider", None)  # Callers often give every instrumentor all three.
        if keywords:
            install.install(**keywords)
            return
        # Nobody wrote this call, and an exception would stop the instrumentors that come after us.
        try:
            if not _is_our_command():
                install.install_automatically(_logger_provider_if_needed())
        except Exception as error:
            faults.report_fault(error)

    def _uninstrument(self, **_: Any) -> None:
        install.uninstall()


def _is_our_command() -> bool:
    """`otel-sandbox run` starts a relay with its own flags, and the other commands need none."""
    words = sys.orig_argv[1:3]
    return words == ["-m", "otel_sandbox"] or [*map(os.path.basename, words[:1])] == [
        "otel-sandbox"
    ]


def _logger_provider_if_needed() -> Any:
    names = {name.strip() for name in os.environ.get("OTEL_LOGS_EXPORTER", "").lower().split(",")}
    if names <= _RELAY_EXPORTERS:
        return None
    provider = private.logs_api().get_logger_provider()
    return provider if hasattr(provider, "force_flush") else None
