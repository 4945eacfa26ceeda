import pytest

from tests.harnesses.driver import MARKS, ROLLOUTS, assert_four_ends, driven

pytestmark = MARKS
ran = driven("swe-rex", "on_swe_rex.py", env={"TERM": "dumb"})


def test_the_caller_is_handed_the_same(ran):
    assert ran.seen == ran.without
    assert b"complaint in remote-session-r2" in ran.seen


@pytest.mark.parametrize("rollout", ROLLOUTS)
def test_a_local_command(ran, rollout):
    calls = assert_four_ends(ran, f"local-execute-{rollout}")
    assert {call.name for call in calls} == {"execute"}


@pytest.mark.parametrize("rollout", ROLLOUTS)
def test_a_local_session_and_its_shells_death(ran, rollout):
    name = f"local-session-{rollout}"
    # SWE-ReX checks each command's syntax with a child of its own.
    ok, *_ = assert_four_ends(ran, name, crash="exit 139", children=2)
    assert [child.name for child in ran.children(ok)][1:] == ["command"]
    (last,) = ran.of(name)[4:]
    assert (last.name, last.cause) == ("bash", "SIGSEGV")
    ran.assert_once(last, f"shell of {name}")
    assert not [line for line in ran.stdout if "EXITCODE" in line or "SHELLPS1" in line]


@pytest.mark.parametrize("rollout", ROLLOUTS[:2])
@pytest.mark.parametrize(("how", "crash"), [("execute", "SIGSEGV"), ("session", "exit 139")])
def test_a_remote_runtime(ran, how, crash, rollout):
    assert_four_ends(ran, f"remote-{how}-{rollout}", crash=crash, timeout_has_output=False)
    assert len(ran.of(f"remote-{how}-{rollout}")) == 4
