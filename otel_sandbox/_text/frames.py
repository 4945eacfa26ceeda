"""Text between carriage returns: a progress bar's frames, or lines that only look overwritten."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Final

from otel_sandbox._text.pieces import OVERWRITTEN, Skipped
from otel_sandbox._text.terminal import erased

_PROGRESS: Final = re.compile(
    r"\d ?%|(?<![\d/])\d+(?: ?/ ?| of )\d+(?![\d/])|\w/s\b|\bETA\b"
    r"|(?:[\d-]:[\d-]{2}:[\d-]{2} +){2}"  # curl's clocks
    r"|[#=]{3}|[\u2501\u2580-\u259f\u2800-\u28ff]"  # bars and spinners
)
_TABLE_ROW: Final = re.compile(r"\t|[^\s\d][,;]\S|\S[,;][^\s\d]")
_TROUBLE: Final = re.compile(r"(?i)error|fail|fatal|warn|exception|denied|cannot|unable|timed out")
_WORDS: Final = re.compile(r"[^\W\d_]+")
_NUMBERS: Final = re.compile(r"\d+")
# A frame is no wider than a terminal, so this much of it tells what it is.
_WIDTH: Final = 500


class Frames:
    """Drops the frames that the next one redraws, and counts those that may have been data."""

    __slots__ = ("_lines", "_size")

    def __init__(self) -> None:
        self._lines = self._size = 0

    def resolve(self, text: bytes) -> bytes:
        """`text` is whole lines without escapes. Each frame that is kept becomes a line."""
        if b"\r" not in text and b"\b" not in text:
            return text
        lines = text.split(b"\n")
        return b"\n".join(
            [b"\n".join(self.kept(x)) if b"\r" in x or b"\b" in x else x for x in lines]
        )

    def kept(self, line: bytes, recorded: bytes = b"") -> list[bytes]:
        """Ends with the last frame that shows anything, so a bar that wipes itself leaves one."""
        frames = [erased(frame) for frame in line.split(b"\r")]
        shown = [frame for frame in frames if frame.strip()] or frames[:1]
        kept = []
        for frame, following in pairwise(shown):
            if is_redrawn(frame, following):
                continue
            if not _differs_in_numbers(frame, following):
                kept.append(frame)
            elif frame != recorded:  # A bare counter, or rows that end in a carriage return.
                self._lines += 1
                self._size += len(frame) + 1
        return [*kept, shown[-1]]

    def take_skipped(self) -> list[Skipped]:
        skipped = [Skipped(OVERWRITTEN, self._lines, self._size)] if self._lines else []
        self._lines = self._size = 0
        return skipped


def is_redrawn(frame: bytes, following: bytes) -> bool:
    """Whether `frame` says nothing but how far some work had come."""
    if following.startswith(frame.rstrip()):
        return True
    old, new = _start(frame), _start(following)
    if _PROGRESS.search(old) and _PROGRESS.search(new) and not _TABLE_ROW.search(old):
        # A bar may have such a word in it too, as in `errors=0`, but then in every frame.
        return _TROUBLE.findall(old) in ([], _TROUBLE.findall(new))
    is_spinning = _NUMBERS.findall(old) == _NUMBERS.findall(new)
    return is_spinning and len(frame) <= _WIDTH and _WORDS.findall(old) == _WORDS.findall(new)


def _differs_in_numbers(frame: bytes, following: bytes) -> bool:
    old = _start(frame)
    is_trouble = _TROUBLE.match(old.lstrip())
    return _WORDS.findall(old) == _WORDS.findall(_start(following)) and not is_trouble


def _start(frame: bytes) -> str:
    return frame[:_WIDTH].decode(errors="ignore")
