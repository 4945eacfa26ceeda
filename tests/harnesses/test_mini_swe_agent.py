import pytest

from tests.harnesses.driver import MARKS, QUIET_MINI, ROLLOUTS, assert_four_ends, driven

pytestmark = MARKS
ran = driven("mini-swe-agent", "on_mini_swe_agent.py", env=QUIET_MINI)


def test_the_model_is_handed_the_same(ran):
    assert ran.seen == ran.without
    assert b"complaint in docker-r2" in ran.seen


@pytest.mark.parametrize("rollout", ROLLOUTS)
@pytest.mark.parametrize(
    ("kind", "crash"),
    [("local", "SIGSEGV"), ("docker", "exit 139"), ("far", "exit 139"), ("extended", "SIGSEGV")],
)
def test_each_environment(ran, kind, crash, rollout):
    name = f"{kind}-{rollout}"
    assert_four_ends(ran, name, crash=crash)
    calls = ran.of(name)
    found = [(call.name, call.span.attributes["gen_ai.tool.call.id"]) for call in calls]
    assert found == [("bash", f"{name}-{number}") for number in range(5)]
    assert not calls[-1].failed and calls[-1].stdout.count("patch") == 1


def test_output_that_a_child_carried_in_another_form_is_recorded(ran):
    (call,) = ran.of("encoded")
    ran.assert_once(call, "decoded")
    assert len(call.exits) == 1


def test_output_that_only_resembles_a_helpers_is_recorded(ran):
    wanted = ["assert 3 == 4", "7", "失败", "lost the job"]
    for call, line in zip(ran.of("queued"), wanted, strict=True):
        assert line in call.stdout


def test_inside_the_programs_own_call_fail_on_decides(ran):
    (call,) = ran.of("glued")
    assert (call.name, call.failed, call.command) == ("own", False, "echo inside; exit 3")
    assert (call.stdout, [exit.code for exit in call.exits]) == (["inside"], [3])
