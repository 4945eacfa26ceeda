"""What counts as a failure, however the command was started."""

import json
import sys

import pytest

from tests.children.scenario import child_of, scenario
from tests.support.sandbox import event

HIDDEN, REASON = "sandbox.failure.hidden", "sandbox.failure.reason"
IMPORT = f"{sys.executable} -S -c 'import plots' 2>&1"
SCRIPTS = {
    "answer": "cd . && echo a | grep b",
    "no answer": "cd absent && grep a b",
    "hidden": f"{IMPORT} | tail -5",
    "file": f"{IMPORT} | cat > log; sleep 0; head log",
    "oom": "read _ n < memory.events; echo oom_kill $((n + 1)) > memory.events; exit 137",
}
STARTERS = ["record", "run", "piped", "inherited"]

ran = scenario(
    f"""
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))

    def sh(script, **options):
        return subprocess.run(["bash", "-c", script], **options)

    for name, script in {SCRIPTS!r}.items():
        result = sandbox.run(["bash", "-c", script], tool=f"run {{name}}")
        assert result.ok == (result.returncode == 0)
        with sandbox.tool_call(f"piped {{name}}"):
            done = sh(script, capture_output=True)
        with sandbox.tool_call(f"inherited {{name}}"):
            sh(script)
        with sandbox.tool_call(f"record {{name}}") as call:
            output = {{"stdout": done.stdout, "stderr": done.stderr}}
            call.record(command=script, exit_code=done.returncode, **output)

    for name, scripts in {{"ends badly": ["true", {IMPORT!r}], "recovers": [{IMPORT!r}, "true"],
                          "asks": ["test -e absent"]}}.items():
        marks = {{"gen_ai.operation.name": "execute_tool"}}
        tracer = trace.get_tracer("library")
        with tracer.start_as_current_span(f"execute_tool {{name}}", attributes=marks):
            for script in scripts:
                sh(script, capture_output=True)

    for program in ["make all", "python a.py", "python b.py", "cd x && python a.py --fast"]:
        with sandbox.tool_call("slow") as call:
            call.record(command=program, timed_out=True)

    with sandbox.rollout("graded") as rollout:
        with sandbox.tool_call("solve"):
            pass
        open("verify.sh", "w").write("absent-runner; echo 0 > reward")
        subprocess.run(["bash", "verify.sh"], capture_output=True)
    json.dump([rollout.verdict, rollout.reason], open("verdict", "w"))
""",
)


@pytest.mark.parametrize("starter", STARTERS)
def test_an_answer_keeps_its_code_and_is_no_failure(ran, starter):
    call, child = ran.call(f"{starter} answer"), child_of(ran, f"{starter} answer")
    assert (call.status_code, child.status_code) == (0, 0)
    assert child.attributes["process.exit.code"] == 1
    assert child_of(ran, f"{starter} no answer").attributes[REASON] == "missing_file"


@pytest.mark.parametrize("starter", STARTERS)
def test_a_failure_behind_a_pipe_is_marked_and_keeps_its_status(ran, starter):
    for span in (ran.call(f"{starter} hidden"), child_of(ran, f"{starter} hidden")):
        assert (span.status_code, span.attributes[HIDDEN]) == (0, True)
        assert span.attributes[REASON] == "missing_module"
        assert "'plots'" in event(span, "sandbox.output")["sandbox.output.key_lines"]
    assert REASON not in ran.call(f"{starter} file").attributes


@pytest.mark.parametrize("starter", ["piped", "inherited"])
def test_an_oom_kill_that_a_shell_passes_on_fails_the_call(ran, starter):
    call = ran.call(f"{starter} oom")
    assert (call.status_code, call.attributes[REASON]) == (2, "out_of_memory")


def test_another_librarys_span_goes_by_its_last_command(ran):
    call = ran.call("ends badly")
    assert (call.status_code, call.attributes[HIDDEN]) == (0, True)
    assert call.attributes["sandbox.failure.cause"] == "exit 1"
    assert all(REASON not in ran.call(name).attributes for name in ("recovers", "asks"))


def test_timeouts_are_grouped_by_program(ran):
    spans = sorted(ran.spans("execute_tool slow"), key=lambda span: span.start_ns)
    make, one, other, again = (span.attributes["sandbox.failure.fingerprint"] for span in spans)
    assert len({make, one, other}) == 3
    assert one == again


def test_a_grader_that_exits_with_0_without_its_runner_is_suspect(ran):
    assert json.loads((ran.folder / "verdict").read_text()) == ["suspect", "command_not_found"]
