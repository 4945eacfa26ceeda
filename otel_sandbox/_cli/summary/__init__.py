"""`otel-sandbox summary`: the failures of a whole run, grouped by why. It changes no source."""

from __future__ import annotations

import argparse
import dataclasses
import io
import json
import shutil
import signal
import sqlite3
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Final

from otel_sandbox._cli._errors import CommandError
from otel_sandbox._cli.summary.as_csv import write_csv
from otel_sandbox._cli.summary.as_text import write_summary
from otel_sandbox._cli.summary.notices import Notices
from otel_sandbox._cli.summary.sources import Sources
from otel_sandbox._cli.summary.totals import Totals, totals_of
from otel_sandbox._console import Terminal
from otel_sandbox._journal.runs import default_places
from otel_sandbox.host._store.database import DatabaseError
from otel_sandbox.host._store.tally import Tally

# Columns and rows: of a file or a pipe, and the least that a terminal is taken to have.
_PAGE: Final = (120, 40)
_SMALLEST_SCREEN: Final = (80, 24)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if a source could not be read whole. Failed calls do not count."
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
    form.add_argument("--json", action="store_true", help="print every group, with its rollouts")
    form.add_argument("--csv", action="store_true", help="print a row for each failure")


def main(arguments: argparse.Namespace) -> int:
    if sys.stdout is None:
        raise CommandError("standard output is closed")
    # The temporary store is as large as the run, and must not be left behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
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
    try:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="otel-sandbox-summary-"))
    except OSError as error:
        raise CommandError(f"cannot write temporary files ({error.strerror}): set TMPDIR") from None
    tally = cleanup.enter_context(closing(Tally(Path(folder, "tally.db"))))
    return tally if sources.add_to(tally) else None


def _write(totals: Totals, tally: Tally, arguments: argparse.Namespace) -> None:
    if arguments.json:
        groups = [dataclasses.asdict(group) for group in totals.groups]
        document = {"calls": totals.calls, "failed": totals.failed, "groups": groups}
        print(json.dumps(document, indent=2))
    elif arguments.csv:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        write_csv(tally.failures(), {g.fingerprint for g in totals.groups if g.new}, sys.stdout)
    else:
        screen = shutil.get_terminal_size() if sys.stdout.isatty() else _PAGE
        columns, rows = map(max, screen, _SMALLEST_SCREEN)
        write_summary(totals, Terminal(sys.stdout), columns, rows - 1)  # The prompt takes one.
