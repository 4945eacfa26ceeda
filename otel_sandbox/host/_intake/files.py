"""Reads journal folders and exported files into the store, from where it last stopped."""

from __future__ import annotations

import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Final

from otel_sandbox._journal.errors import JournalError
from otel_sandbox._journal.folder import LANES, is_live, lane_end, run_id_of, runs_in
from otel_sandbox._journal.reader import Damage, LaneReader, merge
from otel_sandbox._journal.recover import closing_spans, missing_ends
from otel_sandbox._journal.runs import parts_of
from otel_sandbox._schema import Attr, Lines, Log, Record, record_uid
from otel_sandbox._settings import MIB
from otel_sandbox.host._intake import from_json
from otel_sandbox.host._intake.json_text import documents
from otel_sandbox.host._store.batch import Batch, MalformedError, TooLargeError, origin_of
from otel_sandbox.host._store.database import reading
from otel_sandbox.host._store.writer import Bookmark, Writer

_RECORDS_PER_BATCH: Final = 10_000
_TEXT_PER_BATCH: Final = 4 * MIB
# An unfinished last line in a file that changed this recently is not an error yet.
_WRITING_SECONDS: Final = 2.0
_FILE_PATTERNS: Final = ("*.jsonl", "*.json")


class Inputs:
    def __init__(self, database: Path, writer: Writer, closing: threading.Event) -> None:
        self._database = database
        self._writer = writer
        self._closing = closing
        self._lock = threading.Lock()
        self._seen: dict[Path, object] = {}  # what each looked like when it was read to its end

    def read(self, path: Path, complain: Callable[[str], None]) -> int:
        """Reads what is new, and returns how many runs and files there are."""
        try:
            runs = runs_in(path)
        except OSError as error:
            complain(f"cannot read {path}: {error.strerror}")
            return 0
        files = (
            [path] if path.is_file() else sorted(f for p in _FILE_PATTERNS for f in path.glob(p))
        )
        with self._lock:
            for item in (*runs, *files):
                try:
                    if item in files:
                        self._read_file(item, complain)
                    else:
                        self._read_run(item)
                except JournalError as error:
                    complain(str(error))
                except OSError as error:
                    complain(f"cannot read {item}: {error.strerror}")
        return len(runs) + len(files)

    def _place(self, name: str) -> str | None:
        with reading(self._database) as db:
            row = db.execute("SELECT place FROM bookmarks WHERE name = ?", (name,)).fetchone()
        return str(row["place"]) if row else None

    def _store(self, batch: Batch, bookmark: Bookmark | None = None) -> None:
        self._writer.submit(lambda: batch, bookmark, bulky=True).result()

    def _read_run(self, run: Path) -> None:
        parts = parts_of(run)
        ended = not any(map(is_live, parts))
        state = (ended, [lane_end(part, lane) for part in parts for lane in LANES])
        if self._seen.get(run) == state:
            return
        for part in parts:
            run_id = run_id_of(part)
            name = f"run {run_id} {part.resolve()}"
            positions = json.loads(self._place(name) or "{}")
            for batch in _batches(part, run_id, positions):
                self._store(batch, Bookmark(name, json.dumps(positions)))
                if self._closing.is_set():
                    return
        missing: list[Record] = [*closing_spans(run), *missing_ends(run)]
        if missing:
            batch = Batch()
            for record in missing:
                _add(batch, run_id_of(run), record)
            self._store(batch)
        self._seen[run] = state

    def _read_file(self, path: Path, complain: Callable[[str], None]) -> None:
        status = path.stat()
        state = (status.st_ino, status.st_size, status.st_mtime_ns)
        if self._seen.get(path) == state:
            return
        with path.open("rb") as file:
            # Known by its first document, so one that was replaced is read from its start.
            first = b"".join(document.text for document in islice(documents(file), 1))
            name = f"file {hashlib.sha256(first.strip()).hexdigest()} {path.resolve()}"
            offset, number = json.loads(self._place(name) or "[0, 0]")
            file.seek(offset)
            for document in documents(file):
                if self._closing.is_set():
                    return
                where = f"{path}, line {number + 1}"
                number += document.line_breaks
                try:
                    batch = from_json.decode_exported(document.text)
                except (MalformedError, TooLargeError) as error:
                    if document.is_last and time.time() - status.st_mtime < _WRITING_SECONDS:
                        return  # its writer may be in the middle of it
                    complain(f"{where}: {error}")
                    if document.is_last:
                        break
                else:
                    if batch.rejected:
                        complain(f"{where}: {batch.rejected} left out: {batch.rejection}")
                    self._store(batch, Bookmark(name, json.dumps([file.tell(), number])))
        self._seen[path] = state


def _batches(part: Path, run_id: str, positions: dict[str, int]) -> Iterator[Batch]:
    """`positions` is after each batch at the time that it is given."""
    batch, records, size = Batch(), 0, 0
    for entry in merge([LaneReader(part, lane, positions.get(lane, 0)) for lane in LANES]):
        record = entry.item.gap if isinstance(entry.item, Damage) else entry.item
        _add(batch, run_id, record)
        records += record.line_count if isinstance(record, Lines) else 1
        size += entry.position - positions.get(entry.lane, 0)
        positions[entry.lane] = entry.position
        if records >= _RECORDS_PER_BATCH or size >= _TEXT_PER_BATCH:
            yield batch
            batch, records, size = Batch(), 0, 0
    if records:
        yield batch


def _add(batch: Batch, run_id: str, record: Record) -> None:
    origin = origin_of(record.resource)
    if isinstance(record, Lines):
        batch.add_lines(origin, run_id, record)
    elif isinstance(record, Log):
        attributes = {**record.attributes, Attr.UID: record_uid(run_id, record.sequence)}
        batch.add_log(origin, record._replace(attributes=attributes))
    elif record.ids.trace_id and record.ids.span_id:
        batch.add_span(origin, record)
