"""`follow`: a journal's records, live and resumable."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

from otel_sandbox import _clock
from otel_sandbox._diagnosis.spans import is_abandoned
from otel_sandbox._journal import JournalError
from otel_sandbox._journal.folder import (
    LANES,
    Cursors,
    Identity,
    Lane,
    identify,
    is_run,
    lane_end,
    runs_in,
    state_of,
)
from otel_sandbox._journal.items import LogItem, SpanItem, line_items, log_item, span_item
from otel_sandbox._journal.reader import Damage, Entry, LaneReader, merge
from otel_sandbox._journal.recover import closing_spans
from otel_sandbox._journal.runs import parts_of
from otel_sandbox._schema import Lines, Span

Item = LogItem | SpanItem

_POLL_INTERVAL: Final = 0.05
# A relay that was killed is restarted, and until then its run looks abandoned.
_RESTART_GRACE: Final = 3.0
_CURSOR_PREFIX: Final = "1"
_PLACE: Final = re.compile(r"([^/]+\.[0-9]+)" + r":([0-9]{1,19})" * 5)


def follow(
    directory: str | os.PathLike[str], cursor: str | None = None, *, wait: bool | float = True
) -> Follower:
    """Iterate over the log records and ended spans of a run, or of every run in a folder.

    Each item has a `cursor`: pass it here to go on after that item. Iteration waits for a first
    run to appear, and ends when every run has ended and is read. With `wait=False` it ends
    as soon as nothing is ready, and with a number, after that many seconds without a record.
    """
    if not wait >= 0:
        raise ValueError(f"wait cannot be {wait!r}: use True, False or a number of seconds")
    return Follower(Path(directory).absolute(), cursor, math.inf if wait is True else wait)


class _Place(NamedTuple):
    """How far one folder is read. The first three fields are positions in its lanes."""

    lines: int = 0
    events: int = 0
    spans: int = 0
    within_block: int = 0  # how many lines of the next block were already yielded
    closed: int = 0  # how many of an abandoned run's open spans were yielded as closed


class Follower:
    """The iterator that `follow` returns. If it stops before `ended`, iterate again for more."""

    def __init__(self, directory: Path, cursor: str | None, idle_timeout: float) -> None:
        if directory.is_file():
            raise JournalError(f"{directory} is a file, not a run's folder or a folder of runs")
        self._directory = directory
        self._idle_timeout = idle_timeout
        # A separate object, so that no reference cycle keeps a file open after we are dropped.
        self._runs = _Runs(directory, _parse(cursor) if cursor else {})
        self._items: Iterator[Item] | None = None
        self._acknowledged: dict[str, dict[Lane, int]] = {}

    @property
    def ended(self) -> bool:
        """Whether every run has ended and is read."""
        return self._runs.ended

    def __iter__(self) -> Follower:
        return self

    def __next__(self) -> Item:
        self._items = self._items or self._runs.follow(self._idle_timeout)
        try:
            return next(self._items)
        except BaseException:
            self._items = None  # After an error or Ctrl-C too, the next call goes on from here.
            raise

    def acknowledge(self, cursor: str) -> None:
        """Say that everything up to this cursor is safe elsewhere. Any thread may call this.

        It then counts as delivered: JOURNAL_LIMIT may remove it, and `replay` skips it.
        """
        for key, place in _parse(cursor).items():
            positions = dict(zip(LANES, place, strict=False))
            before = self._acknowledged.get(key, {})
            moved = {lane: at for lane, at in positions.items() if at != before.get(lane)}
            if moved and (run := self._runs.path_of(key)):
                _acknowledge(run, moved)
                self._acknowledged[key] = positions


def _acknowledge(run: Path, positions: dict[Lane, int]) -> None:
    # A cursor that ran ahead would pass off records not yet written as delivered.
    if any(position > lane_end(run, lane) for lane, position in positions.items()):
        raise JournalError(f"the cursor is beyond the end of {run}")
    with Cursors(run, "harness") as cursors:
        for lane, position in positions.items():
            cursors.move(lane, position)
    if cursors.error is not None:
        raise JournalError(f"cannot acknowledge in {run}: {cursors.error.strerror}")


class _Runs:
    def __init__(self, directory: Path, places: dict[str, _Place]) -> None:
        self.ended = False
        self._directory = directory
        self._places = places
        self._folders: dict[str, _Folder] = {}

    def follow(self, idle_timeout: float) -> Iterator[Item]:
        deadline = _clock.monotonic() + idle_timeout
        while True:
            self._look_for_runs()
            is_idle = True
            for key, folder in self._folders.items():
                if folder.ended:
                    continue
                others = "".join(_show(k, f.place) for k, f in self._folders.items() if k != key)
                for item in folder.read(_CURSOR_PREFIX + others):
                    is_idle = False
                    yield item
            if not is_idle:
                deadline = _clock.monotonic() + idle_timeout
                continue
            if all(folder.ended for folder in self._folders.values()):
                self._look_for_runs()  # A run can end in a folder that it has just fallen back to.
            self.ended = bool(self._folders) and all(f.ended for f in self._folders.values())
            remaining = deadline - _clock.monotonic()
            if self.ended or remaining <= 0:
                return
            time.sleep(min(_POLL_INTERVAL, remaining))

    def path_of(self, key: str) -> Path | None:
        """None if the run has been removed."""
        folder = self._folders.get(key)
        return folder.run if folder and is_run(folder.run) else _find(self._directory).get(key)

    def _look_for_runs(self) -> None:
        for key, run in _find(self._directory).items():
            if key not in self._folders:
                self._folders[key] = _Folder(key, run, self._places.get(key, _Place()))


class _Folder:
    def __init__(self, key: str, run: Path, place: _Place) -> None:
        self.place = place
        self.ended = False
        self._key = key
        self.run = run
        self._readers = [LaneReader(run, lane) for lane in LANES]
        self._run_id = self._readers[0].run_id
        self._seen_live = -math.inf

    def read(self, prefix: str) -> Iterator[Item]:
        state = state_of(self.run)  # before reading, so that an ended run is read to its end
        if state == "live":
            self._seen_live = _clock.monotonic()
        for reader, position in zip(self._readers, self.place, strict=False):
            reader.position = position
        for entry in merge(self._readers):
            yield from self._items(entry, prefix)
        if state == "abandoned" and _clock.monotonic() - self._seen_live > _RESTART_GRACE:
            yield from self._close(prefix)
            self.ended = True
        else:
            self.ended = state == "finished"

    def _items(self, entry: Entry, prefix: str) -> Iterator[Item]:
        item, before = entry.item, self.place
        if entry.lane == "lines":
            after = _Place(entry.position, before.events, before.spans, 0, before.closed)
        else:
            after = before._replace(**{entry.lane: entry.position})
        if isinstance(item, Lines):
            cursors = self._within(item, after, prefix)
            yield from line_items(item, self._run_id, before.within_block, cursors)
            self.place = after
        elif not isinstance(item, Span):
            log = item.gap if isinstance(item, Damage) else item
            yield log_item(log, self._run_id, self._move(after, prefix))
        elif before.closed and is_abandoned(item):
            self.place = after._replace(closed=before.closed - 1)
        elif item.end_ns:
            yield span_item(item, self._move(after, prefix))
        else:
            self.place = after

    def _within(self, block: Lines, after: _Place, prefix: str) -> Iterator[str]:
        lines, events, spans, given, closed = self.place
        for count in range(given + 1, block.line_count):
            yield self._move(_Place(lines, events, spans, count, closed), prefix)
        yield self._move(after, prefix)

    def _close(self, prefix: str) -> Iterator[Item]:
        try:
            is_last = parts_of(self.run)[-1] == self.run
        except JournalError:
            return  # It was removed while we read it.
        for span in closing_spans(self.run)[self.place.closed :] if is_last else ():
            after = self.place._replace(closed=self.place.closed + 1)
            yield span_item(span, self._move(after, prefix))

    def _move(self, place: _Place, prefix: str) -> str:
        self.place = place
        return prefix + _show(self._key, place)


def _find(directory: Path) -> dict[str, Path]:
    """Folders, oldest first, by a key that stays the same when they are moved."""
    try:
        runs = runs_in(directory)
    except OSError as error:
        raise JournalError(f"cannot read {directory}: {error.strerror}") from None
    found: dict[Identity, Path] = {}
    for run in runs:
        try:
            found |= {identify(part): part for part in parts_of(run)}
        except JournalError:
            continue  # It was pruned just now.
    return {f"{i.run_id}.{i.part}": found[i] for i in sorted(found)}


def _show(key: str, place: _Place) -> str:
    lines, events, spans, within_block, closed = place
    return f"/{key}:{lines}:{events}:{spans}:{within_block}:{closed}"


def _parse(cursor: str) -> dict[str, _Place]:
    prefix, *texts = cursor.split("/") if isinstance(cursor, str) else ("",)
    matches = [match for text in texts if (match := _PLACE.fullmatch(text))]
    if prefix != _CURSOR_PREFIX or not texts or len(matches) < len(texts):
        raise ValueError(f"{cursor!r} is not the cursor of an item that follow() gave")
    return {match[1]: _Place(*map(int, match.groups()[1:])) for match in matches}
