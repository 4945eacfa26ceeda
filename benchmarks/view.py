"""The host view: its intake against the baseline, its memory, and opening a large call.

    python -m benchmarks.view [--workers 50] [--lines 1000000]

The view runs as `otel-sandbox view`. Each worker is a thread with a connection of its own, which
sends requests that the relay's encoder made beforehand, so that the view is what is measured. The
baseline exports to a server that only keeps bodies. Real workers then send as many lines.
Exits with 1 if a line is lost or repeated.
"""

from __future__ import annotations

import argparse
import http.client
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData

from benchmarks import baseline
from tests.host.browser import chromium, find_chromium
from tests.host.sending import PROTOBUF, Sandbox, api, ask

_LINES_PER_REQUEST = 2000
_BASELINE_LINES = 100_000
_ROUNDS = 5
_SMALL_CALL, _LARGE_CALL = 200, 200_000
_OPENINGS = 5
_MIB = 2**20

T = TypeVar("T")


class View(NamedTuple):
    process: psutil.Process
    port: int
    database: Path
    tokens: None = None


class Call(NamedTuple):
    """One call of one worker, ready to send."""

    trace: str
    span: str
    lines: int
    requests: list[tuple[str, bytes]]


def line(number: int) -> str:
    return (
        f"step {number:07d} of the rollout: reward 0.{number % 997:03d}, all tests passed, no diff"
    )


def prepare(name: str, lines: int) -> Call:
    sandbox = Sandbox(name)
    ids = sandbox.begin()
    for start in range(0, lines, _LINES_PER_REQUEST):
        sandbox.lines(ids, *map(line, range(start, min(start + _LINES_PER_REQUEST, lines))))
    sandbox.closed(ids, lines)
    requests = [("logs", sandbox.encode([record])) for record in sandbox.unsent]
    requests.append(("traces", sandbox.encode([sandbox.call(ids)])))
    return Call(f"{ids.trace_id:032x}", f"{ids.span_id:016x}", lines, requests)


def send(view: View, requests: list[tuple[str, bytes]]) -> int:
    """Returns how often the view asked it to wait."""
    refusals = 0
    with closing(http.client.HTTPConnection("127.0.0.1", view.port, timeout=120)) as connection:
        for signal, body in requests:
            while True:
                connection.request("POST", f"/v1/{signal}", body, PROTOBUF)
                response = connection.getresponse()
                reason = response.read()
                if response.status == 200:
                    break
                if response.status != 503:
                    raise SystemExit(f"the view answered {response.status}: {reason!r}")
                refusals += 1
                time.sleep(int(response.headers["Retry-After"]))
    return refusals


@contextmanager
def started_view() -> Iterator[View]:
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "view.db")
        command = [sys.executable, "-m", "otel_sandbox", "view", "--port", "0", "--db", database]
        # As in a terminal of its own. Linux shares the CPU among sessions, so in ours the view
        # would split one share with every supervisor, while each relay has a whole one.
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=_plain(), start_new_session=True
        ) as process:
            try:
                port = int(re.search(r":(\d+)/", process.stdout.readline())[1])
                yield View(psutil.Process(process.pid), port, database)
            finally:
                process.terminate()
                process.communicate()


def _plain() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}


def measure_baseline(lines: int) -> baseline.Result:
    bodies = []

    class Sink(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Sink) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        text = "".join(f"{line(number)}\n" for number in range(lines)).encode()
        result = baseline.run(text, _plain() | endpoint)
        server.shutdown()
    resources = (
        resource for body in bodies for resource in LogsData.FromString(body).resource_logs
    )
    exported = sum(len(scope.log_records) for r in resources for scope in r.scope_logs)
    if exported != lines:
        raise SystemExit(f"the baseline exported {exported} of {lines} lines")
    return result


def ingest(view: View, calls: list[Call]) -> tuple[float, float]:
    """Sends in rounds, and prints the view's memory in each. Returns seconds and CPU seconds."""
    seconds, cpu_before = 0.0, sum(view.process.cpu_times()[:2])
    print("Round  Store, MiB  Peak memory, MiB  503s")
    with ThreadPoolExecutor(len(calls)) as pool:
        for index in range(_ROUNDS):
            began, peak = time.perf_counter(), 0
            sending = [pool.submit(send, view, _share(call.requests, index)) for call in calls]
            while wait(sending, timeout=0.05).not_done:
                peak = max(peak, view.process.memory_info().rss)
            seconds += time.perf_counter() - began
            store, refusals = view.database.stat().st_size, sum(job.result() for job in sending)
            print(f"{index + 1:5}  {store / _MIB:10.0f}  {peak / _MIB:16.0f}  {refusals:4}")
    return seconds, sum(view.process.cpu_times()[:2]) - cpu_before


