"""The run itself: workers, `agent.yaml` with its queue on disk, and `local.yaml` behind it."""

import ctypes
import json
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from tests.peers.collector import collector
from tests.peers.records import logs_in, spans_in
from tests.pipelines.chaos import worker
from tests.pipelines.chaos.audit import Audit
from tests.support.sandbox import Sandbox

WORKERS_AT_ONCE = 20
# A worker that is to be killed writes on past its share, so that the kill lands in a flood.
_OVERRUN = 1_000_000
# The last outage starts at this share of the lines and outlasts the relays, so `replay` has work.
_LAST_OUTAGE = 0.95
# Seconds with no new record, after which the rest counts as lost. The agent retries within 23.
_TIMEOUT = 90.0
_DEADLINE = 3600.0


class Life(NamedTuple):
    share: int  # lines
    is_killed: bool


class Outcome(NamedTuple):
    lines_written: int
    calls: int
    workers_killed: int
    killed_in_a_call: int
    collector_kills: int
    runs_left_for_replay: int
    lines_missing: int
    duplicates_removed: int
    seconds: int
    faults: dict[str, int]


def storm(folder: Path, *, lines: int, kills: int, outages: int, seed: int) -> Outcome:
    """The seed fixes who is killed and at which line; the scheduler decides the rest."""
    began, chance = time.monotonic(), random.Random(seed)
    lives = _plan(lines, kills, chance)
    counts, notices = folder / "progress", folder / "stderr"
    counts.write_bytes(bytes(ctypes.sizeof(worker.Progress) * len(lives)))
    progress = worker.shared_progress(counts)
    with (
        collector("local.yaml") as sink,
        collector("agent.yaml", GATEWAY_URL=sink.http_url, GATEWAY_TOKEN="unchecked") as agent,
    ):
        target = SimpleNamespace(environ={"OTEL_EXPORTER_OTLP_ENDPOINT": agent.http_url})
        with closing(Sandbox(folder, target)) as box, notices.open("ab") as stderr:

            def start(number, count):
                argv = [sys.executable, "-m", worker.__name__, counts, str(number), str(count)]
                streams = {"stdin": None, "stdout": subprocess.DEVNULL, "stderr": stderr}
                return box.start(argv, cwd=Path(__file__).parents[3], **streams)

            def share_done():
                pairs = zip(progress, lives, strict=True)
                return sum(min(each.written, life.share) for each, life in pairs) / lines

            over = threading.Event()
            with ThreadPoolExecutor(1) as pool:
                breaking = pool.submit(_break_collector, agent, outages, share_done, over, chance)
                try:
                    _run_workers(lives, progress, start, notices)
                except BaseException:
                    over.set()
                    raise
                breaking.result()
            box.settle(_DEADLINE)
            agent.start()
            replay = box.command("replay", box.journals, "--timeout", "2m", timeout=_DEADLINE)
        audit = Audit(progress)
        _read_arrivals(sink, agent, audit)
        (folder / "agent.log").write_text(agent.log())
    (folder / "missing").write_text("".join(f"{text}\n" for text in audit.shortfalls()))
    faults = audit.faults()
    if replay.returncode:
        faults[f"replay failed: {replay.stderr.decode()[-500:]}"] = 1
    return Outcome(
        lines_written=sum(each.written for each in progress),
        calls=sum(each.entered for each in progress),
        workers_killed=kills,
        killed_in_a_call=sum(each.entered > each.leaving for each in progress),
        collector_kills=outages,
        runs_left_for_replay=(replay.stdout + replay.stderr).count(b": delivered "),
        lines_missing=audit.lines_missing,
        duplicates_removed=audit.duplicates,
        seconds=round(time.monotonic() - began),
        faults=faults,
    )


def _plan(lines, kills, chance):
    fates = [True] * kills + [False] * WORKERS_AT_ONCE
    chance.shuffle(fates)
    cuts = [0, *sorted(chance.sample(range(1, lines), len(fates) - 1)), lines]
    return [Life(cuts[n + 1] - cuts[n], is_killed) for n, is_killed in enumerate(fates)]


def _run_workers(lives, progress, start, notices):
    waiting, running = list(enumerate(lives)), {}
    deadline = time.monotonic() + _DEADLINE
    while waiting or running:
        assert time.monotonic() < deadline, f"workers {list(running)} are stuck"
        if waiting and len(running) < WORKERS_AT_ONCE:
            number, life = waiting.pop(0)
            running[number] = start(number, life.share + _OVERRUN * life.is_killed)
        for number, process in list(running.items()):
            life = lives[number]
            if life.is_killed and progress[number].written >= life.share:
                process.kill()
            if (status := process.poll()) is not None:
                expected = -signal.SIGKILL if life.is_killed else 0
                assert status == expected, f"a worker ended with {status}:\n{notices.read_text()}"
                del running[number]
        time.sleep(0.005)


def _break_collector(agent, outages, share_done, over, chance):
    """Kills the agent `outages` times, and leaves it down after the last."""
    marks = sorted(chance.uniform(0, _LAST_OUTAGE) for _ in range(outages - 1))
    for mark in [*marks, _LAST_OUTAGE]:
        while share_done() < mark:
            if over.wait(0.02):
                return
        agent.kill()
        if mark < _LAST_OUTAGE:
            over.wait(chance.uniform(0, 1))
            agent.start()
            over.wait(chance.uniform(0.3, 1))  # Senders come back, so the next kill meets traffic.


def _read_arrivals(sink, agent, audit):
    """Reads the sink's files as they grow, until the agent has passed everything on."""
    with (
        (sink.directory / "logs.jsonl").open("rb") as logs,
        (sink.directory / "traces.jsonl").open("rb") as traces,
    ):

        def read_more():
            before = logs.tell(), traces.tell()
            for request in _new_requests(logs):
                for record in logs_in(request):
                    audit.add_log(record)
            for request in _new_requests(traces):
                for span in spans_in(request):
                    audit.add_span(span)
            return (logs.tell(), traces.tell()) != before

        last_news = time.monotonic()
        while audit.lines_missing or audit.calls_missing:
            if read_more():
                last_news = time.monotonic()
            elif time.monotonic() > last_news + _TIMEOUT:
                break
            time.sleep(0.1)
        agent.stop()
        sink.stop()
        read_more()


def _new_requests(file):
    while (text := file.readline()).endswith(b"\n"):
        yield json.loads(text)
    file.seek(-len(text), 1)  # The Collector is in the middle of this one.
