"""The end of a span's output: kept in bounded memory, put in `sandbox.output`, and shown.

It is fed as the output comes, or later from records, whose fragments are then joined into lines.

A crash dump, of Python's faulthandler or of Go, lists the innermost frame first. So where one does
not fit, its start is kept in place of its end.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.output_sample import LOGGED, Kept, OutputSample
from otel_sandbox._schema import (
    CONTAINER_LOG,
    ERROR,
    STREAMS,
    Attr,
    Attributes,
    Event,
    Lines,
    Log,
    SpanIds,
    Stream,
    with_traceback,
)

TAIL_BYTES: Final = 4096

_AMBIGUOUS_LABEL: Final = "[written while calls overlapped; it may be another call's]\n"
_DUMP_TITLES: Final = ("Fatal Python error:", "panic:", "fatal error:")
_STACK: Final = LazyPattern(r"(Current thread|Thread 0x|Stack \(|goroutine \d|runtime stack)")
# What a dump from the child of `call` shows beyond the user's own frames.
_CALL_MACHINERY: Final = (
    rb'(?m)^  File ".*function_child\.py", line \d+ in _answer\n(?:  File ".*\n|  \.\.\.\n)*'
    rb"|^\nCurrent thread's C stack trace.*\n(?:  .*\n)*"
    rb"|^\nExtension modules: .*\n"
)
# What was printed just before a crash gets this share of the room that the dump leaves.
_BEFORE_DUMP: Final = 1 / 5
# A longer line is broken, so that output with no line end at all takes bounded memory.
_LONGEST_LINE: Final = 32 * 2**20
_LONGEST_CHARACTER: Final = 4  # bytes


class Line(NamedTuple):
    stream: Stream | None  # None for a record of the `logging` module
    text: str


class Tail:
    """The last `limit` bytes of each stream, and the order in which they came.

    It also samples the whole output, for key lines. Without that it needs far less memory.
    """

    __slots__ = ("_limit", "_runs", "_untrimmed", "sample")

    def __init__(self, limit: int = TAIL_BYTES, *, sampled: bool = True) -> None:
        self.sample = OutputSample() if sampled else None
        self._limit = limit
        self._runs: list[tuple[Stream | None, bytes]] = []
        self._untrimmed = 0

    def add(
        self,
        stream: Stream | None,
        text: bytes,
        is_grouped: bool = False,
        only_at_end: bool = False,
    ) -> None:
        """`text` is whole lines of valid UTF-8. See `OutputSample.add` for `only_at_end`."""
        if self.sample is not None:
            self.sample.add(stream or "stderr", text, only_at_end=only_at_end)
        if is_grouped and len(text) > self._limit // 2:
            text = _start_of_dump(text, self._limit // 2)
        room, runs = self._limit + 2, self._runs  # with the line ends before and after the text
        if runs and runs[-1][0] == stream:
            runs[-1] = stream, text[-room:] if len(text) >= room else (runs[-1][1] + text)[-room:]
            return
        runs.append((stream, text[-room:]))
        # Any run may yet grow to `room`, so the one that has just ended is what counts.
        self._untrimmed += len(runs[-2][1]) if len(runs) > 1 else 0
        if self._untrimmed > 2 * room:
            self._trim()

    def add_logged_error(self, text: bytes) -> None:
        """For the key lines alone. Where a handler printed it, it is in the tail already."""
        if self.sample is not None:
            self.sample.add(LOGGED, text)

    def kept(self) -> Kept:
        return Kept() if self.sample is None else self.sample.kept()

    def _trim(self) -> None:
        rooms: dict[Stream | None, int] = {}
        kept = []
        for stream, text in reversed(self._runs):
            if (room := rooms.get(stream, self._limit + 2)) > 0:
                kept.append((stream, text[-room:]))
                rooms[stream] = room - len(text)
        self._runs, self._untrimmed = kept[::-1], 0

    def forget(self, stream: Stream) -> None:
        self._runs = [run for run in self._runs if run[0] != stream]
        if self.sample is not None:
            self.sample.forget(stream)

    def text(self, stream: Stream | None) -> str:
        """The stream's last lines, without the final line end."""
        kept = b"".join(text for each, text in self._runs if each == stream).removesuffix(b"\n")
        start = len(kept) - self._limit
        if start > 0:
            # A line that lost its start is dropped, unless it is much of what there is to show.
            start = kept.find(b"\n", start - 1, start + self._limit // 4) + 1 or start
        return kept[max(start, 0) :].decode(errors="ignore")

    def lines(self) -> list[Line]:
        """Those of `text`, for all streams, in the order in which they came."""
        left = {stream: self.text(stream).split("\n") for stream in dict(self._runs)}
        latest_first = []
        for stream, text in reversed(self._runs):
            for _ in range(min(text.count(b"\n"), len(left[stream]))):
                latest_first.append(Line(stream, left[stream].pop()))
        return latest_first[::-1]


def output_attributes(own: Tail, ambiguous: Tail | None = None) -> Attributes:
    """Of a `sandbox.output` event. When a worker dies, each open call gets the ambiguous tail."""
    attributes = {Attr.TAIL[stream]: own.text(stream) for stream in STREAMS}
    for stream in STREAMS:
        if ambiguous is not None and (text := ambiguous.text(stream)):
            unsure = _AMBIGUOUS_LABEL.encode() + text.encode()[-(TAIL_BYTES * 3 // 4) :]
            sure = own.text(stream).encode()[-(TAIL_BYTES - len(unsure) - 1) :]
            both = sure + b"\n" + unsure if sure else unsure
            attributes[Attr.TAIL[stream]] = both.decode(errors="ignore")
            attributes[Attr.ATTRIBUTION] = "ambiguous"
    return attributes


def split_tail(output: Attributes, stream: Stream) -> tuple[str, str]:
    """The call's own tail and the ambiguous one, from a `sandbox.output` event."""
    text = str(output.get(Attr.TAIL[stream], ""))
    if output.get(Attr.ATTRIBUTION) != "ambiguous":
        return text, ""
    own, _, ambiguous = text.partition(_AMBIGUOUS_LABEL)
    return own.removesuffix("\n"), ambiguous


def tail_lines(output: Attributes, *, ambiguous: bool = False) -> list[Line]:
    """The lines of a `sandbox.output` event: the call's own, or those that may be another's."""
    texts = ((stream, split_tail(output, stream)[ambiguous]) for stream in STREAMS)
    return [
        Line(stream, line)
        for stream, text in texts
        if text
        for line in text.removesuffix("\n").split("\n")
    ]


def choose(lines: Sequence[Line], room: int) -> list[int]:
    """The indexes of the last lines to show, in order, where there is `room` for only so many.

    Each stream has an equal share and passes on what it does not need, so that a warning on
    stderr cannot hide a failure on stdout.
    """
    streams: dict[Stream | None, list[int]] = {}
    for index, line in enumerate(lines):
        streams.setdefault(line.stream, []).append(index)
    chosen: list[int] = []
    for done, indexes in enumerate(sorted(streams.values(), key=len)):
        texts = [lines[n].text for n in indexes]
        kept = _of_one_stream(texts, room // (len(streams) - done), lambda _: 1)
        room -= len(kept)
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
    titles = [n for n, text in enumerate(texts) if text.startswith(_DUMP_TITLES)]
    if not titles or (title := titles[-1]) in end:
        return end
    stacks = [n for n in range(title, len(texts)) if _STACK.match(texts[n])] or [title + 1]
    # Other threads' stacks may come before the one that crashed.
    crashing = next((n for n in stacks[1:] if texts[n].startswith("Current thread 0x")), stacks[0])
    before = fitting(reversed(range(title)), room * _BEFORE_DUMP)
    room -= sum(cost(texts[n]) for n in before)
    return before + fitting([*range(title, stacks[0]), *range(crashing, len(texts))], room)


def _start_of_dump(record: bytes, size: int) -> bytes:
    """Or the dump's outer frames would push the crashing one out of the tail."""
    if not record.startswith(tuple(map(str.encode, _DUMP_TITLES))):
        return record
    texts = record.decode().removesuffix("\n").split("\n")
    kept = set(_of_one_stream(texts, size, lambda text: len(text.encode()) + 1))
    marked = (n for n in range(len(texts)) if n in kept or n == 0 or n - 1 in kept)
    shown = "".join(f"{texts[n]}\n" if n in kept else "...\n" for n in marked)
    return shown.encode() if kept else record


def without_call_machinery(stderr: bytes) -> bytes:
    return re.sub(_CALL_MACHINERY, b"", stderr)


class Output(NamedTuple):
    """Text that a workload wrote, whichever kind of record held it."""

    resource: Attributes
    ids: SpanIds
    stream: Stream | None  # None for a record of the `logging` module
    is_ambiguous: bool
    time_ns: int
    text: bytes
    records: int
    is_grouped: bool  # one traceback, dump or `logging` record
    is_logged_error: bool = False


def output_of(item: object) -> Output | None:
    if isinstance(item, Lines):
        stream: Stream | None = item.stream
        owner, text, records = item.attribution, item.text, item.line_count
    elif isinstance(item, Log) and not item.event_name:
        named = item.attributes.get(Attr.IOSTREAM)
        stream = named if named in STREAMS else None
        owner = item.attributes.get(Attr.ATTRIBUTION, "")
        body = item.body if named else with_traceback(item.body, item.attributes)
        text, records = body.encode(errors="backslashreplace") + b"\n", 1
    else:
        return None
    is_ambiguous, is_grouped = owner == "ambiguous", isinstance(item, Log)
    is_error = isinstance(item, Log) and stream is None and item.severity >= ERROR
    place = (item.resource, item.ids, stream, is_ambiguous, item.time_ns)
    return Output(*place, text, records, is_grouped, is_error)


def ends_line(line_end: bool | None, size: int, size_before: int) -> bool:
    """Of a partial record of `size` bytes. `size_before` is that of the one it continues, or 0.

    Records of format 1 do not say. All fragments of a long line but its last have one size.
    """
    return size < size_before - _LONGEST_CHARACTER if line_end is None else line_end


class _OpenLine:
    def __init__(self, first: Output) -> None:
        self.first = first
        self.parts: list[bytes] = []
        self.size = 0

    def whole(self) -> Output:
        return self.first._replace(text=b"".join([*self.parts, b"\n"]), records=len(self.parts))


class LineJoiner:
    """Takes a run's records in order, and gives their output with each line whole."""

    def __init__(self) -> None:
        self._open: dict[tuple[SpanIds, int, str | None], _OpenLine] = {}

    def add(self, record: Lines | Log) -> Iterator[Output]:
        output = output_of(record)
        if output is None:
            if isinstance(record, Log) and _breaks_lines(record):
                yield from self.end(record.ids)
            return
        pid = record.pid if isinstance(record, Lines) else record.attributes.get(Attr.PID, 0)
        writer = (record.ids, pid, output.stream)
        if not (isinstance(record, Lines) and record.partial):
            if writer in self._open:
                yield self._open.pop(writer).whole()
            yield output
            return
        for text in record.text.split(b"\n")[:-1]:
            line = self._open.setdefault(writer, _OpenLine(output))
            is_last = ends_line(
                record.line_end, len(text), len(line.parts[-1]) if line.parts else 0
            )
            line.parts.append(text)
            line.size += len(text)
            if is_last or line.size >= _LONGEST_LINE:
                yield self._open.pop(writer).whole()

    def end(self, ids: SpanIds | None = None) -> Iterator[Output]:
        """The lines that never got their end: all, or those of one span."""
        for writer in [writer for writer in self._open if ids in (None, writer[0])]:
            yield self._open.pop(writer).whole()


def _breaks_lines(event: Log) -> bool:
    is_loss = event.attributes.get(Attr.GAP_REASON) != CONTAINER_LOG
    return event.event_name == Event.CLOSED or (event.event_name == Event.GAP and is_loss)
