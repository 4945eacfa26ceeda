"""What it costs to keep the head, key lines and tail of all that the worker reads from a child."""

from functools import partial
from pathlib import Path

from benchmarks.plan import Figures, Result, Row, Size, medians, ratio
from benchmarks.trial import Trial, program

_WAYS = {"chunks": "read(65536)", "lines": "line by line", "stream": "with asyncio"}
_TIME = "s"
_CPU = "CPU s of the reader"
_GROWTH = "MiB more at the peak"


def reading(size: Size, folder: Path) -> Result:
    def read(way: str, mode: str) -> Figures:
        with Trial(program("read_pipe", way, size.piped_bytes, mode)) as trial:
            figures = {_TIME: trial.report(), _GROWTH: trial.report(), _CPU: trial.report()}
            tally = trial.finish()
            if mode == "watched":
                tally.require_spans(name="sh", count=1)
        return figures

    modes = ("bare", "watched")
    trials = {f"{way} {mode}": partial(read, way, mode) for way in _WAYS for mode in modes}
    figures, rows = medians(size.repeats, trials), []
    for way, words in _WAYS.items():
        cost = ratio(figures, _TIME, f"{way} watched", f"{way} bare")
        rows.append(Row(f"Reading a child's pipe, {words}", "without the package", cost, "<=", 1.5))
    growth = max(figures[f"{way} watched"][_GROWTH] for way in _WAYS)
    rows.append(Row("Memory while reading that pipe", "before", growth, "<=", 16, "MiB"))
    return Result(rows, figures)
