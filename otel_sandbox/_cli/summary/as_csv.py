"""One row for each failure or each rollout, for a spreadsheet or a script."""

from __future__ import annotations

import csv
import dataclasses
import re
from collections.abc import Container, Iterable
from datetime import datetime, timezone
from typing import Final, TextIO

from otel_sandbox._console import escaped
from otel_sandbox._diagnosis.groups import time_of
from otel_sandbox.host import Rollout
from otel_sandbox.host._store.tally import Counted

_HEADER: Final = (
    *("rollout", "origin", "reason", "fingerprint", "new", "tool", "time", "cause"),
    *("example", "command", "worker", "trace_id", "span_id", "basis", "hidden"),
)
# Where a spreadsheet would see a formula begin. In many locales it also splits at semicolons.
_FORMULA: Final = re.compile(r'(^|[;\t])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def write_failures(failures: Iterable[Counted], new: Container[str], out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_HEADER)
    for failure, command, _ in failures:
        place = failure.place
        when = datetime.fromtimestamp(time_of(place) / 1e9, timezone.utc)
        cells = (
            *(place.rollout, failure.origin, failure.reason, failure.fingerprint),
            *(failure.fingerprint in new, place.tool, when.isoformat(timespec="milliseconds")),
            *(failure.cause, failure.example, command, place.worker),
            *(place.trace_id, place.span_id, failure.basis, failure.hidden),
        )
        writer.writerow(map(_cell, cells))


def write_rollouts(rollouts: Iterable[Rollout], out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(field.name for field in dataclasses.fields(Rollout))
    writer.writerows(map(_cell, dataclasses.astuple(rollout)) for rollout in rollouts)


def _cell(value: object) -> object:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", escaped(value).lstrip("\t"))
    return str(value).lower() if isinstance(value, bool) else value
