"""One stream's bytes, as they arrive, to records.

The stages, in order: skip binary data, clean, redact, group, cut, read severities. Each works on
a block of whole lines. A line too long for that goes through in windows at fixed offsets from its
start. So the records depend on the bytes and on the pauses, and never on the sizes of the reads.
"""

from __future__ import annotations

from typing import Final

from otel_sandbox import _scanner
from otel_sandbox._decode import character_start, cut, valid_utf8, whole_characters
from otel_sandbox._settings import Settings
from otel_sandbox._text import cleaning
from otel_sandbox._text.cleaning import BinaryFilter, Frames
from otel_sandbox._text.grouping import Grouper
from otel_sandbox._text.pieces import Block, Failure, Piece, Skipped
from otel_sandbox._text.redact import Redactor
from otel_sandbox._text.redact.finder import REACH, StreamRedactor
from otel_sandbox._text.severity import graded

# A relay that cannot import this module only passes output through, and says why.
_scanner.load()

# Long enough that a busy machine does not split a line or a traceback, and short enough to follow
# a prompt live.
IDLE_SECONDS: Final = 0.5
# The longest that text waits on a stream that never pauses, and the time between two snapshots.
LONGEST_WAIT: Final = 2.0

# The most that a stage sees at once. A full read of a 64 KiB pipe fits, after a leftover line.
_WINDOW: Final = 96 * 1024
# A window is taken only when this much follows it, since `join_redrawn` rewrites a line's end.
_WINDOW_MARGIN: Final = 256


class TextStream:
    """Turns the bytes of one owner's stream into pieces. `now` is in monotonic seconds."""

    __slots__ = (
        "_binary",
        "_fed_at",
        "_frames",
        "_line",
        "_raw",
        "_records",
        "_redactor",
        "_settings",
        "_shown_at",
        "_unshown",
    )

    def __init__(self, settings: Settings, redactor: Redactor) -> None:
        self._settings = settings
        self._redactor = StreamRedactor(redactor.finder)
        self._records = _Records(settings)
        self._frames = Frames()
        self._binary: BinaryFilter | None = None
        self._line: _OpenLine | None = None  # the unterminated line, as far as it was worked on
        self._raw = b""  # and the rest of it
        self._unshown = False  # it has grown since it was last shown
        self._shown_at: float | None = None  # when that was, or when it began
        self._fed_at = 0.0

    @property
    def deadline(self) -> float | None:
        """When to call `idle`, or None if waiting would release nothing."""
        line, failure = self._line_deadline(), self._failure_deadline()
        if line is None or failure is None:
            return failure if line is None else line
        return min(line, failure)

    @property
    def held_lines(self) -> int:
        """How many whole lines wait to be grouped."""
        return self._records.grouper.held_lines

    def set_merged(self, is_merged: bool) -> None:
        """Whether the bytes are those of stdout and stderr together."""
        self._records.grouper.is_merged = is_merged

    def feed(self, data: bytes, now: float) -> list[Piece]:
        if not data:
            return []
        self._fed_at = now
        if not self._unshown and not (self._line is not None and self._line.has_snapshot):
            self._shown_at = None  # the wait starts again, as nothing was waiting
        data = self._raw + data
        if self._settings.clean:
            data = cleaning.join_redrawn(data)
        position = 0
        while position < len(data):
            reach = position + _WINDOW + _WINDOW_MARGIN
            if end := data.rfind(b"\n", position, reach) + 1:
                self._shown_at = None
            elif reach <= len(data):
                end = position + _WINDOW
            else:
                break
            self._filter(data[position:end])
            position = end
        self._raw = data[position:]
        self._unshown = bool(self._raw) or self._line is not None
        if self._unshown and self._shown_at is None:
            self._shown_at = now
        if self._unshown or self._records.grouper.opened_at is not None:
            return self.idle(now)
        return self._records.take()

    def idle(self, now: float) -> list[Piece]:
        """Releases what has waited long enough."""
        if (due := self._line_deadline()) is not None and due <= now:
            self._show_line(now)
        if (due := self._failure_deadline()) is not None and due <= now:
            self._records.end_failure()
        return self._records.take()

    def flush(self) -> list[Piece]:
        """Releases all but what may be half a secret, as if the stream had been quiet."""
        if self._line_deadline() is not None:
            self._show_line(self._fed_at)
        self._records.end_failure()
        return [*self._records.take(), *self._frames.take_skipped()]

    def release_failure(self) -> list[Piece]:
        """Releases a failure that has come as far as its name."""
        if self._records.grouper.has_title:
            self._records.end_failure()
        return self._records.take()

    def close(self) -> list[Piece]:
        """Releases everything, since the stream has ended."""
        self._drain()
        self._end_line(b"", terminated=False)
        self._records.end_failure()
        return [*self._records.take(), *self._frames.take_skipped()]

    def _line_deadline(self) -> float | None:
        if self._binary is not None and self._binary.skipping:
            return self._fed_at + IDLE_SECONDS
        if not self._unshown or self._shown_at is None:
            return None
        if self._line is not None and self._line.has_snapshot:
            return self._shown_at + LONGEST_WAIT
        return min(self._fed_at + IDLE_SECONDS, self._shown_at + LONGEST_WAIT)

    def _failure_deadline(self) -> float | None:
        opened_at = self._records.grouper.opened_at
        if opened_at is None:
            return None
        return min(self._fed_at + IDLE_SECONDS, opened_at + LONGEST_WAIT)

    def _show_line(self, now: float) -> None:
        self._drain()
        if self._line is not None:
            self._records.add_fragments(self._line.pause())
            self._shown_at = now

    def _drain(self) -> None:
        raw, self._raw, self._unshown = self._raw, b"", False
        if raw:
            self._filter(raw)
        if self._binary is not None:
            self._take_filtered(self._binary.flush())

    def _filter(self, data: bytes) -> None:
        is_alert = self._binary is not None and self._binary.alert
        if is_alert or (self._settings.clean and cleaning.has_controls(data)):
            self._binary = self._binary or BinaryFilter()
            self._take_filtered(self._binary.filter(data))
        else:
            self._take(data)

    def _take_filtered(self, items: list[bytes | Skipped]) -> None:
        for item in items:
            if isinstance(item, Skipped):
                self._end_line(b"", terminated=False)
                self._records.add_skipped(item)
            else:
                self._take(item)

    def _take(self, data: bytes) -> None:
        if self._line is not None and b"\n" in data:
            ending, _, data = data.partition(b"\n")
            self._end_line(ending, terminated=True)
        clean = self._settings.clean
        if end := data.rfind(b"\n") + 1:
            lines = data[:end]
            if clean:
                text = self._frames.resolve(cleaning.without_crlf(cleaning.without_escapes(lines)))
            else:
                text = cleaning.without_crlf(valid_utf8(lines))
            self._records.add_lines(self._redactor.lines(text), self._fed_at)
        if end < len(data):
            if self._line is None:
                self._line = _OpenLine(
                    self._settings.line_limit, clean, self._redactor, self._frames
                )
            if fragments := self._line.add(data[end:]):
                self._records.add_fragments(fragments)
                self._shown_at = self._fed_at

    def _end_line(self, ending: bytes, terminated: bool) -> None:
        if self._line is None:
            return
        fragments, whole = self._line.finish(ending)
        self._line = None
        if not terminated:  # There is no line end for an empty fragment to tell of.
            fragments = [fragment for fragment in fragments if fragment.text != b"\n"]
        self._records.add_fragments(fragments)
        self._records.end_fragments()
        if whole is not None and terminated:
            self._records.add_lines(self._redactor.lines(whole + b"\n"), self._fed_at)
        elif whole:
            self._records.add_unterminated(self._redactor.lines(whole + b"\n")[:-1])
            self._records.end_fragments()


