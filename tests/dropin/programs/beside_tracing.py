"""A vendor's tracing beside ours. The arguments are the steps, and VENDOR is its endpoint."""

import os
import subprocess
import sys

from opentelemetry import trace

import otel_sandbox as sandbox

URL = os.environ["VENDOR"]


def phoenix():
    from phoenix.otel import register

    provider = register(endpoint=f"{URL}/v1/traces", protocol="http/protobuf", verbose=False)
    return provider.get_tracer("app").start_as_current_span


def logfire():
    import logfire
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    processor = BatchSpanProcessor(OTLPSpanExporter(f"{URL}/v1/traces"))
    # Given the variable, Logfire would send there too, and this would not tell who has sent what.
    ours = os.environ.pop("OTEL_EXPORTER_OTLP_ENDPOINT")
    logfire.configure(
        send_to_logfire=False, console=False, metrics=False, additional_span_processors=[processor]
    )
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = ours
    return logfire.span


def langfuse():
    from langfuse import Langfuse

    client = Langfuse(public_key="pk-test", secret_key="sk-test", base_url=URL)
    return lambda name: client.start_as_current_observation(name=name)


def sentry():
    import sentry_sdk
    from sentry_sdk.integrations.otlp import OTLPIntegration

    sentry_sdk.init(dsn=URL.replace("//", "//key@") + "/1", integrations=[OTLPIntegration()])
    return trace.get_tracer("app").start_as_current_span


def crash():
    subprocess.run(["sh", "-c", "ulimit -c 0; echo 'bad pointer' >&2; kill -SEGV $$"])


for step in sys.argv[1:]:
    if step == "install":
        sandbox.install()
    else:
        span = globals()[step]()

with span("agent"):
    with sandbox.tool_call("ours"):
        print("building")
        crash()
    marked = {"gen_ai.operation.name": "execute_tool"}
    with trace.get_tracer("framework").start_as_current_span("theirs", attributes=marked):
        crash()
