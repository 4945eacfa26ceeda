"""How the workers of these tests are started, and the providers that they set up."""

import importlib.metadata
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.sandbox import ROOT

EXAMPLES = ROOT / "examples"
FAILED = 2
# The SDK would also send metrics, which the test receiver does not take.
AUTO = {"OTEL_METRICS_EXPORTER": "none"}
STRICT = {"PYTHONWARNINGS": "error::DeprecationWarning"}

# A provider that exports each span at once, and `tool`, as a framework would have it.
FRAMEWORK = """
import contextlib, os, subprocess, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("framework")
def tool(name):
    marks = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return tracer.start_as_current_span(f"execute_tool {name}", attributes=marks)
def crash():
    subprocess.run(["sh", "-c", "echo last words >&2; kill -SEGV $$"])
"""


def as_peer(value):
    """A variant of a quick test, such as a further launcher, left out of the quick tests."""
    return pytest.param(value, marks=pytest.mark.peer)


def instrumented(*argv, python=sys.executable, flags=()):
    return [str(Path(python).with_name("opentelemetry-instrument")), *flags, str(python), *argv]


def plain_script(box, code, name="worker.py"):
    """Unlike `box.script`, it does not import the package."""
    path = box.folder / name
    path.write_text(textwrap.dedent(code))
    return str(path)


def package_only(folder):
    """A `PYTHONPATH` entry with this package and its entry points, and none of its neighbours."""
    folder.mkdir()
    (folder / "otel_sandbox").symlink_to(ROOT / "otel_sandbox")
    installed = importlib.metadata.distribution("otel-sandbox")
    info = folder / f"otel_sandbox-{installed.version}.dist-info"
    info.mkdir()
    for name in ("METADATA", "entry_points.txt"):
        (info / name).write_text(installed.read_text(name))
    return str(folder)
