"""Under `run --install`, a framework's own spans give calls, commands, reasons and rollouts."""

import json

import pytest

from tests.support.sandbox import CLI

pytestmark = pytest.mark.slow

FRAMEWORK = """
import json, subprocess
from opentelemetry import trace
tracer = trace.get_tracer("framework")
span = tracer.start_as_current_span

def agent(conversation=None, **more):
    named = {"gen_ai.conversation.id": conversation} if conversation else {}
    return span("run", attributes={"gen_ai.operation.name": "invoke_agent", **named, **more})

def tool(name, arguments=None, result=None, child=None):
    with span(f"execute_tool {name}") as call:
        if child:
            subprocess.run(child, shell=True, capture_output=True)
        for key, value in {"arguments": arguments, "result": result}.items():
            if value is not None:
                text = json.dumps(value) if isinstance(value, dict | list) else value
                call.set_attribute(f"gen_ai.tool.call.{key}", text)
"""
MISSING = "Traceback (most recent call last):\nModuleNotFoundError: No module named 'plotkit'\n"
MAKE = {"command": "make"}


def run(box, code, *, returncode=0):
    worker = box.script(code, install=False, prelude=FRAMEWORK)
    result = box.run([*CLI, "run", "--install", "--", *worker])
    assert result.returncode == returncode, result.stderr
    assert b"otel-sandbox:" not in result.stderr, result.stderr
    return result


def summary(box):
    return json.loads(box.command("summary", "--json").stdout)


def test_an_exit_code_in_a_result_counts_where_no_child_was_watched(box):
    inner = json.dumps({"output": "", "error": MISSING, "exit_code": 1})
    cases = {
        "json": (MAKE, {"exit_code": 1, "stderr": MISSING}, None, "missing_module"),
        "json_in_json": ({"kwargs": MAKE}, [{"text": inner}], None, "missing_module"),
        "first_line": ({"cmd": ["make"]}, "Exit code 139\nlast words", None, "crash"),
        "last_line": (MAKE, "sh: 1: cc: not found\n\nExit code: 127", None, "command_not_found"),
        "flag": (MAKE, {"exit_code": -1, "timed_out": True}, None, "timeout"),
        "words": (MAKE, "Error: Command timed out after 3.0 seconds.", None, "timeout"),
        "behind_a_pipe": (
            {"command": "python a.py | tail"},
            {"exit_code": 0, "stdout": MISSING.replace("\n", '\n  File "a.py", line 1\n', 1)},
            None,
            "missing_module",
        ),
        "answer": ({"command": "grep x a"}, {"exit_code": 1, "stdout": ""}, None, None),
        "printed": (MAKE, "Exit code: 1\n[Command succeeded with exit code 0]", None, None),
        "printed_json": (MAKE, {"content": inner, "artifact": {"exit_code": 0}}, None, None),
        "quoted": (MAKE, "The log has\nExit code: 1\nin it", None, None),
        "a_file": ({"command": "view", "path": "log"}, "Exit code: 1", None, None),
        "read_file": ({"path": "a.json"}, {"content": inner}, None, None),
        "a_record": ({"id": 3}, {"job": {"exit_code": 137}}, None, None),
        "run_tests": ({"path": "."}, [{"text": inner}], None, "missing_module"),
        "in_a_folder": ({"command": "make -j", "path": "."}, "Exit code: 139", None, "crash"),
        "run_shell": ("make", "Exit code: 139", None, "crash"),
        "search": ("make", "Exit code: 139", None, None),
        "as_text": (MAKE, {"exit_code": "139"}, None, "crash"),
        "watched": (MAKE, "Exit code: 1", "true", None),
    }
    run(box, f"for name, case in {cases!r}.items(): tool(name, *case[:3])")
    found = {name: box.call(name).attributes for name in cases}
    reasons = {name: each.get("sandbox.failure.reason") for name, each in found.items()}
    assert reasons == {name: case[3] for name, case in cases.items()}
    for name in filter(reasons.get, cases):
        assert found[name]["sandbox.failure.basis"] == "output"
        assert found[name]["sandbox.failure.hidden"] is True
    assert found["json_in_json"]["process.command_line"] == "make"
    assert found["run_shell"]["process.command_line"] == "make"
    assert "process.command_line" not in {**found["a_file"], **found["search"]}
    assert b"No module named 'plotkit'" in box.command("show", "--failed").stdout


def test_arguments_and_results_of_any_size_or_shape_are_no_error(box):
    run(
        box,
        """
        odd = ["[" * 100_000, "{", '"' * 3, 7, 1.5, True, b"\\xff", ("a", "b"), "\\ud800\\0",
               {"command": 7, "exit_code": "x"}, {"command": [1, None], "exit_code": 10**30},
               {"command": "\\ud800\\0", "exit_code": -200, "stdout": "\\ud800"}, [[]] * 100_000,
               '{"exit_code": ' + "9" * 5000 + "}", "Exit code: 1\\n" * 100_000,
               {"command": "x " * 2_000_000, "exit_code": 1, "stdout": "y" * 8_000_000}]
        for value in odd:
            tool("odd", value, value)
            tool("odd", {"command": "make"}, value)
        """,
    )
    assert len(box.spans("execute_tool odd")) == 32


