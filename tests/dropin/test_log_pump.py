import re
import shlex

import pytest

from tests.dropin.setups import as_peer
from tests.support.receiver import Reply
from tests.support.sandbox import CLI, EXIT, until

pytestmark = pytest.mark.slow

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
FILTERED = """
class Filter:
    def __init__(self, *onward):
        self.onward, self.itself = onward, self
    def on_emit(self, record):
        if record.log_record.body == "poison":
            raise KeyError
        self.onward[0].on_emit(record)
    def enabled(self, **_):
        return True
    def force_flush(self, *_, **__):
        return self.onward[0].force_flush()
    def shutdown(self, **_):
        self.onward[0].shutdown()
provider = LoggerProvider()
provider.add_log_record_processor(Filter(export.BatchLogRecordProcessor(OTLPLogExporter())))
"""
# As if a later SDK kept the exporter under another name.
MOVED = """
class Renamed(export.SimpleLogRecordProcessor):
    def __init__(self, exporter):
        self._sink = exporter
    def on_emit(self, record):
        self._sink.export([record])
    def shutdown(self, **_):
        pass
provider = LoggerProvider()
provider.add_log_record_processor(Renamed(OTLPLogExporter()))
"""
INSTALL = "import otel_sandbox\notel_sandbox.install(logger_provider=provider)\n"


def script(box, code, more=""):
    return box.script(code, prelude=PIPELINE + more + INSTALL, install=False)


def routes(box):
    return {log.resource.get("via") for log in box.receiver.logs}


@pytest.mark.parametrize("launcher", [[], as_peer([*CLI, "run", "--"])], ids=["alone", "under run"])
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


@pytest.mark.parametrize("more", [as_peer(""), FILTERED], ids=["plain", "behind a filter"])
def test_a_burst_beyond_the_sdks_queue_loses_nothing(box, more):
    code = "os.write(1, b''.join(b'%d\\n' % n for n in range(600)))"
    box.run(
        script(box, code, more),
        {"OTEL_BLRP_MAX_QUEUE_SIZE": "100", "OTEL_BLRP_MAX_EXPORT_BATCH_SIZE": "100"},
    )
    assert box.text() == [str(n) for n in range(600)]


@pytest.mark.parametrize("launcher", [[], as_peer([*CLI, "run", "--"])], ids=["alone", "under run"])
def test_what_was_not_flushed_before_a_kill_stays_for_replay(box, launcher):
    code = """
        print("flushed")
        assert sandbox.flush(60)
        provider.get_logger("otel_sandbox.stdout").emit = lambda **_: time.sleep(60)
        print("left")
        os.kill(os.getpid(), 9)
    """
    assert b"run: otel-sandbox replay " in box.run([*launcher, *script(box, code)]).stderr
    assert (box.text(), box.events(EXIT)) == (["flushed"], [])
    assert box.command("replay").returncode == 0
    assert box.text() == ["flushed", "left"]
    assert box.events(EXIT)[0].attributes["sandbox.exit.signal"] == "SIGKILL"


@pytest.mark.parametrize(
    "more", [as_peer(""), FILTERED, MOVED], ids=["plain", "behind a filter", "moved"]
)
def test_a_failed_export_is_not_taken_for_delivery(box, more):
    box.environ["OTEL_SANDBOX_DIR"] = str(box.folder / "my runs")
    box.receiver.always(Reply(401), "logs")
    code = "print('precious'); print(sandbox.flush(1), file=sys.stderr)"
    result = box.run(script(box, code, more), {"OTEL_SANDBOX_EXIT_TIMEOUT": "300ms"})
    assert b"False\n" in result.stderr
    (advice,) = re.findall("run: otel-sandbox (replay.*)", result.stderr.decode())
    box.receiver.recover()
    assert box.command(*shlex.split(advice)).returncode == 0
    assert box.text("stdout") == ["precious"]


def test_a_failed_export_is_tried_again_while_the_worker_runs(box):
    box.receiver.script(Reply(401), signal="logs")
    worker = box.start(script(box, "print('precious'); input()"))
    until(lambda: box.text("stdout"), "the line")
    worker.communicate(b"\n")
    box.settle()
    assert box.text("stdout") == ["precious"]


@pytest.mark.parametrize("kind", [as_peer("Simple"), "Batch"])
def test_what_an_exporter_prints_or_logs_does_not_loop(box, kind):
    console = (
        "import logging\nlogging.basicConfig(level='DEBUG')\n"
        # Before SDK 1.39, the exporter has another name, and formats the record itself.
        "brief = lambda record: f'<{getattr(record, \"log_record\", record).body}>\\n'\n"
        "Console = getattr(export, 'ConsoleLogRecordExporter', None) or export.ConsoleLogExporter\n"
        "console = Console(formatter=brief)\n"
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


@pytest.mark.peer
def test_a_record_that_a_processor_raises_on_is_told_of_and_holds_up_no_other(box):
    result = box.run(script(box, "print('poison'); print('next')", FILTERED))
    assert b"raised KeyError; such records are not sent again" in result.stderr
    assert box.text() == ["next"]
    box.command("export", "--out", "files")
    assert any("poison" in path.read_text() for path in (box.folder / "files").rglob("*.jsonl"))


def test_shutting_the_provider_down_first_delivers_what_came_before(box):
    result = box.run(script(box, "print('before'); provider.shutdown(); print('after')"))
    assert (result.stderr, box.text()) == (b"", ["before"])


@pytest.mark.peer
def test_a_restarted_relay_still_leaves_the_records_to_the_provider(box):
    worker = box.start(script(box, "print('before'); input(); print('after')"))
    until(box.text, "the first line")
    box.relay().kill()
    until(lambda: box.events("sandbox.output.gap"), "the next relay")
    worker.communicate(b"\n")
    box.settle()
    assert (box.text(), routes(box)) == (["before", "after"], {"the application"})


@pytest.mark.peer
def test_a_child_does_not_take_its_parents_records(box):
    child = script(box, "print('child')")
    result = box.worker(f"import subprocess; subprocess.run({child}); print('parent')")
    assert (box.text(), routes(box)) == (["child", "parent"], {None})
    assert b"logger_provider is not used" in result.stderr
