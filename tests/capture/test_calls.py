"""`tool_call` and `@tool`: spans, failures and providers."""

import asyncio
import json

import pytest

import otel_sandbox as sandbox
from tests.support.sandbox import event, until

APPLICATION = """
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
provider = TracerProvider(resource=Resource.create({"service.name": "agent"}))
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
"""


def test_a_call_is_an_execute_tool_span(box):
    box.worker("with sandbox.tool_call('bash', call_id='c1'): print('fine')")
    span = box.call("bash")
    assert span.attributes == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "bash",
        "gen_ai.tool.call.id": "c1",
    }
    assert (span.kind, span.status_code, span.events, span.parent_id) == (1, 0, [], "")
    (line,) = box.lines(span=span)
    assert line.trace_id == span.trace_id
    assert span.start_ns <= line.time_ns <= span.end_ns


def test_an_exception_fails_the_call_and_its_output_stays_out_of_the_status(box):
    done = box.worker("""
        with sandbox.tool_call("t"):
            print("out")
            sys.stderr.write("unfinished error")
            raise KeyError("k" * 5000)
    """)
    assert done.returncode == 1
    span = box.call("t")
    assert (span.status_code, span.attributes["error.type"]) == (2, "KeyError")
    assert span.status_message.startswith("KeyError: 'kkk") and len(span.status_message) < 1024
    assert event(span, "exception")["exception.stacktrace"].startswith("Traceback")
    assert event(span, "sandbox.output") == {
        "sandbox.output.headline": "unfinished error",
        "sandbox.stdout.tail": "out",
        "sandbox.stderr.tail": "unfinished error",
        "sandbox.output.key_lines": "out\nunfinished error",
    }


def test_the_first_failure_stands_and_none_is_empty(box):
    box.worker("""
        import contextlib
        with contextlib.suppress(ValueError), sandbox.tool_call("twice") as call:
            call.fail("the first")
            raise ValueError("the second")
        with sandbox.tool_call("empty") as call:
            call.fail("")
    """)
    assert box.call("twice").status_message == "the first"
    assert box.call("empty").status_message == "Tool 'empty' failed."


@pytest.mark.parametrize(("setting", "tails"), [("all", 2), ("failed", 1), ("none", 0)])
def test_span_output_chooses_the_spans_that_get_a_tail(box, setting, tails):
    code = """
        with sandbox.tool_call("good"): print("x" * 10_000)
        with sandbox.tool_call("bad") as call: print("y" * 10_000); call.fail("no")
    """
    box.worker(code, env={"OTEL_SANDBOX_SPAN_OUTPUT": setting})
    outputs = [each.attributes for span in box.receiver.spans for each in span.events]
    assert len(outputs) == tails
    assert all(4000 < len(output["sandbox.stdout.tail"]) <= 4096 for output in outputs)


def test_the_decorator_takes_sync_and_async_functions(box):
    done = box.worker("""
        import asyncio, inspect
        @sandbox.tool
        def add(a, b=1):
            "Adds."
            print("adding")
            return a + b
        @sandbox.tool(name="fetch")
        async def get():
            await asyncio.sleep(0)
            print("fetching")
            return add(1)
        assert asyncio.run(get()) == 2 and inspect.iscoroutinefunction(get)
        assert (add.__doc__, str(inspect.signature(add))) == ("Adds.", "(a, b=1)")
    """)
    assert done.stderr == b""
    assert box.text(span=box.call("add")) == ["adding"]
    assert box.text(span=box.call("fetch")) == ["fetching"]
    assert box.call("add").parent_id == box.call("fetch").span_id


def test_misuse_gets_a_clear_error():
    with pytest.raises(TypeError, match=r"use @tool\(name=...\)"):
        sandbox.tool("bash")
    with pytest.raises(TypeError, match="generator"):
        sandbox.tool(lambda: (yield))
    with pytest.raises(TypeError, match="name cannot be ''"):
        sandbox.tool_call("")
    with pytest.raises(RuntimeError, match="`with`"):
        sandbox.tool_call("t").fail("early")


def test_calls_work_without_install():
    async def call():
        async with sandbox.tool_call("t") as inside:
            inside.fail("no")
            raise KeyError("passes through")

    with pytest.raises(KeyError, match="passes through"):
        asyncio.run(call())
    assert sandbox.flush() is True


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup",
    [
        "sandbox.install(tracer_provider=provider)",
        "trace.set_tracer_provider(provider); sandbox.install()",
        "sandbox.install(); trace.set_tracer_provider(provider)",
    ],
)
def test_the_applications_provider_sends_each_span_once(box, setup):
    code = f"""
        {setup}
        tracer = provider.get_tracer("app")
        with tracer.start_as_current_span("turn"), sandbox.tool_call("t") as call:
            print("line")
            call.fail("no")
    """
    assert box.worker(code, install=False, prelude=APPLICATION).stderr == b""
    call, turn = box.call("t"), box.span("turn")
    assert call.parent_id == turn.span_id
    assert event(call, "sandbox.output")["sandbox.stdout.tail"] == "line"
    (line,) = box.lines(span=call)
    assert line.resource["service.name"] == "agent"
    assert line.resource.items() >= call.resource.items()


