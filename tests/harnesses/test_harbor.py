"""Harbor's own command line, running four trials at a time."""

import pytest

from tests.harnesses.driver import MARKS, driven

pytestmark = MARKS
OFFLINE = {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
ran = driven("harbor", "on_harbor.py", env=OFFLINE)


def trial(ran, task):
    (found,) = [each for each in ran.verdicts if each["task"] == task]
    return found


def test_the_agent_and_the_results_are_the_same_without_us(ran):
    assert ran.seen == ran.without


def test_each_command_of_the_agent_is_a_call_with_its_reason(ran):
    reasons = {"success": "", "module": "missing_module", "timeout": "timeout", "crash": "crash"}
    calls = {}
    for task, reason in reasons.items():
        (calls[task],) = ran.of(trial(ran, task)["id"])  # Its probe is none.
        assert (calls[task].reason, len(ran.children(calls[task]))) == (reason, 1)
        assert reason in ran.summary()
    ran.assert_once(calls["success"], "fine in success")
    ran.assert_once(calls["crash"], "last words in crash")


@pytest.mark.parametrize(
    ("task", "verdict", "reason", "reward"),
    [
        ("success", "valid", None, 1),
        ("module", "suspect", "missing_module", 0),
        ("timeout", "valid", None, 0),
        ("crash", "valid", None, 0),
        ("spent", "valid", None, 0),
        ("spent-ungraded", "invalid", "missing_file", None),
        ("no-runner", "suspect", "command_not_found", 0),
        ("agent-raises", "invalid", "exception", 0),
        ("no-start", "invalid", "sandbox_unavailable", None),
        ("bad-stop", "valid", None, 1),
        ("steps", "valid", None, 0.5),
        ("terminus", "suspect", "missing_module", 0),
    ],
)
def test_a_trial_is_a_rollout_with_its_error_and_reward(ran, task, verdict, reason, reward):
    found = trial(ran, task)
    assert (found["verdict"], found["reason"], found["reward"]) == (verdict, reason, reward)


def test_the_agents_timeout_is_a_spent_budget(ran):
    assert "spent its budget" in trial(ran, "spent")["why"]


def test_a_turn_of_terminus_is_one_call_without_its_polling(ran):
    (call,) = ran.of(trial(ran, "terminus")["id"])
    assert (call.command, call.hidden) == ("python3 -c 'import no_such_module'", True)
    assert sum("No module named" in line for line in call.stdout) == 1
