import pytest

from tests.support.receiver import OK, Reply
from tests.support.sandbox import CLI, EXIT, until

PIPELINE = """
try:
    from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
    from opentelemetry.sdk.logs import LoggerProvider, export
except ImportError:  # before 1.46
    from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
    from opentelemetry.sdk._logs import LoggerProvider, export
from opentelemetry.sdk.resources import Resource
provider = LoggerProvider(resource=Resource.create({"via": "the application"}))
provider.add_log_record_processor(export.BatchLogRecordProcessor(OTLPLogExporter()))
"""
INSTALL = "import otel_sandbox\notel_sandbox.install(logger_provider=provider)\n"


def script(box, code, more=""):
    return box.script(code, prelude=PIPELINE + more + INSTALL, install=False)


def routes(box):
    return {log.resource.get("via") for log in box.receiver.logs}


@pytest.mark.parametrize("launcher", [[], [*CLI, "run", "--"]], ids=["alone", "under run"])
def test_records_take_the_providers_route_and_no_other(box, launcher):
    code = """
        import subprocess
        with sandbox.tool_call("build"):
            print("compiling")
            subprocess.run("kill -SEGV $$", shell=True)
    """
    result = box.run([*launcher, *script(box, code)])
    assert (result.stdout, result.stderr) == (b"compiling\n", b"")
    assert routes(box) == {"the application"}
    (line,) = box.lines()
    call = box.call("build")
    assert (line.body, line.trace_id, line.span_id) == ("compiling", call.trace_id, call.span_id)
    assert (line.severity_text, line.attributes["sandbox.attribution"]) == ("INFO", "sole_call")
    assert [log.attributes["sandbox.exit.signal"] for log in box.events(EXIT)] == ["SIGSEGV"]


def test_a_burst_beyond_the_sdks_queue_loses_nothing(box):
    code = "os.write(1, b''.join(b'%d\\n' % n for n in range(1500)))"
    box.run(
        script(box, code),
        {"OTEL_BLRP_MAX_QUEUE_SIZE": "200", "OTEL_BLRP_MAX_EXPORT_BATCH_SIZE": "200"},
    )
    assert box.text() == [str(n) for n in range(1500)]


def test_what_was_not_flushed_before_a_kill_stays_for_replay(box):
    code = """
        print("flushed")
        assert sandbox.flush(60)
        provider.get_logger("otel_sandbox.stdout").emit = lambda **_: time.sleep(60)
        print("left")
        os.kill(os.getpid(), 9)
    """
    box.run(script(box, code))
    assert box.text() == ["flushed"]
    assert box.command("replay").returncode == 0
    assert box.text() == ["flushed", "left"]
    assert box.events(EXIT)[0].attributes["sandbox.exit.signal"] == "SIGKILL"


def test_a_failed_export_is_not_taken_for_delivery(box):
    box.receiver.always(Reply(401), "logs")
    code = "print('precious'); print(sandbox.flush(1), file=sys.stderr)"
    result = box.run(script(box, code), {"OTEL_SANDBOX_EXIT_TIMEOUT": "300ms"})
    assert b"False\n" in result.stderr and b"otel-sandbox replay" in result.stderr
    box.receiver.always(OK)
    assert box.command("replay").returncode == 0
    assert box.text("stdout") == ["precious"]


def test_a_failed_export_is_tried_again_while_the_worker_runs(box):
    box.receiver.script(Reply(401), signal="logs")
    worker = box.start(script(box, "print('precious'); input()"))
    until(lambda: box.text("stdout"), "the line")
    worker.communicate(b"\n")
    box.settle()
    assert box.text("stdout") == ["precious"]


@pytest.mark.parametrize("kind", ["Simple", "Batch"])
def test_what_an_exporter_prints_or_logs_does_not_loop(box, kind):
    console = (
        "import logging\nlogging.basicConfig(level='DEBUG')\n"
        "brief = lambda record: f'<{record.log_record.body}>\\n'\n"
        "console = export.ConsoleLogRecordExporter(formatter=brief)\n"
        f"provider.add_log_record_processor(export.{kind}LogRecordProcessor(console))\n"
    )
    code = """
        print("hello")
        for _ in range(3):
            assert sandbox.flush(60)
    """
    result = box.run(script(box, code, console))
    assert b"POST /v1/logs" in result.stderr
    assert [line for line in result.stdout.splitlines() if b"hello" in line or b"POST" in line] == [
        b"hello",
        b"<hello>",
    ]
    assert [log.body for log in box.receiver.logs if not log.event_name] == ["hello"]


def test_shutting_the_provider_down_first_delivers_what_came_before(box):
    result = box.run(script(box, "print('before'); provider.shutdown(); print('after')"))
    assert (result.stderr, box.text()) == (b"", ["before"])


def test_a_restarted_relay_still_leaves_the_records_to_the_provider(box):
    worker = box.start(script(box, "print('before'); input(); print('after')"))
    until(box.text, "the first line")
    box.relay().kill()
    until(lambda: box.events("sandbox.output.gap"), "the next relay")
    worker.communicate(b"\n")
    box.settle()
    assert (box.text(), routes(box)) == (["before", "after"], {"the application"})


def test_a_child_does_not_take_its_parents_records(box):
    child = script(box, "print('child')")
    result = box.worker(f"import subprocess; subprocess.run({child}); print('parent')")
    assert (box.text(), routes(box)) == (["child", "parent"], {None})
    assert b"logger_provider is not used" in result.stderr
