"""The end of a span's output, kept in bounded memory, and its `sandbox.output` event."""

from __future__ import annotations

from typing import Final, NamedTuple

from otel_sandbox._diagnosis import dumps
from otel_sandbox._diagnosis.last_lines import Line, choose, with_omissions
from otel_sandbox._diagnosis.output_sample import LOGGED, Kept, OutputSample
from otel_sandbox._schema import (
    ERROR,
    STREAMS,
    Attr,
    Attributes,
    Lines,
    Log,
    SpanIds,
    Stream,
    with_traceback,
)

TAIL_BYTES: Final = 4096

_AMBIGUOUS_LABEL: Final = "[written while calls overlapped; it may be another call's]\n"
_DUMP_TITLES: Final = tuple(title.encode() for title in dumps.TITLES)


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
        if is_grouped and len(text) > self._limit // 2 and text.startswith(_DUMP_TITLES):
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


def _start_of_dump(dump: bytes, size: int) -> bytes:
    """Or the dump's outer frames would push the crashing one out of the tail."""
    lines = [Line(None, text) for text in dump.decode().removesuffix("\n").split("\n")]
    chosen = choose(lines, size, lambda text: len(text.encode()) + 1)
    return "\n".join([*with_omissions(lines, chosen), ""]).encode() if chosen else dump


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