class _Records:
    """Clean, redacted text to pieces: failures grouped, long lines cut, severities read.

    It keeps them in order until they are taken.
    """

    __slots__ = ("_fragment_severity", "_pieces", "_settings", "grouper")

    def __init__(self, settings: Settings) -> None:
        self.grouper = Grouper()
        self._settings = settings
        self._pieces: list[Piece] = []
        self._fragment_severity: bytes | None = None  # of the line that is going as fragments

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def add_lines(self, text: bytes, now: float) -> None:
        if self._settings.group:
            self._add_grouped(self.grouper.feed(text, now))
        else:
            self._add_plain(text)

    def add_unterminated(self, line: bytes) -> None:
        """Adds a whole line that never got its line end. It can still be the last of a failure."""
        items: list[bytes | Failure] = [line + b"\n"]
        if self._settings.group:
            items = self.grouper.feed(line + b"\n", 0.0) + self.grouper.end()
        if isinstance(last := items[-1], Failure):
            self._add_grouped(items)
        else:
            self._add_grouped([*items[:-1], last[: -len(line) - 1]])
            self.add_fragments(_last_fragments(line, self._settings.line_limit))

    def add_fragments(self, fragments: list[Block]) -> None:
        if fragments:
            self.end_failure(fragments[0].text.partition(b"\n")[0])
            self._add_fragments(fragments)

    def end_fragments(self) -> None:
        self._fragment_severity = None

    def add_skipped(self, skipped: Skipped) -> None:
        self.end_failure()
        self._pieces.append(skipped)

    def end_failure(self, following: bytes = b"") -> None:
        self._add_grouped(self.grouper.end(following))

    def _add_grouped(self, items: list[bytes | Failure]) -> None:
        for item in items:
            if isinstance(item, bytes):
                self._add_plain(item)
            else:
                self._pieces.append(item)

    def _add_plain(self, text: bytes) -> None:
        limit = self._settings.line_limit
        given = position = 0
        while len(text) - position > limit + 1:
            if end := text.rfind(b"\n", position, position + limit + 1) + 1:
                position = end
                continue
            end = text.index(b"\n", position)
            self._add_block(text[given:position])
            self._add_fragments(_last_fragments(text[position:end], limit))
            given = position = end + 1
        self._add_block(text[given:])

    def _add_block(self, text: bytes) -> None:
        if text:
            self._pieces.append(self._as_block(text))

    def _as_block(self, text: bytes) -> Block:
        return graded(text) if self._settings.severity else Block(text, text.count(b"\n"))

    def _add_fragments(self, fragments: list[Block]) -> None:
        for block in fragments:
            # Only the start of a line can state a level, and it holds for all of the line.
            if self._fragment_severity is None:
                start = block.text[: block.text.index(b"\n") + 1]
                self._fragment_severity = self._as_block(start).severities
            levels = self._fragment_severity * block.line_count
            self._pieces.append(block._replace(severities=levels))
            if block.line_end:
                self.end_fragments()


