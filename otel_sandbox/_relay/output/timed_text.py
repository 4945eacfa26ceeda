"""Text is timed when it was written, however long it is then held back."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._schema import Attribution, Stream
from otel_sandbox._text.pieces import Block, Failure, Piece

if TYPE_CHECKING:
    from otel_sandbox._text.stream import TextStream


class Origin(NamedTuple):
    """What is known of where bytes came from."""

    stream: Stream
    attribution: Attribution
    merged: bool = False  # they may have been written to either stream


class TimedText:
    """One owner's stream, with a timestamp set aside for each line that it holds."""

    __slots__ = ("_recorder", "_reserved", "fed_ns", "origin", "text")

    def __init__(self, text: TextStream, origin: Origin, recorder: Recorder) -> None:
        self.text, self.origin, self._recorder = text, origin, recorder
        self.fed_ns = 0
        self._reserved: deque[int] | None = None  # the last is for an unfinished line

    @property
    def is_holding(self) -> bool:
        return bool(self._reserved)

    def will_be_fed(self, origin: Origin, time_ns: int) -> None:
        if self._reserved:
            self._reserved.pop()  # An unfinished line takes the time of its last bytes.
            if self.origin.merged and self.text.deadline is not None:
                origin = origin._replace(merged=True)  # as the text is that it holds
        self.origin, self.fed_ns = origin, time_ns
        self.text.set_merged(origin.merged)

    def reserve_times(self) -> None:
        """For what the last bytes have added to the text that is held."""
        reserved = self._reserved = self._reserved or deque()
        new = self.text.held_lines - len(reserved)
        for _ in range(-new):
            reserved.popleft()
        count = max(new, 0) + 1
        reserved.extend(range(first := self._stamp(count), first + count))

    def with_times(self, pieces: list[Piece]) -> Iterator[tuple[Piece, int]]:
        """Each piece with the timestamp of its first record."""
        reserved = self._reserved
        for piece in pieces:
            if isinstance(piece, Block):
                while reserved and piece.line_count:
                    line, piece = piece.split(piece.text.index(b"\n") + 1)
                    yield line, reserved.popleft()
                if piece.line_count:
                    yield piece, self._stamp(piece.line_count)
            elif isinstance(piece, Failure) and reserved:
                yield piece, reserved[0]
                for _ in range(min(piece.text.count("\n") + 1, len(reserved))):
                    reserved.popleft()
            else:
                yield piece, self._stamp(1)

    def _stamp(self, count: int) -> int:
        return self._recorder.stamp(self.origin.stream, self.fed_ns, count)
