import pytest

from tests.harnesses.driver import MARKS, ROLLOUTS, assert_four_ends, driven

pytestmark = MARKS
ran = driven("inspect", "on_inspect.py")


def test_the_model_is_handed_the_same(ran):
    assert ran.seen == ran.without
    assert ran.notes["r1"][0] == ["fine in r1\n", None]


@pytest.mark.parametrize("rollout", ROLLOUTS)
def test_the_local_sandbox(ran, rollout):
    assert_four_ends(ran, rollout)


@pytest.mark.parametrize("rollout", ROLLOUTS)
def test_a_remote_provider(ran, rollout):
    calls = assert_four_ends(ran, f"far-{rollout}", crash="exit 139", timeout_has_output=False)
    assert all(call.exits[0].attributes["sandbox.exit.reported"] for call in calls)


def test_a_timeout_for_a_pipe_that_is_held_open_says_so(ran):
    call = ran.of("r3")[-1]
    assert call.cause == "timeout"
    assert "sandbox.stream.held_open" in [event.name for event in call.span.events]


def test_calls_have_inspects_names_and_ids(ran):
    names = ["bash", "bash", "hasty", "bash", "probe", "python", "imagined"]
    found = [(call.name, call.span.attributes["gen_ai.tool.call.id"]) for call in ran.of("r2")]
    assert found == [(name, f"r2-{number}") for number, name in enumerate(names)]
    assert ran.of("r2")[0].command == "echo fine in r2"
    assert len(ran.calls) == 6 * len(names) + 1
    probe, python, imagined = ran.of("r2")[4:]
    assert probe.exits[0].code == 1 and not probe.failed
    assert (python.command, python.stdout) == ("print(6 * 7)", ["42"])
    assert imagined.cause == "ToolParsingError"


@pytest.mark.parametrize("rollout", ["r1", "far-r1"])
def test_a_scorers_command_is_in_the_rollout(ran, rollout):
    (line,) = [log for log in ran.logs if log.body == f"grading {rollout}"]
    spans = {span.span_id: span for span in ran.spans}
    top = spans[spans[line.span_id].parent_span_id].attributes
    assert (top["sandbox.rollout.id"], top["sandbox.rollout.task"]) == (rollout, "ends")
