"""`repeat CASE COUNT`: does one small thing many times. Reports its start, its CPU and its end."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from benchmarks.programs import plain_line, report, stay
from benchmarks.programs.capture import with_package

if TYPE_CHECKING:
    from otel_sandbox._worker.tool_call import ToolCall


@contextlib.contextmanager
def timed() -> Iterator[None]:
    report(time.monotonic())
    before = time.process_time()
    yield
    report(time.process_time() - before)


@contextlib.contextmanager
def in_call() -> Iterator[None]:
    import otel_sandbox as sandbox

    with with_package(), sandbox.tool_call("measured"):
        yield


def print_flushed(count: int) -> None:
    lines = list(map(plain_line, range(count)))
    with timed():
        for line in lines:
            print(line, flush=True)


def print_in_call(count: int) -> None:
    lines = list(map(plain_line, range(count)))
    with in_call(), timed():
        for line in lines:
            print(line)


def print_in_overlap(count: int) -> None:
    import otel_sandbox as sandbox

    lines = list(map(plain_line, range(count)))
    meeting = threading.Barrier(2)

    @sandbox.tool
    def other() -> None:
        meeting.wait()
        meeting.wait()

    with in_call():
        thread = threading.Thread(target=other)
        thread.start()
        meeting.wait()
        with timed():
            for line in lines:
                print(line)
        meeting.wait()
        thread.join()


def _in_bare_spans(count: int, work: Callable[[], object]) -> None:
    from opentelemetry.sdk.trace import TracerProvider

    tracer = TracerProvider().get_tracer("benchmark")
    with timed():
        for _ in range(count):
            with tracer.start_as_current_span("measured"):
                work()


def _in_calls(count: int, work: Callable[["ToolCall"], object]) -> None:
    from otel_sandbox import tool_call

    with with_package():
        with tool_call("first") as call:  # It imports what the others need.
            work(call)
        with timed():
            for _ in range(count):
                with tool_call("measured") as call:
                    work(call)


def _run_piped(*_: object) -> None:
    subprocess.run(["echo", plain_line(0)], capture_output=True)


def bare_span(count: int) -> None:
    _in_bare_spans(count, lambda: None)


def empty_call(count: int) -> None:
    _in_calls(count, lambda _: None)


def recorded_command(count: int) -> None:
    _in_calls(count, lambda call: call.record(command="ls -l", stdout="total 0\n", exit_code=0))


def child_in_bare_span(count: int) -> None:
    _in_bare_spans(count, _run_piped)


def child_in_call(count: int) -> None:
    _in_calls(count, _run_piped)


globals()[sys.argv[1]](int(sys.argv[2]))
report(time.monotonic())
stay()
