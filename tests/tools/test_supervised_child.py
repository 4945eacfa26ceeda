"""What `run` and `call` leave in the telemetry."""

import sys

import pytest

from tests.children.scenario import ERROR, child_of, exit_of, scenario
from tests.support.sandbox import EXIT, ROOT, event

ran = scenario(
    """
    def speak(text):
        print("said", text[:5])
        return text

    def outcome(name, *args, **options):
        try:
            note(name, len(sandbox.call(*args, tool=name, **options)))
        except sandbox.ToolError as error:
            note(name, f"{type(error).__name__} {error}")

    def spoil(stream, pid):
        pipe = os.readlink(f"/proc/{int(pid)}/fd/2")
        for fd in os.listdir("/proc/self/fd"):
            if os.path.realpath(f"/proc/self/fd/{fd}").endswith(pipe):
                os.dup(int(fd))
                os.dup2(os.open(os.devnull, os.O_WRONLY), int(fd))
                return

    if __name__ == "__main__":
        import asyncio
        sandbox.install()
        sandbox.run(["sh", "-c", "echo fine"], tool="good", call_id="c1")
        sandbox.run(["sh", "-c", "printf why >&2; exit 3"], tool="bad")
        sandbox.run(["sh", "-c", "echo $$; exec sleep 600"], tool="unread", on_output=spoil)
        os.mkfifo("go")
        sandbox.run(["sh", "-c", "(read x < go; echo later) &"], tool="background")
        open("go", "w").close()
        until(lambda: len(os.listdir("/proc/self/task")) == 1)
        script = f"(while grep -qs . /proc/{os.getpid()}/maps; do sleep .1; done; echo last) &"
        sandbox.call(os.system, (script,), tool="outlives", start_method="fork")
        try:
            asyncio.run(asyncio.wait_for(sandbox.arun(["sleep", "600"], tool="cancelled"), 0.05))
        except asyncio.TimeoutError:
            pass
        for method in ("fork", "spawn", "forkserver"):
            outcome(method, speak, ("large" * 200_000,), start_method=method)
        outcome("forkserver exit", os._exit, (3,), start_method="forkserver")
        outcome("lambda", lambda: 1, start_method="spawn")
        outcome("early", os._exit, (0,), start_method="fork")
        outcome("raises", int, ("x",), start_method="fork")
    """,
    install=False,
)


def test_a_command_is_a_tool_span_with_its_child_and_its_lines(ran):
    call = ran.call("good")
    assert (call.status_code, call.attributes["gen_ai.tool.call.id"]) == (0, "c1")
    assert call.attributes["process.exit.code"] == 0
    assert ran.text(span=child_of(ran, "good")) == ["fine"]
    assert b"fine" not in ran.result.stdout


@pytest.mark.parametrize(
    ("tool", "error_type"),
    [
        ("bad", "nonzero_exit"),
        ("unread", "stream_error"),
        ("cancelled", "cancelled"),
        ("early", "early_exit"),
        ("raises", "ValueError"),
    ],
)
def test_a_failure_marks_the_tool_span(ran, tool, error_type):
    call = ran.call(tool)
    assert (call.status_code, call.attributes["error.type"]) == (ERROR, error_type)
    assert call.status_message.startswith(f"Tool '{tool}'")


def test_a_failed_command_has_its_exit_and_tail_on_both_spans(ran):
    for span in (ran.call("bad"), child_of(ran, "bad")):
        assert event(span, EXIT)["process.exit.code"] == 3
        assert event(span, "sandbox.output")["sandbox.stderr.tail"] == "why"


def test_a_failed_read_is_one_event(ran):
    (record,) = ran.events("sandbox.stream.error")
    assert (record.attributes["log.iostream"], record.attributes["sandbox.stream.errno"]) == (
        "stderr",
        9,
    )
    assert event(ran.call("unread"), "sandbox.stream.error")["log.iostream"] == "stderr"
    assert exit_of(ran, child_of(ran, "unread"))["cause"] == "stream_error"


def test_a_background_process_goes_on_writing_to_its_call(ran):
    assert ran.text(span=child_of(ran, "background")) == ["later"]
    assert ran.text(span=child_of(ran, "outlives")) == ["last"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_each_start_method_gives_the_value_and_records_the_output_once(ran, method):
    assert ran.notes[method] == 1_000_000
    assert ran.text(span=child_of(ran, method)) == ["said large"]
    assert ran.result.stdout.count(b"said large\n") == 3


def test_a_spawned_childs_policy_violation_comes_through_though_it_holds_a_lock(box):
    code = """
        import threading
        class Violation(Exception):
            pass
        def escape():
            raise Violation("outside", threading.Lock())
        if __name__ == "__main__":
            try:
                sandbox.call(escape, reraise=Violation, start_method="spawn")
            except Violation as violation:
                print(violation.args[0])
    """
    assert box.worker(code, install=False).stdout == b"outside\n"


def test_other_start_methods_explain_their_failures(ran):
    assert ran.notes["forkserver exit"].startswith("ToolDied")
    assert "exited with code 3" in ran.notes["forkserver exit"]
    assert "cannot be pickled, which spawn needs" in ran.notes["lambda"]


def test_without_install_the_applications_spans_still_get_the_exit_and_the_tail(box):
    code = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(provider)
        sandbox.run(["sh", "-c", "echo why >&2; kill -KILL $$"], tool="t")
        assert sandbox.call(pow, (2, 5), start_method="fork") == 32
    """
    result = box.worker(code, install=False)
    assert (result.returncode, result.stderr) == (0, b"")
    assert b'"sandbox.stderr.tail": "why"' in result.stdout
    assert b'"sandbox.exit.signal": "SIGKILL"' in result.stdout


@pytest.mark.slow
def test_the_example_agent_tells_its_model_what_happened(box):
    result = box.run([sys.executable, str(ROOT / "examples" / "agent_loop.py")])
    told = result.stdout.decode()
    assert result.returncode == 0
    for words in ("signal 11 (SIGSEGV)", "in parse_image", "timed out after", "exited with code 0"):
        assert words in told
    assert [box.call(t).status_code for t in ("parse_image", "bash", "migrate")] == [ERROR] * 3
