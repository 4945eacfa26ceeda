"""Chooses the lines that a reader needs from a failed output, within a budget.

Each line gets a worth, and the best are taken until the budget is spent. Further lines of one kind
are worth less and less, so that many failed tests leave room for the assertion and the summary.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.output_sample import CUT
from otel_sandbox._diagnosis.reading import LIBRARY, Kind, Reading, Row, frames_below, python_frames

_Place = tuple[list[Row], int]  # a stream, and an index into it


class _Worth(NamedTuple):
    best: float  # of the kind's best line
    step: float  # lost by each further line
    fade: float  # lost for each tenfold distance from the end: programs go on from many errors
    context: int  # how many of the following lines explain it
    first_is_best: bool = False


_WORTH: Final[dict[Kind, _Worth]] = {
    "crash": _Worth(100, 6, 4, 3, first_is_best=True),
    "test": _Worth(98, 4, 1, 5, first_is_best=True),
    "diagnostic": _Worth(98, 5, 4, 4, first_is_best=True),
    "summary": _Worth(94, 12, 8, 1),
    "exception": _Worth(94, 8, 7, 2),
    "assertion": _Worth(92, 5, 3, 1, first_is_best=True),
    "error": _Worth(94, 4, 8, 4),
    "trouble": _Worth(78, 4, 10, 2),
}
_LAST_LINE: Final = 90
_LAST_LINES: Final = 15  # of each stream, unless nothing else stands out
_MAX_LAST_LINES: Final = 1000
_STANDS_OUT: Final = 80
_PER_KIND: Final = 40
# A line is clipped to the first of these while others wait for room, or the best to the second.
_SHORT: Final = 180
_LONG: Final = 320
_LEAST: Final = 24  # less of a line than this says nothing
_HEADING: Final = LazyPattern(r"[-=_]{3,} ")
_DIFF: Final = LazyPattern(r"\s+[-+] ")
_NUMBER: Final = re.compile(r"0x[0-9a-f]+|\d+")


def key_lines(reading: Reading, budget: int, max_lines: int | None = None) -> str:
    """At most `budget` characters, and `max_lines` besides the marks. Nothing is reworded."""
    lines, max_lines = reading.lines, max_lines or budget
    fits = sum(len(line.text) + 1 for line in lines) <= budget + 1 and len(lines) <= max_lines
    if fits and not reading.floods and not any(line.after_gap for line in lines):
        return "\n".join(line.text for line in lines).strip("\n")
    rows = sorted(reading.rows)
    worth: dict[Row, float] = {}
    for row, value in _valued(reading):
        worth[row] = max(value, worth.get(row, value))
    page = _Page(rows, reading.floods, budget, max_lines)
    ranked = sorted(worth, key=lambda row: (-worth[row], row.position))
    for row in ranked:
        page.add(row, _LONG if worth[row] >= _STANDS_OUT else _SHORT)
    for row in ranked:
        page.lengthen(row)
    return page.text()


def _valued(reading: Reading) -> Iterator[tuple[Row, float]]:
    findings: dict[Kind, dict[str, _Place]] = {kind: {} for kind in _WORTH}
    for rows in reading.streams:
        for index, row in enumerate(rows):
            if row.kind in _WORTH:
                found, shape = findings[row.kind], _shape(row)
                if index and rows[index - 1].is_source and row.kind == "exception":
                    shape += rows[index - 1].text  # The same error from another place.
                if name := row.failed_test:
                    # A runner names a test as it fails, and again later with the details.
                    found[name] = rows, index
                elif shape not in found or not _WORTH[row.kind].first_is_best:
                    found[shape] = rows, index
    verdicts = [
        place for kind in ("test", "crash") for place in list(findings[kind].values())[-_PER_KIND:]
    ]
    stands_out = False
    for kind, worth in _WORTH.items():
        places = sorted(findings[kind].values(), key=lambda place: place[0][place[1]].position)
        for rank, (rows, index) in enumerate(_best_first(places, worth.first_is_best)):
            distance = math.log10(max(_distance(rows, index, verdicts) / 10, 1))
            value = worth.best - worth.step * rank**0.85 - worth.fade * distance
            stands_out |= value >= _STANDS_OUT
            yield rows[index], value
            for row, loss in _context(rows, index, worth.context):
                yield row, value - loss - 2 * min(rank, 5)
    for rows in reading.streams:
        runs = (next(run) for _, run in itertools.groupby(reversed(rows), lambda row: row.text))
        last = itertools.islice(runs, _LAST_LINES if stands_out else _MAX_LAST_LINES)
        for back, row in enumerate(last):
            is_noise = row.kind in ("frame", "passed", "warning") or row.is_source
            if not (is_noise and stands_out and back):
                yield row, _LAST_LINE - 14 * math.sqrt(back) - 25 * is_noise


def _distance(rows: list[Row], index: int, verdicts: list[_Place]) -> int:
    """From the end, or from a failed test or a crash: an error near either is likely its cause."""
    near = (30 + abs(at - index) for others, at in verdicts if others is rows and at != index)
    return min([len(rows) - index, *near])


def _best_first(places: list[_Place], first_is_best: bool) -> list[_Place]:
    """One end, then the other: the first error is often the cause, and the last the verdict."""
    ordered = places if first_is_best else places[::-1]
    if len(ordered) > 3:
        ordered = [*ordered[:2], ordered[-1], *ordered[2:-1]]
    return ordered[:_PER_KIND]


def _context(rows: list[Row], index: int, count: int) -> Iterator[tuple[Row, float]]:
    """The lines that explain a finding, each with how much less it is worth."""
    head = rows[index].text
    for step, row in enumerate(rows[index + 1 : index + 1 + count]):
        is_other = row.kind in ("frame", "passed", "warning") or _HEADING.match(row.text)
        if is_other or row.after_gap or row.text.startswith("Traceback"):
            break
        belongs = head.endswith(":") or _indent(row.text) > _indent(head)
        yield row, (8 if belongs else 16) + 4 * step
    for step, at in enumerate(range(index - 1, max(index - 4, -1), -1)):
        if (row := rows[at]).kind != "plain" or rows[at + 1].after_gap:
            break
        # Go indents a test's messages above its verdict, a linter puts a file's name above its
        # findings, and pytest marks the statement.
        belongs = _indent(row.text) != _indent(head) or row.text[0] == ">"
        yield row, (10 if belongs else 24) + 8 * step
    if rows[index].kind in ("test", "assertion"):
        changes = (row for row in rows[index + 1 : index + 25] if _DIFF.match(row.text))
        for step, row in enumerate(itertools.islice(changes, 4)):
            yield row, 16 + 2 * step
    if rows[index].kind == "exception" and (frames := python_frames(rows, index)):
        for at, loss in _best_frames(rows, frames, innermost=1):
            yield rows[at], loss
            if rows[at + 1].is_source:
                yield rows[at + 1], loss + 1
    elif rows[index].kind != "trouble":
        frames = frames_below(rows, index)
        for at, loss in _best_frames(rows, frames, 4 if rows[index].kind == "crash" else 1):
            yield rows[at], loss


def _best_frames(rows: list[Row], frames: list[int], innermost: int) -> Iterator[tuple[int, float]]:
    """Where it happened, and where the program's own code led there."""
    own = [at for at in frames if not LIBRARY.search(rows[at].text)]
    for step, at in enumerate(frames[:innermost]):
        yield at, (6 if innermost > 1 or not own else 16) + 3 * step
    for step, at in enumerate(own[:3]):
        yield at, 5 + 9 * step


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


