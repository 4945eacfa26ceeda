"""How much each benchmark does, and what it gives back."""

import operator
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Figures = dict[str, float]

_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


class Size(NamedTuple):
    """The defaults keep a whole run under five minutes on two slow cores."""

    repeats: int = 3
    short_repeats: int = 3  # of trials so short that one hiccup of the machine decides each
    lines: int = 500_000
    log_lines: int = 250_000
    peer_lines: int = 50_000  # for the stock SDK, which is compared by its rate
    flood_lines: int = 400_000  # for memory and scaling
    piped_bytes: int = 250_000_000
    prints: int = 30_000  # below the default limit of one call's output
    calls: int = 1000
    children: int = 200
    eval_calls: int = 200
    eval_repeats: int = 1
    quiet_lines: int = 100
    idle_seconds: float = 3.0
    crashes: int = 3
    scaling_repeats: int = 1
    view_lines: int = 100_000
    view_workers: int = 10
    page_calls: int = 4000
    rollouts: int = 200


USUAL = Size()
FULL = Size(
    repeats=5,
    short_repeats=9,
    lines=1_000_000,
    log_lines=1_000_000,
    peer_lines=1_000_000,
    flood_lines=1_000_000,
    piped_bytes=1_000_000_000,
    calls=2000,
    eval_repeats=9,
    quiet_lines=200,
    crashes=20,
    scaling_repeats=3,
    view_lines=1_000_000,
    view_workers=50,
    page_calls=200_000,
    rollouts=10_000,
)
QUICK = Size(
    repeats=1,
    short_repeats=1,
    lines=20_000,
    log_lines=10_000,
    peer_lines=10_000,
    flood_lines=20_000,
    piped_bytes=20_000_000,
    prints=5000,
    calls=200,
    children=20,
    eval_calls=20,
    quiet_lines=10,
    idle_seconds=0.5,
    crashes=2,
    view_lines=20_000,
    rollouts=100,
)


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
