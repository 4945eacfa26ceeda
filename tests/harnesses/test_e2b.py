"""E2B's real client. The sandbox is a stand-in on loopback, and E2B's service was not run."""

import pytest

from tests.harnesses.driver import MARKS, driven

pytestmark = MARKS
ran = driven("e2b", "on_e2b.py")


def test_results_and_exceptions_are_the_same_without_us(ran):
    assert ran.seen == ran.without


@pytest.mark.parametrize("way", ["sync", "async", "background"])
def test_each_command_is_a_call_with_its_reason(ran, way):
    ends = {
        "success": ("", "", "fine in success"),
        "no-match": ("", "", None),
        "module": ("exit 1", "missing_module", "Traceback (most recent call last):"),
        "timeout": ("timeout", "timeout", "waiting in timeout"),
        "crash": ("SIGSEGV", "crash", "last words in crash"),
    }
    for name, (cause, reason, line) in ends.items():
        (call,) = ran.of(f"{name} {way}")
        assert (call.cause, call.reason, len(ran.children(call))) == (cause, reason, 1)
        assert "\n".join(call.stdout + call.stderr).splitlines()[:1] == [line] * bool(line)
        assert reason in ran.summary()


def test_a_sandbox_that_is_gone_is_no_timeout(ran):
    invalid = {each["id"]: each["reason"] for each in ran.verdicts if each["verdict"] == "invalid"}
    assert invalid == {"gone sync": "sandbox_unavailable", "gone async": "sandbox_unavailable"}
