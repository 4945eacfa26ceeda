"""`otel-sandbox replay`: deliver what the journals still hold."""

from __future__ import annotations

import argparse
import functools
import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from otel_sandbox import _settings
from otel_sandbox._cli import CommandError
from otel_sandbox._console import counted, progress, warn
from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import SenderBusy, identify
from otel_sandbox._journal.reader import Backlog, is_delivered, unacknowledged
from otel_sandbox._journal.recover import close_abandoned, closing_spans, lacking
from otel_sandbox._journal.runs import find_runs, new_run_id
from otel_sandbox._journal.writer import JournalWriter
from otel_sandbox._otlp import endpoint
from otel_sandbox._otlp.notices import amounts
from otel_sandbox._otlp.sender import Sender
from otel_sandbox._schema import Record, Span
from otel_sandbox._settings import Settings


def add_directory(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        metavar="DIR",
        help="one run's folder, or the folder that holds runs (default: where runs are kept)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_directory(parser)
    parser.add_argument(
        "--timeout",
        default="15s",  # Longer than a request may take by default.
        metavar="DURATION",
        help="give up after this long without an acknowledgement (default: %(default)s)",
    )


def runs_by_id(directory: str | None) -> dict[str, list[Path]]:
    """Each run's folders, oldest run first."""
    runs: dict[str, list[Path]] = {}
    try:
        for folder in find_runs(directory):
            runs.setdefault(identify(folder).run_id, []).append(folder)
    except JournalError as error:
        raise CommandError(str(error)) from None
    return runs


def main(arguments: argparse.Namespace) -> int:
    replay = _Replay(_settings.parse("exit_timeout", arguments.timeout, "--timeout"))
    runs = runs_by_id(arguments.directory)
    status = 0
    for run_id, parts in runs.items():
        try:
            if not replay.deliver(run_id, parts):
                status = 1
        except JournalError as error:
            replay.warn(str(error))
            status = 1
    if status == 0:
        print(f"nothing is left to deliver in {counted(len(runs), 'run')}")
    return status


class _Replay:
    def __init__(self, quiet_timeout: float) -> None:
        self._quiet_timeout = quiet_timeout
        self._settings = _settings.load(os.environ)
        self._environ = dict(os.environ)
        self.warn = functools.cache(warn)  # Each message once, however many runs meet its cause.
        # Why a signal is not sent: it is switched off, or an earlier run waited for it in vain.
        self._skipped = {
            signal: reason
            for signal in endpoint.SIGNALS
            if (reason := endpoint.load(signal, os.environ).off)
        }

    def deliver(self, run_id: str, parts: Sequence[Path]) -> bool:
        """Whether nothing of the run is left, and nothing was given up."""
        folders = list(parts)
        sender = Sender(lambda: folders, self._environ, self.warn, in_time_order=True)
        with ExitStack() as scratch:
            try:
                sender.claim()
                is_closed = self._close_spans(run_id, folders, scratch)
                if all(map(is_delivered, folders)):
                    return is_closed
                return self._send(run_id, folders, sender) and is_closed
            except SenderBusy:
                if all(map(is_delivered, folders)):
                    return True
                raise
            finally:
                sender.stop()

    def _close_spans(self, run_id: str, folders: list[Path], scratch: ExitStack) -> bool:
        """The ends of a read-only run's spans go in a temporary journal, added to `folders`."""
        try:
            if os.access(folders[-1], os.W_OK):
                closed = close_abandoned(folders[0], self.warn, self._settings)
            else:
                closed = closing_spans(folders[0], self._settings)
                if records := lacking(folders[0], closed):
                    folders.append(self._journal_of(records, scratch))
        except (JournalError, OSError) as error:
            self.warn(str(error))
            return False
        if closed:
            print(f"{run_id}: closed {counted(len(closed), 'span')} that the run left open")
        return True

    def _journal_of(self, records: Sequence[Record], scratch: ExitStack) -> Path:
        root = scratch.enter_context(tempfile.TemporaryDirectory())
        with JournalWriter(Settings(dir=root), new_run_id(), self.warn) as writer:
            for record in records:
                writer.append(record)
        owed = sum(isinstance(r, Span) and not r.exported_by_application for r in records)
        if unacknowledged(writer.directory).spans < owed:
            raise JournalError(f"there is no room in {root} for the spans of a read-only run")
        return writer.directory

    def _send(self, run_id: str, parts: Sequence[Path], sender: Sender) -> bool:
        backlog = Backlog.total(map(unacknowledged, parts))
        owed = {"logs": backlog.logs, "traces": backlog.spans}

        def words() -> str:
            totals, total = sender.totals(), sum(owed.values())
            return f"{run_id}: {min(totals.logs + totals.spans, total)} of {total} records sent"

        sender.start()
        with progress(words, also_in_log=True):
            undelivered = sender.finish(math.inf, self._quiet_timeout)
        totals = sender.totals()
        if totals.logs or totals.spans:
            print(f"{run_id}: delivered {amounts(totals.logs, totals.spans)}", flush=True)
        if totals.damaged_bytes:
            self.warn(f"{run_id}: {totals.damaged_bytes} damaged bytes could not be read")

        left = {"logs": undelivered.logs, "traces": undelivered.spans}
        left |= {signal: owed[signal] for signal in self._skipped}
        if any(left.values()):
            skips = (reason for signal, reason in self._skipped.items() if left[signal])
            why = "; ".join(dict.fromkeys(filter(None, (undelivered.why, *skips))))
            self.warn(f"{amounts(*left.values())} left in {parts[0]}{f': {why}' if why else ''}")
        for signal in undelivered.unreachable:
            self._skipped[signal] = "not tried, after the failure above"
            self._environ[f"OTEL_{signal.upper()}_EXPORTER"] = "none"
        return not (any(left.values()) or totals.given_up)