class _OpenLine:
    """A line that has to be worked on before its end has come: it is very long, or it has paused.

    Takes its raw bytes in parts, and gives clean, redacted fragments of `limit` at most.
    """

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

    def add(self, data: bytes) -> list[Block]:
        """The fragments that are full."""
        data = self._raw + data
        if self._clean:
            end = cleaning.settled_length(data)
        else:
            end = whole_characters(data.removesuffix(b"\r"))
        self._raw = data[end:]
        fragments = self._extend(data[:end])
        if len(self._frame) > REACH + (0 if self._frame_released else self._limit):
            fragments += self._end_previous()
            self._release(character_start(self._frame, len(self._frame) - REACH))
            *full, self._ready = cut(self._ready, self._limit) or [b""]
            fragments += _fragments(full)
        return fragments

    def pause(self) -> list[Block]:
        """All that is safe to show now."""
        if self._previous is not None and not self._frame_released:
            is_bar = cleaning.is_redrawn(self._previous, self._frame)
            fragments = [] if is_bar else self._end_previous()
            # The frame stays, so that it is recorded whole if it proves to be the last.
            snapshot = self._redactor.snapshot(self._previous, self._frame)
            if not snapshot.strip() or snapshot == self._snapshot:
                return fragments
            self._snapshot = snapshot
            return fragments + _last_fragments(snapshot, self._limit)
        if length := self._redactor.safe_length(self._frame):
            self._release(length)
        ready, self._ready = self._ready, b""
        return _fragments(cut(ready, self._limit))

    def finish(self, data: bytes) -> tuple[list[Block], bytes | None]:
        """The last fragments; and the line itself, not yet redacted, if none of it has gone."""
        fragments = self._extend((self._raw + data).removesuffix(b"\r"))
        if self._frame_released:
            return fragments + self._rest(), None
        fragments += self._end_previous()
        line = self._frame if self._frame.strip() else self._previous or self._frame
        return fragments, None if self._ever_released and not line.strip() else line

    def _extend(self, data: bytes) -> list[Block]:
        if not self._clean:
            self._frame += valid_utf8(data)
            return []
        ending, new_frame, later = cleaning.without_escapes(data).partition(b"\r")
        self._frame = cleaning.erased(self._frame + ending)
        if not new_frame:
            return []
        fragments = self._rest() if self._frame_released else []
        finished, _, current = later.rpartition(b"\r")
        frames = b"\r".join((self._previous or b"", self._frame, finished))
        *lines, self._previous = self._frames.kept(frames, self._snapshot)
        self._frame = cleaning.erased(current)
        return fragments + self._as_fragments(lines)

    def _end_previous(self) -> list[Block]:
        """The frame before the current one, unless that shows nothing yet, or redraws it."""
        if not (self._previous and self._frame.strip()):
            return []
        frames, self._previous = self._previous + b"\r" + self._frame, b""
        return self._as_fragments(self._frames.kept(frames, self._snapshot)[:-1])

    def _as_fragments(self, lines: list[bytes]) -> list[Block]:
        texts = [self._redactor.lines(line + b"\n")[:-1] for line in lines]
        new = (text for text in texts if text != self._snapshot)
        return [fragment for text in new for fragment in _last_fragments(text, self._limit)]

    def _release(self, length: int) -> None:
        self._ready += self._redactor.part(self._frame, length)
        self._frame = self._frame[length:]
        self._frame_released = self._ever_released = True

    def _rest(self) -> list[Block]:
        rest = self._ready + self._redactor.rest(self._frame)
        self._ready = self._frame = b""
        self._frame_released = False
        return _last_fragments(rest, self._limit)


def _last_fragments(text: bytes, limit: int) -> list[Block]:
    """The rest of a line. If all of it has gone already, an empty fragment tells of its end."""
    *first, last = cut(text, limit) or [b""]
    return _fragments(first) + _fragments([last], line_end=True)


def _fragments(texts: list[bytes], line_end: bool = False) -> list[Block]:
    return [Block(b"\n".join([*texts, b""]), len(texts), b"", True, line_end)] if texts else []
