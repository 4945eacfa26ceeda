"""`record()`, `expected=` and FAIL_ON: what fails a call that ran no crashing child of its own."""

import json

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_sandbox as sandbox
from otel_sandbox._diagnosis.panes import command_of
from otel_sandbox._worker import installed
from tests.children.scenario import ERROR, child_of, children_of, exit_of, scenario
from tests.support.sandbox import event

COMMAND = "process.command_line"
ran = scenario(
    r"""
    def record(tool, **report):
        with sandbox.tool_call(tool) as call:
            call.record(**report)

    record("ok", command=["ls", "my files"], stdout="\x1b[1ma\x1b[0m\nb", exit_code=0)
    record("bare")
    with sandbox.rollout("task-1"):
        record("nonzero", command="pytest -x", stdout="1 failed\n", stderr=b"warning", exit_code=1)
    record("139", command="./a.out", exit_code=139)
    record("negative", exit_code=-9)
    record("minus one", exit_code=-1)
    record("named", signal="segv")
    record("timeout", stdout="half", exit_code=124, timed_out=True)
    long = "deploy --password hunter2hunter2 " + "x " * 10**6
    record("secret", command=long, stdout="s3cr3t-value-1")
    record("assignment", command="DB_TOKEN=abc make test")
    record("odd", command="a\0\ud800", stdout="\udcff\0\ud800\n", stderr=bytes(range(256)) * 40)
    record("flood", stdout=("line " * 200 + "\n") * 5000 + "last", exit_code=2)
    with sandbox.tool_call("several") as call:
        for code in (0, 3, 4):
            call.record(command=f"exit {code}", exit_code=code)
    with sandbox.tool_call("ended") as ended:
        pass
    with sandbox.tool_call("other"):
        ended.record(stdout="late", signal=11)

    for tool, error in ("expected", KeyError), ("unexpected", OSError):
        try:
            with sandbox.tool_call(tool, expected=(LookupError,)):
                raise error
        except error:
            note(tool, "raised")

    with sandbox.tool_call("child exits"):
        sh("exit 3")
    with sandbox.tool_call("child times out"):
        try:
            subprocess.run(["sleep", "60"], timeout=0.01)
        except subprocess.TimeoutExpired:
            pass
    with sandbox.tool_call("child is stopped"), subprocess.Popen(["sleep", "60"]) as server:
        server.terminate()
    """,
    env={
        "OTEL_SANDBOX_FAIL_ON": "timeout, nonzero",
        "OTEL_SANDBOX_CALL_LIMIT": "1000 lines",
        "MY_TOKEN": "s3cr3t-value-1",
    },
)


def cause(span):
    return span.attributes["sandbox.failure.cause"] if span.status_code == ERROR else None


def test_each_end_has_its_cause(ran):
    causes = {
        **dict.fromkeys(("ok", "bare", "odd", "ended", "other", "expected", "child is stopped")),
        "nonzero": "exit 1",
        "139": "exit 139",
        "negative": "SIGKILL",
        "minus one": "exit -1",
        "named": "SIGSEGV",
        "timeout": "timeout",
        "several": "exit 3",
        "unexpected": "OSError",
        "child exits": "exit 3",
        "child times out": "timeout",
    }
    assert {tool: cause(ran.call(tool)) for tool in causes} == causes
    assert ran.notes == {"expected": "raised", "unexpected": "raised"}
    assert not ran.call("expected").events
    assert ran.call("named").attributes["sandbox.failure.basis"] == "reported"


def test_a_command_is_a_child_with_lines_and_an_exit_event(ran):
    child = child_of(ran, "ok")
    assert (child.name, child.attributes[COMMAND]) == ("ls", "ls 'my files'")
    assert ran.text("stdout", child) == ["a", "b"]
    assert exit_of(ran, child)["reported"] is True
    assert exit_of(ran, child_of(ran, "139"))["likely_signal"] == "SIGSEGV"
    assert ran.text(span=child_of(ran, "ended")) == ["late"]
    assert ran.result.stdout == ran.result.stderr == b""


def test_a_failed_call_has_the_tail_and_the_command(ran):
    call = ran.call("nonzero")
    assert call.status_message == "Tool 'nonzero': command exited with code 1."
    output = event(call, "sandbox.output")
    assert (output["sandbox.stdout.tail"], output["sandbox.stderr.tail"]) == ("1 failed", "warning")
    assert call.attributes[COMMAND] == "pytest -x"
    assert ran.call("several").attributes[COMMAND] == "exit 3"
    assert command_of({}, [each.attributes for each in children_of(ran, "several")]) == "exit 3"


def test_text_is_redacted_and_limited(ran):
    command = ran.call("secret").attributes[COMMAND]
    assert command.startswith("deploy --password [") and len(command) == 4096
    assert not any(b"hunter2" in r.body or b"s3cr3t" in r.body for r in ran.receiver.requests)
    assert ran.call("assignment").attributes[COMMAND] == "DB_TOKEN=[REDACTED] make test"
    assert ran.call("odd").attributes[COMMAND] == r"a\x00\ud800"
    lines = ran.text(span=child_of(ran, "flood"))
    assert len(lines) < 2000 and lines[-1] == "last"


def test_a_command_falls_back_on_arguments():
    words = {"process.command_args": ("sh", "-c", "exit 1")}
    assert command_of({}, [{COMMAND: "first"}, words, {}]) == "sh -c 'exit 1'"
    assert command_of({}, [{}]) == ""


@pytest.mark.parametrize(
    ("error", "report"),
    [
        (TypeError, {"command": 3}),
        (TypeError, {"command": ["ls", None]}),
        (TypeError, {"stdout": ["a"]}),
        (TypeError, {"exit_code": "1"}),
        (TypeError, {"exit_code": True}),
        (TypeError, {"timed_out": "no"}),
        (ValueError, {"exit_code": 2**70}),
        (ValueError, {"signal": "SIGNOTHING"}),
        (ValueError, {"signal": -11}),
    ],
)
def test_a_bad_argument_raises(error, report):
    with sandbox.tool_call("bash") as call, pytest.raises(error, match=next(iter(report))):
        call.record(**report)


def test_expected_takes_only_exception_classes():
    with pytest.raises(TypeError, match="expected"):
        sandbox.tool_call("bash", expected=("Submitted",))


def test_without_install_the_spans_say_it_all(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(installed, "global_tracer", lambda: provider.get_tracer("test"))
    with sandbox.rollout(7), sandbox.tool_call("bash") as call:
        call.record(stderr="no such file", exit_code=2)
    child, call, _ = spans = exporter.get_finished_spans()
    assert [span.attributes["sandbox.rollout.id"] for span in spans] == ["7"] * 3
    assert child.parent.span_id == call.context.span_id
    assert call.attributes["sandbox.failure.cause"] == "exit 2"
    assert event(call, "sandbox.output")["sandbox.stderr.tail"] == "no such file"


def test_show_has_the_command_and_the_rollout(ran):
    text = ran.command("show", settle=False).stdout.decode()
    assert text.count("$ pytest -x\n") == 1 and text.count("task-1") == 1
    calls = json.loads(ran.command("show", "--json", settle=False).stdout)["calls"]
    (call,) = [each for each in calls if each["name"] == "nonzero"]
    assert (call["command"], call["rollout"]) == ("pytest -x", "task-1")
