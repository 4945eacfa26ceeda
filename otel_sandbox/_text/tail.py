"""The last lines of a stream, for a failed call's span event and for `explain()`."""

from __future__ import annotations

from otel_sandbox._schema import TAIL_BYTES
from otel_sandbox._settings import Settings
from otel_sandbox._text.pieces import Block
from otel_sandbox._text.redact import Redactor
from otel_sandbox._text.stream import TextStream


class Tail:
    def __init__(self, limit: int = TAIL_BYTES) -> None:
        self._limit = limit
        self._kept = b""

    def add(self, text: bytes) -> None:
        self._kept = (self._kept + text[-self._limit :])[-self._limit :]

    def text(self) -> str:
        return self._kept.decode(errors="ignore").removesuffix("\n")


def records_text(data: bytes, settings: Settings, redactor: Redactor) -> str:
    stream = TextStream(settings, redactor)
    pieces = stream.feed(data, 0.0) + stream.close()
    return b"".join(p.text for p in pieces if isinstance(p, Block)).decode().removesuffix("\n")
