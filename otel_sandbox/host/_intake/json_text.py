"""What can be told of JSON without parsing it: where a document ends, and how much it holds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO, Final, NamedTuple

from otel_sandbox._settings import MIB

# JSON takes about three times the room of the largest request that the intake accepts.
MAX_DOCUMENT: Final = 64 * MIB
# How each line of a JSON Lines export begins.
_EXPORTED_LINES: Final = (b'{"resourceLogs"', b'{"resourceSpans"')
_ESCAPED: Final = re.compile(rb'\\[\\"]')
_NOT_STRUCTURE: Final = bytes(set(range(256)) - set(b'"{}[],'))


class Document(NamedTuple):
    text: bytes  # cut just past `MAX_DOCUMENT`
    line_breaks: int
    is_last: bool  # it runs into the end of the file, so more of it may still be written


def documents(file: BinaryIO) -> Iterator[Document]:
    """One a line, or indented over many. `file.tell()` is the end of the one just given."""
    while line := file.readline(MAX_DOCUMENT):
        text, line_breaks, depth = bytearray(line), line.count(b"\n"), _depth_change(line)
        while depth > 0 and (line := file.readline(MAX_DOCUMENT)):
            if line.startswith(_EXPORTED_LINES):
                # What came before was cut short, and must not swallow the rest of the file.
                file.seek(-len(line), 1)
                break
            text += line[: MAX_DOCUMENT + 1 - len(text)]
            line_breaks += line.count(b"\n")
            depth += _depth_change(line)
        is_last = not line.endswith(b"\n") and len(line) < MAX_DOCUMENT
        yield Document(bytes(text), line_breaks, is_last)


def count_values(text: bytes) -> int:
    """Each value follows a comma or an opening bracket. An empty list or object counts twice."""
    return sum(part.count(mark) for part in _outside_strings(text) for mark in b",[{")


def _depth_change(line: bytes) -> int:
    return sum(
        part.count(b"{") + part.count(b"[") - part.count(b"}") - part.count(b"]")
        for part in _outside_strings(line)
    )


def _outside_strings(text: bytes) -> Iterator[bytes]:
    """Their brackets and commas. A slice at a time, since a list of all parts could be huge."""
    # Two quotes in a row change nothing for what follows, and nearly every string comes to that.
    text = _ESCAPED.sub(b"", text).translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    in_string = 0
    for start in range(0, len(text), MIB):
        parts = text[start : start + MIB].split(b'"')
        yield b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
