"""A child's output as the worker reads it: raw, in pieces that end anywhere, and in bounded memory.

Cleaning and redacting every byte would make each successful command pay for lines that nobody
reads. So what is kept is chosen from raw lines, and cleaned only after a failure. That is safe
because a secret lies within one line. The two exceptions, a private key and a line that had to be
cut, are dealt with here.

`RawOutput` is cleaned in the worker, to explain a failure. `HeldOutput` goes to the relay, to be
recorded, so it keeps far more and counts each byte that it leaves out.
"""

from __future__ import annotations

import functools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis.failure import Digest, digest
from otel_sandbox._diagnosis.output_sample import CUT, Kept, OutputSample
from otel_sandbox._diagnosis.tail import Tail, output_attributes
from otel_sandbox._schema import STREAMS, Attributes, Stream
from otel_sandbox._settings import KIB, MIB, Settings
from otel_sandbox._text.pieces import Failure, Piece, piece_text
from otel_sandbox._text.redact import Redactor, masked, private_keys
from otel_sandbox._worker import state
from otel_sandbox._worker.children.environment import redactor_with

if TYPE_CHECKING:
    from otel_sandbox._text.stream import TextStream

_CUT: Final = CUT.encode()
# Beside a cut within a line there may be half a secret, or one that has lost its label.
_CUT_MARGIN: Final = KIB
# In a shorter line, the mark is the child's own.
_CUT_LINE: Final = re.compile(rb"^(?=.{4096})(.*%b.*\n)" % re.escape(_CUT), re.MULTILINE)
_KEY_MARKER: Final = re.compile(rb"(BEGIN|END) [A-Z0-9 ]{0,24}PRIVATE KEY")
_LONGEST_KEY: Final = 16 * KIB

_DUMP: Final = b"Fatal Python error:"
_Run = tuple[str, int, bool, bytes]  # as in `Kept`

_PIECE: Final = 64 * KIB  # With an open line it fits a block, which the sample would else cut.
_LINE_END: Final = 16 * KIB  # what is kept of each end of an endless line

_HEAD: Final = 512 * KIB
_TAIL: Final = 128 * KIB
_SEARCHED_AT_ONCE: Final = 48 * KIB  # glibc maps fresh pages for each block of twice this
_LONGEST_LINE: Final = 64 * KIB  # of those between the two
# Looking for key lines costs about as much as reading a pipe does. No build or test run writes
# faster than this, and the reader of a faster stream, which is data, must not be slowed.
_SEARCHED_AT_ANY_SPEED: Final = 64 * MIB
_SEARCHED_A_SECOND: Final = 8 * MIB


