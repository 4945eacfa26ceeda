"""Puts partial records together again, into the lines that were printed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final

from otel_sandbox._diagnosis.tail import Output, output_of
from otel_sandbox._schema import CONTAINER_LOG, Attr, Event, Lines, Log, SpanIds

# A longer line is broken, so that output with no line end at all takes bounded memory.
_LONGEST_LINE: Final = 32 * 2**20
_LONGEST_CHARACTER: Final = 4  # bytes


def ends_line(line_end: bool | None, size: int, size_before: int) -> bool:
    """Of a partial record of `size` bytes. `size_before` is that of the one it continues, or 0.

    Records of format 1 do not say. All fragments of a long line but its last have one size.
    """
    return size < size_before - _LONGEST_CHARACTER if line_end is None else line_end


@dataclass(slots=True)
class _OpenLine:
    first: Output
    parts: list[bytes] = field(default_factory=list)
    size: int = 0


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
                yield _whole(self._open.pop(writer))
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
                yield _whole(self._open.pop(writer))

    def end(self, ids: SpanIds | None = None) -> Iterator[Output]:
        """The lines that never got their end: all, or those of one span."""
        for writer in [writer for writer in self._open if ids in (None, writer[0])]:
            yield _whole(self._open.pop(writer))


def _breaks_lines(event: Log) -> bool:
    is_loss = event.attributes.get(Attr.GAP_REASON) != CONTAINER_LOG
    return event.event_name == Event.CLOSED or (event.event_name == Event.GAP and is_loss)


def _whole(line: _OpenLine) -> Output:
    return line.first._replace(text=b"".join([*line.parts, b"\n"]), records=len(line.parts))
