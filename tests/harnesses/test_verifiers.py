"""verifiers, whose tool loop runs inside the runtime from 0.4, and on the host in 0.1."""

from tests.harnesses.driver import MARKS, driven

pytestmark = MARKS
ran = driven("verifiers", "on_verifiers.py")
ran_old = driven("verifiers-0.1", "on_verifiers.py", env={"HF_HUB_OFFLINE": "1"})


def ends(ran):
    """By task: the verdict, its reason, the reward, and each call's reason."""
    return {
        each["task"]: (
            *(each["verdict"], each["reason"], each["reward"]),
            [call.reason for call in ran.of(each["id"])],
        )
        for each in ran.verdicts
    }


def test_the_model_is_handed_the_same_without_us(ran, ran_old):
    assert (ran.seen, ran_old.seen) == (ran.without, ran_old.without)


def test_rollouts_have_their_errors_and_rewards_and_the_calls_that_pass_the_host(ran):
    assert len(ran.verdicts) == 6
    assert ends(ran) == {
        "success": ("valid", None, 1, [""]),
        "module": ("suspect", "missing_module", 0, ["missing_module"]),
        "timeout": ("valid", None, 0, ["timeout"]),
        "crash": ("invalid", "crash", None, []),
        "no-grader": ("suspect", "command_not_found", 0, [""]),
        "no-model": ("invalid", "denied", None, []),
    }
    (call,) = [call for call in ran.calls if call.command.startswith("echo fine")]
    assert (call.name, call.span.attributes["gen_ai.tool.call.id"]) == ("bash", "call-1")
    ran.assert_once(call, "fine in success")


def test_no_prompt_is_recorded(ran):
    assert "coding agent" not in repr([span.attributes for span in ran.spans])


def test_in_0_1_tools_are_calls_and_a_group_is_scored_afterwards(ran_old):
    assert len(ran_old.verdicts) == 5
    assert ends(ran_old) == {
        "0": ("valid", None, 1, [""]),
        "1": ("suspect", "missing_module", 0, ["missing_module"]),
        "2": ("valid", None, 0, ["timeout"]),
        "3": ("valid", None, 0, ["crash"]),
        "4": ("invalid", "network", 0, []),
    }
