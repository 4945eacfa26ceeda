"""Bounds on what is kept of calls' output.

Under CALL_LIMIT that is a call's first lines, a count of those that follow, and its last lines.
Each call's sample for key lines is bounded too, and so is their sum when many calls are open.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Final, Generic, TypeVar

from otel_sandbox._diagnosis.output_sample import OutputSample
from otel_sandbox._settings import KIB, MIB, CallLimit
from otel_sandbox._text.pieces import Block, Failure

LAST_BYTES: Final = 256 * KIB
MAX_SAMPLED: Final = 8 * MIB

Text = Block | Failure
Source = TypeVar("Source")


def measure(text: Text) -> tuple[int, int]:
    """How many records it makes, and how many bytes the workload wrote for them."""
    if isinstance(text, Failure):
        return 1, len(text.text.encode()) + 1
    return text.line_count, len(text.text) - (text.line_count if text.partial else 0)


class CallBudget:
    """What a call and its children may still record."""

    def __init__(self, limit: CallLimit) -> None:
        self._size = limit.size or sys.maxsize
        self._lines = limit.lines or sys.maxsize

    def take(self, text: Text) -> tuple[Text | None, Text | None]:
        """The part that is within the limit, and the part that is not."""
        lines, size = measure(text)
        if lines <= self._lines and size <= self._size:
            self._lines -= lines
            self._size -= size
            return text, None
        most_lines, most_size, self._lines, self._size = self._lines, self._size, 0, 0
        if isinstance(text, Failure) or not (most_lines and most_size):
            return None, text
        fitting = text.text[: text.text.rfind(b"\n", 0, most_size) + 1]
        cut = len(fitting) - len(fitting.split(b"\n", min(most_lines, len(fitting)))[-1])
        return text.split(cut) if cut else (None, text)


class LastLines(Generic[Source]):
    """The end of one stream of a call that is past its limit, and the count of what came before."""

    def __init__(self) -> None:
        self.dropped: dict[Source, tuple[int, int]] = {}
        self._kept: deque[tuple[Source, Text, int, int]] = deque()  # with its size and time
        self._size = 0

    def add(self, source: Source, text: Text, time_ns: int) -> None:
        size = measure(text)[1]
        self._kept.append((source, text, size, time_ns))
        self._size += size
        while self._size - self._kept[0][2] >= LAST_BYTES:
            source, text, size, _ = self._kept.popleft()
            self._size -= size
            self._drop(source, text)

    def _drop(self, source: Source, text: Text) -> None:
        lines, size = measure(text)
        lines_before, size_before = self.dropped.get(source, (0, 0))
        self.dropped[source] = (lines_before + lines, size_before + size)

    def trim(self) -> None:
        """Cuts the oldest block to size, which `add` does not spend time on."""
        excess = self._size - LAST_BYTES
        source, text, _, time_ns = self._kept[0]
        if excess > 0 and isinstance(text, Block):
            head, rest = text.split(text.text.index(b"\n", excess - 1) + 1)
            if rest.line_count or len(self._kept) > 1:
                self._drop(source, head)
                self._kept[0] = (source, rest, 0, time_ns + head.line_count)

    @property
    def start_ns(self) -> int:
        return self._kept[0][3]

    def kept(self) -> Iterator[tuple[Source, Text, int]]:
        return ((source, text, when) for source, text, _, when in self._kept if measure(text)[0])


class SampleBudget:
    """Shrinks the largest samples, so that many quiet calls take nothing from a busy one."""

    def __init__(self) -> None:
        self._sizes: dict[OutputSample, int] = {}
        self._total = 0
        self._least = 0  # the lowest total since the samples were last shrunk

    def count(self, sample: OutputSample) -> None:
        """Call it whenever the sample has grown."""
        self._update(sample)
        # Samples shrink only so far. Thousands of them must not be tried again at every line.
        if self._total > max(MAX_SAMPLED, self._least * 5 // 4):
            room = _fair_share(self._sizes.values(), MAX_SAMPLED * 3 // 4)
            for large in [each for each, size in self._sizes.items() if size > room]:
                large.shrink(room)
                self._update(large)
            self._least = self._total

    def forget(self, sample: OutputSample) -> None:
        self._total -= self._sizes.pop(sample, 0)
        self._least = min(self._least, self._total)

    def _update(self, sample: OutputSample) -> None:
        size = sample.size
        self._total += size - self._sizes.get(sample, 0)
        self._sizes[sample] = size


def _fair_share(sizes: Iterable[int], total: int) -> int:
    """The size to which the larger ones must be cut, for all to fit in `total`."""
    largest_first = sorted(sizes, reverse=True)
    while len(largest_first) > 1 and largest_first[-1] * len(largest_first) <= total:
        total -= largest_first.pop()
    return total // len(largest_first)
