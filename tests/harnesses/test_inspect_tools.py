"""Inspect as it is used, in its newest release and in the oldest that is supported."""

import pytest

from tests.harnesses.driver import MARKS, driven

pytestmark = MARKS
newest = driven("inspect", "on_inspect_tools.py", leaves_daemons=True)
oldest = driven("inspect-oldest", "on_inspect_tools.py")


@pytest.fixture(params=["newest", "oldest"])
def ran(request):
    return request.getfixturevalue(request.param)


def test_the_model_is_handed_the_same(ran):
    assert ran.seen == ran.without
    assert "Qh7mW2xKp9Lr" in ran.notes["tools"][2]


@pytest.mark.parametrize("text", ["jsonrpc", "Qh7mW2xKp9Lr", "open-sesame", "kPq4Lm"])
def test_no_envelope_and_no_secret_is_recorded(ran, text):
    spans = [(span.attributes, span.events, span) for span in ran.spans]
    assert [each for each in [*spans, *ran.logs] if text in repr(each)] == []


def test_what_is_typed_is_the_command_and_a_prompt_is_no_line(ran):
    first, cat, question, answer = ran.of("tools")[1:5]
    assert (first.command, first.stdout) == ("ulimit -c 0; printf 'in the shell'", ["in the shell"])
    assert (cat.stdout[0], len(cat.stdout)) == ("host: db", 3)
    assert question.command == answer.command == "read -s -p 'Key: ' key"
    assert not any(call.failed for call in (first, cat, question, answer))


def test_failures_in_the_shell(ran):
    crash, echo, missing = ran.of("tools")[5:8]
    assert (crash.failed, crash.cause) == (True, "SIGSEGV")
    assert "sandbox.failure.reason" not in echo.span.attributes
    assert missing.span.attributes["sandbox.failure.reason"] == "command_not_found"


def test_the_editor(ran):
    view, missing = ran.of("tools")[8:10]
    assert not view.failed and view.stdout[1].split() == ["1", "host:", "db"]
    assert missing.failed and missing.command == "text_editor view /no/file"


def test_each_end_of_a_remote_job(newest):
    calls = newest.of("tools")[10:]
    assert [(call.cause, (call.stdout[-1:] or call.stderr)[0]) for call in calls] == [
        (calls[0].cause, "boom"),
        ("exit 3", "streamed"),
        ("", "serving"),
        ("", "left running"),
        ("timeout", "waiting"),
    ]
    assert calls[0].span.attributes["sandbox.failure.reason"] == "crash"
    for call in calls:
        lines = [span.attributes.get("process.command_line") for span in newest.children(call)]
        assert list(filter(None, lines)) == [call.command]


def test_a_result_that_kubernetes_only_quotes(ran):
    slow, locked, _ = ran.of("slow")
    assert (slow.cause, slow.stdout[0]) == ("timeout", "host: db")
    assert slow.stderr == ["it's ExecResult(slow"]
    assert (locked.cause, locked.stderr) == ("exit 126", ["sh: locked: Permission denied"])


def test_a_command_is_seen_while_another_task_polls(ran):
    assert ran.of("slow")[-1].stdout == ["did work"]


def test_the_verdicts_and_a_pod_that_was_lost(ran):
    assert {row["id"] for row in ran.verdicts if row["reward"] == 1} == {"tools", "slow"}
    found = {row["id"]: (row["verdict"], row["reason"]) for row in ran.verdicts}
    assert found["oom"] == ("invalid", "out_of_memory")
    assert found["restarted"] == found["replaced"] == ("invalid", "sandbox_unavailable")
