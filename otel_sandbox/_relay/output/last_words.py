"""Which of its output may explain the end of a worker that runs one rollout after another.

Agents fail calls all day, and harnesses log errors and go on. So much of what a worker wrote last
is known to be about something else.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import Final, NamedTuple

from otel_sandbox._schema import STREAMS, SpanIds, Stream
from otel_sandbox._settings import KIB
from otel_sandbox._text.pieces import Block, Failure

_WINDOW: Final = 128 * KIB
_OVERHEAD: Final = 300  # about what Python needs to hold a piece of text, however short
_JOINED: Final = 4 * KIB  # Lines that come one by one are joined into pieces of about this size.

# For each stream, the timestamp of the next text that is written to it.
Position = dict[Stream | None, int]


class Written(NamedTuple):
    time_ns: int
    stream: Stream | None  # None for an error of the `logging` module
    text: Block | Failure
    merged: bool = False


class LastWords:
    def __init__(self) -> None:
        # By stream and by whether calls wrote it, so that no flood pushes out a traceback.
        self._windows: dict[tuple[Stream | None, bool], _Window] = defaultdict(_Window)
        self._count = 0
        self._open_rollouts: dict[int, Position] = {}  # where each began, oldest first
        self._last_rollout: Position | None = None

    @property
    def has_rollouts(self) -> bool:
        return self._last_rollout is not None

    def add(self, written: Written, call: SpanIds | None) -> None:
        window = self._windows[written.stream, call is not None]
        since = self._last_rollout[written.stream] if self._last_rollout else 0
        if not window.join(self._count, written, call, since):
            self._count += 1
            window.add(self._count, written, call)

    def rollout_began(self, span_id: int, time_ns: int) -> Position:
        """The caller corrects the position, as each stream gets that far."""
        position: Position = dict.fromkeys((*STREAMS, None), time_ns)
        self._last_rollout = self._open_rollouts[span_id] = position
        return position

    def rollout_ended(self, span_id: int) -> None:
        self._open_rollouts.pop(span_id, None)

    def chosen(self, open_calls: Collection[SpanIds]) -> Iterator[Written]:
        """A death that cuts rollouts short is not explained by what came before them, nor by a
        call that has ended. Otherwise a harness may have given up over its last rollout's calls.
        """
        first_open = next(iter(self._open_rollouts.values()), None)
        for _, written, call in heapq.merge(*(each.kept for each in self._windows.values())):
            if first_open and call is not None and call not in open_calls:
                continue
            since = first_open or (self._last_rollout if call is not None else None)
            if since is None or written.time_ns >= since[written.stream]:
                yield written


class _Window:
    def __init__(self) -> None:
        self.kept: deque[tuple[int, Written, SpanIds | None]] = deque()
        self._size = 0

    def join(self, number: int, written: Written, call: SpanIds | None, since: int) -> bool:
        """Onto the last piece, if that has this `number` and no rollout has begun after it."""
        if not self.kept or self.kept[-1][0] != number or self.kept[-1][2] != call:
            return False
        last, new = self.kept[-1][1], written.text
        if not (isinstance(old := last.text, Block) and isinstance(new, Block)):
            return False
        is_alike = last.merged == written.merged and since <= last.time_ns
        if not is_alike or len(old.text) + len(new.text) > _JOINED:
            return False
        both = Block(old.text + new.text, old.line_count + new.line_count)
        self.kept[-1] = number, last._replace(text=both), call
        self._size += len(new.text)
        return True

    def add(self, number: int, written: Written, call: SpanIds | None) -> None:
        self.kept.append((number, written, call))
        self._size += len(written.text.text) + _OVERHEAD
        while self._size - (oldest := len(self.kept[0][1].text.text) + _OVERHEAD) >= _WINDOW:
            self.kept.popleft()
            self._size -= oldest
