"""Says where the secrets are in a block of text, and where one may be on its way."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from otel_sandbox._text import private_keys
from otel_sandbox._text.decode import character_start
from otel_sandbox._text.known_secrets import KnownSecrets
from otel_sandbox._text.private_keys import Span
from otel_sandbox._text.scanner import scanner
from otel_sandbox._text.secret_formats import LABELLED, TOKENS

# How far a stream looks to either side of a cut. It covers an RSA key of 8,192 bits on one line.
REACH: Final = 8192

_CLUES: Final = [(clue.encode(), x) for x in (*TOKENS, *LABELLED) for clue in x.clues]
_PRIVATE_KEY: Final = len(_CLUES)
_scan_clues: Final = scanner([*(clue for clue, _ in _CLUES), private_keys.CLUE])
_TOKEN_STARTS: Final = frozenset(
    clue[:length].encode() for x in TOKENS for clue in x.clues for length in range(1, len(clue))
)
_LONGEST_CLUE: Final = max(map(len, _TOKEN_STARTS))
# From a label to its secret: `uthorization": "Bearer    `.
_LABEL_REACH: Final = 32
# RE2 is linear in one search, but each of a line's searches may read to its end. After this many,
# the rest of the line counts as a secret.
_SEARCHES_PER_LINE: Final = 500
# The parts of an expression that can match a space. It errs towards yes.
_CROSSES_WORDS: Final = re.compile(r"[ \t]|(?<!\\)\.|\[\^(?!\\s)|\[:|\\[sWDpPxCt0-7]")


class SecretFinder:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns: list[Any] = []
        self._patterns_cross_words = False
        self.add_patterns(patterns)
        self._values: frozenset[str] = frozenset()
        self._known: KnownSecrets | None = None

    def add_patterns(self, patterns: Sequence[str]) -> None:
        self._patterns += [_compile(pattern, groups=False) for pattern in patterns]
        self._patterns_cross_words |= any(map(_CROSSES_WORDS.search, patterns))

    def learn(self, values: Iterable[str]) -> bool:
        """True if any of them is new."""
        if new := set(values) - self._values:
            self._values |= new
            self._known = KnownSecrets(self._values)
        return bool(new)

    def find(self, text: bytes, key_state: int = private_keys.OUTSIDE) -> tuple[list[Span], int]:
        """The secrets in order and apart, none across a line end; and the next `key_state`."""
        spans = self._known.find(text) if self._known else []
        if (hits := _scan_clues(text)) or key_state:
            clues = {index for index, _, _ in hits}
            if key_state or _PRIVATE_KEY in clues:
                material, key_state = private_keys.find(text, key_state)
                spans += material
            for _, pattern, unless in {_CLUES[index][1] for index in clues - {_PRIVATE_KEY}}:
                spans += (
                    (start, end)
                    for start, end in _matches(_compile(pattern, groups=True), text)
                    if not (unless and re.fullmatch(unless.encode(), text[start:end]))
                )
        for compiled in self._patterns:
            spans += _matches(compiled, text)
        return _merged(spans, text) if spans else spans, key_state

    def safe_length(self, line: bytes, key_state: int) -> int:
        """How much of an unterminated line cannot turn out to be the start of a secret."""
        if key_state or self._patterns_cross_words or private_keys.CLUE in line:
            end = 0
        else:
            end = self._known.unfinished(line) if self._known else len(line)
            if end < len(line) or self._patterns or _may_end_in_secret(line):
                end = _word_start(line, end)
        return character_start(line, max(end, len(line) - REACH))


def _may_end_in_secret(line: bytes) -> bool:
    if _scan_clues(line[max(_word_start(line, len(line)) - _LABEL_REACH, 0) :]):
        return True
    return any(
        line[-length:] in _TOKEN_STARTS and not line[-length - 1 : -length].isalnum()
        for length in range(1, _LONGEST_CLUE + 1)
    )


def _word_start(line: bytes, index: int) -> int:
    return max(line.rfind(b" ", 0, index), line.rfind(b"\t", 0, index)) + 1


@functools.cache
def _compile(pattern: str, groups: bool) -> Any:
    import re2  # most streams never show a clue, and so never pay for this

    options = re2.Options()
    options.log_errors = False
    options.never_nl = True
    options.never_capture = not groups
    try:
        return re2.compile(b"(?m)" + pattern.encode(), options)
    except re2.error:
        raise ValueError(f"{pattern!r} is not an RE2 expression") from None


def _matches(pattern: Any, text: bytes) -> Iterator[Span]:
    position = searches = 0
    line_end = -1
    while position < len(text) and (match := pattern.search(text, position)):
        start, end = match.span(match.lastindex or 0)
        if start > line_end:
            line_end, searches = text.find(b"\n", start) % (len(text) + 1), 0
        searches += 1
        if searches > _SEARCHES_PER_LINE:
            end = line_end
        if start < end:
            yield start, end
        position = max(end, start + 1)


def _merged(spans: list[Span], text: bytes) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        start = character_start(text, start)
        while end < len(text) and text[end] & 0xC0 == 0x80:
            end += 1
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