def test_a_rollout_is_the_nearest_conversation_and_ends_as_its_last_turn_does(box):
    run(
        box,
        """
        import contextlib
        for _ in range(2):
            with agent("two-turns"):
                tool("a")
        with agent("outer"), span("execute_tool delegate"):
            with agent():
                tool("b")
            with agent("inner"), span("execute_tool c"), sandbox.tool_call("d"):
                pass
        with agent():
            tool("e")
        with agent() as late:
            with span("chat", attributes={"session.id": "named-late"}):
                pass
            tool("f")
            late.set_attribute("session.id", "named-late")
        with sandbox.rollout("chosen"), agent("ignored"):
            tool("g")
        with contextlib.suppress(OSError), agent("no-model"):
            raise ConnectionRefusedError(111, "Connection refused")
        with contextlib.suppress(ValueError), agent("spent"):
            tool("h")
            raise ValueError("This model's maximum context length is 8192 tokens")
        with agent("cut-short"):
            tool("i")
            os.kill(os.getpid(), 9)
        """,
        returncode=137,
    )
    rollouts = {each["id"]: (each["verdict"], each["calls"]) for each in summary(box)["rollouts"]}
    unnamed = box.call("e").attributes["sandbox.rollout.id"]
    assert rollouts == {
        "two-turns": ("valid", 2),
        "outer": ("valid", 2),
        "inner": ("valid", 2),
        unnamed: ("valid", 1),
        "named-late": ("valid", 1),
        "chosen": ("valid", 1),
        "no-model": ("invalid", 0),
        "spent": ("valid", 1),
        "cut-short": ("invalid", 1),
    }


def test_a_supplied_provider_keeps_the_structure_and_no_prompt_or_reply(box):
    run(
        box,
        """
        words = "PRIV" + "ATE"
        try:
            with agent("one", **{"input.value": words}) as run:
                run.add_event("gen_ai.user.message", {"content": words})
                with span("chat", attributes={"gen_ai.input.messages": words}):
                    pass
                with span("step", attributes={"anything": words}):
                    tool("final_answer", {"answer": words}, words)
                    tool("shell", child="exit 3")
                with span(f"Task: tell me all about {words}", attributes={"sandbox.task": words}):
                    trace.get_current_span().add_event("sandbox.said", {"text": words})
                    tool("deploy", {"cmd": f"up {words}12345", "env": {"TOKEN": f"{words}12345"}})
                with span("execute_tool delegate"), agent():
                    raise ValueError(f"cannot parse {words}")
        except ValueError:
            pass
        """,
    )
    names = {span.name for span in box.receiver.spans}
    assert {"run", "step", "execute_tool final_answer", "execute_tool shell"} <= names
    assert "chat" not in names
    assert box.call("shell").attributes["process.command_line"] == "exit 3"
    box.command("export", "--out", box.folder / "out")
    exported = b"".join(path.read_bytes() for path in (box.folder / "out").rglob("*.jsonl"))
    assert b"final_answer" in exported
    assert box.call("delegate").status_message == "ValueError: its message is not recorded"
    assert b"PRIVATE" not in exported


def test_a_terminal_that_a_tool_types_into_is_a_helper(box):
    run(
        box,
        """
        os.symlink("/bin/true", "tmux")
        with span("execute_tool terminal"):
            subprocess.run(["./tmux", "capture-pane"])
        with sandbox.tool_call("own"):
            subprocess.run(["./tmux", "ls"])
        """,
    )
    helpers = {span.parent_id: "sandbox.helper" in span.attributes for span in box.spans("tmux")}
    assert helpers == {box.call("terminal").span_id: True, box.call("own").span_id: False}


@pytest.mark.parametrize("is_global", [True, False])
def test_a_supplied_provider_gives_way_to_the_programs_own(box, is_global):
    result = run(
        box,
        f"""
        tool("before")
        assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        provider, memory = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(memory))
        if {is_global}:
            trace.set_tracer_provider(provider)
        else:
            span = provider.get_tracer("framework").start_as_current_span
        tool("after", {{"answer": "kept"}})
        spans = memory.get_finished_spans()
        print([(s.name, s.attributes["gen_ai.tool.call.arguments"]) for s in spans])
        """,
    )
    assert result.stdout == b"""[('execute_tool after', '{"answer": "kept"}')]\n"""
    assert result.stderr == b""
    assert box.call("before")
    assert not box.spans("execute_tool after")  # It is the program's to export.
    assert summary(box)["calls"] == 2


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_of_multiprocessing_are_covered_and_tools_pythons_are_not(box, method):
    result = run(
        box,
        f"""
        import multiprocessing

        def rollout(name):
            with agent(name), span("execute_tool shell"):
                print("in", name)
                probe = "import sys; print('otel_sandbox' in sys.modules); import plotkit"
                return subprocess.run([sys.executable, "-c", probe], capture_output=True).stdout

        def job():
            print("in a job")
            os.abort()

        if __name__ == "__main__":
            processes = multiprocessing.get_context("{method}")
            with processes.Pool(2) as pool:
                assert pool.map(rollout, ["r1", "r2"]) == [b"False\\n"] * 2
            with agent("r3"), span("execute_tool job"):
                process = processes.Process(target=job)
                process.start()
                process.join()
        """,
    )
    assert sorted(result.stdout.splitlines()) == [b"in a job", b"in r1", b"in r2"]
    found = summary(box)
    assert sorted((r["id"], r["verdict"], r["failed"]) for r in found["rollouts"]) == [
        ("r1", "suspect", 1),
        ("r2", "suspect", 1),
        ("r3", "valid", 1),
    ]
    assert sorted(group["reason"] for group in found["groups"]) == ["crash", "missing_module"]
    assert found["failed"] == 3
    (child,) = [s for s in box.receiver.spans if s.parent_id == box.call("job").span_id]
    assert "in a job" in box.text(span=child)
    for call in box.spans("execute_tool shell"):
        assert f"in {call.attributes['sandbox.rollout.id']}" in box.text(span=call)
