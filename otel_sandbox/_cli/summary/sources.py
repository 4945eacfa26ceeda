"""Finds the journals, exports and view databases at the given paths, and tallies them."""

from __future__ import annotations

import re
import sqlite3
import stat
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Final

from otel_sandbox._console import counted, escaped, progress, warn
from otel_sandbox._journal.folder import is_run
from otel_sandbox._journal.runs import default_places
from otel_sandbox._settings import variable
from otel_sandbox.host._intake.files import (
    SEARCHED_BYTES,
    UNPACKING_ERRORS,
    first_of,
    is_export,
    is_export_name,
    open_export,
    skipped_words,
    sources_in,
)
from otel_sandbox.host._store.database import APPLICATION_ID, DatabaseError
from otel_sandbox.host._store.findings import Tally
from otel_sandbox.host._store.opening import read_only
from otel_sandbox.host._temporary import TemporaryStore

_SQLITE: Final = b"SQLite format 3\0"
_APPLICATION_ID_BYTES: Final = slice(68, 72)
# A file with such a name is meant to be a source, whatever it holds.
_OUR_NAME: Final = re.compile(r"view\.db|[0-9a-z]{16}-(?:logs|traces)\.jsonl")
# One with such a name may be, so it is not passed over in silence.
_LIKELY_NAME: Final = re.compile(r"\.(?:jsonl?|ndjson|db|sqlite3?)(?!-wal$|-shm$|-journal$)\b")


class Sources:
    def __init__(self) -> None:
        self.has_problems = False  # Something is missing, so the exit status must say so.
        self._recordings: dict[Path, Path] = {}  # journals and exports, by their real paths
        self._databases: dict[Path, Path] = {}

    def read(self, paths: Sequence[Path], tally: Tally) -> bool:
        """Returns whether anything could be read. With no paths, it reads where runs are kept."""
        self._recordings, self._databases = {}, {}
        with progress(lambda: "Looking for journals, exports and databases"):
            if paths:
                self._find(paths)
            else:
                self._find_in(default_places())
        were_read = [self._read_database(path, tally) for path in self._databases.values()]
        if not ((self._recordings and self._read_recordings(tally)) or any(were_read)):
            return False
        lines, spans, failed = tally.dropped()
        if spans or failed:
            amount = f"{counted(spans, 'span')} and {counted(lines, 'line')}"
            self._problem(
                f"{amount} were dropped, with {counted(failed, 'failed call')}."
                f" To keep more, raise {variable('journal_limit')} or send to a collector"
            )
        elif lines:
            warn(f"{counted(lines, 'line')} of output were dropped, and no calls")
        return True

    def _problem(self, message: str) -> None:
        self.has_problems = True
        warn(escaped(message))

    def _find(self, paths: Sequence[Path]) -> None:
        """Each of these paths should be a source, or hold one."""
        for path in paths:
            try:
                mode = path.stat().st_mode
            except FileNotFoundError:
                self._problem(f"there is no {path}")
            except OSError as error:
                self._problem(f"cannot read {path}: {error.strerror}")
            else:
                if stat.S_ISDIR(mode):
                    self._find_in([path])
                elif stat.S_ISREG(mode):
                    self._add_file(path, is_expected=True)
                else:
                    self._problem(f"{path} is not a file or a folder: save it to a file")

    def _find_in(self, folders: Sequence[Path]) -> None:
        """One of these folders should hold a source. A harness's own files may lie beside it."""
        found, skipped = False, []
        for folder in folders:
            for path in sources_in(folder, self._problem, lambda _: True):
                if path.is_dir() and is_run(path):
                    self._recordings.setdefault(path.resolve(), path)
                    found = True
                elif path.is_file() and self._add_file(path, bool(_OUR_NAME.fullmatch(path.name))):
                    found = True
                elif _LIKELY_NAME.search(path.name):
                    skipped.append(str(path))
        if skipped:
            warn(escaped(skipped_words(skipped, "neither OTLP JSON nor a view's database")))
        if not found:
            where = " or ".join(map(str, folders))
            self._problem(f"there is no journal, export or view database in {where}")

    def _add_file(self, path: Path, is_expected: bool) -> bool:
        """Returns whether it is a source, or should have been one."""
        may_be_export = is_expected or is_export_name(path.name)
        try:
            with open_export(path) if may_be_export else path.open("rb") as file:
                start = file.read(SEARCHED_BYTES if may_be_export else _APPLICATION_ID_BYTES.stop)
        except UNPACKING_ERRORS:
            self._recordings.setdefault(path.resolve(), path)  # What can be read of it counts.
            return True
        except OSError as error:
            if is_expected := is_expected or bool(_LIKELY_NAME.search(path.name)):
                self._problem(f"cannot read {path}: {error.strerror}")
            return is_expected
        if start.startswith(_SQLITE):
            if is_expected or int.from_bytes(start[_APPLICATION_ID_BYTES], "big") == APPLICATION_ID:
                self._databases.setdefault(path.resolve(), path)
                return True
        elif may_be_export and is_export(start):
            self._recordings.setdefault(path.resolve(), path)
            return True
        elif is_expected:
            fault = "neither OTLP JSON in UTF-8 nor a view's database" if start else "empty"
            advice = ": name the journal's folder" * is_run(path.parent)
            self._problem(f"{path} is {fault}{advice}")
        return is_expected

    def _read_database(self, path: Path, tally: Tally) -> bool:
        try:
            with progress(lambda: f"Reading {path}"), read_only(path) as store:
                tally.add(store)
                query = "SELECT removed_calls, removed_failures FROM progress"
                calls, failures = store.execute(query).fetchone()
        except DatabaseError as error:
            self._problem(str(error))
        except (sqlite3.Error, OSError) as error:
            cause = "it is cut short or damaged" if "malformed" in str(error) else error
            self._problem(f"cannot read {path}: {cause}")
        else:
            if calls or failures:
                lost = f"{counted(calls, 'call')} and {counted(failures, 'failure')}"
                warn(escaped(f"{path} no longer has {lost}: it reached its size limit"))
            return True
        return False

    def _read_recordings(self, tally: Tally) -> bool:
        """They go through a store of their own, so that the view's rules decide what failed."""
        sources = list(self._recordings.values())
        sound: list[bool] = []

        def words() -> str:
            return f"Reading journals and exports: {len(sound):,} of {len(sources):,}"

        def done(problems: list[str]) -> None:
            sound.append(not problems)
            if problems:
                self._problem(first_of(problems))

        with progress(words), closing(TemporaryStore(brief=True)) as store:
            store.load(sources, done)
            tally.add(store.db)
            return any(sound) or bool(store.db.execute("SELECT 1 FROM workers").fetchone())
