"""Each contender's way to capture this process. It is ready on entry, and has delivered on exit."""

import os
import queue
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from benchmarks.programs import BASELINE, OURS, WURLITZER

_FLUSH_TIMEOUT = 600.0


@contextmanager
def with_package() -> Iterator[None]:
    import otel_sandbox as sandbox

    def flush() -> None:
        if not sandbox.flush(_FLUSH_TIMEOUT):
            raise SystemExit("flush() gave up")

    sandbox.install()
    flush()  # Only a relay that has booted can answer.
    yield
    flush()


@contextmanager
def with_reader_thread() -> Iterator[None]:
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, _exported_by_baseline(pipe):
        originals = {fd: os.dup(fd) for fd in (1, 2)}
        for fd in originals:
            os.dup2(writing, fd)
        os.close(writing)
        try:
            yield
        finally:
            for fd, original in originals.items():
                os.dup2(original, fd)
                os.close(original)


@contextmanager
def with_wurlitzer() -> Iterator[None]:
    import wurlitzer

    chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def lines() -> Iterator[bytes]:
        unfinished = b""
        while chunk := chunks.get():
            *finished, unfinished = (unfinished + chunk).split(b"\n")
            yield from finished

    sink = SimpleNamespace(write=chunks.put)
    with _exported_by_baseline(lines()):
        try:
            with wurlitzer.pipes(stdout=sink, stderr=sink, encoding=None):
                yield
        finally:
            chunks.put(b"")


@contextmanager
def _exported_by_baseline(lines: Iterable[bytes]) -> Iterator[None]:
    """Runs the baseline in this process, with `lines` in place of its stdin, until they end."""
    from benchmarks import baseline

    ready = threading.Event()

    class Feed:
        def peek(self, size: int) -> None:  # The baseline calls this once it is set up.
            ready.set()

        def __iter__(self) -> Iterator[bytes]:
            return iter(lines)

    sys.stdin = SimpleNamespace(buffer=Feed())
    thread = threading.Thread(target=baseline.main, daemon=True)
    thread.start()
    while not ready.wait(1):
        if not thread.is_alive():
            raise SystemExit("the baseline did not start")
    yield
    thread.join()


CAPTURES = {OURS: with_package, BASELINE: with_reader_thread, WURLITZER: with_wurlitzer}
