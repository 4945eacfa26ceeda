"""One stream's bytes, as they arrive, to records."""

from __future__ import annotations

from otel_sandbox._settings import Settings
from otel_sandbox._text.decode import character_start, valid_utf8
from otel_sandbox._text.pieces import Block, Piece
from otel_sandbox._text.redact import Redactor


class TextStream:
    def __init__(self, settings: Settings, redactor: Redactor) -> None:
        self._limit = settings.line_limit
        self._redactor = redactor
        self._rest = b""
        self.deadline: float | None = None

    def feed(self, data: bytes, now: float) -> list[Piece]:
        data = self._rest + data
        end = data.rfind(b"\n") + 1
        pieces = self._block(data[:end], False) if end else []
        while len(data) - end > self._limit:
            cut = character_start(data, end + self._limit)
            pieces += self._block(data[end:cut] + b"\n", True)
            end = cut
        self._rest = data[end:]
        self.deadline = now + 0.5 if self._rest else None
        return pieces

    def idle(self, now: float) -> list[Piece]:
        return self.flush() if self.deadline is not None and now >= self.deadline else []

    def flush(self) -> list[Piece]:
        rest, self._rest, self.deadline = self._rest, b"", None
        return self._block(rest + b"\n", True) if rest else []

    def close(self) -> list[Piece]:
        return self.flush()

    def _block(self, data: bytes, partial: bool) -> list[Piece]:
        text = self._redactor.text(valid_utf8(data).decode()).encode()
        return [Block(text, text.count(b"\n"), b"", partial)]
