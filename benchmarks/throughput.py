"""Lines a second, from the first write to the arrival of the last line.

The clock starts once a contender is set up; `startup` measures that part. CPU time and memory
cover every process of the contender over its whole life.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.inputs import Input
from benchmarks.plan import Figures, Result, Row, Size, medians, ratio
from benchmarks.programs import BASELINE, OURS, WURLITZER
from benchmarks.trial import Trial, program

# wurlitzer feeds the same SDK as the baseline, and the same input would take it as long again.
_WURLITZER_SHARE = 5


def plain(size: Size, folder: Path) -> Result:
    given = _inputs(partial(inputs.plain, folder), size.lines, size)
    return _compare("Lines a second, plain", 39, size, given)


def logs(size: Size, folder: Path) -> Result:
    given = _inputs(partial(inputs.real_logs, folder), size.log_lines, size)
    return _compare("Lines a second, build and test logs", 20, size, given)


def _inputs(make: Callable[[int], Input], lines: int, size: Size) -> dict[str, Input]:
    """The peers are compared by their rates, and may get fewer lines."""
    counts = {
        OURS: lines,
        BASELINE: min(size.peer_lines, lines),
        WURLITZER: min(size.peer_lines, lines) // _WURLITZER_SHARE,
    }
    made = {count: make(count) for count in set(counts.values())}
    return {name: made[count] for name, count in counts.items()}


def _compare(measure: str, target: float, size: Size, given: dict[str, Input]) -> Result:
    trials = {name: partial(_pour, name, text) for name, text in given.items()}
    figures = medians(size.repeats, trials, once=(BASELINE, WURLITZER))
    speed = ratio(figures, "lines/s", OURS, BASELINE)
    return Result([Row(measure, "the stock SDK", speed, ">=", target)], figures)


def _pour(contender: str, text: Input) -> Figures:
    with Trial(program("pour", contender, text.path)) as trial:
        began, _written, _delivered = trial.report(), trial.report(), trial.report()
        memory = trial.memory()
        seconds = trial.finish().require_lines(text.fingerprint) - began
    return {
        "lines delivered": text.fingerprint.lines,
        "lines/s": text.fingerprint.lines / seconds,
        "CPU s": trial.cpu,
        "peak MiB": sum(memory.values()),
    }
