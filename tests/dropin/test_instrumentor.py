import json
import sys

import pytest

from tests.dropin.setups import EXAMPLES, FAILED, as_peer, instrumented, plain_script
from tests.peers import FIRST_BUILD_TIMEOUT
from tests.peers.collector import collector
from tests.support.sandbox import CLI, EXIT, event

pytestmark = pytest.mark.slow

UNTOUCHED = """
    import os, psutil
    mark = os.environ["SANDBOX_UNDER_TEST"]
    def is_marked(process):
        try:
            return process.environ().get("SANDBOX_UNDER_TEST") == mark
        except psutil.Error:
            return False
    print(os.fstat(1).st_ino, os.fstat(2).st_ino, sum(map(is_marked, psutil.process_iter())))
"""
FAMILY = """
    import os, subprocess, sys
    from opentelemetry import trace
    # Older launchers do not pass themselves on to children.
    is_inherited = "auto_instrumentation" in os.environ.get("PYTHONPATH", "")
    folder = os.path.dirname(sys.executable)
    launcher = [] if is_inherited else [f"{folder}/opentelemetry-instrument"]
    name = "child" if sys.argv[1:] else "parent"
    marks = {"gen_ai.operation.name": "execute_tool"}
    with trace.get_tracer("app").start_as_current_span(f"execute_tool {name}", attributes=marks):
        print("from the", name)
        if name == "parent":
            subprocess.run([*launcher, sys.executable, __file__, "again"], check=True)
"""


def test_the_zero_code_example_has_its_crash_on_its_own_span(box):
    result = box.run(instrumented(EXAMPLES / "zero_code_worker.py"))
    assert (result.stdout, result.stderr) == (
        b"hello\nthe worker goes on\n",
        b"linking libparse.so\n",
    )
    build = box.call("build")
    assert (build.scope, build.status_code) == ("example.worker", FAILED)
    assert event(build, EXIT)["sandbox.exit.signal"] == "SIGSEGV"
    assert box.call("greet").status_code == 0
    assert box.text() == ["hello", "linking libparse.so", "the worker goes on"]
    assert box.lines()[0].resource == build.resource | box.lines()[0].resource
    assert box.lines()[0].resource["telemetry.auto.version"]


