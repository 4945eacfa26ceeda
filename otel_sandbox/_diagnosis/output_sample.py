"""What is kept of an output of any size, in case it turns out to be a failure's.

Most calls succeed, so nothing is read here. Each stream's end is kept as it came. What leaves that
window gets one scan for clues, and the first and last few places of each clue are kept. Keeping
them by clue stops a flood of one kind of line from pushing out the only line of another kind.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

from otel_sandbox._scanner import scanner

CUT: Final = "[...]"  # stands for lines, or a part of one, that are left out

_WINDOW: Final = 128 * 1024
_CHUNK: Final = 48 * 1024  # the least that is scanned at once
_MAX_BLOCK: Final = 128 * 1024
_BLOCK_OVERHEAD: Final = 64  # about what Python needs to hold a block, however short
_PLACES: Final = 6  # of each clue, at either end of the output
_BEFORE: Final = 600
_AFTER: Final = 1200
_LONG_LINE: Final = 4096
_FREQUENT: Final = 50  # places of one clue in a chunk
_MAX_FLOODS: Final = 8
# Each hit costs as much as a kilobyte of plain text, so these are rare in a healthy output.
_CLUES: Final = (
    *("error:", ": error ", "error[", "error\x1b", "Error:", "\nError ", "ERROR", "ERR!", "\nE   "),
    *("Exception:", "Exception\n", "Traceback (", "FAIL:", "FAILED", "FAILURE", "FAIL ", "FAIL]"),
    *(" failed", "Failed ", "fatal:", "Fatal ", "FATAL", "panic:", "panicked", "Sanitizer:"),
    *("Segmentation f", "went wrong", "not ok ", "not found", "No such file", "denied"),
    *("undefined ref", "undefined:", "● ", "✕ ", "✗ ", "✖ "),
)
# Records of the `logging` module at ERROR or above. A handler may have printed them as well.
LOGGED: Final = "logged"


class Kept(NamedTuple):
    """What a sample holds, as plain data that can be sent or pickled."""

    # The stream; a number that rises with time, and that lines written together share; whether
    # lines of the stream just before these are missing; and whole lines.
    runs: tuple[tuple[str, int, bool, bytes], ...] = ()
    # How often, at least, some lines came that were too frequent to keep.
    floods: tuple[tuple[bytes, int], ...] = ()
    # False where one stream was handed over after the other, and not as the two were written.
    in_order: bool = True


def kept_of(texts: Mapping[str, str]) -> Kept:
    """For the texts of some streams, where their order is not known."""
    sample = OutputSample()
    for stream, text in texts.items():
        sample.add_text(stream, text)
    return sample.kept()._replace(in_order=False)


class _Excerpt(NamedTuple):
    offset: int  # in its stream
    block: int
    text: bytes


class OutputSample:
    """Takes the blocks of any number of streams, in the order of their arrival."""

    __slots__ = ("_blocks", "_streams")

    def __init__(self) -> None:
        self._streams: dict[str, _StreamSample] = {}
        self._blocks = 0

    def add(self, stream: str, text: bytes, *, only_at_end: bool = False) -> None:
        """`text` is whole lines. With `only_at_end`, it is not searched for clues as it ages."""
        sample = self._streams.get(stream)
        if sample is None:
            sample = self._streams[stream] = _StreamSample()
        self._blocks += 1
        if not only_at_end:
            sample.sift_until = self._blocks
        if len(text) <= _MAX_BLOCK:
            sample.add(self._blocks, text)
            return
        for part in _parts(text):
            sample.add(self._blocks, part)

    def add_text(self, stream: str, text: str) -> None:
        if text:
            self.add(stream, text.removesuffix("\n").encode(errors="backslashreplace") + b"\n")

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        return sum([sample.size for sample in self._streams.values()])

    def shrink(self, room: int) -> None:
        """Aims at `room` bytes, but keeps each stream's last lines and each clue's two ends."""
        for sample in self._streams.values():
            sample.shrink(room // len(self._streams))

    def forget(self, stream: str) -> None:
        self._streams.pop(stream, None)

    def kept(self) -> Kept:
        streams = self._streams.items()
        runs = [(stream, *run) for stream, sample in streams for run in sample.kept()]
        floods = [flood for _, sample in streams for flood in sample.floods()]
        return Kept(tuple(sorted(runs, key=lambda run: run[1])), tuple(floods))


class _StreamSample:
    __slots__ = (
        "_excerpts_size",
        "_first",
        "_floods",
        "_frequent",
        "_last",
        "_offset",
        "_size",
        "_window",
        "sift_until",
    )

    def __init__(self) -> None:
        self._window: deque[tuple[int, bytes]] = deque()
        self.sift_until = 0  # the last block that is worth a scan
        self._size = 0  # of the window
        self._offset = 0  # of the window
        self._excerpts_size: int | None = 0  # None until it is next counted
        self._first: dict[bytes, list[_Excerpt]] = {}  # by clue
        self._last: dict[bytes, list[_Excerpt]] = {}
        self._frequent: frozenset[bytes] = frozenset()
        self._floods: dict[bytes, int] = {}

    def add(self, block: int, text: bytes) -> None:
        self._window.append((block, text))
        self._size += len(text) + _BLOCK_OVERHEAD
        while self._size - len(self._window[0][1]) > _WINDOW + _CHUNK:
            self._sift_oldest(self._size - _CHUNK)

    @property
    def size(self) -> int:
        if self._excerpts_size is None:
            self._excerpts_size = sum(len(excerpt.text) for excerpt in self._excerpts())
        return self._size + self._excerpts_size

    def _excerpts(self) -> Iterator[_Excerpt]:
        return itertools.chain(*self._first.values(), *self._last.values())

    def shrink(self, room: int) -> None:
        """Half of the room is for the window, and half for the places of clues."""
        goal = max(room // 2, _LONG_LINE)
        if len(self._window[-1][1]) > goal:
            self._split_latest(goal)
        if self._size > goal and len(self._window) > 1:
            self._sift_oldest(goal)
        places = max(room // 2 // (2 * (_BEFORE + _AFTER) * max(len(self._first), 1)), 1)
        for clue, last in self._last.items():
            del self._first[clue][places:], last[:-places]
        self._excerpts_size = None

    def _split_latest(self, size: int) -> None:
        """Leaves about `size` bytes in the last block. A longer last line keeps its start."""
        block, text = self._window.pop()
        self._size -= len(text) + _BLOCK_OVERHEAD
        start = text.find(b"\n", -size, -1) + 1 or text.rfind(b"\n", 0, -1) + 1
        last = text[start:]
        if len(last) > size:
            last = last[:size].decode(errors="ignore").encode() + CUT.encode() + b"\n"
        for part in filter(None, (text[:start], last)):
            self.add(block, part)

    def _sift_oldest(self, goal: int) -> None:
        block, texts = self._window[0][0], []
        while self._size > goal and len(self._window) > 1:
            texts.append(self._window.popleft()[1])
            self._size -= len(texts[-1]) + _BLOCK_OVERHEAD
        if block > self.sift_until:
            self._offset += sum(map(len, texts))
            return
        chunk = b"".join(texts)
        places = self._find_clues(chunk)
        for clue, positions in places.items():
            self._keep_places(block, chunk, clue, positions)
        if self._frequent:
            self._count_flood(chunk, places[min(self._frequent)][-1])
        self._offset += len(chunk)

    def _find_clues(self, chunk: bytes) -> dict[bytes, list[int]]:
        """Each hit of a scan has a cost, so of a frequent clue only the last place is sought."""
        places = dict(_finder_without(self._frequent).find(chunk))
        frequent = {clue for clue, positions in places.items() if len(positions) >= _FREQUENT}
        for clue in self._frequent:
            if position := chunk.rfind(clue) + 1:
                places[clue] = [position]
                frequent.add(clue)
        self._frequent = frozenset(frequent)
        return places

    def _keep_places(self, block: int, chunk: bytes, clue: bytes, positions: list[int]) -> None:
        first, covered = self._first.setdefault(clue, []), 0
        for position in positions:
            if len(first) == _PLACES:
                break
            if position > covered:
                first += self._excerpt(block, chunk, position)
                covered = position + _AFTER // 2
        last = self._last.setdefault(clue, [])
        last += self._excerpt(block, chunk, positions[-1])
        del last[:-_PLACES]
        self._excerpts_size = None

    def _excerpt(self, block: int, chunk: bytes, position: int) -> list[_Excerpt]:
        """The lines around a clue. None begins in mid-line, where a secret's label may be cut."""
        line_start = chunk.rfind(b"\n", 0, position) + 1
        if position - line_start > _LONG_LINE:
            return []
        start = min(chunk.find(b"\n", max(position - _BEFORE, 0)) + 1, line_start)
        start = 0 if position < _BEFORE else start
        line_end = chunk.find(b"\n", position, position + _LONG_LINE) + 1
        if not line_end:
            text = chunk[start : position + _LONG_LINE] + CUT.encode() + b"\n"
        else:
            text = chunk[start : line_end + _AFTER]
            if (missing := line_end + _AFTER - len(chunk)) > 0:
                text += self._window[0][1][:missing]
            text = text[: text.rfind(b"\n") + 1]
        return [_Excerpt(self._offset + start, block, text)]

    def _count_flood(self, chunk: bytes, position: int) -> None:
        start = chunk.rfind(b"\n", 0, position) + 1
        line = chunk[start : chunk.find(b"\n", position)]
        has_room = len(self._floods) < _MAX_FLOODS and len(line) < _LONG_LINE
        if line in self._floods or (
            has_room and chunk.count(line, max(start - _LONG_LINE, 0), start) > _PLACES
        ):
            self._floods[line] = self._floods.get(line, 0) + chunk.split(b"\n").count(line)

    def floods(self) -> Iterator[tuple[bytes, int]]:
        for line, count in self._floods.items():
            yield line, count + sum(text.split(b"\n").count(line) for _, text in self._window)

    def kept(self) -> Iterator[tuple[int, bool, bytes]]:
        """The block, whether a gap comes first, and the text, of each run of lines."""
        reached = 0
        for offset, block, text in sorted(self._excerpts()):
            new = text[max(reached - offset, 0) : self._offset - offset]
            # What overlaps the cut end of a long line would begin in mid-line.
            if offset < reached and text[reached - offset - 1 : reached - offset] != b"\n":
                new = new.partition(b"\n")[2]
            if new:
                yield block, offset > reached, new
                reached = min(offset + len(text), self._offset)
        # Blocks that follow each other are joined, since cleaning has a cost for each.
        runs = itertools.groupby(enumerate(self._window), lambda item: item[1][0] - item[0])
        for _, run in runs:
            *earlier, (block, text) = (item for _, item in run)
            if earlier:
                yield earlier[0][0], reached < self._offset, b"".join(t for _, t in earlier)
                reached = self._offset
            yield block, reached < self._offset, text
            reached = self._offset


class _Finder:
    def __init__(self, clues: list[bytes]) -> None:
        self._clues, self._scan = clues, scanner(clues)
        self._latest: tuple[bytes, dict[bytes, list[int]]] = b"", {}

    def find(self, chunk: bytes) -> dict[bytes, list[int]]:
        """A child and the call around it ask about the same chunk, one after the other."""
        known, places = self._latest
        if chunk != known:
            places = {}
            for index, start, _ in self._scan(chunk):
                # One further, since a clue may begin with the end of the line before.
                places.setdefault(self._clues[index], []).append(start + 1)
            self._latest = chunk, places
        return places


@functools.lru_cache(maxsize=16)
def _finder_without(frequent: frozenset[bytes]) -> _Finder:
    return _Finder([clue for clue in map(str.encode, _CLUES) if clue not in frequent])


def _parts(text: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(text):
        end = text.rfind(b"\n", start, start + _MAX_BLOCK) + 1 or start + _MAX_BLOCK
        yield text[start:end].removesuffix(b"\n") + b"\n"
        start = end