def test_the_global_provider_is_left_to_the_application(box):
    done = box.worker("""
        from opentelemetry import trace
        with sandbox.tool_call("t"): pass
        print(type(trace.get_tracer_provider()).__name__)
    """)
    assert done.stdout == b"ProxyTracerProvider\n"


def test_a_seeded_generator_is_not_disturbed(box):
    done = box.worker("""
        import random
        def draw(call):
            random.seed(1)
            if call:
                with sandbox.tool_call("t"): pass
            return random.random()
        print(draw(True) == draw(True) == draw(False))
    """)
    assert done.stdout == b"True\n"
    assert len({span.span_id for span in box.receiver.spans}) == 2


def test_a_worker_takes_its_parent_from_traceparent(box):
    env = {"TRACEPARENT": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    box.worker("with sandbox.tool_call('t'): pass", env=env)
    assert (box.call("t").trace_id, box.call("t").parent_id) == ("ab" * 16, "cd" * 8)


def test_a_sampled_out_call_still_has_its_lines(box):
    box.worker("with sandbox.tool_call('t'): print('x')", env={"OTEL_TRACES_SAMPLER": "always_off"})
    assert box.receiver.spans == []
    assert box.lines()[0].span_id


@pytest.mark.slow
def test_a_long_call_is_announced_while_it_runs(box):
    worker = box.start(
        box.script("""
            with sandbox.tool_call("short"): pass
            with sandbox.tool_call("long"): sys.stdin.read()
        """)
    )
    (running,) = until(lambda: box.events("sandbox.call.running"))
    shown = json.loads(box.command("show", "--json", settle=False).stdout)
    assert '"running"' in json.dumps(shown)
    worker.communicate()
    assert running.attributes["gen_ai.tool.name"] == "long"
    assert running.span_id == box.call("long").span_id


@pytest.mark.soak
def test_a_signal_handler_may_print_and_call_in_the_middle_of_anything(box):
    done = box.worker("""
        import signal
        def handler(*_):
            with sandbox.tool_call("handler"):
                os.write(2, b"tick\\n")
            signal.setitimer(signal.ITIMER_REAL, 0.0005)
        with sandbox.tool_call("warm"): pass
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.0005)
        for number in range(1500):
            with sandbox.tool_call("outer"), sandbox.tool_call("inner"):
                print(number)
        signal.signal(signal.SIGALRM, lambda *_: None)  # SIG_IGN would race with a pending one
        signal.setitimer(signal.ITIMER_REAL, 0)
    """)
    assert done.stdout.decode().split() == [str(number) for number in range(1500)]
    assert set(done.stderr.split()) == {b"tick"}
    inner = {span.span_id for span in box.spans("execute_tool inner")}
    assert {line.span_id for line in box.lines("stdout")} == inner


def test_a_span_without_a_provider_is_recorded_as_the_sdks_is(box):
    code = """
        import contextlib, pathlib
        from opentelemetry import trace
        with sandbox.tool_call(os.environ["KIND"]) as call:
            span, listed = call.span, [1, 2]
            span.set_attributes({"listed": listed, "path": pathlib.Path("a"), "bytes": b"b", "": 1})
            listed.append(3)
            span.set_attribute("ratio", 0.5)
            for number in range(130):
                span.add_event("step", {"number": number}, 1000 + number)
            span.record_exception(KeyError("k"), {"more": True}, 2000)
            span.add_link(trace.SpanContext(7, 8, True), {"why": "w"})
            span.add_link(trace.INVALID_SPAN_CONTEXT)
            span.set_status(trace.StatusCode.OK)
            span.set_status(trace.Status(trace.StatusCode.ERROR, "too late"))
        span.set_attribute("after", 1)
        with sandbox.tool_call("crowded " + os.environ["KIND"]) as call:
            call.span.set_attributes({f"key{number}": number for number in range(200)})
        with contextlib.suppress(KeyError), sandbox.tool_call("with " + os.environ["KIND"]) as call:
            with call.span:
                raise KeyError("k")
        print("opentelemetry.sdk.trace" in sys.modules)
    """
    parent = {"TRACEPARENT": f"00-{1:032x}-{2:016x}-01", "TRACESTATE": "a=b"}
    assert box.worker(code, env={"KIND": "plain"} | parent).stdout == b"False\n"
    with_sampler = {"KIND": "sdk", "OTEL_TRACES_SAMPLER": "parentbased_always_on"}
    assert box.worker(code, env=with_sampler | parent).stdout == b"True\n"
    spans = {item.name: item for item in sandbox.follow(box.journals) if item.type == "span"}
    plain, sdk = spans["execute_tool plain"], spans["execute_tool sdk"]
    assert {**plain.attributes, "gen_ai.tool.name": "sdk"} == sdk.attributes
    assert (plain.events, plain.links, plain.status) == (sdk.events, sdk.links, sdk.status)
    assert (plain.trace_id, plain.parent_span_id, plain.trace_state) == (
        sdk.trace_id,
        sdk.parent_span_id,
        "a=b",
    )
    assert len(plain.events) == len(spans["execute_tool crowded plain"].attributes) == 128
    for entered in (spans["execute_tool with plain"], spans["execute_tool with sdk"]):
        assert entered.status == "error"
        assert [event.name for event in entered.events] == ["exception"]
