"""Cleaning: removes what is meant for a terminal, and counts binary data in place of keeping it.

That is escape sequences, text that was backspaced over, and the frames of progress bars.
"""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Final

from otel_sandbox._decode import valid_utf8, whole_characters
from otel_sandbox._scanner import scanner
from otel_sandbox._text.pieces import OVERWRITTEN, Skipped

_BELL: Final = 0x07
_BACKSPACE: Final = 0x08
_RETURN: Final = 0x0D
_SHIFT_IN: Final = 0x0F  # ends `tput sgr0` on some terminal types
_ESCAPE: Final = 0x1B
_BOM: Final = b"\xef\xbb\xbf"
_UP: Final = b"\x1b[A"

# No sequence passes a line end, so a stray ESC cannot swallow the output after it. None passes
# another ESC, so the search is linear.
_SEQUENCE: Final = re.compile(
    rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~]|)"
)
# Nearly all sequences are these, often in pairs, and this pattern removes them in half the time.
_COLOUR: Final = re.compile(rb"\x1b\[[0-9;]*[mK](?:\x1b\[[0-9;]*[mK]|)")
_UNFINISHED: Final = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b]*\x1b?|[ -/]*)\Z")
# Room for a title or a link. A sequence that is still open after this much is taken as text.
_LONGEST_SEQUENCE: Final = 4096
_FIRST_COLUMN: Final = re.compile(rb"\x1b\[[01]?G")
_UP_THEN_DOWN: Final = re.compile(rb"(\x1b\[A(?:\x1b\[A)*)(\n*)")
_scan_redraws: Final = scanner([_UP + b"\n"], once=True)
_BACKSPACES: Final = re.compile("(\b+)")


def without_crlf(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n") if _RETURN in text else text


def without_escapes(data: bytes) -> bytes:
    """Valid text in which only carriage returns and backspaces are left to interpret."""
    if _ESCAPE in data:
        data = b"".join(_COLOUR.split(data))
    if _ESCAPE in data:
        data = _SEQUENCE.sub(b"", _FIRST_COLUMN.sub(b"\r", data))
    if _BELL in data or _SHIFT_IN in data:
        data = data.translate(None, bytes((_BELL, _SHIFT_IN)))
    if _BOM[0] in data:
        data = data.replace(_BOM, b"")
    return valid_utf8(data)


def erased(frame: bytes) -> bytes:
    """`frame` without the characters that were backspaced over and then replaced."""
    if _BACKSPACE not in frame:
        return frame
    shown: list[str] = []
    for part in _BACKSPACES.split(frame.rstrip(b"\b").decode()):
        if part.startswith("\b"):
            del shown[-len(part) :]
        else:
            shown += part
    return "".join(shown).encode()


def join_redrawn(data: bytes) -> bytes:
    """Makes "cursor up, newline" a carriage return, since nested progress bars redraw that way."""
    if _ESCAPE in data and _scan_redraws(data):
        return _UP_THEN_DOWN.sub(_cancel_moves, data)
    return data


def _cancel_moves(match: re.Match[bytes]) -> bytes:
    ups, downs = len(match[1]) // len(_UP), len(match[2])
    pairs = min(ups, downs)
    # The length stays the same, so that a long line's windows do not depend on the reads.
    return b"\r" * (len(_UP) + 1) * pairs + _UP * (ups - pairs) + b"\n" * (downs - pairs)


def settled_length(data: bytes) -> int:
    """How much of an unterminated line means the same whatever comes next."""
    earliest = max(len(data) - _LONGEST_SEQUENCE, 0)
    unfinished = _UNFINISHED.search(data, earliest)
    end = unfinished.start() if unfinished else whole_characters(data)
    return max(len(data[:end].rstrip(b"\b")), earliest)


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
    """Text between carriage returns: a progress bar's frames, or lines that only look overwritten.

    Drops the frames that the next one redraws, and counts those that may have been data.
    """

    __slots__ = ("_lines", "_size")

    def __init__(self) -> None:
        self._lines = self._size = 0

    def resolve(self, text: bytes) -> bytes:
        """`text` is whole lines without escapes. Each frame that is kept becomes a line."""
        if _RETURN not in text and _BACKSPACE not in text:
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


# Control bytes that text for a terminal does not use. Bytes that are not UTF-8 prove nothing by
# themselves: they are also Latin-1, Shift JIS and every other legacy encoding.
_CONTROLS: Final = bytes(set(range(32)) - set(b"\a\b\t\n\f\r\x0e\x0f\x1b")) + b"\x7f"
_MARK_CONTROLS: Final = bytes.maketrans(_CONTROLS, bytes(len(_CONTROLS)))
_scan_controls: Final = scanner([bytes([value]) for value in _CONTROLS if value], once=True)

# This much is recorded first, which shows what kind of data it is.
_SUSTAINED: Final = 1024
# Random bytes practically never go this far without a control byte, or make a valid line this long.
_TEXT_RUN: Final = 256
_TEXT_LINE: Final = 32
# What is left of the binary data after its last control byte.
_DEBRIS: Final = re.compile("(?s).{0,64}[\udc80-\udcff]")
_LINES: Final = re.compile(rb"[^\n]*\n|[^\n]+")


def has_controls(data: bytes) -> bool:
    return 0 in data or bool(_scan_controls(data))


def _invalid_bytes(data: bytes) -> int:
    return len(data) - len(data.decode(errors="ignore").encode())


def _is_binary(line: bytes, controls: int) -> bool:
    # Random data has 9% control bytes and 43% invalid ones; `find -print0` has a few NULs.
    return controls * 32 >= len(line) and (controls + _invalid_bytes(line)) * 4 >= len(line)


class BinaryFilter:
    """Passes text on and replaces each run of binary data with one `Skipped`.

    Or it would be recorded as megabytes of escapes. It judges a line at a time, so the result
    does not depend on how lines are batched.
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
        skipped = Skipped("binary", max(self._skipped_lines, 1), self._skipped_size)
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