class RawOutput:
    """A sample of both streams. Whatever reads from it ends the output, and is redacted."""

    def __init__(self, env: object = None, tidy: Callable[[bytes], bytes] = bytes) -> None:
        """`env` is the child's own. `tidy` removes what would only hide the last words."""
        self._env, self._tidy = env, tidy
        self._settings = state.settings()
        self._sample = OutputSample()
        self._open_lines: dict[Stream, bytes] = {}
        self._key_states: dict[Stream, int] = {}
        self._kept: Kept | None = None
        self._digest: Digest | None = None

    def add(self, stream: Stream, data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            self._add(stream, data[start : start + _PIECE])

    def _add(self, stream: Stream, data: bytes) -> None:
        end, open_line = data.rfind(b"\n") + 1, self._open_lines.pop(stream, b"")
        if end:
            self._sample.add(stream, self._without_keys(stream, open_line + memoryview(data)[:end]))
        rest = data[end:] if end else open_line + data
        if len(rest) > 3 * _LINE_END:
            rest = _ends_of(self._without_keys(stream, rest))
        if rest:
            self._open_lines[stream] = rest

    def _without_keys(self, stream: Stream, text: bytes) -> bytes:
        """A private key's rows are known only by the line that begins it, which may not be kept."""
        before = self._key_states.get(stream, private_keys.OUTSIDE)
        if not self._settings.redact or not (before or private_keys.CLUE in text):
            return text
        spans, self._key_states[stream] = private_keys.find(text, before)
        return masked(text, spans)

    def kept(self) -> Kept:
        if self._kept is None:
            for stream in reversed([*self._open_lines]):
                self._add(stream, b"\n")
            self._kept = self._cleaned(self._sample.kept())
        return self._kept

    def _cleaned(self, raw: Kept) -> Kept:
        if not raw.runs:
            return Kept()
        from otel_sandbox._text.stream import TextStream  # the worker needs it only after a failure

        redactor = redactor_with(self._env)
        settings = self._settings._replace(group=False, severity=False, line_limit=MIB)
        texts: dict[str, TextStream] = {}
        runs = []
        for name, block, after_gap, data in _with_dumps_whole(raw.runs):
            if after_gap or name not in texts:
                texts[name] = TextStream(settings, redactor)
            clean = functools.partial(_fed_to, texts[name])
            runs.append((name, block, after_gap, _without_margins(self._tidy(data), clean)))
        floods = ((_text(_finished(line + b"\n", settings, redactor)), n) for line, n in raw.floods)
        return Kept(tuple(runs), tuple(floods))

    def digest(self) -> Digest:
        if self._digest is None:
            self._digest = digest(self.kept())
        return self._digest

    def last_lines(self, stream: Stream, limit: int) -> str:
        tail = Tail(limit, sampled=False)
        tail.add(stream, self._last_lines(stream))
        return tail.text(stream)

    def tails(self) -> Attributes:
        """Of a `sandbox.output` event."""
        tail = Tail(sampled=False)
        for stream in STREAMS:
            # The lines are grouped, since of a long dump a tail keeps the start.
            text = self._last_lines(stream)
            for piece in _finished(text, self._settings, state.redactor()) if text else ():
                tail.add(stream, piece_text(piece), isinstance(piece, Failure))
        return {name: text for name, text in output_attributes(tail).items() if text}

    def _last_lines(self, stream: Stream) -> bytes:
        """Those since the last gap, with no line so long that it would push out the others."""
        texts: list[bytes] = []
        for name, _, after_gap, text in self.kept().runs:
            if name == stream:
                texts = [text] if after_gap else [*texts, text]
        lines = self._tidy(b"".join(texts)).split(b"\n")
        return b"\n".join([_ends_of(x) if len(x) > 2 * _LINE_END else x for x in lines])


class HeldOutput:
    """One stream while it waits for a verdict: its head, its key lines and its tail.

    A signal handler may raise after any call, so no call stands within a move of bytes.
    """

    def __init__(self) -> None:
        self._room = _HEAD
        self._head = bytearray()
        self._tail: list[bytes] = []
        self._tail_size = 0
        self._middle_size = 0
        self._middle: OutputSample | None = None
        self._searched = 0
        self._began = _clock.monotonic()
        # The start of the line that `_tail` begins in. None if it was not kept.
        self._open_line: bytes | None = b""

    @property
    def size(self) -> int:
        """About how much memory it takes."""
        return len(self._head) + self._tail_size + (2 * _TAIL if self._middle else 0)

    def take(self, pieces: list[bytes]) -> None:
        """Moves them out of that list. Most are never looked at, so they are not joined."""
        count, size = len(pieces), sum(map(len, pieces))
        self._tail += pieces[:count]
        self._tail_size += size
        del pieces[:count]
        if self._room > 0 and self._tail:
            self._fill_head()
        spare = self._tail_size - _TAIL
        if spare > _SEARCHED_AT_ONCE and self._tail and spare >= len(self._tail[0]):
            self._trim_tail()

    def _fill_head(self) -> None:
        count = bisect_left(list(accumulate(map(len, self._tail))), self._room) + 1
        size = len(data := b"".join(self._tail[:count]))
        self._head += data
        self._room -= size
        self._tail_size -= size
        del self._tail[:count]

    def _trim_tail(self) -> None:
        ends = list(accumulate(map(len, self._tail)))
        count = bisect_right(ends, ends[-1] - _TAIL)
        oldest, leaving = self._tail[:count], ends[count - 1] if count else 0
        if leaving and not self._middle_size:
            self._end_head()
        allowed = _SEARCHED_AT_ANY_SPEED + _SEARCHED_A_SECOND * (_clock.monotonic() - self._began)
        open_line, self._open_line = self._open_line, None
        del self._tail[:count]
        self._tail_size = ends[-1] - leaving
        self._middle_size += leaving
        if self._searched < allowed:
            self._searched += leaving
            for pieces in _in_groups(oldest, ends):
                open_line = self._search(open_line, pieces)
            self._open_line = open_line

    def _end_head(self) -> None:
        """Makes it whole lines."""
        head = self._head
        end = head.rfind(b"\n") + 1
        if len(head) - end <= _LONGEST_LINE:
            open_line = bytes(head[end:])
        else:
            open_line = None
            end = max(head.rfind(b" ", end, -_CUT_MARGIN), len(head) - _LONGEST_LINE) + 1
            head[end - 1 : end] = b"\n"
        self._middle_size += len(head) - end
        self._open_line = open_line
        del head[end:]

    def _search(self, open_line: bytes | None, pieces: list[bytes]) -> bytes | None:
        """Returns the line that is open after them."""
        text = b"".join([open_line or b"", *pieces])
        end = text.rfind(b"\n") + 1
        lines = text[:end]
        if open_line is None:
            if not end:
                return None
            lines = _after_cut_key(lines.partition(b"\n")[2])
        if lines:
            if self._middle is None:
                self._middle = OutputSample()
            self._middle.add("", lines)
        return text[end:] if len(text) - end <= _LONGEST_LINE else None

    def kept(self) -> tuple[bytes, int, bytes]:
        """The head, how many bytes were left out after it, and the rest."""
        head, tail = bytes(self._head), b"".join(self._tail)
        if not self._middle_size:
            return head, 0, tail
        stretches: list[list[bytes]] = [[]]  # each without a gap in it
        for _, _, after_gap, lines in self._middle.kept().runs if self._middle else ():
            stretches += [[]] if after_gap else []
            stretches[-1].append(_without_margins(lines))
        if self._open_line is not None:
            stretches[-1] += (self._open_line, tail)
        elif b"\n" in tail[:_LONGEST_LINE]:
            stretches.append([tail.partition(b"\n")[2]])
        else:
            stretches.append([_after_cut(tail, rb"[\s,]")])
        first, *others = map(b"".join, stretches)
        rest = b"".join([first, *map(_after_cut_key, others)])
        return head, self._middle_size + len(tail) - len(rest), rest


def _in_groups(pieces: list[bytes], ends: list[int]) -> Iterator[list[bytes]]:
    """Of about `_SEARCHED_AT_ONCE` bytes. `ends` says where each piece ends."""
    start = reached = 0
    while start < len(pieces):
        stop = min(bisect_right(ends, reached + _SEARCHED_AT_ONCE) + 1, len(pieces))
        yield pieces[start:stop]
        start, reached = stop, ends[stop - 1]


def _with_dumps_whole(runs: Iterable[_Run]) -> list[_Run]:
    """Python writes a dump word by word, so the reads cut it anywhere."""
    joined: list[_Run] = []
    for run in runs:
        name, _, after_gap, data = run
        if joined and joined[-1][0] == name and not after_gap and _DUMP in joined[-1][3]:
            joined[-1] = (*joined[-1][:3], joined[-1][3] + data)
        else:
            joined.append(run)
    return joined


def _finished(data: bytes, settings: Settings, redactor: Redactor) -> list[Piece]:
    """A stream that has ended, cleaned and redacted."""
    from otel_sandbox._text.stream import TextStream  # only after a failure

    stream = TextStream(settings._replace(severity=False), redactor)
    return stream.feed(data, 0.0) + stream.close()


def _fed_to(stream: TextStream, lines: bytes) -> bytes:
    return _text(stream.feed(lines, 0.0) + stream.flush())


def _text(pieces: list[Piece]) -> bytes:
    return b"".join(map(piece_text, pieces))


def _ends_of(line: bytes) -> bytes:
    return line[:_LINE_END] + _CUT + line[_LINE_END:][-_LINE_END:]


def _without_margins(lines: bytes, clean: Callable[[bytes], bytes] = bytes) -> bytes:
    """Cuts are found before `clean`, which may make a line short, or take the mark for a secret."""
    parts = enumerate(_CUT_LINE.split(lines) if _CUT in lines else [lines])
    return b"".join([_around_cut(part, clean) if n % 2 else clean(part) for n, part in parts])


def _around_cut(line: bytes, clean: Callable[[bytes], bytes]) -> bytes:
    head, *_, end = line.split(_CUT)
    if b"\r" in end.rstrip():  # What follows overwrites the cut, as in a progress bar.
        return clean(end.partition(b"\r")[2])
    head, end = clean(head + b"\n")[:-1], clean(end)[:-1]
    return _before_cut(head) + _CUT + _after_cut(end, b" ") + b"\n"


def _before_cut(text: bytes) -> bytes:
    """Up to the end of a word if one is near, since half a token may not be known for one."""
    text = text[:-_CUT_MARGIN]
    return text[: text.rfind(b" ", -_CUT_MARGIN) + 1 or None]


def _after_cut(text: bytes, word_end: bytes) -> bytes:
    """A token of any length is known by its start, so all of the word that was cut goes."""
    return b"".join(re.split(word_end, text[_CUT_MARGIN:], maxsplit=1)[1:])


def _after_cut_key(text: bytes) -> bytes:
    """Redaction knows a private key's rows only by the line that begins it."""
    if text.find(b"PRIVATE KEY", 0, _LONGEST_KEY) < 0:  # many times faster than the pattern
        return text
    marker = _KEY_MARKER.search(text, 0, _LONGEST_KEY)
    if marker is None or marker[1] == b"BEGIN":
        return text
    return text[marker.end() :].partition(b"\n")[2]
