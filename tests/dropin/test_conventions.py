"""The SDK's standard variables, and all that its own exporter would have sent."""

import json
import socket

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.version import __version__ as sdk_version

from tests.support.sandbox import event

RICH_SPAN = """
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import SpanLimits, TracerProvider

    limits = SpanLimits(max_attributes=1, max_events=1, max_links=1)
    provider = TracerProvider(resource=Resource({}, "urn:resource"), span_limits=limits)
    provider.add_span_processor(sandbox.JournalSpanProcessor())
    sandbox.install(tracer_provider=provider)
    remote = trace.SpanContext(1, 2, True, trace.TraceFlags(1))
    two = {"a": 1, "b": 2}
    span = provider.get_tracer("lib", "1", "urn:scope", {"key": "k"}).start_span(
        "rich",
        trace.set_span_in_context(trace.NonRecordingSpan(remote)),
        attributes=two,
        links=[trace.Link(remote, two)] * 3,
    )
    for _ in range(4):
        span.add_event("e", two)
    span.end()
    print(encode_spans([span]).SerializeToString().hex())
"""


@pytest.mark.slow
def test_a_journalled_span_is_what_the_sdks_encoder_makes(box):
    ended = box.worker(RICH_SPAN, install=False)

    [theirs] = ExportTraceServiceRequest.FromString(
        bytes.fromhex(ended.stdout.decode())
    ).resource_spans
    [body] = [request.body for request in box.receiver.requests if request.signal == "traces"]
    [ours] = ExportTraceServiceRequest.FromString(body).resource_spans
    [scope] = ours.scope_spans
    [span] = scope.spans
    assert (ours.schema_url, scope.schema_url) == ("urn:resource", "urn:scope")
    assert [pair.key for pair in scope.scope.attributes] == ["key"]
    assert (span.dropped_events_count, span.flags, span.links[0].flags) == (3, 0x301, 0x301)
    # The SDK's encoder leaves out the trace flags, which OTLP asks for.
    span.flags = span.links[0].flags = 0x300
    assert span == theirs.scope_spans[0].spans[0]

    box.command("export", box.journals, "--out", box.folder / "out")
    [file] = (box.folder / "out").glob("*-traces.jsonl")
    [group] = json.loads(file.read_text())["resourceSpans"]
    [scope] = group["scopeSpans"]
    assert (group["schemaUrl"], scope["schemaUrl"]) == ("urn:resource", "urn:scope")
    assert (len(scope["scope"]["attributes"]), scope["spans"][0]["droppedLinksCount"]) == (1, 2)


@pytest.mark.slow
def test_a_worker_obeys_the_standard_variables(box):
    code = """
        import subprocess
        from opentelemetry import baggage, context

        context.attach(baggage.set_baggage("rollout", "7"))
        show = ["sh", "-c", "echo $BAGGAGE"]
        subprocess.run(show)
        subprocess.run(show, env={"BAGGAGE": "chosen=1"})
        os.system("echo $BAGGAGE")
        with sandbox.tool_call("t"):
            subprocess.run(["sh", "-c", "seq 1000 >&2; echo last words >&2; kill -SEGV $$"])
        subprocess.run([sys.executable, "-c", "raise KeyError('x' * 300 + 'end')"])
    """
    env = {
        "BAGGAGE": "team=a,rollout=6",
        "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "100",
        "OTEL_CONFIG_FILE": "otel.yaml",
        "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "host",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "10000",
    }

    ended = box.worker(code, env=env)

    both = {b"team=a", b"rollout=7"}
    assert [set(line.split(b",")) for line in ended.stdout.split()] == [both, {b"chosen=1"}, both]
    said = [line for line in ended.stderr.decode().splitlines() if "otel-sandbox: " in line]
    assert ["milliseconds" in said[0], "OTEL_CONFIG_FILE" in said[1], len(said)] == [True, True, 2]
    call = box.call("t")
    tail = event(call, "sandbox.output")["sandbox.stderr.tail"]
    assert (len(tail), tail.rstrip()[-10:]) == (100, "last words")
    [log] = [log for log in box.receiver.logs if "exception.stacktrace" in log.attributes]
    assert log.attributes["exception.stacktrace"] == log.body[-100:]
    for resource in (call.resource, log.resource):
        assert resource["telemetry.sdk.version"] == sdk_version
        assert resource["host.name"] == socket.gethostname()
        assert resource["service.instance.id"] == log.uid.rpartition("-")[0]


@pytest.mark.parametrize(
    ("sampler", "parent", "flags"),
    [
        ("parentbased_traceidratio", "", "00"),
        ("parentbased_traceidratio", f"00-{1:032x}-{2:016x}-01", "01"),
        ("always_off", f"00-{1:032x}-{2:016x}-01", "00"),
    ],
)
def test_run_asks_the_sampler_and_hands_its_decision_down(box, sampler, parent, flags):
    env = {"OTEL_TRACES_SAMPLER": sampler, "OTEL_TRACES_SAMPLER_ARG": "0", "TRACEPARENT": parent}

    ended = box.command("run", "--", "sh", "-c", "echo $TRACEPARENT", env=env)

    assert ended.stdout.decode().endswith(f"-{flags}\n")
    assert len(box.receiver.spans) == int(flags)
    assert ended.stdout.decode().strip() in [log.body for log in box.receiver.logs]


MISTYPED = {"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "4k", "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "-1"}


def test_a_mistyped_limit_is_named_and_costs_no_span(box):
    code = """
        with sandbox.tool_call("t"):
            print(os.environ["OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"])
    """
    ended = box.worker(code, env=MISTYPED)

    assert box.text("stdout", box.call("t")) == ["-1"]
    assert sorted(line.split()[1] for line in ended.stderr.decode().splitlines()) == [*MISTYPED]


@pytest.mark.parametrize("limit", ["+10", "1_0"])
def test_a_limit_that_the_sdk_can_read_applies(box, limit):
    code = """
        with sandbox.tool_call("t") as call:
            for _ in range(20):
                call.span.add_event("step")
    """
    ended = box.worker(code, env={"OTEL_SPAN_EVENT_COUNT_LIMIT": limit})

    assert (len(box.call("t").events), ended.stderr) == (10, b"")


def test_run_obeys_the_sampler_beside_a_mistyped_limit(box):
    script = "echo $OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT ${TRACEPARENT##*-}"
    env = MISTYPED | {"OTEL_TRACES_SAMPLER": "always_off"}

    ended = box.command("run", "--", "sh", "-c", script, env=env)

    assert (ended.returncode, ended.stdout) == (0, b"-1 00\n")


def test_a_huge_traceback_keeps_its_end_under_a_length_limit(box):
    code = """
        with sandbox.tool_call("t"):
            raise KeyError("x" * 20_000 + "the end")
    """
    box.worker(code, env={"OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "40"})

    assert event(box.call("t"), "exception")["exception.stacktrace"] == "x" * 31 + "the end'\n"
