"""One stream's bytes, as they arrive, to records.

The stages, in order: skip binary data, clean, redact, group, cut, read severities. Each works on
a block of whole lines. A line too long for that goes through in windows at fixed offsets from its
start. So the records depend on the bytes and on the pauses, and never on the sizes of the reads.
"""

from __future__ import annotations

from typing import Final

from otel_sandbox import _scanner
from otel_sandbox._decode import valid_utf8
from otel_sandbox._settings import Settings
from otel_sandbox._text import terminal
from otel_sandbox._text.binary import BinaryFilter, has_controls
from otel_sandbox._text.frames import Frames
from otel_sandbox._text.open_line import OpenLine
from otel_sandbox._text.pieces import Piece, Skipped
from otel_sandbox._text.records import Records
from otel_sandbox._text.redact import Redactor
from otel_sandbox._text.stream_redactor import StreamRedactor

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
# Lines of only these need neither decoding nor cleaning.
_PLAIN: Final = b"\t\n" + bytes(range(0x20, 0x7F))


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
        self._records = Records(settings)
        self._frames = Frames()
        self._binary: BinaryFilter | None = None
        self._line: OpenLine | None = None  # the unterminated line, as far as it was worked on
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
            data = terminal.join_redrawn(data)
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
        unusual = data.translate(None, _PLAIN)
        is_alert = self._binary is not None and self._binary.alert
        if is_alert or (unusual and self._settings.clean and has_controls(unusual)):
            self._binary = self._binary or BinaryFilter()
            self._take_filtered(self._binary.filter(data))
        elif unusual or self._line is not None or not data.endswith(b"\n"):
            self._take(data)
        else:
            self._records.add_lines(self._redactor.lines(data), self._fed_at)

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
                text = self._frames.resolve(terminal.without_crlf(terminal.without_escapes(lines)))
            else:
                text = terminal.without_crlf(valid_utf8(lines))
            self._records.add_lines(self._redactor.lines(text), self._fed_at)
        if end < len(data):
            if self._line is None:
                self._line = OpenLine(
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
            fragments = [fragment for fragment in fragments if fragment.text]
        self._records.add_fragments(fragments)
        self._records.end_fragments()
        if whole is not None and terminated:
            self._records.add_lines(self._redactor.lines(whole + b"\n"), self._fed_at)
        elif whole:
            self._records.add_unterminated(self._redactor.lines(whole + b"\n")[:-1])
            self._records.end_fragments()
