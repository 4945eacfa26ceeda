import pytest

from tests.dropin.setups import FAILED, instrumented, plain_script
from tests.support.receiver import Reply

DURABLE = """
import otel_sandbox
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
def durable(service):
    provider = TracerProvider(resource=Resource.create({"service.name": service}))
    provider.add_span_processor(otel_sandbox.JournalSpanProcessor())
    return provider
provider = durable("agent")
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("app")
"""
KILLED = """
    import os
    from opentelemetry import trace
    tracer = trace.get_tracer("app")
    with tracer.start_as_current_span("rollout"):
        tracer.start_span("chat").end()
        marks = {"gen_ai.operation.name": "execute_tool"}
        tracer.start_span("search", attributes=marks).end()
        with tracer.start_as_current_span("grade") as span:
            span.set_attributes(marks)
            os.kill(os.getpid(), 9)
"""


def assert_every_span_outlived_the_kill(box):
    statuses = sorted((span.name, span.status_code) for span in box.receiver.spans)
    assert statuses == [("chat", 0), ("grade", FAILED), ("rollout", FAILED), ("search", 0)]
    assert box.span("chat").parent_id == box.span("rollout").span_id
    assert box.span("grade").attributes["gen_ai.operation.name"] == "execute_tool"


def test_every_span_outlives_a_kill_and_arrives_once(box):
    box.worker(KILLED, prelude=DURABLE)
    assert_every_span_outlived_the_kill(box)


@pytest.mark.peer
def test_the_exporters_entry_point_does_the_same_without_code(box):
    box.run(instrumented(plain_script(box, KILLED)), {"OTEL_TRACES_EXPORTER": "otel_sandbox"})
    assert_every_span_outlived_the_kill(box)


@pytest.mark.slow
def test_spans_outlive_an_outage_and_force_flush_tells_the_truth(box):
    box.receiver.always(Reply(503))
    result = box.worker(
        """
        tracer.start_span("chat").end()
        print(provider.force_flush(300))
        """,
        prelude=DURABLE,
        env={"OTEL_SANDBOX_EXIT_TIMEOUT": "100ms"},
    )
    assert (result.stdout, box.receiver.spans) == (b"False\n", [])
    box.receiver.recover()
    assert box.command("replay").returncode == 0
    assert [span.name for span in box.receiver.spans] == ["chat"]


def test_early_huge_and_other_providers_spans_all_arrive(box):
    result = box.worker(
        """
        tracer.start_span("early").end()
        across = tracer.start_span("across")
        sandbox.install()
        across.end()
        durable("grader").get_tracer("app").start_span("other").end()
        tracer.start_span("huge", attributes={"prompt": "x" * 3_000_000, "model": "m"}).end()
        with sandbox.tool_call("ours"):
            pass
        """,
        prelude=DURABLE,
        install=False,
    )
    assert result.stderr == b""
    assert sorted((span.name, span.resource["service.name"]) for span in box.receiver.spans) == [
        ("across", "agent"),
        ("early", "agent"),
        ("execute_tool ours", "agent"),
        ("huge", "agent"),
        ("other", "grader"),
    ]
    huge = box.span("huge").attributes
    assert huge["model"] == "m" and huge["prompt"].endswith("x...")


def test_without_install_the_loss_is_told(box):
    result = box.worker("tracer.start_span('chat').end()", prelude=DURABLE, install=False)
    assert b"JournalSpanProcessor dropped 1 spans" in result.stderr
