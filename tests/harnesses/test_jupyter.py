import pytest

from tests.harnesses.driver import MARKS, driven

pytestmark = MARKS
ran = driven("jupyter", "on_jupyter.py")
READERS = [f"{kind}-{way}" for kind in ("blocking", "async") for way in ("interactive", "loop")]
READERS.append("blocking-echoing")


def test_the_caller_is_handed_the_same(ran):
    assert ran.seen == ran.without
    assert "ZeroDivisionError" in ran.notes["async-loop"]


@pytest.mark.parametrize("rollout", [*READERS, "blocking-reply", "async-reply"])
def test_each_cell_has_its_cause(ran, rollout):
    calls = ran.of(rollout)
    assert [call.cause for call in calls] == ["", "ZeroDivisionError", "timeout", "SIGSEGV"]
    assert {call.name for call in calls} == {"cell"}
    assert len({call.span.attributes["gen_ai.tool.call.id"] for call in calls}) == 4
    assert calls[1].command.endswith("1 / 0")
    assert "\n".join(calls[1].stderr).count("ZeroDivisionError: division by zero") == 1


@pytest.mark.parametrize("rollout", READERS)
def test_each_cell_has_its_output(ran, rollout):
    calls = ran.of(rollout)
    for call, words in zip(calls, ("fine", "result", "waiting", "last words"), strict=True):
        ran.assert_once(call, f"{words} in {rollout}")
    # A client that echoes prints the result with no line end, and the child's word may follow it.
    assert {"42", "42CHILD"} & set(calls[0].stdout)
    assert "".join(calls[0].stdout).count("CHILD") < 2
