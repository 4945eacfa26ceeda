"""What a summary says of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.groups import Failure, FailureGroup, grouped
from otel_sandbox.host._store import findings
from otel_sandbox.host._store.rollouts import rollout_label
from otel_sandbox.host._store.tally import Dropped, Tally

# No line of text has room for more.
_NAMED: Final = 100


class Names(NamedTuple):
    first: list[str]
    total: int


class Cause(NamedTuple):
    """The rollouts to rerun that have one verdict for one failure."""

    verdict: str
    reason: str
    why: str
    example: str
    rollouts: Names


@dataclass(frozen=True, slots=True)
class Totals:
    calls: int
    verdicts: Counter[str]
    mean_reward: float | None
    mean_valid_reward: float | None
    rewarded: int
    to_rerun: Names
    causes: list[Cause]
    groups: list[FailureGroup]
    missing: dict[str, int]  # by fingerprint: in how many tasks, where that is several
    commands: dict[str, str]  # by fingerprint: the latest that is recorded
    dropped: Dropped
    baseline: Totals | None

    @property
    def rollouts(self) -> int:
        return self.verdicts.total()

    @property
    def replaced(self) -> int:
        """Those that need no rerun, since a later attempt is valid."""
        return self.verdicts["invalid"] + self.verdicts["suspect"] - self.to_rerun.total

    @property
    def failed(self) -> int:
        return sum(group.count for group in self.groups)


def totals_of(tally: Tally, baseline: Totals | None = None) -> Totals:
    commands: dict[str, str] = {}

    def failures() -> Iterator[Failure]:
        for failure, command, _ in tally.failures():
            if command:
                commands[failure.fingerprint] = command
            yield failure

    groups = grouped(failures())
    if baseline is not None:
        known = {group.fingerprint for group in baseline.groups}
        groups = [replace(group, new=group.fingerprint not in known) for group in groups]
    causes = findings.causes(tally.db)

    def names(total: int, cause: findings.Cause | None = None) -> Names:
        rows = findings.to_rerun(tally.db, _NAMED, cause)
        return Names([rollout_label(tally.db, row) for row in rows], total)

    return Totals(
        tally.count_calls(),
        *findings.scores(tally.db),
        names(sum(cause.total for cause in causes)),
        [Cause(c.verdict, c.reason, c.why, c.example, names(c.total, c)) for c in causes],
        groups,
        findings.lacking(tally.db, "count(DISTINCT task)"),
        commands,
        tally.dropped(),
        baseline,
    )
