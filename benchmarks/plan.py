"""How much each benchmark does, and what it gives back."""

import operator
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Figures = dict[str, float]

_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


class Size(NamedTuple):
    repeats: int
    lines: int
    log_lines: int
    prints: int  # below the default limit of one call's output
    calls: int
    children: int
    quiet_lines: int
    idle_seconds: float
    crashes: int


FULL = Size(5, 1_000_000, 1_000_000, 30_000, 2000, 200, 200, 3.0, 20)
QUICK = Size(1, 20_000, 10_000, 5000, 200, 20, 10, 0.5, 2)


@dataclass(frozen=True)
class Row:
    """One figure beside its target, such as `value >= 40`."""

    measure: str
    against: str
    value: float
    comparison: str
    target: float
    unit: str = "x"

    @property
    def met(self) -> bool:
        return _COMPARISONS[self.comparison](self.value, self.target)


@dataclass(frozen=True)
class Result:
    rows: list[Row]
    figures: Mapping[str, Figures] = field(default_factory=dict)  # by contender or case


def medians(
    repeats: int, trials: Mapping[str, Callable[[], Figures]], once: tuple[str, ...] = ()
) -> dict[str, Figures]:
    """Runs the trials in turn, so that a change in the machine's load meets them all.

    Those named in `once` are too slow to repeat, and run in the middle round.
    """
    runs: dict[str, list[Figures]] = {name: [] for name in trials}
    for round_number in range(repeats):
        for name, trial in trials.items():
            if name not in once or round_number == repeats // 2:
                runs[name].append(trial())
    return {
        name: {key: statistics.median(run[key] for run in done) for key in done[0]}
        | {"runs": len(done)}
        for name, done in runs.items()
    }


def ratio(figures: Mapping[str, Figures], key: str, of: str, to: str) -> float:
    return figures[of][key] / figures[to][key]
