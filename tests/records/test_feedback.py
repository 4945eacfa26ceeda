"""Delivering a record must not make another one."""

import pytest

from tests.support.receiver import Reply
from tests.support.sandbox import CLI

UNAVAILABLE = Reply(503, {"Retry-After": "0"})


@pytest.mark.slow
def test_one_line_stays_one_line_while_the_collector_fails(box):
    box.receiver.script(*[UNAVAILABLE] * 3, signal="logs")
    script = box.script(
        """
        import logging
        logging.basicConfig(level="DEBUG")
        print("the one line")
        assert sandbox.flush(60)
        """
    )
    result = box.run([*CLI, "run", "--", *script])
    assert result.stdout == b"the one line\n"
    assert all(line.startswith(b"otel-sandbox:") for line in result.stderr.splitlines())
    assert sum(request.reply.status == 503 for request in box.receiver.requests) == 3
    assert [r.body for r in box.receiver.logs if not r.event_name] == ["the one line"]


@pytest.mark.slow
def test_what_a_failing_span_exporter_logs_arrives_once(box):
    box.receiver.script(Reply(400), signal="traces")
    result = box.worker(
        """
        import logging
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        logging.basicConfig(level="DEBUG", format="%(name)s")
        with sandbox.tool_call("t"):
            print("the one line")
        """
    )
    loggers = result.stderr.decode().split()
    assert {name.partition(".")[0] for name in loggers} >= {"opentelemetry", "urllib3"}
    assert box.text() == ["the one line"]
    scopes = [r.scope for r in box.receiver.logs if not r.scope.startswith("otel_sandbox")]
    assert sorted(scopes) == sorted(loggers)


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["Simple", "Batch"])
def test_what_the_applications_log_exporter_logs_is_not_handed_back_to_it(box, processor):
    box.receiver.script(UNAVAILABLE, signal="logs")
    result = box.worker(
        f"""
        import logging, warnings
        warnings.simplefilter("ignore")
        from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
        from opentelemetry.sdk._logs import LoggerProvider, export
        provider = LoggerProvider()
        provider.add_log_record_processor(export.{processor}LogRecordProcessor(OTLPLogExporter()))
        sandbox.install(logger_provider=provider)
        logging.basicConfig(level="DEBUG")
        logging.info("the one record")
        assert sandbox.flush(60) and sandbox.flush(60)
        """,
        install=False,
    )
    assert result.returncode == 0 and b"urllib3" in result.stderr
    assert [r.body for r in box.receiver.logs if not r.event_name] == ["the one record"]
