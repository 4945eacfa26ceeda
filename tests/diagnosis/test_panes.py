"""What trace UIs read of a call: its input and output panes, and its exit code."""

import signal

import pytest

from tests.support.sandbox import TAIL_WAIT, until

pytestmark = pytest.mark.slow

TOKEN = "ghp_" + "a1B2" * 9
APPLICATION = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
"""
CALLS = f"""
    import subprocess
    def sh(script):
        subprocess.run(["sh", "-c", script])
    def theirs(tool):
        marks = {{"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}}
        name = f"execute_tool {{tool}}"
        return trace.get_tracer("lib").start_as_current_span(name, attributes=marks)
    with sandbox.rollout("task-1"):
        with sandbox.tool_call("recorded") as call:
            call.record(command="push {TOKEN}", stderr="error: {TOKEN} is stale", exit_code=2)
        with sandbox.tool_call("wide") as call:
            noise = "".join(f"{{chr(0x4E00 + n) * 40}}\\n" for n in range(99))
            said = noise + "error: no 柱\\n" + noise
            call.record(command="echo " + "柱" * 3000, stderr=said, exit_code=1)
        with sandbox.tool_call("hidden") as call:
            said = "sh: 1: cargo: not found"
            call.record(command="cargo test 2>&1 | tail", stdout=said, exit_code=0)
            call.record(command="ls", exit_code=0)
        with theirs("adopted"):
            sh("echo 'error: bad input' >&2; exit 3")
        with theirs("filled") as span:
            span.set_attribute("input.value", "theirs")
            sh("echo 'error: bad input' >&2; kill -ABRT $$")
            span.set_attribute("gen_ai.tool.call.result", "late")
        sandbox.run(["sh", "-c", "echo 'error: no rule' >&2; exit 4"], tool="run")
        with sandbox.tool_call("fine"):
            sh("echo well")
        with sandbox.tool_call("told") as call:
            sh("exit 0")
            call.record(command="grep x a", exit_code=1)
"""
CRASH = """
    with sandbox.rollout("task-2"), sandbox.tool_call("cut") as call:
        call.record(command="make", stderr="error: half done", exit_code=2)
        {end}
"""
DIES = "os.kill(os.getpid(), 9)"


def panes(span):
    return span.attributes.get("input.value"), span.attributes.get("output.value")


@pytest.mark.parametrize("arguments", ["off", "on"])
def test_a_failed_call_shows_its_command_and_key_lines(box, arguments):
    box.worker(CALLS, prelude=APPLICATION, env={"OTEL_SANDBOX_COMMAND_ARGS": arguments})
    given, got = panes(box.call("recorded"))
    assert given.startswith("push ") and got.endswith(" is stale") and TOKEN not in given + got
    given, got = panes(box.call("wide"))
    assert "error: no 柱" in got and all(1500 < len(t.encode()) <= 2000 for t in (given, got))
    assert panes(box.call("hidden")) == ("cargo test 2>&1 | tail", "sh: 1: cargo: not found")
    for tool, said in (("adopted", "error: bad input"), ("run", "error: no rule")):
        given, got = panes(box.call(tool))
        assert got == said
        assert given.startswith("sh -c ") if arguments == "on" else given is None
    assert panes(box.call("filled")) == ("theirs", None)
    assert panes(box.call("fine")) == panes(box.call("told")) == (None, None)

    codes = {
        "recorded": 2,
        "hidden": None,
        "adopted": 3,
        "filled": None,
        "run": 4,
        "fine": 0,
        "told": 1,
    }
    assert {tool: box.call(tool).attributes.get("process.exit.code") for tool in codes} == codes
    rollout = box.span("rollout").attributes
    assert {name for name in rollout if name.startswith("gen_ai.")} == {"gen_ai.operation.name"}
    assert rollout["input.value"] == "task-1"
    assert rollout["output.value"] == f"valid: {rollout['sandbox.verdict.why']}"
    assert not any("gen_ai.tool.call.arguments" in span.attributes for span in box.receiver.spans)


@pytest.mark.parametrize("setting", ["SPAN_OUTPUT_ATTRIBUTES=off", "SPAN_OUTPUT=none"])
def test_they_can_be_switched_off(box, setting):
    env = dict([f"OTEL_SANDBOX_{setting}".split("=")])
    box.worker(CALLS + CRASH.format(end=DIES), prelude=APPLICATION, env=env)
    assert box.call("cut").attributes["sandbox.reconstructed"]
    assert {panes(span) for span in box.receiver.spans} == {(None, None), ("theirs", None)}
    assert "error: " not in str([span.attributes for span in box.receiver.spans])


def test_a_worker_that_joins_a_relay_keeps_its_own_setting(box):
    code = "\n    sandbox.install(span_output_attributes=False)" + CRASH.format(end=DIES)
    box.command("run", "--", *box.script(code, install=False))
    assert panes(box.call("cut")) == panes(box.span("rollout")) == (None, None)


@pytest.mark.parametrize("closer", ["relay", "replay"])
def test_a_call_that_its_workers_death_cut_short(box, closer):
    worker = box.start(box.script(CRASH.format(end="input()")))
    until(lambda: "error: half done" in box.text() and box.spans("command"))
    killed = [box.keeper(), box.relay(), worker] if closer == "replay" else [worker]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in killed:
            process.send_signal(number)
    worker.wait()
    box.settle()
    if closer == "replay":
        box.command("replay")
    assert panes(box.call("cut")) == ("make", "error: half done")
    given, got = panes(box.span("rollout"))
    assert given == "task-2" and got.startswith("invalid: ")


def test_the_command_under_run(box):
    script = "echo 'no such rule' >&2; exit 3"
    env = {"OTEL_SANDBOX_COMMAND_ARGS": "on"}
    box.command("run", "--tool", "lint", "--", "sh", "-c", script, env=env)
    given, got = panes(box.call("lint"))
    assert given.startswith("sh -c ") and got == "no such rule"


def test_key_lines_that_the_worker_could_not_wait_for(box):
    code = """
        with sandbox.tool_call("late") as call:
            open("opened", "w").close()
            input()
            print("error: no table")
            call.fail("It failed.")
        open("closed", "w").close()
    """
    worker = box.start(box.script(code), env={TAIL_WAIT: "0.05"})
    until((box.folder / "opened").exists)
    relay = box.relay()
    relay.suspend()
    worker.stdin.write(b"\n")
    worker.stdin.flush()
    until((box.folder / "closed").exists)
    relay.resume()
    worker.communicate()
    box.settle()
    assert panes(box.call("late")) == (None, "error: no table")
