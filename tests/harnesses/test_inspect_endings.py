"""Every sample here has helpers that fail in its setup, its scorer's probes and its cleanup."""

import pytest

from tests.harnesses.driver import MARKS, driven

pytestmark = MARKS
ran = driven("inspect", "on_inspect_endings.py")


def rows(ran, task, id):
    return [row for row in ran.verdicts if (row["task"], row["id"]) == (task, id)]


def test_inspects_log_is_the_same(ran):
    assert ran.seen == ran.without
    assert ran.notes["ends/teardown/1"] == ["RuntimeError", ["I"], None]
    assert "cleaning no-calls" in ran.stdout


@pytest.mark.parametrize(
    ("task", "id", "verdict", "reward", "why"),
    [
        ("ends", "C", "valid", 1, ""),
        ("ends", "P", "valid", 0.5, ""),
        ("ends", "yes", "valid", 1, ""),
        ("ends", "number", "valid", 0.25, ""),
        ("ends", "word", "valid", None, ""),
        ("ends", "nan", "valid", None, ""),
        ("ends", "no-calls", "valid", 0, ""),
        ("ends", "messages", "valid", 0, "Message limit"),
        ("timed", "time", "valid", 0, "Time limit"),
        ("ends", "teardown", "valid", 0, ""),
        ("ends", "teardown-of-word", "valid", None, ""),
        ("scorers", "C", "valid", None, ""),
        ("ends", "hung-server", "suspect", 0, "timeout"),
        ("ends", "down", "invalid", None, "Connection refused"),
        ("ends", "messages-then-grader", "invalid", None, "no rubric"),
        ("scorers", "second", "invalid", None, "no rubric"),
        ("aborted", "fatal", "invalid", None, "KeyError"),
        ("aborted", "bystander", "invalid", None, "cancelled"),
        ("own", "around", "invalid", None, "Connection refused"),
    ],
)
def test_each_ending(ran, task, id, verdict, reward, why):
    (row,) = rows(ran, task, id)
    assert (row["verdict"], row["reward"]) == (verdict, reward)
    assert why in row["why"]


@pytest.mark.parametrize("id", ["flaky", "flaky#2"])
def test_a_retry_replaces_the_attempt_that_failed(ran, id):
    found = [(row["verdict"], row["rerun"]) for row in rows(ran, "retried", id)]
    assert found == [("invalid", False), ("valid", False)]
    attributes = [span.attributes for span in ran.spans if span.name == "rollout"]
    attempts = [a["sandbox.rollout.attempt"] for a in attributes if a["sandbox.rollout.id"] == id]
    assert sorted(attempts) == [1, 2]


def test_a_sample_whose_retry_fails_too_is_to_rerun(ran):
    first, second = rows(ran, "retried", "down")
    assert (first["verdict"], second["verdict"], second["rerun"]) == ("invalid", "invalid", True)
