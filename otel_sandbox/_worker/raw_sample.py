"""A sample of a child's output as the worker reads it: raw, and in pieces that end anywhere.

Cleaning and redacting every byte would make each successful command pay for key lines that nobody
reads. So the sample is taken from raw lines, and only what it has kept is cleaned, after a failure.
That is safe because a secret lies within one line, and the two exceptions are dealt with here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from otel_sandbox._diagnosis.output_sample import CUT, Kept, OutputSample
from otel_sandbox._schema import Stream
from otel_sandbox._text import private_keys
from otel_sandbox._text.pieces import Piece
from otel_sandbox._text.tail import finished_pieces, piece_text

if TYPE_CHECKING:
    from otel_sandbox._settings import Settings
    from otel_sandbox._text.redact import Redactor

_CUT: Final = CUT.encode()
_PIECE: Final = 64 * 1024  # With an open line it fits a block, which the sample would else cut.
_LINE_END: Final = 16 * 1024  # what is kept of each end of an endless line
# Beside a cut there may be half a secret, or one that has lost its label.
_CUT_MARGIN: Final = 1024
_MAY_BE_CUT: Final = 4096


class RawSample:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sample = OutputSample()
        self._open_lines: dict[Stream, bytes] = {}
        self._key_states: dict[Stream, int] = {}

    def add(self, stream: Stream, data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            self._add(stream, data[start : start + _PIECE])

    def _add(self, stream: Stream, data: bytes) -> None:
        end, open_line = data.rfind(b"\n") + 1, self._open_lines.pop(stream, b"")
        if end:
            self._add_lines(stream, open_line + memoryview(data)[:end])
        rest = data[end:] if end else open_line + data
        if len(rest) > 3 * _LINE_END:
            rest = self._without_keys(stream, rest)
            rest = rest[:_LINE_END] + _CUT + rest[_LINE_END:][-_LINE_END:]
        if rest:
            self._open_lines[stream] = rest

    def _add_lines(self, stream: Stream, lines: bytes) -> None:
        self._sample.add(stream, self._without_keys(stream, lines))

    def _without_keys(self, stream: Stream, text: bytes) -> bytes:
        """A private key's rows are known only by the line that begins it, which may not be kept."""
        state = self._key_states.get(stream, private_keys.OUTSIDE)
        if not self._settings.redact or not (state or private_keys.CLUE in text):
            return text
        from otel_sandbox._text.redact import masked

        spans, self._key_states[stream] = private_keys.find(text, state)
        return masked(text, spans)

    def kept(self, redactor: Redactor, tidy: Callable[[bytes], bytes] = bytes) -> Kept:
        """Clean and redacted. The output has ended, so an unfinished line is whole."""
        while self._open_lines:
            stream, line = self._open_lines.popitem()
            self._add_lines(stream, line + b"\n")
        runs, floods, _ = self._sample.kept()
        if not runs:
            return Kept()
        from otel_sandbox._text.stream import TextStream  # the worker needs it only after a failure

        settings = self._settings._replace(group=False, severity=False, line_limit=1 << 20)
        texts: dict[str, TextStream] = {}
        cleaned = []
        for name, block, after_gap, data in runs:
            if after_gap or name not in texts:
                texts[name] = TextStream(settings, redactor)
            pieces = texts[name].feed(tidy(data), 0.0) + texts[name].flush()
            cleaned.append((name, block, after_gap, _text(pieces)))
        counts = (
            (_text(finished_pieces(line + b"\n", settings, redactor)), n) for line, n in floods
        )
        return Kept(tuple(cleaned), tuple(counts))


def _text(pieces: list[Piece]) -> bytes:
    text = b"".join(map(piece_text, pieces))
    return b"\n".join(map(_without_margins, text.split(b"\n"))) if _CUT in text else text


def _without_margins(line: bytes) -> bytes:
    if len(line) < _MAY_BE_CUT or _CUT not in line:
        return line
    head, *_, end = line.split(_CUT)
    # A token of any length is known by its start, so all of the word that was cut goes.
    return head[:-_CUT_MARGIN] + _CUT + end[_CUT_MARGIN:].partition(b" ")[2]