def _shape(row: Row) -> str:
    """Equal for lines that say the same. Numbers tell tests, places and values apart."""
    exact = row.kind in ("test", "diagnostic", "assertion", "frame", "summary") or row.is_source
    return row.text if exact or row.kind == "plain" else _NUMBER.sub("0", row.text)


class _Page:
    """The lines taken so far, and the room that is left."""

    def __init__(
        self, rows: list[Row], floods: dict[str, int], budget: int, max_lines: int
    ) -> None:
        self._max_lines = max_lines
        self._rows = rows
        self._index = {row.position: index for index, row in enumerate(rows)}
        self._copies = Counter(row.text for row in rows)
        self._alike = Counter(map(_shape, rows))
        self._floods = floods
        self._has_gaps = any(row.after_gap for row in rows)
        self._taken: dict[int, int] = {}  # a row's index, and how many characters of it
        self._shapes: set[str] = set()
        self._room = budget - len(CUT)  # With nothing taken, one mark stands for everything.

    def add(self, row: Row, width: int) -> None:
        index = self._index[row.position]
        if len(self._taken) >= self._max_lines or _shape(row) in self._shapes:
            return
        # The row splits one omission in two, shortens it, or fills it.
        marks = self._is_cut(index) + self._is_cut(index + 1) - 1
        room = self._room - marks * (len(CUT) + 1) - len(self._count(row)) - 1
        width = min(width, len(row.text))
        if not self._taken and _LEAST <= room < width:
            width = room
        if width <= room:
            self._taken[index] = width
            self._shapes.add(_shape(row))
            self._room = room - width

    def _is_cut(self, index: int) -> bool:
        """Whether a mark would stand before this index, were the rows on both sides one's own."""
        if 0 <= index < len(self._rows) and self._rows[index].after_gap:
            return True
        if index in (0, len(self._rows)):
            return False
        return index - 1 not in self._taken and index not in self._taken

    def lengthen(self, row: Row) -> None:
        if (index := self._index[row.position]) in self._taken:
            more = min(len(row.text) - self._taken[index], self._room)
            self._taken[index] += more
            self._room -= more

    def _count(self, row: Row) -> str:
        same = max(self._copies[row.text], self._floods.get(row.text, 0))
        alike = self._alike[_shape(row)]
        index = self._index[row.position]
        around = self._rows[max(index - 1, 0) : index + 2]
        in_run = sum(near.text == row.text for near in around) > 1
        if max(same, alike) == 1 or not (in_run or row.kind in _WORTH):
            return ""
        least = "at least " if self._has_gaps else ""
        return f" [{least}{alike} like this]" if alike > same else f" [{least}{same} times]"

    def text(self) -> str:
        shown, expected = [], 0
        for index, width in sorted(self._taken.items()):
            row = self._rows[index]
            if index > expected or row.after_gap:
                shown.append(CUT)
            whole = width == len(row.text)
            shown.append(
                (row.text if whole else row.text[: width - len(CUT)] + CUT) + self._count(row)
            )
            expected = index + 1
        if shown and expected < len(self._rows):
            shown.append(CUT)
        return "\n".join(shown)
