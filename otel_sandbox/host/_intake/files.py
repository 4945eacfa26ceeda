"""Reads journal folders and exported files into the store, from where it last stopped."""

from __future__ import annotations

import gzip
import hashlib
import json
import os
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Final, cast

from otel_sandbox._console import counted
from otel_sandbox._console import size as size_words
from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import LANES, is_live, is_run, lane_end, run_id_of
from otel_sandbox._journal.reader import DAMAGE_WORDS, Damage, LaneReader, merge
from otel_sandbox._journal.recover import closing_spans, missing_ends
from otel_sandbox._journal.runs import parts_of
from otel_sandbox._schema import Lines, Record
from otel_sandbox._settings import MIB
from otel_sandbox.host._intake.from_json import decode_exported, documents
from otel_sandbox.host._store.batch import Batch, MalformedError, TooLargeError
from otel_sandbox.host._store.database import reading
from otel_sandbox.host._store.writer import Bookmark, Writer

_RECORDS_PER_BATCH: Final = 10_000
_TEXT_PER_BATCH: Final = 4 * MIB
# An unfinished last line in a file that changed this recently is not an error yet.
_WRITING_SECONDS: Final = 2.0
# Also as logrotate leaves it.
_EXPORT_NAME: Final = re.compile(r".*\.jsonl?(?:[.-]\d[\d._T-]*)?(?:\.gz)?", re.DOTALL)
_OTLP_KEY: Final = re.compile(rb'"resource_?(?:logs|spans|metrics)"', re.IGNORECASE)
# More than a line of an export, so one whose start was cut off is still known.
SEARCHED_BYTES: Final = 2 * MIB
_SKIPPED_NAMED: Final = 3
_GZIP: Final = b"\x1f\x8b"
UNPACKING_ERRORS: Final = (EOFError, gzip.BadGzipFile, zlib.error)
# Full of JSON that is no export.
_SKIPPED_FOLDERS: Final = frozenset((".git", ".venv", "node_modules"))
# Of a file, this much before the bookmark must be unchanged for reading to go on from there.
_CHECKED_BYTES: Final = 64 * 1024
# Journals and files whose last batch is not waited for, so that many small ones share a commit.
_MAX_PENDING: Final = 32


class Progress:
    """What the page says of loading. Each field is replaced whole, so any thread may read it."""

    def __init__(self) -> None:
        self.loading: tuple[int, int] | None = None  # journals and files: read, and in all
        self.problems: dict[Path, list[str]] = {}  # by the path that was given


def is_export_name(name: str) -> bool:
    return bool(_EXPORT_NAME.fullmatch(name))


def is_export(start: bytes) -> bool:
    """By a file's first `SEARCHED_BYTES`."""
    return bool(_OTLP_KEY.search(start))


def skipped_words(paths: Sequence[object], why: str) -> str:
    names = ", ".join(map(str, paths[:_SKIPPED_NAMED])) + ", ..." * (len(paths) > _SKIPPED_NAMED)
    return f"skipped {counted(len(paths), 'file')}, {why}: {names}"


def first_of(problems: Sequence[str]) -> str:
    return problems[0] + f" (and {len(problems) - 1:,} more)" * (len(problems) > 1)


