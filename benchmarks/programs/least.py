"""Only the steps that a guarantee needs, with no bookkeeping and no relay: bounds from below.

Nothing here is safe against threads, forks, signals or faults, and nothing is delivered.
"""

import contextlib
import marshal
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider

from otel_sandbox._mailbox import HEAD, TAIL, Mailbox
from otel_sandbox._protocol import encode_write, send_packet
from otel_sandbox._schema import EXECUTE_TOOL, Attr
from otel_sandbox._worker.sdk.span_packing import pack_span
from otel_sandbox._worker.streams.taps import _libc_flushes

_tracer = TracerProvider().get_tracer("benchmark")
_mailbox = Mailbox(Mailbox.create_file())
_written = _mailbox.meters["stdout"].written
_gauge, _ = os.pipe()
_flushes = [sys.stdout.flush, sys.stderr.flush, *(flush for _, flush in _libc_flushes())]


def _put(frame: bytes) -> None:
    if not _mailbox.put(frame):
        _mailbox.cells[TAIL] = _mailbox.cells[HEAD]


def _edge(span: Any) -> None:
    """Buffered output stays on its side, and the span would outlive a SIGKILL."""
    for flush in _flushes:
        flush()
    offsets = _written(_gauge), _written(_gauge)
    _put(marshal.dumps((offsets, time.time_ns(), pack_span(span, False)), 2))


def call() -> None:
    attributes = {Attr.OPERATION: EXECUTE_TOOL, Attr.TOOL_NAME: "empty"}
    span = _tracer.start_span("execute_tool empty", attributes=attributes)
    token = context.attach(trace.set_span_in_context(span))
    _edge(span)
    context.detach(token)
    span.end()
    _edge(span)


def divert_stdout() -> None:
    pending: list[bytes] = []

    def write(data: bytes) -> int:
        context.get_current()  # whose it is
        pending.append(data)
        return len(data)

    def flush() -> None:
        os.fstat(1)  # whether the program has redirected it
        _put(encode_write(_written(_gauge), time.time_ns(), 1, "stdout", b"".join(pending)))
        pending.clear()

    sys.stdout.reconfigure(line_buffering=True, write_through=True)
    vars(sys.stdout.buffer).update(write=write, flush=flush)


@contextlib.contextmanager
def reader() -> Iterator[socket.socket]:
    """A process that is woken for each child's pipes, and drops them."""
    ours, theirs = socket.socketpair()
    with theirs, subprocess.Popen(["cat"], stdin=theirs, stdout=subprocess.DEVNULL), ours:
        yield ours


def child(relay: socket.socket) -> None:
    span = _tracer.start_span("true", attributes={Attr.EXECUTABLE: "true"})
    (read_out, out), (read_err, err) = os.pipe(), os.pipe()
    send_packet(relay, b"\0", [read_out, read_err])
    _edge(span)
    subprocess.run(["true"], stdout=out, stderr=err)
    for fd in (read_out, out, read_err, err):
        os.close(fd)
    span.end()
    _edge(span)
