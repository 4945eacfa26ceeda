"""What a summary says of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.groups import Failure, FailureGroup, grouped
from otel_sandbox._diagnosis.verdicts import LACKS_IN_IMAGE, SEVERAL_TASKS
from otel_sandbox.host._store.rollouts import IS_LISTED, ROLLOUTS, rollout_label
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
    def failed(self) -> int:
        return sum(group.count for group in self.groups)


def totals_of(tally: Tally, baseline: Totals | None = None) -> Totals:
    commands: dict[str, str] = {}
    tasks: dict[str, set[tuple[str, str]]] = {}

    def failures() -> Iterator[Failure]:
        for failure, command, task in tally.failures():
            if command:
                commands[failure.fingerprint] = command
            if failure.reason in LACKS_IN_IMAGE:
                tasks.setdefault(failure.fingerprint, set()).add((failure.place.rollout, task))
            yield failure

    groups = grouped(failures())
    if baseline is not None:
        known = {group.fingerprint for group in baseline.groups}
        groups = [replace(group, new=group.fingerprint not in known) for group in groups]
    listed = f"FROM rollouts WHERE {IS_LISTED}"
    verdicts = tally.db.execute(f"SELECT verdict, count(*) {listed} GROUP BY 1")
    of_all, of_valid = tally.db.execute(
        f"SELECT avg(reward), avg(CASE verdict WHEN 'valid' THEN reward END) {listed}"
    ).fetchone()
    return Totals(
        tally.count_calls(),
        Counter(dict(map(tuple, verdicts))),
        of_all,
        of_valid,
        *_to_rerun(tally),
        groups,
        {key: len(some) for key, some in tasks.items() if len(some) >= SEVERAL_TASKS},
        commands,
        tally.dropped(),
        baseline,
    )


def _to_rerun(tally: Tally) -> tuple[Names, list[Cause]]:
    everyone = Names([], 0)
    causes: dict[tuple[str, str], Cause] = {}
    for row in tally.db.execute(f"{ROLLOUTS} AND rerun ORDER BY verdict, start_ns, name"):
        key = (row["verdict"], row["fingerprint"])
        facts = (row[name] for name in ("verdict", "reason", "why", "example"))
        cause = causes.get(key) or Cause._make((*facts, Names([], 0)))
        label = rollout_label(tally.db, row) if cause.rollouts.total < _NAMED else ""
        everyone = _with(everyone, label)
        causes[key] = cause._replace(rollouts=_with(cause.rollouts, label))
    return everyone, sorted(causes.values(), key=lambda c: (c.verdict, -c.rollouts.total))


def _with(names: Names, label: str) -> Names:
    if names.total < _NAMED:
        names.first.append(label)
    return names._replace(total=names.total + 1)
