"""We see the end of every span that the relay was told of, so it closes none as a failure."""

from tests.children.scenario import scenario

ran = scenario(
    """
    from opentelemetry.sdk.trace import TracerProvider

    with TracerProvider().get_tracer("vendor").start_as_current_span("turn"):
        with sandbox.tool_call("search"):
            pass
    with sandbox.rollout("large") as rollout:
        rollout.span.set_attribute("prompt", "word " * 400_000)
        with sandbox.tool_call("screenshot") as call:
            print("taken")
            call.span.set_attribute("result", "pixel " * 400_000)
    """
)


def test_another_providers_span_is_left_to_that_provider(ran):
    assert ran.spans("turn") == []
    assert ran.call("search").parent_id


def test_a_span_with_megabytes_on_it_is_cut_and_does_not_fail(ran):
    assert [span.status_code for span in ran.receiver.spans] == [0, 0, 0]
    call = ran.call("screenshot")
    assert call.attributes["result"].startswith("pixel pixel")
    assert ran.text(span=call) == ["taken"]
    assert ran.events("sandbox.output.gap") == []
