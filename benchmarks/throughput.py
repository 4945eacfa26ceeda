"""Lines a second, from the first write to the arrival of the last line.

The clock starts once a contender is set up; `startup` measures that part. CPU time and memory
cover every process of the contender over its whole life.
"""

from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.inputs import Input
from benchmarks.plan import Figures, Result, Row, Size, medians, ratio
from benchmarks.programs import BASELINE, OURS, WURLITZER
from benchmarks.trial import Trial, program

# wurlitzer feeds the same SDK as the baseline, and the whole input would take it as long again.
_WURLITZER_SHARE = 5


def plain(size: Size, folder: Path) -> Result:
    whole, part = (inputs.plain(folder, size.lines // n) for n in (1, _WURLITZER_SHARE))
    return _compare("Lines a second, plain", 40, size, whole, part)


def logs(size: Size, folder: Path) -> Result:
    whole, part = (inputs.real_logs(folder, size.log_lines // n) for n in (1, _WURLITZER_SHARE))
    return _compare("Lines a second, build and test logs", 15, size, whole, part)


def _compare(measure: str, target: float, size: Size, whole: Input, part: Input) -> Result:
    given = {OURS: whole, BASELINE: whole, WURLITZER: part}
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
