"""Saves the records of a played sandbox as a journal, or as exported files."""

from otel_sandbox._journal.writer import JournalWriter
from otel_sandbox._otlp.json_lines import JsonLinesWriter
from otel_sandbox._schema import Span
from otel_sandbox._settings import Settings


def _refuse(warning):
    raise AssertionError(warning)


def save_journal(sandbox, folder):
    run = folder / sandbox.run_id
    with JournalWriter(Settings(), sandbox.run_id, _refuse, directory=run) as writer:
        for record in sandbox.unsent:
            writer.append(record)
    return run


def save_export(sandbox, folder):
    """Returns the file of logs and the file of traces."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {signal: folder / f"{sandbox.run_id}-{signal}.jsonl" for signal in ("logs", "traces")}
    for signal, path in paths.items():
        with path.open("wb") as file:
            writer = JsonLinesWriter(signal, sandbox.run_id, file.write)
            for record in sandbox.unsent:
                if isinstance(record, Span) == (signal == "traces"):
                    writer.add(record)
            writer.flush()
    return tuple(paths.values())
