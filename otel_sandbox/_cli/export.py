"""`otel-sandbox export`: a journal as OTLP JSON Lines files, for a sandbox with no network."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from otel_sandbox import _settings
from otel_sandbox._cli import CommandError
from otel_sandbox._cli.replay import add_directory, runs_by_id
from otel_sandbox._console import warn
from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import run_id_of
from otel_sandbox._journal.reader import Damage, read_run
from otel_sandbox._journal.recover import closing_spans, missing_ends
from otel_sandbox._otlp.endpoint import Signal
from otel_sandbox._otlp.json_lines import JsonLinesWriter
from otel_sandbox._otlp.notices import amounts
from otel_sandbox._schema import Attr, Record, Span
from otel_sandbox._settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_directory(parser)
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FOLDER", help="where the files go"
    )


def main(arguments: argparse.Namespace) -> int:
    settings = _settings.load(os.environ)
    status = 0
    for parts in runs_by_id(arguments.directory).values():
        try:
            _export(parts, arguments.out, settings)
        except JournalError as error:
            warn(str(error))
            status = 1
        except OSError as error:
            raise CommandError(f"cannot write in {arguments.out}: {error.strerror}") from None
    return status


def _export(parts: Sequence[Path], folder: Path, settings: Settings) -> None:
    run_id = run_id_of(parts[0])
    folder.mkdir(parents=True, exist_ok=True)
    with _file(folder, run_id, "logs") as logs, _file(folder, run_id, "traces") as traces:
        for record in _records(parts, settings):
            (traces if isinstance(record, Span) else logs).add(record)
    if overlong := logs.overlong + traces.overlong:
        warn(f"{overlong} of the lines of {run_id} hold one record of over 1 MB each")
    print(f"{run_id}: wrote {amounts(logs.count, traces.count)} to {folder}")


def _records(parts: Sequence[Path], settings: Settings) -> Iterator[Record]:
    """All of the run, delivered or not, and an end for each span and worker that lacks one."""
    from_application = set()
    damaged_bytes = 0
    for item in (item for part in parts for item in read_run(part)):
        if isinstance(item, Damage):
            damaged_bytes += item.size
            yield item.gap
        elif not isinstance(item, Span):
            yield item
        elif item.end_ns and not (Attr.RESENT in item.attributes and item.ids in from_application):
            if item.exported_by_application:
                from_application.add(item.ids)
            yield item
    yield from closing_spans(parts[0], settings)
    yield from missing_ends(parts[0])
    if damaged_bytes:
        warn(f"{damaged_bytes} bytes of {parts[0]} are damaged or removed; gap records say where")


@contextmanager
def _file(folder: Path, run_id: str, signal: Signal) -> Iterator[JsonLinesWriter]:
    """Appears whole or not at all, for a Collector may be watching the folder."""
    path = folder / f"{run_id}-{signal}.jsonl"
    draft = folder / f".{path.name}.{os.getpid()}"
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            writer = JsonLinesWriter(signal, run_id, file.write)
            yield writer
            writer.flush()
        if writer.count:
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
