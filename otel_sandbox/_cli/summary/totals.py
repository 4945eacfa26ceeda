"""What a summary says of a run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from otel_sandbox._diagnosis.groups import Failure, FailureGroup, grouped
from otel_sandbox.host._store.tally import Tally


@dataclass(frozen=True, slots=True)
class Totals:
    calls: int
    rollouts: int
    groups: list[FailureGroup]
    commands: dict[str, str]  # by fingerprint: the latest that is recorded
    baseline: Totals | None

    @property
    def failed(self) -> int:
        return sum(group.count for group in self.groups)


def totals_of(tally: Tally, baseline: Totals | None = None) -> Totals:
    commands: dict[str, str] = {}

    def failures() -> Iterator[Failure]:
        for failure, command in tally.failures():
            if command:
                commands[failure.fingerprint] = command
            yield failure

    groups = grouped(failures())
    if baseline is not None:
        known = {group.fingerprint for group in baseline.groups}
        groups = [replace(group, new=group.fingerprint not in known) for group in groups]
    return Totals(tally.count_calls(), tally.count_rollouts(), groups, commands, baseline)
