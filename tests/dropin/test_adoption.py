import signal
import textwrap

import pytest

from tests.dropin.setups import FAILED, FRAMEWORK, STRICT
from tests.support.receiver import Receiver
from tests.support.sandbox import EXIT, Sandbox, event

SCENES = []


def work(box, code, **options):
    result = box.worker(code, prelude=FRAMEWORK, **options)
    assert b"otel-sandbox:" not in result.stderr
    return result


def scene(code):
    """The test's part of one worker's life. Names of spans must differ between scenes."""
    SCENES.append(textwrap.dedent(code))
    return lambda test: test


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """The sandbox in which one worker has played every scene."""
    with Receiver() as receiver:
        box = Sandbox(tmp_path_factory.mktemp("scenes"), receiver)
        try:
            result = work(box, "".join(SCENES), env=STRICT)
        finally:
            box.close()
        assert result.returncode == 0, result.stderr
        yield box


def line(box, body):
    (found,) = [each for each in box.lines() if each.body == body]
    return found


@scene(
    """
    for name, marks in {
        "genai": {"gen_ai.operation.name": "execute_tool"},
        "openinference": {"openinference.span.kind": "TOOL"},
        "traceloop": {"traceloop.span.kind": "tool"},
        "chat": {"gen_ai.operation.name": "chat"},
    }.items():
        with tracer.start_as_current_span(name, attributes=marks):
            os.write(1, f"in {name}\\n".encode())
    """
)
def test_each_kind_of_marker_makes_a_call_and_no_second_span(played):
    for name in ("genai", "openinference", "traceloop", "chat"):
        trace_id = played.span(name).trace_id
        assert [s.scope for s in played.receiver.spans if s.trace_id == trace_id] == ["framework"]
    for name in ("genai", "openinference", "traceloop"):
        assert played.text(span=played.span(name)) == [f"in {name}"]
    assert played.text(span=played.span("chat")) == []
    assert line(played, "in chat").span_id == ""


@scene(
    """
    with tool("parse") as span:
        crash()
        span.set_attribute("error.type", "later")
        span.set_status(trace.StatusCode.ERROR, "a later failure")
        span.set_status(trace.StatusCode.OK)
    with tool("fine") as span:
        span.set_status(trace.StatusCode.OK)
    """
)
def test_a_childs_crash_fails_the_span_though_the_library_says_ok(played):
    call = played.call("parse")
    assert (call.status_code, call.attributes["error.type"]) == (FAILED, "SIGSEGV")
    assert "SIGSEGV" in call.status_message
    assert event(call, EXIT)["sandbox.exit.signal"] == "SIGSEGV"
    assert "last words" in event(call, "sandbox.output")["sandbox.stderr.tail"]
    assert [child.parent_id for child in played.spans("sh")].count(call.span_id) == 1
    assert (played.call("fine").status_code, played.call("fine").events) == (1, [])


@scene(
    """
    with contextlib.suppress(KeyError), tool("lookup"):
        print("trying the cache")
        raise KeyError("x")
    """
)
def test_a_span_that_the_library_fails_gets_the_tail(played):
    assert (
        "trying the cache" in event(played.call("lookup"), "sandbox.output")["sandbox.stdout.tail"]
    )


@pytest.mark.slow
def test_the_workers_death_closes_the_span_and_its_ancestors(box):
    result = work(
        box,
        """
        with tracer.start_as_current_span("agent"), tool("load"):
            print("mapping weights")
            os.kill(os.getpid(), 9)
        """,
    )
    assert result.returncode == -signal.SIGKILL
    call, agent = box.call("load"), box.span("agent")
    assert (call.scope, call.parent_id) == ("framework", agent.span_id)
    assert call.attributes["sandbox.reconstructed"] and agent.status_code == FAILED
    assert "mapping weights" in event(call, "sandbox.output")["sandbox.stdout.tail"]


@scene(
    """
    with tracer.start_as_current_span("one") as span:
        print("before")
        span.set_attribute("openinference.span.kind", "TOOL")
        span.set_attribute("gen_ai.operation.name", "execute_tool")
        print("after one")
    with tracer.start_as_current_span("many") as span:
        span.set_attributes({"traceloop.span.kind": "tool"})
        print("after many")
    with tracer.start_as_current_span("over") as span:
        span.set_status(trace.StatusCode.ERROR, "it has run")
        span.set_attribute("openinference.span.kind", "TOOL")
    print("outside")
    """
)
def test_a_marker_that_is_set_after_the_start_counts_from_then(played):
    assert played.text(span=played.span("one")) == ["after one"]
    assert played.text(span=played.span("many")) == ["after many"]
    assert played.span("over").events == []
    assert line(played, "outside").attributes["sandbox.attribution"] == "worker"


