"""`repeat CASE COUNT`: does one small thing many times, and reports when it began and ended."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

from benchmarks.programs import plain_line, report, stay
from benchmarks.programs.capture import with_package


@contextlib.contextmanager
def timed() -> Iterator[None]:
    report(time.monotonic())
    yield
    report(time.monotonic())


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


def bare_span(count: int) -> None:
    from opentelemetry.sdk.trace import TracerProvider

    tracer = TracerProvider().get_tracer("benchmark")
    with timed():
        for _ in range(count):
            with tracer.start_as_current_span("empty"):
                pass


def empty_call(count: int) -> None:
    from otel_sandbox import tool_call

    with with_package():
        with tool_call("first"):  # It imports the SDK, as `bare_span` does before its clock starts.
            pass
        with timed():
            for _ in range(count):
                with tool_call("empty"):
                    pass


def bare_child(count: int) -> None:
    with timed():
        for _ in range(count):
            subprocess.run(["true"])


def child_in_call(count: int) -> None:
    with in_call():
        bare_child(count)


def least_overlap(count: int) -> None:
    from benchmarks.programs import least

    least.divert_stdout()
    lines = list(map(plain_line, range(count)))
    with timed():
        for line in lines:
            print(line)


def least_call(count: int) -> None:
    from benchmarks.programs import least

    with timed():
        for _ in range(count):
            least.call()


def least_child(count: int) -> None:
    from benchmarks.programs import least

    with least.reader() as relay, timed():
        for _ in range(count):
            least.child(relay)


globals()[sys.argv[1]](int(sys.argv[2]))
report(time.monotonic())
stay()
