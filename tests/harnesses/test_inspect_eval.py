"""What a person is told of a whole eval, in which most rollouts are sound and six are broken."""

import re

from tests.harnesses.driver import MARKS, driven

pytestmark = MARKS
ran = driven("inspect", "on_inspect_eval.py")
BROKEN = {
    "setup": ("invalid", "missing_file"),
    "model": ("invalid", "network"),
    "sandbox": ("invalid", "sandbox_unavailable"),
    "disk": ("suspect", "disk_full"),
    "grader": ("suspect", "command_not_found"),
    "image": ("suspect", "command_not_found"),
}


def test_the_broken_ones_are_to_rerun_and_no_other(ran):
    assert len(ran.verdicts) == 30
    found = {row["id"]: (row["verdict"], row["reason"]) for row in ran.verdicts if row["rerun"]}
    assert found == BROKEN
    text = ran.summary()
    assert set(re.search("^To rerun: (.*)", text, re.MULTILINE)[1].split(", ")) == set(BROKEN)
    assert "ripgrep-all" in text.partition("Check the image")[2]


def test_the_rewards_are_inspects_scores(ran):
    assert ran.seen == ran.without
    assert list(ran.notes.values()).count("C") == 15
    rewards = {id: {"C": 1, "I": 0}.get(score) for id, score in ran.notes.items()}
    assert {row["id"]: row["reward"] for row in ran.verdicts} == rewards


def test_a_search_that_finds_nothing_has_not_failed(ran):
    assert [call.failed for call in ran.of("searches-1")] == [False] * 4
