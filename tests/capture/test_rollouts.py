"""`rollout()` and OTEL_SANDBOX_ROLLOUT."""

import pytest

import otel_sandbox as sandbox
from tests.children.scenario import ERROR, child_of, scenario
from tests.support.sandbox import EXIT

ID = "sandbox.rollout.id"
INHERITED = "ab" * 16
ran = scenario(
    r"""
    import asyncio, threading
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    async def attempt(name):
        odd = {"tags": ["a", 1], "api_key": "k", "seed": 2**80, "no": None}
        async with sandbox.rollout(name, attempt=2, **odd):
            await asyncio.sleep(0)
            await sandbox.arun(["echo", name], tool=name)

    async def both():
        await asyncio.gather(attempt("a"), attempt("b"))

    asyncio.run(both())
    sandbox.run(["true"], tool="outside")
    for name in ("x" * 10**6 + "1", "x" * 10**6 + "2", "\0\ud800"):
        with sandbox.rollout(name, text="\ud800" * 10**5):
            pass
    try:
        with sandbox.rollout("parent"):
            code = "import otel_sandbox as s; s.install(); s.tool(print)()"
            subprocess.run([sys.executable, "-c", code])
            raise KeyError("lost")
    except KeyError:
        pass

    provider = TracerProvider()
    provider.add_span_processor(sandbox.JournalSpanProcessor())
    trace.set_tracer_provider(provider)
    tracer = trace.get_tracer("framework")
    with tracer.start_as_current_span("job"), sandbox.rollout("adopting"):
        step = tracer.start_span("step")

        def tool():
            marks = {"gen_ai.operation.name": "execute_tool"}
            tracer.start_span("theirs", trace.set_span_in_context(step), attributes=marks).end()

        thread = threading.Thread(target=tool)
        thread.start(), thread.join(), step.end()
    """,
    env={"TRACEPARENT": f"00-{INHERITED}-{'cd' * 8}-01"},
)


def rollout(box, name):
    (span,) = [span for span in box.spans("rollout") if span.attributes[ID] == name]
    return span


@pytest.mark.parametrize("name", ["a", "b"])
def test_calls_children_and_events_carry_the_id(ran, name):
    top, call, child = rollout(ran, name), ran.call(name), child_of(ran, name)
    assert not top.parent_id and top.trace_id != INHERITED
    assert call.parent_id == top.span_id
    assert call.attributes[ID] == child.attributes[ID] == name
    events = [log for log in ran.receiver.logs if log.event_name and log.trace_id == top.trace_id]
    assert len(events) >= 2 and {log.attributes[ID] for log in events} == {name}
    assert ID not in ran.call("outside").attributes


def test_keywords_are_attributes(ran):
    attributes = rollout(ran, "a").attributes
    ours = (name for name in attributes if name.startswith("sandbox."))
    assert {name.removeprefix("sandbox.rollout."): attributes[name] for name in ours} == {
        "id": "a",
        "attempt": 2,
        "tags": ["a", "1"],
        "api_key": "[REDACTED]",
        "seed": str(2**80),
        "sandbox.verdict": "valid",
        "sandbox.verdict.why": "Nothing that failed cut it short.",
        "sandbox.verdict.calls": 1,
        "sandbox.verdict.failed": 0,
    }


def test_odd_ids_arrive_and_stay_apart(ran):
    ids = {span.attributes[ID] for span in ran.spans("rollout")}
    assert [len(each) for each in ids if each.startswith("xx")] == [256, 256]
    assert r"\x00\ud800" in ids


def test_a_python_child_and_an_adopted_call_are_inside(ran):
    assert ran.call("print").attributes[ID] == "parent"
    assert rollout(ran, "parent").status_message == "KeyError: 'lost'"
    assert ran.span("theirs").attributes[ID] == "adopting"
    assert rollout(ran, "adopting").parent_id == ran.span("job").span_id


def test_a_crash_keeps_the_id_and_the_setting_covers_the_rest(box):
    script = box.script("""
        sandbox.run(["true"], tool="before")
        with sandbox.rollout("inner"), sandbox.tool_call("crash"):
            os.kill(os.getpid(), 9)
    """)
    box.command("run", "--rollout", "outer", "--tool", "whole", "--", *script)
    assert box.call("whole").attributes[ID] == box.call("before").attributes[ID] == "outer"
    for span in (rollout(box, "inner"), box.call("crash")):
        assert (span.status_code, span.attributes[ID]) == (ERROR, "inner")
    assert [log.attributes[ID] for log in box.events(EXIT)] == ["outer", "inner"]


def test_a_bad_argument_raises():
    for id, keywords in (None, {}), (1.5, {}), ("a", {"config": {}}), ("a", {"items": [[]]}):
        with pytest.raises(TypeError):
            sandbox.rollout(id, **keywords)
    with pytest.raises(ValueError, match="not empty"):
        sandbox.rollout(" ")
