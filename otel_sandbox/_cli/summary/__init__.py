"""`otel-sandbox summary`: which results of a run to trust, and what failed."""

from __future__ import annotations

import argparse
import csv
import dataclasses
import gc
import io
import json
import re
import shutil
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path
from typing import Final

from otel_sandbox._cli import CommandError
from otel_sandbox._cli.summary.as_text import Screen
from otel_sandbox._cli.summary.sources import Sources
from otel_sandbox._console import Terminal, escaped, warn
from otel_sandbox._diagnosis.groups import time_of
from otel_sandbox.host._model import Rollout, values
from otel_sandbox.host._store.database import DatabaseError
from otel_sandbox.host._store.findings import Tally
from otel_sandbox.host._store.rollouts import rollouts_in

# Columns and rows: of a file or a pipe, and the least that a terminal is taken to have.
_PAGE: Final = (120, 60)
_SMALLEST_SCREEN: Final = (80, 24)
_PIPED_RERUN_CHARS: Final = 2000
_OBJECTS_PER_COLLECTION: Final = 50_000
_CSV_HEADER: Final = (
    *("rollout", "origin", "reason", "fingerprint", "new", "tool", "time", "cause"),
    *("example", "command", "worker", "trace_id", "span_id", "basis", "hidden"),
)
# Where a spreadsheet would see a formula begin. In many locales it also splits at semicolons.
_FORMULA: Final = re.compile(r'(^|[;\t])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if a source could not be read whole, or has dropped calls."
    parser.add_argument(
        "sources",
        nargs="*",
        type=Path,
        metavar="SOURCE",
        help="a journal, an export, a view's database, or a folder with those at any depth"
        " (default: where runs are kept)",
    )
    parser.add_argument(
        "--baseline",
        action="append",
        type=Path,
        metavar="SOURCE",
        help="an earlier run to compare with; may be repeated",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print every rollout and every group")
    form.add_argument("--csv", action="store_true", help="print a row for each failure")
    parser.add_argument("--rollouts", action="store_true", help="with --csv: for each rollout")


def main(arguments: argparse.Namespace) -> int:
    if sys.stdout is None:
        raise CommandError("standard output is closed")
    if arguments.rollouts and not (arguments.csv or arguments.json):
        raise CommandError("--rollouts goes with --csv")
    # Reading makes many objects and no cycles, so the collector's usual pace is wasted.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        with closing(Tally()) as tally, closing(Tally()) as earlier:
            sources = Sources()
            if not sources.read(arguments.sources, tally):
                return 1
            compares = arguments.baseline and sources.read(arguments.baseline, earlier)
            if arguments.baseline and not compares:
                warn("nothing of the baseline could be read, so nothing is compared")
            baseline = earlier if compares else None
            if arguments.json:
                _write_json(tally, baseline)
            elif arguments.csv:
                _write_csv(
                    _rollout_rows(tally) if arguments.rollouts else _failure_rows(tally, baseline)
                )
            else:
                _write_text(tally, baseline)
    except (sqlite3.Error, DatabaseError) as error:
        raise CommandError(f"cannot write temporary files ({error}): set TMPDIR") from None
    return 1 if sources.has_problems else 0


def _write_text(tally: Tally, baseline: Tally | None) -> None:
    terminal = Terminal(sys.stdout)
    screen = shutil.get_terminal_size() if sys.stdout.isatty() else _PAGE
    columns, rows = map(max, screen, _SMALLEST_SCREEN)
    wide = columns if sys.stdout.isatty() else _PIPED_RERUN_CHARS
    # The prompt takes a row.
    for line in Screen(tally, baseline, terminal, columns).lines(rows - 1, wide):
        terminal.line(line)


def _write_json(tally: Tally, baseline: Tally | None) -> None:
    """An item a line, without holding all the rollouts."""
    groups = tally.groups(baseline)
    counts = {"calls": tally.count_calls(), "failed": sum(group.count for group in groups)}
    print(json.dumps(counts | {"dropped": tally.dropped()._asdict()})[:-1], end="")
    for name, items in (("rollouts", rollouts_in(tally.db)), ("groups", groups)):
        print(f',\n"{name}": [', end="")
        for index, item in enumerate(items):
            print("," * bool(index) + "\n  " + json.dumps(values(item)), end="")
        print("\n]", end="")
    print("}")


def _write_csv(rows: Iterable[Iterable[object]]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(_cell, row) for row in rows)


def _rollout_rows(tally: Tally) -> Iterator[Iterable[object]]:
    yield (field.name for field in dataclasses.fields(Rollout))
    yield from (values(rollout).values() for rollout in rollouts_in(tally.db))


def _failure_rows(tally: Tally, baseline: Tally | None) -> Iterator[Iterable[object]]:
    new = {group.fingerprint for group in tally.groups(baseline) if group.new} if baseline else ()
    yield _CSV_HEADER
    for failure, command in tally.failures():
        place = failure.place
        when = datetime.fromtimestamp(time_of(place) / 1e9, timezone.utc)
        yield (
            *(place.rollout, failure.origin, failure.reason, failure.fingerprint),
            *(failure.fingerprint in new, place.tool, when.isoformat(timespec="milliseconds")),
            *(failure.cause, failure.example, command, place.worker),
            *(place.trace_id, place.span_id, failure.basis, failure.hidden),
        )


def _cell(value: object) -> object:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", escaped(value).lstrip("\t"))
    return str(value).lower() if isinstance(value, bool) else value
