"""The bridge beside other people's handlers, with the real ones."""

import textwrap

import pytest

from tests.peers.environments import environment
from tests.support.sandbox import ROOT, event

pytestmark = [pytest.mark.peer, pytest.mark.timeout(600)]

HANDLERS = {
    "sdk": "from opentelemetry.sdk._logs import LoggingHandler\n",
    "instrumentation": "from opentelemetry.instrumentation.logging.handler import LoggingHandler\n",
}
PROVIDER = """
import logging, logging.handlers, queue, warnings
warnings.simplefilter("ignore")
from opentelemetry._logs import set_logger_provider
from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
provider = LoggerProvider()
provider.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
"""


@pytest.fixture(scope="module")
def python():
    packages = [
        "opentelemetry-sdk==1.45.3",
        "opentelemetry-exporter-otlp-proto-http==1.45.3",
        "opentelemetry-instrumentation-logging==0.66b3",
        *("hyperscan", "regex", "loguru", "rich", "structlog"),
    ]
    return environment("logging", packages)


@pytest.fixture
def run(box, python):
    def run(code, prelude=""):
        script = box.script(code, prelude=prelude)[1]
        result = box.run([python, script], env={"PYTHONPATH": str(ROOT)})
        assert result.returncode == 0, result.stderr.decode()
        return result

    return run


def senders(records):
    """Only the relay gives a record a uid."""
    return sorted((record.body, "bridge" if record.uid else "application") for record in records)


@pytest.mark.parametrize("handler", HANDLERS)
def test_a_record_that_opentelemetrys_handler_exports_is_not_sent_again(box, logged, run, handler):
    result = run(
        """
        theirs = LoggingHandler(logging.WARNING, provider)
        theirs.addFilter(lambda record: record.msg != "filtered")
        logging.root.handlers = [logging.StreamHandler(), theirs]
        logging.root.setLevel("INFO")
        with sandbox.tool_call("t") as call:
            logging.info("below its level")
            logging.warning("filtered")
            logging.warning("exported")
            call.fail("no")
        """,
        PROVIDER + HANDLERS[handler],
    )
    printed = "below its level\nfiltered\nexported\n"
    assert (result.stderr.decode(), box.text()) == (printed, [])
    assert senders(logged()) == [
        ("below its level", "bridge"),
        ("exported", "application"),
        ("filtered", "bridge"),
    ]
    assert event(box.call("t"), "sandbox.output")["sandbox.stderr.tail"].split() == printed.split()


def test_the_instrumentors_handler_counts_once_it_has_a_provider(box, logged, run):
    run(
        """
        from opentelemetry.instrumentation.logging import LoggingInstrumentor
        LoggingInstrumentor().instrument(inject_trace_context=True)
        logging.basicConfig()
        logging.warning("no provider yet")
        set_logger_provider(provider)
        logging.warning("with a provider")
        """,
        PROVIDER,
    )
    assert senders(logged()) == [("no provider yet", "bridge"), ("with a provider", "application")]
    assert box.text() == []


def test_opentelemetrys_handler_is_found_behind_a_queue(box, logged, run):
    run(
        """
        records = queue.Queue()
        logging.root.addHandler(logging.handlers.QueueHandler(records))
        behind = logging.StreamHandler(), LoggingHandler(logger_provider=provider)
        listener = logging.handlers.QueueListener(records, *behind)
        listener.start()
        logging.warning("queued")
        listener.stop()
        """,
        PROVIDER + HANDLERS["instrumentation"],
    )
    assert (senders(logged()), box.text()) == ([("queued", "application")], [])


@pytest.mark.parametrize(
    "setup",
    [
        """
        from rich.logging import RichHandler
        handler = RichHandler(rich_tracebacks=True, show_time=False)
        """,
        """
        import loguru
        loguru.logger.configure(handlers=[{"sink": sys.stderr, "format": "{message}"}])
        class Intercept(logging.Handler):
            def emit(self, record):
                loguru.logger.log(record.levelname, record.getMessage())
        handler = Intercept()
        """,
    ],
    ids=["rich", "loguru"],
)
def test_what_a_third_party_handler_prints_arrives_once(box, logged, unchanged, python, setup):
    code = textwrap.dedent(setup) + textwrap.dedent(
        """
        logging.basicConfig(handlers=[handler], format="%(message)s")
        try:
            int("x")
        except ValueError:
            logging.exception("parsing %s failed", "x")
        print("a line")
        """
    )
    result = unchanged(code, {"PYTHONPATH": str(ROOT)}, python)
    assert b"parsing x failed" in result.stdout + result.stderr
    assert [(r.body, r.attributes["exception.type"]) for r in logged()] == [
        ("parsing x failed", "ValueError")
    ]
    assert box.text() == ["a line"]


def test_a_structlog_event_keeps_its_fields_and_exception(box, logged, run):
    run(
        """
        import logging, structlog
        formatter = structlog.stdlib.ProcessorFormatter
        structlog.configure(
            processors=[formatter.wrap_for_formatter],
            logger_factory=structlog.stdlib.LoggerFactory(),
        )
        handler = logging.StreamHandler()
        handler.setFormatter(formatter(processor=structlog.dev.ConsoleRenderer()))
        logging.root.addHandler(handler)
        try:
            int("x")
        except ValueError:
            structlog.get_logger("app").error("parsing failed", text="x", exc_info=True)
        """
    )
    (record,) = logged()
    assert (record.scope, record.body, box.text()) == ("app", "parsing failed", [])
    assert record.attributes.items() >= {"text": "x", "exception.type": "ValueError"}.items()
