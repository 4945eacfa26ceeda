"""The relay closes no span as a failure merely because it was not told of its end."""

from tests.children.scenario import scenario

ran = scenario(
    """
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    with TracerProvider().get_tracer("vendor").start_as_current_span("turn"):
        with sandbox.tool_call("search"):
            pass
    with trace.use_span(TracerProvider().get_tracer("vendor").start_span("never ended")):
        with sandbox.tool_call("list"):
            pass
    with sandbox.rollout("large") as rollout:
        rollout.span.set_attribute("prompt", "word " * 400_000)
        with sandbox.tool_call("screenshot") as call:
            print("taken")
            call.span.set_attribute("result", "pixel " * 400_000)
    """
)


def test_another_providers_span_is_left_to_that_provider(ran):
    assert ran.spans("turn") == ran.spans("never ended") == []
    assert ran.call("search").parent_id


def test_a_span_with_megabytes_on_it_is_cut_and_does_not_fail(ran):
    assert [span.status_code for span in ran.receiver.spans] == [0, 0, 0, 0]
    call = ran.call("screenshot")
    assert call.attributes["result"].startswith("pixel pixel")
    assert ran.text(span=call) == ["taken"]
    assert ran.events("sandbox.output.gap") == []


def test_a_death_does_not_fail_an_ended_span_of_a_provider_that_is_not_global(box):
    code = """
        from opentelemetry.sdk.trace import TracerProvider
        with TracerProvider().get_tracer("vendor").start_as_current_span("turn"):
            with sandbox.tool_call("search"):
                pass
        os.kill(os.getpid(), 9)
    """
    box.worker(code)
    assert [(span.name, span.status_code) for span in box.receiver.spans] == [
        ("execute_tool search", 0)
    ]


def test_a_status_that_is_only_a_word_is_ignored(box):
    result = box.worker('with sandbox.tool_call("search") as call: call.span.set_status("ok")')
    assert (result.returncode, box.call("search").status_code) == (0, 0)
