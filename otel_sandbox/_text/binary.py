"""Counts sustained binary output in place of recording it as megabytes of escapes."""

from __future__ import annotations

import re
from typing import Final

from otel_sandbox._text.pieces import Skipped

REASON: Final = "binary"

# Control bytes that text for a terminal does not use. Bytes that are not UTF-8 prove nothing by
# themselves: they are also Latin-1, Shift JIS and every other legacy encoding.
_CONTROLS: Final = bytes(set(range(32)) - set(b"\a\b\t\n\f\r\x0e\x0f\x1b")) + b"\x7f"
_OTHER_BYTES: Final = bytes(set(range(256)) - set(_CONTROLS))
_MARK_CONTROLS: Final = bytes.maketrans(_CONTROLS, bytes(len(_CONTROLS)))

# This much is recorded first, which shows what kind of data it is.
_SUSTAINED: Final = 1024
# Random bytes practically never go this far without a control byte, or make a valid line this long.
_TEXT_RUN: Final = 256
_TEXT_LINE: Final = 32
# What is left of the binary data after its last control byte.
_DEBRIS: Final = re.compile("(?s).{0,64}[\udc80-\udcff]")
_LINES: Final = re.compile(rb"[^\n]*\n|[^\n]+")


def has_controls(data: bytes) -> bool:
    return bool(data.translate(None, _OTHER_BYTES))


def _invalid_bytes(data: bytes) -> int:
    return len(data) - len(data.decode(errors="ignore").encode())


def _is_binary(line: bytes, controls: int) -> bool:
    # Random data has 9% control bytes and 43% invalid ones; `find -print0` has a few NULs.
    return controls * 32 >= len(line) and (controls + _invalid_bytes(line)) * 4 >= len(line)


class BinaryFilter:
    """Passes text on and replaces each run of binary data with one `Skipped`.

    It judges a line at a time, so the result does not depend on how lines are batched.
    """

    def __init__(self) -> None:
        self._binary_size = 0  # seen lately, with no run of text since
        self._text_size = 0  # since the last control byte
        self._skipped_size = 0
        self._skipped_lines = 0
        self._undecided = b""  # follows the skipped data, and is text unless more data follows it

    @property
    def alert(self) -> bool:
        """Whether it needs to see data that has no control bytes."""
        return self._binary_size > 0

    @property
    def skipping(self) -> bool:
        return self._skipped_size > 0

    def filter(self, data: bytes) -> list[bytes | Skipped]:
        passed: list[bytes | Skipped] = []
        text: list[bytes] = []
        for line in _LINES.findall(data):
            for item in self._judge(line):
                if isinstance(item, Skipped):
                    passed += (b"".join(text), item)
                    text.clear()
                else:
                    text.append(item)
        return [*passed, b"".join(text)]

    def flush(self) -> list[bytes | Skipped]:
        """Ends the run that is being skipped."""
        if not self.skipping:
            return []
        text, self._undecided = self._undecided, b""
        if debris := _DEBRIS.match(text.decode(errors="surrogateescape")):
            size = len(debris[0].encode(errors="surrogateescape"))
            self._skip(text[:size])
            text = text[size:]
        if text.startswith(b"\n"):
            self._skip(b"\n")
            text = text[1:]
        # Data that has no line end of its own still stands for one record.
        skipped = Skipped(REASON, max(self._skipped_lines, 1), self._skipped_size)
        self._skipped_lines = self._skipped_size = 0
        return [skipped, text]

    def _judge(self, line: bytes) -> list[bytes | Skipped]:
        marked = line.translate(_MARK_CONTROLS)
        controls = marked.count(0)
        if not controls:
            return self._take_text(line)
        self._text_size = 0
        if self.skipping and len(line) < _TEXT_RUN:
            return self._take_binary(line, marked)
        if not _is_binary(line, controls):
            return [*self.flush(), line]
        self._binary_size += len(line)
        return self._take_binary(line, marked) if self._binary_size > _SUSTAINED else [line]

    def _take_text(self, line: bytes) -> list[bytes | Skipped]:
        self._text_size += len(line)
        if self._text_size >= _TEXT_RUN:
            self._binary_size = 0
        if not self.skipping:
            return [line]
        self._undecided += line
        is_text = not self.alert or (len(line) >= _TEXT_LINE and not _invalid_bytes(line))
        return self.flush() if is_text else []

    def _take_binary(self, line: bytes, marked: bytes) -> list[bytes | Skipped]:
        # Skipping starts and ends at a control byte, so it never leaves half of a secret.
        start = 0 if self.skipping else marked.find(0)
        end = marked.rfind(0) + 1
        self._skip(self._undecided + line[start:end])
        self._undecided = line[end:]
        is_text = len(self._undecided) >= _TEXT_RUN
        return [line[:start], *self.flush()] if is_text else [line[:start]]

    def _skip(self, data: bytes) -> None:
        self._skipped_size += len(data)
        self._skipped_lines += data.count(b"\n")
