"""Records and journals for tests."""

import subprocess
import sys
import textwrap

from otel_sandbox._journal.reader import read_run
from otel_sandbox._journal.runs import new_run_id
from otel_sandbox._journal.writer import JournalWriter
from otel_sandbox._schema import (
    ERROR,
    INFO,
    KIND_INTERNAL,
    NO_SPAN,
    SCOPE,
    STATUS_ERROR,
    Attr,
    Event,
    Lines,
    Log,
    Span,
    SpanIds,
)
from otel_sandbox._settings import Settings

RESOURCE = {Attr.SERVICE_NAME: "agent", Attr.INSTANCE_ID: "one"}
T0 = 1_800_000_000 * 10**9
MS = 10**6


def ids(number):
    return SpanIds(0xABC << 100, number << 48, 1) if number else NO_SPAN


def lines(*texts, on=0, stream="stdout", attribution="sole_call", at=0, **fields):
    text = "".join(f"{text}\n" for text in texts).encode()
    block = Lines(RESOURCE, ids(on), stream, attribution, 0, T0 + at * MS, text, len(texts))
    return block._replace(**fields)


def event(name, body="", attributes=None, on=0, at=0, severity=INFO):
    return Log(RESOURCE, ids(on), SCOPE, T0 + at * MS, severity, body, attributes or {}, name)


def exit_event(body, pid, on=0, at=0, code=None, signal=None, executable="python"):
    how = {Attr.EXIT_CAUSE: "exited", Attr.EXIT_CODE: code}
    if signal:
        how = {Attr.EXIT_CAUSE: "signaled", Attr.EXIT_SIGNAL: signal}
    attributes = {Attr.PID: pid, Attr.EXECUTABLE: executable, **how}
    return event(Event.EXIT, body, attributes, on, at, INFO if code == 0 else ERROR)


def span(number, name, attributes=None, parent=0, at=0):
    start_ns = T0 + at * MS
    parent_id = ids(parent).span_id
    return Span(RESOURCE, ids(number), parent_id, name, KIND_INTERNAL, start_ns, attributes or {})


def call(number, tool, parent=0, at=0):
    attributes = {Attr.OPERATION: "execute_tool", Attr.TOOL_NAME: tool}
    return span(number, f"execute_tool {tool}", attributes, parent, at)


def child(number, name, pid, parent, at=0):
    return span(number, name, {Attr.PID: pid, Attr.EXECUTABLE: name}, parent, at)


def ended(start, after=10, error="", **fields):
    status = STATUS_ERROR if error else 0
    end_ns = start.start_ns + after * MS
    return start._replace(end_ns=end_ns, status=status, status_message=error, **fields)


def open_writer(root, run_id=None, warned=None, **settings):
    warn = (warned if warned is not None else []).append
    return JournalWriter(Settings(dir=str(root), **settings), run_id or new_run_id(), warn)


def put(writer, *records):
    for record in records:
        writer.append(record)
        writer.commit()


def write_run(root, *records, finished=True, **settings):
    writer = open_writer(root, **settings)
    put(writer, *records)
    writer.close(finished=finished)
    return writer.directory


def everything(*runs):
    return [item for run in runs for item in read_run(run)]


def texts(items):
    blocks = [item for item in items if isinstance(item, Lines)]
    return [text for block in blocks for text in block.text.decode().splitlines()]


def gaps(items):
    return [item for item in items if isinstance(item, Log) and item.event_name == Event.GAP]


def size_of(run):
    return sum(path.stat().st_size for path in run.glob("*.seg"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def python(code, *arguments):
    """A command that runs this code with these helpers imported."""
    prelude = "import os, sys\nfrom tests.journal.samples import *\n"
    return [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]


def output(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
