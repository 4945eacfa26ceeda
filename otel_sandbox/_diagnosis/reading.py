"""A sample's lines, each with its kind: what key lines, reasons and fingerprints are made from."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.line_kinds import PYTHON_FRAME, Kind, focused, kind_of
from otel_sandbox._diagnosis.output_sample import CUT, LOGGED, Kept

_SAYS_NOTHING: Final = LazyPattern(r"[-=_~^*+|\s─━⎯]*$")
_QUOTED_CODE: Final = LazyPattern(r"[\s>]*(?:\d+ ?|\s)\|(?: |$)")
# Code that raises or handles an error, also as a diff or grep shows it.
_STATEMENT: Final = LazyPattern(
    r"(?:[-+<>]|(?:\S+[:-])?\d+[:-])?[\s}]*(?:raise|except|throw|catch|rescue|from \S+ import)"
    r" +\(?(?:new |[\w.:]*[A-Z])"
)
_UNDERLINE: Final = LazyPattern(r"\s*~*\^[~^]*\s*$")
_RAISED: Final = LazyPattern(r"[\s|]*[A-Za-z_][\w.<>]*(?::(?: |$)|$)")
# Colour codes that `cat -v` or a CI service has spelled out, so that cleaning left them in.
_SPELLED_COLOUR: Final = r"\^\[\[[0-9;]{0,24}[mK]"
_LOGGED_LINES: Final = 100  # at either end


class Line(NamedTuple):
    stream: str
    text: str
    block: int
    after_gap: bool


class Row(NamedTuple):
    """A line that is neither blank nor a mere rule or underline."""

    position: int  # among the lines of all streams
    text: str
    kind: Kind
    after_gap: bool
    is_source: bool = False  # code that a traceback or a compiler quotes, which reports nothing


class Reading:
    def __init__(self, kept: Kept) -> None:
        lines = [
            Line(stream, text, block, after_gap and not index)
            for stream, block, after_gap, data in kept.runs
            for index, text in enumerate(_decoded(data))
        ]
        self.lines, errors = _merge_logged(lines)
        self.in_order = kept.in_order
        self.floods = {text: count for line, count in kept.floods for text in _decoded(line)}
        by_stream: dict[str, list[tuple[int, Line]]] = {}
        for position, line in enumerate(self.lines):
            by_stream.setdefault(line.stream, []).append((position, line))
        # Neighbours are sought within a stream, since another's lines may come at any point.
        self.streams = [rows for some in by_stream.values() if (rows := list(_rows(some, errors)))]


def _decoded(data: bytes) -> list[str]:
    text = re.sub(_SPELLED_COLOUR, "", data.decode(errors="ignore"))
    return text.removesuffix("\n").split("\n") if text else []


def _merge_logged(lines: list[Line]) -> tuple[list[Line], set[str]]:
    """Drops the logged errors that were also printed, and says which lines are logged errors."""
    logged = list(dict.fromkeys(line.text for line in lines if line.stream == LOGGED))
    if not logged:
        return lines, set()
    printed = "".join(f"{line.text}\n" for line in lines if line.stream != LOGGED)
    errors, unprinted = set(), set()
    for text in {*logged[:_LOGGED_LINES], *logged[-_LOGGED_LINES:]}:
        if (at := printed.rfind(text)) < 0:
            unprinted.add(text)
        elif text.strip():
            errors.add(printed[printed.rfind("\n", 0, at) + 1 : printed.find("\n", at)])
    merged = [line for line in lines if line.stream != LOGGED or line.text in unprinted]
    return merged, errors | unprinted


def _is_code(text: str, kind: Kind, following: str) -> bool:
    if _STATEMENT.match(text) or (_QUOTED_CODE.match(text) and kind != "exception"):
        return True
    # Node, Ruby, javac and clang quote code without a margin, and put a caret below it.
    return kind in ("plain", "trouble") and bool(_UNDERLINE.match(following))


def _rows(lines: list[tuple[int, Line]], logged_errors: set[str]) -> Iterator[Row]:
    kinds: dict[str, Kind] = {}
    frame_column = -1  # where the last Python frame began, while its traceback lasts
    after_gap = False
    for index, (position, line) in enumerate(lines):
        after_gap |= line.after_gap or line.text == CUT  # Key lines may be read again.
        text = focused(line.text.rstrip())
        if text == CUT or _SAYS_NOTHING.match(text):
            continue
        if text not in kinds:
            kinds[text] = kind_of(text)
            is_mild = kinds[text] in ("plain", "trouble") and not text.startswith("Traceback")
            if is_mild and line.text in logged_errors:
                kinds[text] = "error"
        kind, is_source = kinds[text], False
        following = lines[index + 1][1].text if index + 1 < len(lines) else ""
        if kind == "frame" and (frame := PYTHON_FRAME.search(text)):
            frame_column = frame.start()
        elif frame_column >= 0 and text.startswith(("  ", "[Previous line"), frame_column):
            kind, is_source = "plain", True
        elif frame_column >= 0:
            # A traceback ends with its exception, whatever that is called.
            if _RAISED.match(text, max(frame_column - 2, 0)) and "Extension modules" not in text:
                kind = "exception"
            frame_column = -1
        elif _is_code(text, kind, following):
            kind, is_source = "plain", True
        elif kind == "error" and following.lstrip().startswith("--> "):  # rustc's place
            kind = "diagnostic"
        yield Row(position, text, kind, after_gap, is_source)
        after_gap = False
