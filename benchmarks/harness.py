"""What capture adds to a real harness's run, where neither the model nor the tools take time."""

import unittest
from functools import partial
from pathlib import Path

from benchmarks.plan import Figures, Result, Row, Size, medians, ratio
from benchmarks.programs import plain_line
from benchmarks.tally import Lost
from benchmarks.trial import Trial, program
from tests.harnesses.environments import python_with

_TIME = "s"
_CPU = "CPU s of the harness"


def inspect_eval(size: Size, folder: Path) -> Result:
    try:
        python = str(python_with("inspect"))
    except unittest.SkipTest as unavailable:
        raise RuntimeError(str(unavailable)) from None
    calls = size.eval_calls
    # Inspect keeps files of its own in both.
    settings = {"INSPECT_LOG_DIR": str(folder / "logs"), "XDG_DATA_HOME": str(folder / "data")}

    def run(mode: str) -> Figures:
        with Trial([python, *program("inspect_eval", calls, mode)[1:]], settings) as trial:
            figures = {_TIME: trial.report(), _CPU: trial.report()}
            tally = trial.finish()
            if mode == "watched":
                tally.require_spans("execute_tool echo", calls)
                tally.require_spans("echo", calls)
                # The others are from Inspect's own look at each sandbox.
                lines = [line for _, bodies in tally.output() for line in bodies if "step " in line]
                if sorted(lines) != [*map(plain_line, range(calls))]:
                    raise Lost(f"{calls} commands printed a line each, and {len(lines)} arrived")
        return figures

    figures = medians(size.eval_repeats, {mode: partial(run, mode) for mode in ("bare", "watched")})
    cost = ratio(figures, _TIME, "watched", "bare")
    row = Row(
        f"An Inspect eval of {calls} short tool calls", "without the package", cost, "<=", 1.06
    )
    return Result([row], figures)
