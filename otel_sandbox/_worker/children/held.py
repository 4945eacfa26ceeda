"""One stream's output while it waits for a verdict: its head, its key lines and its tail."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Final

from otel_sandbox import _clock
from otel_sandbox._settings import KIB, MIB

if TYPE_CHECKING:
    from otel_sandbox._diagnosis.output_sample import OutputSample

_HEAD: Final = 512 * KIB
_TAIL: Final = 128 * KIB
_SEARCHED_AT_ONCE: Final = 48 * KIB  # glibc maps fresh pages for each block of twice this
_LONGEST_LINE: Final = 64 * KIB  # of those between the two
# Looking for key lines costs about as much as reading a pipe does. No build or test run writes
# faster than this, and the reader of a faster stream, which is data, must not be slowed.
_SEARCHED_AT_ANY_SPEED: Final = 64 * MIB
_SEARCHED_A_SECOND: Final = 8 * MIB
# Beside a cut within a line there may be half a secret, or one that has lost its label.
_CUT_MARGIN: Final = KIB
_KEY_MARKER: Final = re.compile(rb"(BEGIN|END) [A-Z0-9 ]{0,24}PRIVATE KEY")
_LONGEST_KEY: Final = 16 * KIB
_BACKLOG_SIZE: Final = 512 * KIB
_BACKLOG_TIME: Final = 0.005  # A read in the backlog does not count as a sign of life.


class Backlog:
    """Reads of a held stream that follow each other closely, to be passed on together.

    Iterating a file reads 4 KiB at a time, and the whole way to `HeldOutput` for each read would
    cost more than the read does. The reader appends without a lock.
    """

    __slots__ = ("closes_at", "pieces", "room")

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.room = 0
        self.closes_at = 0.0

    def open(self) -> None:
        self.room, self.closes_at = _BACKLOG_SIZE, _clock.monotonic() + _BACKLOG_TIME

    def close(self) -> None:
        self.room = 0

    def accepts(self, data: bytes) -> bool:
        """Keeps `data` if it is open and has room."""
        size = len(data)
        # The room comes last: another thread, which might close it, gets its turn after a call.
        if not (_clock.monotonic() < self.closes_at and 0 < size < self.room):
            return False
        self.room -= size
        self.pieces.append(data)
        return True


NO_BACKLOG: Final = Backlog()  # never opened


class HeldOutput:
    """A signal handler may raise after any call, so no call stands within a move of bytes."""

    def __init__(self) -> None:
        self._room = _HEAD
        self._head = bytearray()
        self._tail: list[bytes] = []
        self._tail_size = 0
        self._middle_size = 0
        self._middle: OutputSample | None = None
        self._searched = 0
        self._began = _clock.monotonic()
        # The start of the line that `_tail` begins in. None if it was not kept.
        self._open_line: bytes | None = b""

    @property
    def size(self) -> int:
        """About how much memory it takes."""
        return len(self._head) + self._tail_size + (2 * _TAIL if self._middle else 0)

    def take(self, pieces: list[bytes]) -> None:
        """Moves them out of that list. Most are never looked at, so they are not joined."""
        count, size = len(pieces), sum(map(len, pieces))
        self._tail += pieces[:count]
        self._tail_size += size
        del pieces[:count]
        if self._room > 0 and self._tail:
            self._fill_head()
        spare = self._tail_size - _TAIL
        if spare > _SEARCHED_AT_ONCE and self._tail and spare >= len(self._tail[0]):
            self._trim_tail()

    def _fill_head(self) -> None:
        count = bisect_left(list(accumulate(map(len, self._tail))), self._room) + 1
        size = len(data := b"".join(self._tail[:count]))
        self._head += data
        self._room -= size
        self._tail_size -= size
        del self._tail[:count]

    def _trim_tail(self) -> None:
        ends = list(accumulate(map(len, self._tail)))
        count = bisect_right(ends, ends[-1] - _TAIL)
        oldest, leaving = self._tail[:count], ends[count - 1] if count else 0
        if leaving and not self._middle_size:
            self._end_head()
        allowed = _SEARCHED_AT_ANY_SPEED + _SEARCHED_A_SECOND * (_clock.monotonic() - self._began)
        open_line, self._open_line = self._open_line, None
        del self._tail[:count]
        self._tail_size = ends[-1] - leaving
        self._middle_size += leaving
        if self._searched < allowed:
            self._searched += leaving
            for pieces in _in_groups(oldest, ends):
                open_line = self._search(open_line, pieces)
            self._open_line = open_line

    def _end_head(self) -> None:
        """Makes it whole lines."""
        head = self._head
        end = head.rfind(b"\n") + 1
        if len(head) - end <= _LONGEST_LINE:
            open_line = bytes(head[end:])
        else:
            open_line = None
            end = max(head.rfind(b" ", end, -_CUT_MARGIN), len(head) - _LONGEST_LINE) + 1
            head[end - 1 : end] = b"\n"
        self._middle_size += len(head) - end
        self._open_line = open_line
        del head[end:]

    def _search(self, open_line: bytes | None, pieces: list[bytes]) -> bytes | None:
        """Returns the line that is open after them."""
        text = b"".join([open_line or b"", *pieces])
        end = text.rfind(b"\n") + 1
        lines = text[:end]
        if open_line is None:
            if not end:
                return None
            lines = _after_cut_key(lines.partition(b"\n")[2])
        if lines:
            if self._middle is None:
                from otel_sandbox._diagnosis.output_sample import OutputSample

                self._middle = OutputSample()
            self._middle.add("", lines)
        return text[end:] if len(text) - end <= _LONGEST_LINE else None

    def kept(self) -> tuple[bytes, int, bytes]:
        """The head, how many bytes were left out after it, and the rest."""
        head, tail = bytes(self._head), b"".join(self._tail)
        if not self._middle_size:
            return head, 0, tail
        stretches: list[list[bytes]] = [[]]  # each without a gap in it
        for _, _, after_gap, lines in self._middle.kept().runs if self._middle else ():
            stretches += [[]] if after_gap else []
            stretches[-1].append(lines)
        if self._open_line is not None:
            stretches[-1] += (self._open_line, tail)
        elif b"\n" in tail[:_LONGEST_LINE]:
            stretches.append([tail.partition(b"\n")[2]])
        else:
            word_end = re.compile(rb"[\s,]|\Z").search(tail, _CUT_MARGIN)
            stretches.append([tail[word_end.end() :] if word_end else b""])
        first, *others = map(b"".join, stretches)
        rest = b"".join([first, *map(_after_cut_key, others)])
        return head, self._middle_size + len(tail) - len(rest), rest


def _in_groups(pieces: list[bytes], ends: list[int]) -> Iterator[list[bytes]]:
    """Of about `_SEARCHED_AT_ONCE` bytes. `ends` says where each piece ends."""
    start = reached = 0
    while start < len(pieces):
        stop = min(bisect_right(ends, reached + _SEARCHED_AT_ONCE) + 1, len(pieces))
        yield pieces[start:stop]
        start, reached = stop, ends[stop - 1]


def _after_cut_key(text: bytes) -> bytes:
    """Redaction knows a private key's rows only by the line that begins it."""
    if text.find(b"PRIVATE KEY", 0, _LONGEST_KEY) < 0:  # many times faster than the pattern
        return text
    marker = _KEY_MARKER.search(text, 0, _LONGEST_KEY)
    if marker is None or marker[1] == b"BEGIN":
        return text
    return text[marker.end() :].partition(b"\n")[2]
