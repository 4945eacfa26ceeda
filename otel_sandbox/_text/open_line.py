"""A line that has to be worked on before its end has come: it is very long, or it has paused."""

from __future__ import annotations

from otel_sandbox._decode import character_start, cut, valid_utf8, whole_characters
from otel_sandbox._text import terminal
from otel_sandbox._text.frames import Frames, is_redrawn
from otel_sandbox._text.pieces import Fragment
from otel_sandbox._text.secret_finder import REACH
from otel_sandbox._text.stream_redactor import StreamRedactor


def last_fragments(text: bytes, limit: int) -> list[Fragment]:
    """The rest of a line. If all of it has gone already, an empty fragment tells of its end."""
    *first, last = cut(text, limit) or [b""]
    return [*_unfinished(first), Fragment(last, line_end=True)]


def _unfinished(texts: list[bytes]) -> list[Fragment]:
    return [Fragment(text, line_end=False) for text in texts]


class OpenLine:
    """Takes a line's raw bytes in parts, and gives clean, redacted fragments of `limit` at most."""

    def __init__(self, limit: int, clean: bool, redactor: StreamRedactor, frames: Frames) -> None:
        self._limit = limit
        self._clean = clean
        self._redactor = redactor
        self._frames = frames
        self._raw = b""  # half a character or half an escape sequence
        self._frame = b""  # the current frame's clean text, not yet redacted
        self._ready = b""  # redacted, and waiting to fill a fragment
        self._previous: bytes | None = None  # the last finished frame, once there are frames
        self._frame_released = False  # part of the current frame has gone
        self._ever_released = False
        self._snapshot = b""

    @property
    def has_snapshot(self) -> bool:
        return bool(self._snapshot)

    def add(self, data: bytes) -> list[Fragment]:
        """The fragments that are full."""
        data = self._raw + data
        if self._clean:
            end = terminal.settled_length(data)
        else:
            end = whole_characters(data.removesuffix(b"\r"))
        self._raw = data[end:]
        fragments = self._extend(data[:end])
        if len(self._frame) > REACH + (0 if self._frame_released else self._limit):
            fragments += self._end_previous()
            self._release(character_start(self._frame, len(self._frame) - REACH))
            *full, self._ready = cut(self._ready, self._limit) or [b""]
            fragments += _unfinished(full)
        return fragments

    def pause(self) -> list[Fragment]:
        """All that is safe to show now."""
        if self._previous is not None and not self._frame_released:
            is_bar = is_redrawn(self._previous, self._frame)
            fragments = [] if is_bar else self._end_previous()
            # The frame stays, so that it is recorded whole if it proves to be the last.
            snapshot = self._redactor.snapshot(self._previous, self._frame)
            if not snapshot.strip() or snapshot == self._snapshot:
                return fragments
            self._snapshot = snapshot
            return fragments + last_fragments(snapshot, self._limit)
        if length := self._redactor.safe_length(self._frame):
            self._release(length)
        ready, self._ready = self._ready, b""
        return _unfinished(cut(ready, self._limit))

    def finish(self, data: bytes) -> tuple[list[Fragment], bytes | None]:
        """The last fragments; and the line itself, not yet redacted, if none of it has gone."""
        fragments = self._extend((self._raw + data).removesuffix(b"\r"))
        if self._frame_released:
            return fragments + self._rest(), None
        fragments += self._end_previous()
        line = self._frame if self._frame.strip() else self._previous or self._frame
        return fragments, None if self._ever_released and not line.strip() else line

    def _extend(self, data: bytes) -> list[Fragment]:
        if not self._clean:
            self._frame += valid_utf8(data)
            return []
        ending, new_frame, later = terminal.without_escapes(data).partition(b"\r")
        self._frame = terminal.erased(self._frame + ending)
        if not new_frame:
            return []
        fragments = self._rest() if self._frame_released else []
        finished, _, current = later.rpartition(b"\r")
        frames = b"\r".join((self._previous or b"", self._frame, finished))
        *lines, self._previous = self._frames.kept(frames, self._snapshot)
        self._frame = terminal.erased(current)
        return fragments + self._as_fragments(lines)

    def _end_previous(self) -> list[Fragment]:
        """The frame before the current one, unless that shows nothing yet, or redraws it."""
        if not (self._previous and self._frame.strip()):
            return []
        frames, self._previous = self._previous + b"\r" + self._frame, b""
        return self._as_fragments(self._frames.kept(frames, self._snapshot)[:-1])

    def _as_fragments(self, lines: list[bytes]) -> list[Fragment]:
        texts = [self._redactor.lines(line + b"\n")[:-1] for line in lines]
        new = (text for text in texts if text != self._snapshot)
        return [fragment for text in new for fragment in last_fragments(text, self._limit)]

    def _release(self, length: int) -> None:
        self._ready += self._redactor.part(self._frame, length)
        self._frame = self._frame[length:]
        self._frame_released = self._ever_released = True

    def _rest(self) -> list[Fragment]:
        rest = self._ready + self._redactor.rest(self._frame)
        self._ready = self._frame = b""
        self._frame_released = False
        return last_fragments(rest, self._limit)
