"""Which of a failure's last lines to show, when there is room for only a few."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.dumps import last_dump
from otel_sandbox._schema import Stream

# What was printed just before a crash gets this share of the room that the dump leaves.
_BEFORE_DUMP: Final = 1 / 5


class Line(NamedTuple):
    stream: Stream | None  # None for a record of the `logging` module
    text: str


def choose(lines: Sequence[Line], room: int, cost: Callable[[str], int] = lambda _: 1) -> list[int]:
    """The indexes of the lines to show, in order. By default `room` counts lines.

    Each stream has an equal share and passes on what it does not need, so that a warning on
    stderr cannot hide a failure on stdout.
    """
    streams: dict[Stream | None, list[int]] = {}
    for index, line in enumerate(lines):
        streams.setdefault(line.stream, []).append(index)
    by_size = sorted(streams.values(), key=lambda some: sum(cost(lines[n].text) for n in some))
    chosen: list[int] = []
    for done, indexes in enumerate(by_size):
        texts = [lines[n].text for n in indexes]
        kept = _of_one_stream(texts, room // (len(by_size) - done), cost)
        room -= sum(cost(texts[n]) for n in kept)
        chosen += (indexes[n] for n in kept)
    return sorted(chosen)


def _of_one_stream(texts: list[str], room: int, cost: Callable[[str], int]) -> list[int]:
    def fitting(indexes: Iterable[int], most: float) -> list[int]:
        kept = []
        for index in indexes:
            if (most := most - cost(texts[index])) < 0:
                break
            kept.append(index)
        return kept

    end = fitting(reversed(range(len(texts))), room)
    dump = last_dump(texts)
    if dump is None or dump.header.start in end:
        return end
    # A dump's start says more than its end.
    before = fitting(reversed(range(dump.header.start)), room * _BEFORE_DUMP)
    room -= sum(cost(texts[n]) for n in before)
    return before + fitting([*dump.header, *range(dump.crashing_stack, len(texts))], room)


def with_omissions(lines: Sequence[Line], chosen: Iterable[int]) -> list[str]:
    """The chosen lines of one stream, with "..." wherever others are left out."""
    kept = set(chosen)
    marked = (n for n in range(len(lines)) if n in kept or n == 0 or n - 1 in kept)
    return [lines[n].text if n in kept else "..." for n in marked]
