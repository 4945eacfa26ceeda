"""A worker that knows only the OpenTelemetry API. Its second tool's child segfaults.

opentelemetry-instrument python examples/zero_code_worker.py
otel-sandbox show --failed
"""

import subprocess

from opentelemetry import trace

tracer = trace.get_tracer("example.worker")


def shell(tool: str, command: str) -> int:
    attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    with tracer.start_as_current_span(f"execute_tool {tool}", attributes=attributes):
        return subprocess.run(["sh", "-c", command]).returncode


with tracer.start_as_current_span("rollout"):
    shell("greet", "echo hello")
    shell("build", "echo 'linking libparse.so' >&2; kill -SEGV $$")
    print("the worker goes on")
