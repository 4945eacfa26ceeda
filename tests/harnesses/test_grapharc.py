import pytest

from tests.harnesses.driver import MARKS, ROLLOUTS, driven

pytestmark = MARKS
ran = driven("grapharc", "on_grapharc.py", env={"LANGSMITH_TRACING": "false"})


def test_the_model_is_handed_the_same(ran):
    assert ran.seen == ran.without
    assert ran.notes["r1"][0] == "42"


@pytest.mark.parametrize("rollout", ROLLOUTS)
def test_each_tool_use(ran, rollout):
    calls = ran.of(rollout)
    assert [(call.name, call.cause) for call in calls] == [
        ("fine", ""),
        ("exits", "exit 3"),
        ("hangs", "timeout"),
        ("crashes", "SIGSEGV"),
        ("raises", "RuntimeError"),
    ]
    for call, words in zip(calls, ("fine", "result", "waiting", "last words"), strict=False):
        ran.assert_once(call, f"{words} in {rollout}")
        assert call.span.attributes["gen_ai.tool.call.id"] == f"{rollout}-{call.name}"
    assert sum(f"logged in {rollout}" in log.body for log in calls[0].logs) == 1


def test_each_agents_termination_gives_its_verdict(ran):
    planner, coder = [row for row in ran.verdicts if row["id"] == "graph"]
    assert (planner["verdict"], planner["reason"], planner["rerun"]) == ("invalid", "network", True)
    assert (coder["task"], coder["verdict"]) == ("coder", "valid")
    assert "budget" in coder["why"]