def _share(requests: list[tuple[str, bytes]], index: int) -> list[tuple[str, bytes]]:
    start, end = (len(requests[:-2]) * n // _ROUNDS for n in (index, index + 1))
    # The last round also has the closing count and the span.
    return requests[start : end if index + 1 < _ROUNDS else None]


def is_whole(view: View, call: Call) -> bool:
    text = ask(view, f"/api/download?trace={call.trace}&span={call.span}").body.decode()
    return text.splitlines() == list(map(line, range(call.lines)))


def compare_openings(what: str, pair: Mapping[str, T], open_one: Callable[[T], object]) -> float:
    """Opens a small thing and a large one in turn. Prints their times, and returns the ratio."""
    times: dict[str, list[float]] = {name: [] for name in pair}
    for _ in range(_OPENINGS):
        for name, thing in pair.items():
            began = time.perf_counter()
            open_one(thing)
            times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(taken) * 1000 for name, taken in times.items()}
    small, large = medians.values()
    each = ", ".join(f"{name} {median:.0f} ms" for name, median in medians.items())
    print(f"Opening {what}: {each}, ratio {large / small:.2f}")
    return large / small


def measure_openings(view: View, large: int) -> None:
    calls = {f"{n:,} lines": prepare(f"of-{n}", n) for n in (_SMALL_CALL, large)}
    for call in calls.values():
        send(view, call.requests)

    def by_requests(call: Call) -> None:
        api(view, "call", trace=call.trace, span=call.span)
        api(view, "output", trace=call.trace, span=call.span, backwards=1)

    compare_openings("a call, requests alone", calls, by_requests)
    if find_chromium() is None:
        print("There is no chromium on PATH, so the page itself was not timed.")
        return
    with chromium() as browser:
        page = browser.new_page()

        def in_browser(call: Call) -> None:
            page.goto("about:blank")
            page.goto(f"http://127.0.0.1:{view.port}/#/call/{call.trace}/{call.span}")
            while not page.get_by_text(line(call.lines - 1)).count():
                time.sleep(0.005)

        compare_openings("a call, in Chromium", calls, in_browser)


def measure_real_workers(workers: int, lines_each: int) -> bool:
    """All start at once and exit at once, on the view's own cores. True if no line is lost."""
    command = [sys.executable, "-m", "otel_sandbox"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with started_view() as view, tempfile.TemporaryDirectory() as journals:
        endpoint = f"http://127.0.0.1:{view.port}"
        env = _plain() | {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_SANDBOX_DIR": journals}

        def stored() -> list[list[bytes]]:
            paths = (
                f"/api/download?stream=stdout&trace={call['trace_id']}&span={call['span_id']}"
                for call in api(view, "calls", limit=workers)["calls"]
            )
            return [ask(view, path).body.splitlines() for path in paths]

        began = time.perf_counter()
        run = [*command, "run", "--tool", "seq", "--", "seq", str(lines_each)]
        for process in [subprocess.Popen(run, env=env, **quiet) for _ in range(workers)]:
            process.wait()
        seconds = time.perf_counter() - began
        written = [b"%d" % number for number in range(1, lines_each + 1)]
        at_exit = stored().count(written)
        subprocess.run([*command, "replay", journals], env=env, **quiet)
        at_last = stored().count(written)
    print(
        f"{workers} real workers ended in {seconds:.1f} s, start-up included. Outputs that were"
        f" whole: {at_exit} then, {at_last} after `otel-sandbox replay`"
    )
    return at_last == workers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=50)
    parser.add_argument("--lines", type=int, default=1_000_000, help="of all workers together")
    arguments = parser.parse_args()
    calls = [
        prepare(f"w{n}", arguments.lines // arguments.workers) for n in range(arguments.workers)
    ]
    lines = sum(call.lines for call in calls)
    stock = measure_baseline(min(lines // 2, _BASELINE_LINES))
    with started_view() as view:
        seconds, cpu_seconds = ingest(view, calls)
        print(f"\n{len(calls)} workers, {lines:,} lines of {len(line(0))} characters")
        print(f"{'':18}{'Baseline':>10}{'View':>10}{'Ratio':>7}")
        for label, theirs, ours in (
            ("Lines a second", stock.lines / stock.seconds, lines / seconds),
            ("Lines a CPU second", stock.lines / stock.cpu_seconds, lines / cpu_seconds),
        ):
            print(f"{label:18}{theirs:10,.0f}{ours:10,.0f}{ours / theirs:7.1f}")
        damaged = sum(not is_whole(view, call) for call in calls)
        print(f"Calls with a line lost, repeated or out of order: {damaged} of {len(calls)}")
        began = time.perf_counter()
        api(view, "search", q="no such text", backwards=1)
        print(
            f"A search of all lines that finds none: {(time.perf_counter() - began) * 1000:.0f} ms"
        )
        measure_openings(view, min(max(lines, 10 * _SMALL_CALL), _LARGE_CALL))
    all_stored = measure_real_workers(len(calls), calls[0].lines)
    return 0 if all_stored and not damaged else 1


if __name__ == "__main__":
    sys.exit(main())
