import pytest

from tests.harnesses.driver import MARKS, ROLLOUTS, driven

pytestmark = MARKS
ran = driven("agentix", "on_agentix.py", starts_server=True)


def test_results_and_the_log_stream_are_the_same(ran):
    assert ran.seen == ran.without
    assert ["tools", "logged in r1", "fine", ""] in ran.notes["log stream"]


@pytest.mark.parametrize("rollout", ROLLOUTS[:2])
def test_each_remote_call(ran, rollout):
    fine, hangs, nonzero, raises, crashes = calls = ran.of(rollout)
    assert [(call.name.removeprefix("agentix_tools::"), call.cause) for call in calls] == [
        ("fine", ""),
        ("hangs", "cancelled"),
        ("nonzero", "exit 3"),
        ("raises", "KeyError"),
        ("crashes", "SIGSEGV"),
    ]
    assert len({call.span.attributes["gen_ai.tool.call.id"] for call in calls}) == 5
    ran.assert_once(fine, f"printed in {rollout}", f"raw in {rollout}")
    assert sum(f"logged in {rollout}" in log.body for log in ran.logs) == 1
    ran.assert_once(nonzero, f"result in {rollout}")
    traces = [log.attributes.get("exception.stacktrace", "") for log in raises.logs]
    assert sum("in raises" in trace for trace in traces) == 1
    ran.assert_once(hangs, f"waiting in {rollout}")
    ran.assert_once(crashes, f"last words in {rollout}")
    assert any("Segmentation fault" in line and "in crashes" in line for line in crashes.stderr)


def test_frames_are_never_recorded(ran):
    assert not [log for log in ran.logs if "only frames" in log.body or "call_id" in log.body]
    assert not [log for log in ran.logs if log.event_name == "sandbox.output.gap"]