def open_export(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        is_zipped = file.read(len(_GZIP)) == _GZIP
    return cast(BinaryIO, gzip.open(path)) if is_zipped else path.open("rb")


def sources_in(
    path: Path, complain: Callable[[str], None], takes: Callable[[str], bool] = is_export_name
) -> list[Path]:
    """The runs and exported files at `path`, or at any depth below it."""
    if path.is_file() or is_run(path):
        return [path]
    found, visited = [], set()

    def unreadable(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            complain(f"cannot read {error.filename}: {error.strerror}")

    for folder, folders, files in os.walk(path, onerror=unreadable, followlinks=True):
        real = os.path.realpath(folder)
        is_new, is_journal = real not in visited, is_run(Path(folder))
        visited.add(real)
        folders[:] = sorted(set(folders) - _SKIPPED_FOLDERS) if is_new and not is_journal else ()
        if is_new and is_journal:
            found.append(Path(folder))
        elif is_new:
            found += (Path(folder, name) for name in sorted(files) if takes(name))
    return found


class Inputs:
    def __init__(self, database: Path, writer: Writer, closing: threading.Event) -> None:
        self.progress = Progress()
        self._database = database
        self._writer = writer
        self._closing = closing
        self._lock = threading.Lock()
        self._seen: dict[Path, object] = {}  # what each looked like when it was read to its end
        self._problems: dict[Path, list[str]] = {}  # of each, for as long as they hold
        self._foreign: set[Path] = set()  # other programs' files
        self._pending: dict[Path, Future[None]] = {}

    def read(self, path: Path) -> list[str]:
        """Stores what is new. Returns a sentence for each thing that it could not read."""
        problems: list[str] = []
        sources = sources_in(path, problems.append)
        if not sources and not problems:
            problems.append(f"there is no journal or exported file in {path}")
        elif sources == [path]:
            with noting_faults(path, problems):
                if path.is_file() and not path.stat().st_size:
                    problems.append(f"{path} is empty")
        standing = problems.copy()
        with self._lock:
            were_foreign = self._foreign.copy()
            try:
                for done, source in enumerate(sources):
                    if self._closing.is_set():
                        break
                    problems += self._read_source(source, (done, len(sources)))
                    if its := self._problems.get(source):
                        standing.append(first_of(its))
                    self._wait(_MAX_PENDING)
                self._wait(0)
                if foreign := [source for source in sources if source in self._foreign]:
                    standing.append(skipped_words(foreign, "not OTLP JSON"))
                    problems += standing[-1:] * (not were_foreign.issuperset(foreign))
            finally:
                # After a fault, what is still pending is looked at again next time.
                for source, stored in self._pending.items():
                    stored.exception()
                    self._seen.pop(source, None)
                self._pending.clear()
                self.progress.loading = None
                self.progress.problems = self.progress.problems | {path: standing}
        return problems

    def _read_source(self, source: Path, progress: tuple[int, int]) -> list[str]:
        problems: list[str] = []
        with noting_faults(source, problems):
            is_file = source.is_file()
            state = _file_state(source) if is_file else _run_state(source)
            if self._seen.get(source) == state:
                return []
            # What only grows is followed, and is no load.
            self.progress.loading = self.progress.loading if source in self._seen else progress
            # The page tells of a journal's damage where it is, as a gap.
            if self._read_file(source, problems) if is_file else self._read_run(source):
                self._seen[source] = state
        self._problems[source] = problems
        return problems

    def _wait(self, most: int) -> None:
        while len(self._pending) > most:
            source = next(iter(self._pending))
            self._pending[source].result()
            del self._pending[source]

    def _place(self, name: str) -> str | None:
        with reading(self._database) as db:
            row = db.execute("SELECT place FROM bookmarks WHERE name = ?", (name,)).fetchone()
        return str(row["place"]) if row else None

    def _store(self, source: Path, batch: Batch, bookmark: Bookmark | None = None) -> None:
        if source in self._pending:  # A bookmark must not pass a batch that was not stored.
            self._pending[source].result()
        self._pending[source] = self._writer.submit(lambda: batch, bookmark, bulky=True)

    def _read_run(self, run: Path) -> bool:
        """Returns whether it reached the end."""
        for part in parts_of(run):
            run_id = run_id_of(part)
            name = f"run {run_id} {part.resolve()}"
            positions = json.loads(self._place(name) or "{}")
            for batch in _batches(part, run_id, positions):
                self._store(run, batch, Bookmark(name, json.dumps(positions)))
                if self._closing.is_set():
                    return False
        missing: list[Record] = [*closing_spans(run), *missing_ends(run)]
        if missing:
            batch = Batch()
            for record in missing:
                batch.add_record(run_id_of(run), record)
            self._store(run, batch)
        return True

    def _read_file(self, path: Path, problems: list[str]) -> bool:
        """Returns whether it reached the end."""
        is_fresh = time.time() - path.stat().st_mtime < _WRITING_SECONDS
        self._foreign.discard(path)
        if _is_foreign(path):
            self._foreign.add(path)
            return True
        with open_export(path) as file:
            # Known by its first document, so one that was replaced is read from its start.
            first = b"".join(document.text for document in islice(documents(file), 1))
            name = f"file {hashlib.sha256(first.strip()).hexdigest()} {path.resolve()}"
            bookmarked = self._place(name)
            offset, number, *checksum = json.loads(bookmarked or "[0, 0]")
            # A later export of the same run begins alike, and differs further on.
            if checksum and checksum != [_checksum(file, offset)]:
                offset = number = 0
            file.seek(offset)
            for batch, lines in _decoded(file, path, problems, number, is_fresh):
                if batch is None or self._closing.is_set():
                    return False
                place = [file.tell(), lines, _checksum(file, file.tell())]
                self._store(path, batch, Bookmark(name, json.dumps(place)))
        return True


def _is_foreign(path: Path) -> bool:
    """Not one that is cut short, even before its first key."""
    with suppress(*UNPACKING_ERRORS), open_export(path) as file:
        start = file.read(SEARCHED_BYTES)
        return not is_export(start) and not re.fullmatch(rb'[\s{]*("\w*)?', start)
    return False


def export_batches(path: Path, problems: list[str]) -> Iterator[Batch]:
    """For a reader that will not look again."""
    with open_export(path) as file:
        yield from (batch for batch, _ in _decoded(file, path, problems) if batch is not None)


def _decoded(
    file: BinaryIO, path: Path, problems: list[str], number: int = 0, is_fresh: bool = False
) -> Iterator[tuple[Batch | None, int]]:
    """Each with the number of lines read. None for a last one that may still be being written."""
    for document in documents(file):
        where = f"{path}, line {number + 1}"
        number += document.line_breaks
        try:
            batch = decode_exported(document.text)
        except (MalformedError, TooLargeError) as error:
            if document.is_last and is_fresh:
                yield None, number
            else:
                guess = "; the file may be cut short" * document.is_last
                problems.append(f"{where}: {error}{guess}")
            if document.is_last:
                return
        else:
            if batch.rejected:
                problems.append(f"{where}: {batch.rejected} left out: {batch.rejection}")
            yield batch, number


@contextmanager
def noting_faults(source: Path, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except JournalError as error:
        problems.append(str(error))
    except UNPACKING_ERRORS:
        problems.append(f"cannot unpack all of {source}: it is cut short or damaged")
    except OSError as error:
        problems.append(f"cannot read {source}: {error.strerror}")


def _run_state(run: Path) -> object:
    parts = parts_of(run)
    return any(map(is_live, parts)), [lane_end(part, lane) for part in parts for lane in LANES]


def _file_state(path: Path) -> object:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _checksum(file: BinaryIO, end: int) -> int:
    size = min(end, _CHECKED_BYTES)
    return zlib.crc32(os.pread(file.fileno(), size, end - size))


def damage_words(part: Path, damage: Damage) -> str:
    amount = f"{size_words(damage.size)} of {damage.lane}"
    return f"{part}: journal {DAMAGE_WORDS[damage.reason]}: {amount}"


def _batches(part: Path, run_id: str, positions: dict[str, int]) -> Iterator[Batch]:
    """`positions` is after each batch at the time that it is given."""
    batch, records, size = Batch(), 0, 0
    for entry in merge([LaneReader(part, lane, positions.get(lane, 0)) for lane in LANES]):
        record = entry.item.gap if isinstance(entry.item, Damage) else entry.item
        batch.add_record(run_id, record)
        records += record.line_count if isinstance(record, Lines) else 1
        size += entry.position - positions.get(entry.lane, 0)
        positions[entry.lane] = entry.position
        if records >= _RECORDS_PER_BATCH or size >= _TEXT_PER_BATCH:
            yield batch
            batch, records, size = Batch(), 0, 0
    if records:
        yield batch
