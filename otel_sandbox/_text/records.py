"""Clean, redacted text to pieces: failures grouped, long lines cut, severities read."""

from __future__ import annotations

from itertools import groupby

from otel_sandbox._schema import INFO
from otel_sandbox._settings import Settings
from otel_sandbox._text.grouping import Grouper
from otel_sandbox._text.open_line import last_fragments
from otel_sandbox._text.pieces import Block, Failure, Fragment, Piece, Skipped
from otel_sandbox._text.severity import severities


class Records:
    """Collects the pieces of one stream, in order, until they are taken."""

    __slots__ = ("_fragment_severity", "_pieces", "_settings", "grouper")

    def __init__(self, settings: Settings) -> None:
        self.grouper = Grouper()
        self._settings = settings
        self._pieces: list[Piece] = []
        self._fragment_severity: int | None = None  # of the line that is going as fragments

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
            self.add_fragments(last_fragments(line, self._settings.line_limit))

    def add_fragments(self, fragments: list[Fragment]) -> None:
        if fragments:
            self.end_failure(fragments[0].text)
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
            self._add_fragments(last_fragments(text[position:end], limit))
            given = position = end + 1
        self._add_block(text[given:])

    def _add_block(self, text: bytes) -> None:
        if count := text.count(b"\n"):
            levels = severities(text, count) if self._settings.severity else b""
            self._pieces.append(Block(text, count, levels))

    def _add_fragments(self, fragments: list[Fragment]) -> None:
        start = 0
        for end, fragment in enumerate(fragments, 1):
            if fragment.line_end or end == len(fragments):
                self._add_fragments_of_line(fragments[start:end])
                start = end

    def _add_fragments_of_line(self, fragments: list[Fragment]) -> None:
        # Only the start of a line can state a level, and it holds for all of the line.
        if self._fragment_severity is None:
            stated = severities(fragments[0].text + b"\n", 1) if self._settings.severity else b""
            self._fragment_severity = stated[0] if stated else INFO
        level = b"" if self._fragment_severity == INFO else bytes([self._fragment_severity])
        for line_end, alike in groupby(fragments, lambda fragment: fragment.line_end):
            texts = [fragment.text + b"\n" for fragment in alike]
            block = Block(b"".join(texts), len(texts), level * len(texts), True, line_end)
            self._pieces.append(block)
        if fragments[-1].line_end:
            self.end_fragments()
