"""The resource as the SDK would make it, without the 100 ms that importing the SDK takes."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any
from urllib.parse import unquote

from opentelemetry.version import __version__ as api_version

from otel_sandbox._schema import Attr, Attributes
from otel_sandbox._worker import faults


def default_resource(run_id: str, command: str) -> Attributes:
    """`command` is what a supervisor runs, or empty in a worker."""
    name = command or os.path.basename(sys.executable or "python")
    resource: dict[str, Any] = {
        Attr.SERVICE_NAME: f"unknown_service:{name}",
        Attr.INSTANCE_ID: run_id,
        "telemetry.sdk.language": "python",
        "telemetry.sdk.name": "opentelemetry",
        "telemetry.sdk.version": api_version,  # The SDK requires the API of its own version.
    }
    if detectors := os.environ.get("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS", "").strip():
        for key, value in _detected(detectors).items():
            # A supervisor's own process is not the one whose output this is.
            if not (command and key.startswith("process.")):
                resource[key] = os.getpid() if key == Attr.PID else value
    for pair in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(","):
        key, equals, value = pair.partition("=")
        if equals and key.strip():
            resource[key.strip()] = unquote(value.strip())
    if service := os.environ.get("OTEL_SERVICE_NAME"):
        resource[Attr.SERVICE_NAME] = service
    return resource


@functools.lru_cache(maxsize=1)
def _detected(detectors: str) -> Attributes:
    """Remembered, since some detectors ask the network, and each forked child would ask again."""
    from opentelemetry.sdk.resources import Resource

    try:
        found = dict(Resource.create().attributes)
    except Exception as error:
        faults.raise_if_the_programs(error)
        faults.warn(f"the resource detectors ({detectors}) raised {type(error).__name__}")
        return {}
    # Ours are better than the SDK's stand-ins: the command's name, and the run's id.
    found.pop(Attr.INSTANCE_ID, None)
    if str(found.get(Attr.SERVICE_NAME)).startswith("unknown_service"):
        del found[Attr.SERVICE_NAME]
    return found