@scene(
    """
    import asyncio
    async def use(name, mine, theirs):
        with tool(name), tracer.start_as_current_span("step"):
            mine.set()
            await theirs.wait()
            print("from", name)
            await asyncio.sleep(0)
    async def main():
        a, b = asyncio.Event(), asyncio.Event()
        await asyncio.gather(use("a", a, b), use("b", b, a))
    asyncio.run(main())
    """
)
def test_overlapping_spans_keep_their_own_output_also_from_inner_spans(played):
    assert [played.text(span=played.call(name)) for name in "ab"] == [["from a"], ["from b"]]


@scene(
    """
    with tool("outer"):
        with sandbox.tool_call("inner"):
            os.write(1, b"inner\\n")
        os.write(1, b"outer\\n")
    os.write(1, b"neither\\n")
    """
)
def test_our_own_call_nests_inside_and_is_not_adopted_again(played):
    assert played.call("inner").parent_id == played.call("outer").span_id
    owners = [played.call("inner").span_id, played.call("outer").span_id, ""]
    assert [line(played, body).span_id for body in ("inner", "outer", "neither")] == owners


@scene(
    """
    marks = {"gen_ai.operation.name": "execute_tool"}
    end = tracer.start_span("twice", attributes=marks).end
    end(), end()
    with tool("afterwards"):
        subprocess.run("kill -SEGV $$", shell=True)
    """
)
def test_ending_a_span_twice_leaves_later_calls_their_children(played):
    assert played.span("twice").status_code == 0
    assert played.call("afterwards").status_code == FAILED


@pytest.mark.slow
def test_a_predicate_names_other_spans_and_its_error_stays_out_of_the_workload(box):
    result = box.worker(
        """
        sandbox.install(is_tool_span=lambda span: span.attributes["kind"] == "action")
        with tracer.start_as_current_span("compile", attributes={"kind": "action"}):
            crash()
        with tracer.start_as_current_span("late") as span:
            span.set_attribute("kind", "action")
            print("named late")
        """,
        prelude=FRAMEWORK,
        install=False,
    )
    assert result.returncode == 0
    assert result.stderr.count(b"otel-sandbox: is_tool_span raised KeyError") == 1
    call = box.span("compile")
    assert (call.status_code, call.attributes["gen_ai.tool.name"]) == (FAILED, "compile")
    assert box.text(span=box.span("late")) == ["named late"]


def test_a_later_provider_is_adopted_from_and_the_sdks_private_dict_is_optional(box):
    moved = """
        from opentelemetry.sdk.trace import Span
        class Plain(dict):
            dropped = 0
            _set_items = dict.update
        make = Span.__init__
        def make_with_plain_attributes(span, *args, **kwargs):
            make(span, *args, **kwargs)
            span._attributes = Plain(span._attributes)
        Span.__init__ = make_with_plain_attributes
        with tool("moved"):
            print("found")
    """
    box.worker(FRAMEWORK + "with tool('late'): print('hello')" + textwrap.dedent(moved))
    assert box.text(span=box.call("moved")) == ["found"]
    assert box.text(span=box.call("late")) == ["hello"]


@scene(
    """
    with tool("read") as span:
        span.set_attribute("gen_ai.tool.call.result", "x" * 3_000_000)
    """
)
def test_a_huge_result_on_the_span_arrives_once_and_whole(played):
    call = played.call("read")
    assert (call.status_code, len(call.attributes["gen_ai.tool.call.result"])) == (0, 3_000_000)
    assert played.events("sandbox.output.gap") == []


def test_lines_arrive_when_the_span_is_sampled_out(box):
    work(
        box,
        """
        with tool("theirs"):
            print("one")
            crash()
        with sandbox.tool_call("ours"):
            print("two")
        """,
        env={"OTEL_TRACES_SAMPLER": "always_off"},
    )
    assert (box.text("stdout"), box.text("stderr")) == (["one", "two"], ["last words"])
    assert "SIGSEGV" in [log.attributes.get("sandbox.exit.signal") for log in box.events(EXIT)]
    assert box.receiver.spans == []


@pytest.mark.slow
def test_uninstall_inside_a_span_leaves_the_span_and_the_sdk_as_they_were(box):
    result = work(
        box,
        """
        from opentelemetry.sdk.trace import Span
        before = dict(vars(Span))
        sandbox.install()
        with tool("open") as span:
            sandbox.uninstall()
        assert dict(vars(Span)) == before and "end" not in vars(span)
        """,
        install=False,
    )
    assert result.returncode == 0, result.stderr
    assert box.call("open").status_code == 0


@scene(
    """
    with tool("parent"):
        if (pid := os.fork()) == 0:
            with tool("forked"):
                print("in the fork")
                crash()
            os._exit(0)
        os.waitpid(pid, 0)
        print("in the parent")
    """
)
def test_a_forked_child_adopts_its_own_spans_and_leaves_its_parents_open(played):
    assert played.text(span=played.call("forked")) == ["in the fork"]
    assert played.text(span=played.call("parent")) == ["in the parent"]
    assert (played.call("forked").status_code, played.call("parent").status_code) == (FAILED, 0)