@pytest.mark.parametrize(
    "switch",
    [
        as_peer({"OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "otel_sandbox"}),
        {"OTEL_SDK_DISABLED": "true"},
    ],
    ids=["by name", "the SDK"],
)
def test_switched_off_it_leaves_the_fds_and_starts_no_process(box, switch):
    with open(box.folder / "log", "w") as log:
        box.run(instrumented(plain_script(box, UNTOUCHED)), switch, stdout=log, stderr=log)
    inode = (box.folder / "log").stat().st_ino
    assert (box.folder / "log").read_text() == f"{inode} {inode} 1\n"
    assert not box.journals.exists()


@pytest.mark.parametrize("order", ["alone", as_peer("inside run"), as_peer("around run")])
def test_python_children_join_and_nothing_arrives_twice(box, order):
    script = plain_script(box, FAMILY)
    argv = {
        "alone": instrumented(script),
        "inside run": [*CLI, "run", "--", *instrumented(script)],
        "around run": instrumented(*CLI[1:], "run", "--", sys.executable, script),
    }[order]
    result = box.run(argv)
    assert (result.stdout, result.stderr) == (b"from the parent\nfrom the child\n", b"")
    assert box.text() == ["from the parent", "from the child"]
    assert box.text(span=box.call("child")) == ["from the child"]
    assert box.text(span=box.call("parent")) == ["from the parent"]
    assert len({span.span_id for span in box.receiver.spans}) == len(box.receiver.spans)
    assert len(box.events(EXIT)) == 2
    assert len(list(box.journals.iterdir())) == 1


@pytest.mark.peer
def test_under_run_the_relay_follows_the_launchers_flags(box):
    endpoint = box.environ["OTEL_EXPORTER_OTLP_ENDPOINT"]
    box.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"{endpoint}/elsewhere"
    flags = [f"--exporter_otlp_{s}_endpoint={endpoint}/v1/{s}" for s in ("logs", "traces")]
    script = plain_script(box, "print('hello')")
    box.run([*CLI, "run", "--", *instrumented(script, flags=flags)])
    assert box.text() == ["hello"]
    assert {request.path for request in box.receiver.requests} == {"/v1/logs", "/v1/traces"}


@pytest.mark.peer
@pytest.mark.timeout(FIRST_BUILD_TIMEOUT)
def test_under_run_lines_from_before_the_choice_of_grpc_arrive_too(box):
    wrapper = ["sh", "-c", 'echo early; exec "$@"', "sh"]
    worker = instrumented(plain_script(box, "print('late')"))
    with collector() as peer:
        del box.environ["OTEL_EXPORTER_OTLP_PROTOCOL"]
        box.run(
            [*CLI, "run", "--", *wrapper, *worker], {"OTEL_EXPORTER_OTLP_ENDPOINT": peer.grpc_url}
        )
        peer.stop()
        assert [log.body for log in peer.logs() if not log.event_name] == ["early", "late"]
        assert [span.name for span in peer.spans()] == ["sh"]


@pytest.mark.peer
def test_console_exporters_print_each_record_once_and_are_not_recorded(box):
    consoles = {"OTEL_LOGS_EXPORTER": "console,otlp", "OTEL_TRACES_EXPORTER": "console,otlp"}
    result = box.run(instrumented(plain_script(box, FAMILY)), consoles)
    assert result.stderr == b""
    assert box.text() == ["from the parent", "from the child"]
    printed = result.stdout.decode()
    for name in ("parent", "child"):
        assert printed.count(f'"body": {json.dumps(f"from the {name}")}') == 1
        assert printed.count(f'"name": "execute_tool {name}"') == 1


def test_our_failure_stops_neither_the_worker_nor_the_next_instrumentor(box):
    script = plain_script(
        box,
        """
        import importlib.metadata
        from opentelemetry.instrumentation.auto_instrumentation import _load, initialize
        from otel_sandbox._worker import install

        class Next:
            def instrument(self, **_):
                print("the next one ran")

        ours = importlib.metadata.entry_points(group="opentelemetry_instrumentor")["otel_sandbox"]
        after = importlib.metadata.EntryPoint("next", "__main__:Next", ours.group)._for(ours.dist)
        found = _load.entry_points
        listed = {ours.group: (ours, after)}
        _load.entry_points = lambda group: listed.get(group) or found(group=group)
        install.Tracing = None
        initialize()
        print("the worker ran")
        """,
    )
    result = box.run([sys.executable, script])
    assert result.stdout == b"the next one ran\nthe worker ran\n"
    assert result.stderr.startswith(b"otel-sandbox: ") and result.stderr.count(b"\n") == 1


@pytest.mark.peer
def test_a_bad_variable_is_a_warning_and_the_default(box):
    script = plain_script(box, "print('hello')")
    result = box.run(instrumented(script), {"OTEL_SANDBOX_STREAMS": "stdin"})
    assert result.stderr.startswith(b"otel-sandbox: OTEL_SANDBOX_STREAMS cannot be 'stdin'")
    assert box.text() == ["hello"]


def test_by_hand_it_takes_the_keywords_of_install_and_can_be_undone(box):
    result = box.worker(
        """
        import pytest
        from opentelemetry.sdk.trace import TracerProvider
        instrumentor = sandbox.SandboxInstrumentor()
        for bad in ({"streams": "stdin"}, {"logger_provider": "otlp"}, {"is_tool_span": "bash"}):
            with pytest.raises((ValueError, TypeError), match=next(iter(bad)) + " cannot be"):
                instrumentor.instrument(**bad)
        instrumentor.instrument(streams="stderr")
        print("out"), print("captured", file=sys.stderr)
        sandbox.install(streams="stderr", line_limit="64 KiB")
        other = TracerProvider()
        sandbox.install(is_tool_span=bool, tracer_provider=other, redact_patterns=["key-.*"])
        instrumentor.uninstrument()
        print("free", file=sys.stderr)
        """,
        install=False,
    )
    assert result.returncode == 0, result.stderr
    assert box.text() == ["captured"]
    assert result.stderr.count(b"otel-sandbox:") == 1
    assert b"install() ignores redact_patterns, tracer_provider, is_tool_span," in result.stderr


@pytest.mark.peer
def test_an_application_can_install_again_with_keywords_of_its_own(box):
    code = """
        import otel_sandbox as sandbox
        from opentelemetry import trace
        sandbox.uninstall()
        sandbox.install(is_tool_span=lambda span: span.name.startswith("action "))
        with trace.get_tracer("app").start_as_current_span("action build"):
            print("compiling")
    """
    assert box.run(instrumented(plain_script(box, code))).stderr == b""
    assert box.text(span=box.span("action build")) == ["compiling"]


def test_install_imports_neither_the_sdk_nor_the_instrumentation_package(box):
    heavy = ("opentelemetry.sdk", "opentelemetry.instrumentation", "google.protobuf", "pytest")
    result = box.worker(f"print([name for name in sys.modules if name.startswith({heavy})])")
    assert result.stdout == b"[]\n"
