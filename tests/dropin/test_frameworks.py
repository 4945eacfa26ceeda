"""Real agent frameworks, offline, each in an environment of its own."""

import signal
from pathlib import Path

import pytest

from tests.dropin.frameworks import python_with
from tests.dropin.setups import EXAMPLES, FAILED, instrumented, package_only
from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.collector import collector
from tests.support.sandbox import CLI, EXIT, event

pytestmark = [pytest.mark.peer, pytest.mark.timeout(FIRST_BUILD_TIMEOUT)]

PROGRAMS = Path(__file__).with_name("programs")
UPLOADERS = ("LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OPENAI_")


@pytest.fixture
def box(box):
    box.environ = {k: v for k, v in box.environ.items() if not k.startswith(UPLOADERS)}
    box.environ |= {
        "PYTHONPATH": package_only(box.folder / "package"),
        "PYTHONWARNINGS": "",  # The frameworks' own deprecations are not ours to mend.
        "LANGSMITH_TRACING": "false",
        "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "langchain,openai_agents",
    }
    return box


@pytest.mark.parametrize("launcher", [[], [*CLI, "run", "--"]], ids=["alone", "under run"])
def test_the_collector_shows_pydantic_ais_own_span_as_failed(box, launcher):
    example = EXAMPLES / "pydantic_ai_agent.py"
    assert "otel_sandbox" not in example.read_text()
    with collector() as peer:
        # Only the endpoint is set, so the distribution chooses gRPC, on a port that is not 4317.
        for name in box.receiver.environ:
            del box.environ[name]
        argv = [*launcher, *instrumented(example, python=python_with("pydantic-ai"))]
        result = box.run(argv, {"OTEL_EXPORTER_OTLP_ENDPOINT": peer.grpc_url})
        peer.stop()
        spans, logs = list(peer.spans()), list(peer.logs())
    assert result.returncode == 0 and b"otel-sandbox:" not in result.stderr, result.stderr
    (call,) = [s for s in spans if s.attributes.get("gen_ai.operation.name") == "execute_tool"]
    assert (call.scope, call.failed) == ("pydantic-ai", True)
    assert "SIGSEGV" in call.status_message
    assert event(call, EXIT)["sandbox.exit.signal"] == "SIGSEGV"
    tail = event(call, "sandbox.output")
    assert "reading header" in tail["sandbox.stdout.tail"]
    assert "chunk 7 has length -1" in tail["sandbox.stderr.tail"]
    (child,) = [span for span in spans if span.parent_span_id == call.span_id]
    bodies = sorted(log.body for log in logs if log.span_id == child.span_id and not log.event_name)
    assert bodies == ["chunk 7 has length -1", "reading header"]
    assert len({span.span_id for span in spans}) == len(spans)
    assert len({log.attributes["log.record.uid"] for log in logs}) == len(logs)


def run_agent(box, framework, instrumentation, how):
    program = PROGRAMS / f"on_{framework.replace('-', '_')}.py"
    result = box.run(instrumented(program, instrumentation, how, python=python_with(framework)))
    assert result.returncode == (-signal.SIGKILL if how == "die" else 0), result.stderr
    assert b"otel-sandbox:" not in result.stderr
    (call,) = [span for span in box.receiver.spans if span.name in ("build", "execute_tool build")]
    assert call.scope != "otel_sandbox"
    return call


ADOPTED = [
    ("openai-agents", "otel"),
    ("openai-agents", "openinference"),
    ("langgraph", "otel"),
    ("langgraph", "openinference"),
    ("langgraph", "marked and current"),
]


@pytest.mark.parametrize(("framework", "instrumentation"), ADOPTED)
def test_a_childs_crash_fails_the_frameworks_span(box, framework, instrumentation):
    call = run_agent(box, framework, instrumentation, "crash")
    assert call.status_code == FAILED
    assert event(call, EXIT)["sandbox.exit.signal"] == "SIGSEGV"
    assert "from the child" in event(call, "sandbox.output")["sandbox.stderr.tail"]
    assert box.text(span=call) == ["from the tool"]
    assert box.span("sh").parent_id == call.span_id


@pytest.mark.parametrize(("framework", "instrumentation"), ADOPTED)
def test_the_workers_death_closes_the_frameworks_span(box, framework, instrumentation):
    call = run_agent(box, framework, instrumentation, "die")
    assert call.attributes["sandbox.reconstructed"] and "SIGKILL" in call.status_message
    assert "from the tool" in event(call, "sandbox.output")["sandbox.stdout.tail"]
    assert call.parent_id in {span.span_id for span in box.receiver.spans}


NOISE = """echo '{"jsonrpc": "2.0", "id": 2, "result": 7}'; seq 20000; printf 'no line end'"""
CRASH = "echo last words >&2; kill -SEGV $$"


def talk_to_mcp_server(box, launcher=(), **variables):
    python = python_with("mcp")
    server = [*launcher, *instrumented(EXAMPLES / "mcp_server.py", python=python)]
    # The client gives a server little time to exit, so its spans must not wait in a queue.
    variables["OTEL_TRACES_EXPORTER"] = "otel_sandbox"
    commands = f"{NOISE}\n{CRASH}".encode()
    result = box.run([python, PROGRAMS / "mcp_client.py", *server], variables, commands)
    assert result.stdout == b"0\n-11\n0 messages were not JSON-RPC\n", result.stderr[-2000:]
    noisy, crashed = sorted(box.spans("tools/call shell"), key=lambda span: span.start_ns)
    assert box.text(span=noisy) == [f"running: {NOISE}"]
    (child,) = [span for span in box.spans("sh") if span.parent_id == noisy.span_id]
    assert box.text(span=child)[1:] == [*map(str, range(1, 20001)), "no line end"]
    assert (noisy.status_code, crashed.status_code) == (0, FAILED)
    assert "last words" in event(crashed, "sandbox.output")["sandbox.stderr.tail"]


@pytest.mark.parametrize("supervised", [False, True], ids=["alone", "under run"])
def test_with_stderr_alone_mcps_protocol_is_untouched_and_unrecorded(box, supervised):
    if supervised:
        talk_to_mcp_server(box, [*CLI, "run", "--streams", "stderr", "--"])
    else:
        talk_to_mcp_server(box, OTEL_SANDBOX_STREAMS="stderr")
    assert box.text("stdout") == []
    journal = b"".join(path.read_bytes() for path in box.journals.rglob("*.seg"))
    assert b"last words" in journal and b"serverInfo" not in journal


def test_with_both_streams_mcps_protocol_works_and_is_recorded(box):
    talk_to_mcp_server(box)
    assert any("serverInfo" in line for line in box.text("stdout"))
