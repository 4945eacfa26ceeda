"""One row for each failure, for a spreadsheet or a script."""

from __future__ import annotations

import csv
import re
from collections.abc import Container, Iterable
from datetime import datetime, timezone
from typing import Final, TextIO

from otel_sandbox._console import escaped
from otel_sandbox._diagnosis.groups import Failure, time_of

_HEADER: Final = (
    *("rollout", "origin", "reason", "fingerprint", "new", "tool", "time", "cause"),
    *("example", "command", "worker", "trace_id", "span_id"),
)
# Where a spreadsheet would see a formula begin. In many locales it also splits at semicolons.
_FORMULA: Final = re.compile(r'(^|[;\t])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def write_csv(failures: Iterable[tuple[Failure, str]], new: Container[str], out: TextIO) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_HEADER)
    for failure, command in failures:
        place = failure.place
        when = datetime.fromtimestamp(time_of(place) / 1e9, timezone.utc)
        cells = (
            *(place.rollout, failure.origin, failure.reason, failure.fingerprint),
            "true" if failure.fingerprint in new else "false",
            *(place.tool, when.isoformat(timespec="milliseconds"), failure.cause),
            *(failure.example, command, place.worker, place.trace_id, place.span_id),
        )
        writer.writerow(_FORMULA.sub(r"\1'", escaped(cell).lstrip("\t")) for cell in cells)
