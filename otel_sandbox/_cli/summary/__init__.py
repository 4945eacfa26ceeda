"""`otel-sandbox summary`: which results of a run to trust, and what failed."""

from __future__ import annotations

import argparse
import dataclasses
import io
import json
import shutil
import sqlite3
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Final

from otel_sandbox._cli import CommandError
from otel_sandbox._cli.summary.as_csv import write_failures, write_rollouts
from otel_sandbox._cli.summary.as_text import write_summary
from otel_sandbox._cli.summary.notices import Notices
from otel_sandbox._cli.summary.sources import Sources
from otel_sandbox._cli.summary.totals import Totals, totals_of
from otel_sandbox._console import Terminal, counted
from otel_sandbox._journal.runs import default_places
from otel_sandbox._settings import variable
from otel_sandbox.host._store.database import DatabaseError
from otel_sandbox.host._store.rollouts import rollouts_in
from otel_sandbox.host._store.tally import Tally

# Columns and rows: of a file or a pipe, and the least that a terminal is taken to have.
_PAGE: Final = (120, 60)
_SMALLEST_SCREEN: Final = (80, 24)
_PIPED_RERUN_CHARS: Final = 2000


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
    notices = Notices()
    try:
        with ExitStack() as cleanup:
            if (tally := _read(arguments.sources, notices, cleanup)) is None:
                return 1
            earlier = _read(arguments.baseline, notices, cleanup) if arguments.baseline else None
            if arguments.baseline and earlier is None:
                notices.note("nothing of the baseline could be read, so nothing is compared")
            _write(totals_of(tally, totals_of(earlier) if earlier else None), tally, arguments)
    except (sqlite3.Error, DatabaseError) as error:
        raise CommandError(f"cannot write temporary files ({error}): set TMPDIR") from None
    return 1 if notices.problems else 0


def _read(paths: Sequence[Path], notices: Notices, cleanup: ExitStack) -> Tally | None:
    """None if nothing could be read."""
    sources = Sources(notices)
    with notices.progress(lambda: "Looking for journals, exports and databases"):
        if paths:
            sources.find(paths)
        else:
            sources.find_in(default_places())
    tally = cleanup.enter_context(closing(Tally()))
    if not sources.add_to(tally):
        return None
    lines, spans, failed = tally.dropped()
    if spans or failed:
        amount = f"{counted(spans, 'span')} and {counted(lines, 'line')}"
        notices.problem(
            f"{amount} were dropped, with {counted(failed, 'failed call')}."
            f" To keep more, raise {variable('journal_limit')} or send to a collector"
        )
    elif lines:
        notices.note(f"{counted(lines, 'line')} of output were dropped, and no calls")
    return tally


def _write(totals: Totals, tally: Tally, arguments: argparse.Namespace) -> None:
    if arguments.json:
        counts = {"calls": totals.calls, "failed": totals.failed}
        print(json.dumps(counts | {"dropped": totals.dropped._asdict()})[:-1], end="")
        _write_list("rollouts", rollouts_in(tally.db))
        _write_list("groups", totals.groups)
        print("}")
    elif arguments.csv:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if arguments.rollouts:
            write_rollouts(rollouts_in(tally.db), sys.stdout)
        else:
            new = {group.fingerprint for group in totals.groups if group.new}
            write_failures(tally.failures(), new, sys.stdout)
    else:
        screen = shutil.get_terminal_size() if sys.stdout.isatty() else _PAGE
        columns, rows = map(max, screen, _SMALLEST_SCREEN)
        wide = columns if sys.stdout.isatty() else _PIPED_RERUN_CHARS
        # The prompt takes a row.
        write_summary(totals, Terminal(sys.stdout), columns, rows - 1, wide)


def _write_list(name: str, items: Iterable[Any]) -> None:
    """A member of a JSON object, an item a line, without holding them all."""
    print(f',\n"{name}": [', end="")
    for index, item in enumerate(items):
        values = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        print("," * bool(index) + "\n  " + json.dumps(values), end="")
    print("\n]", end="")
