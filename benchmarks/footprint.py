"""The relay's memory, and how time and memory grow with the work."""

import time
from functools import partial
from pathlib import Path

import psutil

from benchmarks import inputs
from benchmarks.inputs import Input
from benchmarks.plan import Figures, Result, Row, Size, medians, ratio
from benchmarks.programs import OURS
from benchmarks.trial import Trial, program

_RELAY = "otel-relay"
_RELAY_PEAK = "relay's peak MiB"
# Timers that the last line set, such as the idle flush, have run out by then.
_SETTLE_SECONDS = 2.5
# "Linear" and "flat", with a fifth to spare for noise.
_LINEAR, _FLAT = 12, 1.2
_RAISED_LIMITS = {"OTEL_SANDBOX_JOURNAL_LIMIT": "4GiB", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}


def memory(size: Size, folder: Path) -> Result:
    line, flood = inputs.plain(folder, 1), inputs.plain(folder, size.flood_lines)
    with Trial(program("pour", OURS, line.path)) as trial:
        _began, _written, _delivered = trial.report(), trial.report(), trial.report()
        time.sleep(_SETTLE_SECONDS)
        ours = [process for process in trial.processes() if process.name().startswith("otel-")]
        before = _context_switches(ours)
        time.sleep(size.idle_seconds)
        wakeups = (_context_switches(ours) - before) / size.idle_seconds
        idle = trial.memory("VmRSS")
        trial.finish().require_lines(line.fingerprint)
    with Trial(program("pour", OURS, flood.path)) as trial:
        _began, _written, _delivered = trial.report(), trial.report(), trial.report()
        flooded = trial.memory()
        trial.finish().require_lines(flood.fingerprint)
    rows = [
        Row("The relay's memory, idle", "", idle[_RELAY], "<=", 40, "MiB"),
        Row("The relay's memory, under a flood", "", flooded[_RELAY], "<=", 48, "MiB"),
        Row("Wake-ups of relay and keeper, idle", "", wakeups, "<=", 0, "a second"),
    ]
    return Result(rows, {"MiB idle": idle, "peak MiB under a flood": flooded})


def scaling(size: Size, folder: Path) -> Result:
    few, many = (inputs.plain(folder, size.flood_lines // 10 * factor) for factor in (1, 10))
    pairs = {
        "lines": [partial(_lines, text, outage=False) for text in (few, many)],
        "calls": [partial(_calls, size.calls * factor) for factor in (1, 10)],
        "backlog": [partial(_lines, text, outage=True) for text in (few, many)],
    }
    rows, figures = [], {}
    for what, (small, large) in pairs.items():
        tenfold = f"{what} x10"
        figures |= medians(size.scaling_repeats, {what: small, tenfold: large})
        for name, key, target in (("time", "s", _LINEAR), ("memory", "peak MiB", _FLAT)):
            growth = ratio(figures, key, tenfold, what)
            rows.append(Row(f"Ten times the {what}: {name}", "itself", growth, "<=", target))
    return Result(rows, figures)


def _lines(text: Input, outage: bool) -> Figures:
    """With `outage`, all the lines wait in the journal before the first is accepted."""
    with Trial(program("pour", OURS, text.path), _RAISED_LIMITS, outage) as trial:
        began, _written = trial.report(), trial.report()
        if outage:
            trial.end_outage()
        trial.report()
        peaks = trial.memory()
        seconds = trial.finish().require_lines(text.fingerprint) - began
    return _growth(text.fingerprint.lines, seconds, peaks)


def _calls(count: int) -> Figures:
    with Trial(program("repeat", "empty_call", count), _RAISED_LIMITS) as trial:
        began, _cpu, _delivered = trial.report(), trial.report(), trial.report()
        peaks = trial.memory()
        seconds = trial.finish().require_spans("execute_tool measured", count) - began
    return _growth(count, seconds, peaks)


def _growth(count: int, seconds: float, peaks: dict[str, float]) -> Figures:
    total = sum(peaks.values())
    return {"count": count, "s": seconds, "peak MiB": total, _RELAY_PEAK: peaks[_RELAY]}


def _context_switches(processes: list[psutil.Process]) -> int:
    threads = [psutil.Process(thread.id) for process in processes for thread in process.threads()]
    return sum(sum(thread.num_ctx_switches()) for thread in threads)
