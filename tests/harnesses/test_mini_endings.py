import pytest

from tests.harnesses.driver import MARKS, QUIET_MINI, driven

pytestmark = MARKS
ran = driven("mini-swe-agent", "on_mini_endings.py", env=QUIET_MINI)


def test_the_runners_progress_is_the_same(ran):
    assert ran.seen == ran.without


@pytest.mark.parametrize("runner", ["swebench", "programbench"])
@pytest.mark.parametrize(
    ("name", "verdict", "reason", "status", "why"),
    [
        ("submits", "valid", None, "Submitted", ""),
        ("steps", "valid", None, "LimitsExceeded", "budget"),
        ("context", "valid", None, "ContextWindowExceededError", "budget"),
        ("missing", "invalid", "sandbox_unavailable", "CalledProcessError", ""),
        ("down", "invalid", "network", "ConnectionRefusedError", "Connection refused"),
        ("misconfigured", "invalid", "exception", "ValidationError", "system_template"),
    ],
)
def test_each_ending(ran, runner, name, verdict, reason, status, why):
    id = f"{runner}-{name}"
    (row,) = [row for row in ran.verdicts if row["id"] == id]
    assert (row["verdict"], row["reason"]) == (verdict, reason)
    assert why in row["why"]
    (span,) = [s for s in ran.spans if s.name == "rollout" and id in s.attributes.values()]
    assert span.attributes["sandbox.rollout.model"] == name
    assert span.attributes["sandbox.rollout.exit_status"] == status


def test_a_submission_that_is_lost_is_no_result(ran):
    (row,) = [row for row in ran.verdicts if row["id"] == "programbench-uncopied"]
    assert row["verdict"] == "invalid"


def test_a_providers_error_inside_a_result_is_its_word(ran):
    (row,) = [row for row in ran.verdicts if row["id"] == "expired"]
    assert (row["verdict"], row["reason"]) == ("invalid", "sandbox_unavailable")


def test_a_plain_runs_error_reaches_its_rollout_unless_the_agent_is_a_tool(ran):
    plain, own, delegates = ran.verdicts[-3:]
    assert (plain["verdict"], plain["reason"]) == ("invalid", "network")
    assert (own["id"], own["verdict"]) == ("own", "invalid")
    assert (delegates["id"], delegates["verdict"]) == ("delegates", "valid")
