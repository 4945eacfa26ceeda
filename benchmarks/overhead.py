"""What the worker pays for a print, a tool call and a child, in CPU time."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.plan import Figures, Result, Row, Size, medians, ratio
from benchmarks.tally import Tally
from benchmarks.trial import Trial, program

_COST = "CPU µs each"


def prints(size: Size, folder: Path) -> Result:
    written = inputs.plain(folder, size.prints).fingerprint
    check = partial(Tally.require_lines, written=written)
    cases = {"print_flushed": None, "print_in_call": check, "print_in_overlap": check}
    figures = _costs(size, size.prints, cases)
    alone, overlapping = (ratio(figures, _COST, case, "print_flushed") for case in list(cases)[1:])
    against = "print(flush=True) to a pipe"
    rows = [
        Row("print() in a call", against, alone, "<=", 1.3),
        Row("print() while calls overlap", against, overlapping, "<=", 3),
    ]
    return Result(rows, figures)


def calls(size: Size, folder: Path) -> Result:
    check = partial(Tally.require_spans, name="execute_tool measured", count=size.calls)
    cases = {"bare_span": None, "empty_call": check, "recorded_command": check}
    figures = _costs(size, size.calls, cases)
    cost = ratio(figures, _COST, "empty_call", "bare_span")
    return Result([Row("An empty tool_call", "an SDK span, no processor", cost, "<=", 4)], figures)


def children(size: Size, folder: Path) -> Result:
    check = partial(Tally.require_spans, name="echo", count=size.children + 1)
    figures = _costs(size, size.children, {"child_in_bare_span": None, "child_in_call": check})
    cost = ratio(figures, _COST, "child_in_call", "child_in_bare_span")
    return Result([Row("A piped child in a call", "one in an SDK span", cost, "<=", 3)], figures)


def _costs(
    size: Size, count: int, checks: dict[str, Callable[[Tally], object] | None]
) -> dict[str, Figures]:
    """`checks` has each case of `programs.repeat`, with the proof that it was recorded."""

    def cost(case: str) -> Figures:
        with Trial(program("repeat", case, count)) as trial:
            _began, cpu = trial.report(), trial.report()
            tally = trial.finish()
            if check := checks[case]:
                check(tally)
        return {_COST: cpu / count * 1e6, "CPU s of all": trial.cpu}

    return medians(size.short_repeats, {case: partial(cost, case) for case in checks})
