"""What a short-lived process pays. The scripts go to `-c`, since `-m` would import for them."""

import sys
import time
from pathlib import Path

import otel_sandbox as sandbox
from benchmarks.plan import Figures, Result, Row, Size, medians, ratio
from benchmarks.programs import BASELINE, OURS
from benchmarks.tally import Fingerprint, Lost
from benchmarks.trial import Trial

_IMPORT_SDK = """
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
"""
_EXPORT_SPAN = """
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
provider.get_tracer("benchmark").start_span("true").end()
"""
_INSTALL = "import otel_sandbox; otel_sandbox.install()"
_TIMED = """
import time
began = time.monotonic()
{}
ended = time.monotonic()
print("first", flush=True)
from benchmarks.programs import report
report(began)
report(ended)
"""
_JOURNAL_POLL = 0.002
_JOURNAL_DEADLINE = 60.0


def install(size: Size, folder: Path) -> Result:
    figures = medians(size.short_repeats, {OURS: _install, BASELINE: _import_sdk})
    cost = ratio(figures, "ms", OURS, BASELINE)
    row = Row("Import and install()", "importing SDK and exporter", cost, "<", 1)
    return Result([row], figures)


def run(size: Size, folder: Path) -> Result:
    ours = [str(Path(sys.executable).with_name("otel-sandbox")), "run", "--", "true"]
    theirs = [sys.executable, "-c", _IMPORT_SDK + _EXPORT_SPAN]
    trials = {OURS: lambda: _one_span(ours), BASELINE: lambda: _one_span(theirs)}
    figures = medians(size.short_repeats, trials)
    cost = ratio(figures, "ms", OURS, BASELINE)
    row = Row("otel-sandbox run -- true, delivered", "exporting one SDK span", cost, "<=", 1.5)
    return Result([row], figures)


def _install() -> Figures:
    with Trial([sys.executable, "-c", _TIMED.format(_INSTALL)]) as trial:
        began, ended = trial.report(), trial.report()
        while not any(item.type == "log" for item in sandbox.follow(trial.journals, wait=False)):
            if time.monotonic() > ended + _JOURNAL_DEADLINE:
                raise Lost("the first line never reached the journal")
            time.sleep(_JOURNAL_POLL)
        journalled = time.monotonic()
        trial.finish().require_lines(Fingerprint.of([b"first\n"]))
    return {
        "ms": (ended - began) * 1e3,
        "CPU s": trial.cpu,
        "ms to the first journalled line": (journalled - began) * 1e3,
    }


def _import_sdk() -> Figures:
    with Trial([sys.executable, "-c", _TIMED.format(_IMPORT_SDK)]) as trial:
        began, ended = trial.report(), trial.report()
        trial.finish()
    return {"ms": (ended - began) * 1e3, "CPU s": trial.cpu}


def _one_span(argv: list[str]) -> Figures:
    with Trial(argv) as trial:
        arrived = trial.finish().require_spans("true", 1)
    return {"ms": (max(arrived, trial.ended) - trial.started) * 1e3, "CPU s": trial.cpu}
