"""Says where the secrets are in a block of text, and where one may be on its way."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Final

from otel_sandbox._decode import character_start
from otel_sandbox._scanner import Hits, scanner
from otel_sandbox._text import escaped_secrets, named_secrets, private_keys
from otel_sandbox._text.known_secrets import LONGEST_MATCH, KnownSecrets
from otel_sandbox._text.password_syntax import SYNTAXES
from otel_sandbox._text.private_keys import Span
from otel_sandbox._text.secret_formats import LABELLED, TOKENS, compiled

if TYPE_CHECKING:
    from otel_sandbox._text.user_patterns import UserPattern

# How far a stream looks to either side of a cut. It covers an RSA key of 8,192 bits on one line.
REACH: Final = 8192
# The state between lines is that of `private_keys`, and above these bits what a name awaits.
_NAME_SHIFT: Final = 8

_CLUES: Final = [(clue.encode(), x) for x in (*TOKENS, *LABELLED, *SYNTAXES) for clue in x.clues]
_PRIVATE_KEY: Final = len(_CLUES)  # and the clues after it are those of names
_ALL_CLUES: Final = [*(clue for clue, _ in _CLUES), private_keys.CLUE, *named_secrets.CLUES]
_scan_clues: Final = scanner(_ALL_CLUES, ignore_case=True)
_TOKEN_STARTS: Final = frozenset(
    clue[:length].encode() for x in TOKENS for clue in x.clues for length in range(1, len(clue))
)
_LONGEST_CLUE: Final = max(map(len, _TOKEN_STARTS))
# From a label to its secret: `uthorization": "Bearer    `.
_LABEL_REACH: Final = 32
# These abound in code, and their rules end a value at a backslash. So a string is unescaped for
# one of them only if it is in a password's name, or has an escape before its value.
_COMMON: Final = frozenset(
    n for n, clue in enumerate(_ALL_CLUES) if clue in (b"key", b"auth", b"cookie", b"://")
)
_ESCAPE_MAY_MATTER: Final = (
    r"(?i:(?<=api)|(?<=ret)|(?<=(?:api|ret|ess|ate)[_ -]))"
    r"""|\w{3,40}(?::|: \|| = \()?(?:\\r)?\\n +(?:value:|\\?["']?[\w+/=.~-]{16})"""
    r"""|\w{3,40}[ :="']{0,4}(?:\\{2}|\\[txu])|://[^\s/@]{0,200}\\[^\s/]{0,200}@"""
)
# Strings within strings. Each level doubles the backslashes, so real text has few.
_DEEPEST: Final = 6
# Any start of a value looks like a secret once this is added to it.
_RANDOM_ENDING: Final = b"q8Z1x7K2" * 4


class SecretFinder:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns: list[UserPattern] = []
        self.add_patterns(patterns)
        self._known = KnownSecrets()

    def add_patterns(self, patterns: Sequence[str]) -> None:
        if patterns:
            from otel_sandbox._text.user_patterns import UserPattern

            self._patterns += map(UserPattern, patterns)

    def learn(self, secrets: Iterable[tuple[str, str]]) -> bool:
        """Takes variables' names and their secrets. True if any is new."""
        return self._known.learn(secrets)

    def find(self, text: bytes, state: int = private_keys.OUTSIDE) -> tuple[list[Span], int]:
        """The secrets in order and apart, none across a line end; and the `state` after `text`."""
        spans = self._known.find(text)
        if (hits := _scan_clues(text)) or state:
            found, state = _find_at_clues(text, hits, state)
            spans += found
        for pattern in self._patterns:
            spans += pattern.find(text)
        return _merged(spans, text) if spans else spans, state

    def needed_end(self, line: bytes, state: int) -> bytes:
        """What `find` must see again of a line's start, for the secrets in the rest of it."""
        if len(line) <= LONGEST_MATCH or state or self._patterns or _scan_clues(line):
            return line
        return line[character_start(line, len(line) - LONGEST_MATCH) :]

    def safe_length(self, line: bytes, state: int) -> int:
        """How much of an unterminated line cannot turn out to be the start of a secret."""
        if state or private_keys.CLUE in line or any(x.crosses_words for x in self._patterns):
            end = 0
        else:
            end = self._known.unfinished(line)
            secret = _unfinished_secret(line)
            if end < len(line) or self._patterns or secret is not None:
                end = _word_start(line, end if secret is None else min(end, secret))
        return character_start(line, max(end, len(line) - REACH))


def _find_at_clues(text: bytes, hits: Hits, state: int, depth: int = 0) -> tuple[list[Span], int]:
    spans: list[Span] = []
    if depth < _DEEPEST and b"\\" in text:
        spans, hits = _find_in_strings(text, hits, depth)
    names = []
    key_state = state % (1 << _NAME_SHIFT)
    has_key = key_state != private_keys.OUTSIDE
    read_to: dict[str, int] = {}
    for index, start, _ in hits:
        if index > _PRIVATE_KEY:
            names.append(start)
        elif index == _PRIVATE_KEY:
            has_key = True
        elif start >= read_to.get(pattern := _CLUES[index][1].pattern, 0) and (
            match := compiled(pattern).match(text, start)
        ):
            read_to[pattern] = match.end()
            if match.lastindex:
                spans.append(match.span(match.lastindex))
    if has_key:
        material, key_state = private_keys.find(text, key_state)
        spans += material
    awaited = state >> _NAME_SHIFT
    if names or awaited:
        values, awaited = named_secrets.find(text, names, awaited)
        spans += values
    return spans, key_state | awaited << _NAME_SHIFT


def _find_in_strings(text: bytes, hits: Hits, depth: int) -> tuple[list[Span], Hits]:
    """The secrets in strings that have escapes, and the hits that are still to be looked at."""
    spans: list[Span] = []
    places: list[int] = []
    inside: set[int] = set()

    def matters(index: int, place: int) -> object:
        return index not in _COMMON or compiled(_ESCAPE_MAY_MATTER).match(text, place)

    for start, end in escaped_secrets.strings_around(text, hits, matters):
        places = places or [place for _, place, _ in hits]
        if held := range(bisect.bisect_left(places, start), bisect.bisect_left(places, end)):
            inside.update(held)
            plain = escaped_secrets.unescaped(string := text[start:end])
            found, _ = _find_at_clues(plain, _scan_clues(plain), private_keys.OUTSIDE, depth + 1)
            spans += escaped_secrets.where_escaped(found, string, start)
    if inside:  # A private key may go on beyond its string.
        hits = [x for n, x in enumerate(hits) if n not in inside or x[0] == _PRIVATE_KEY]
    return spans, hits


def _unfinished_secret(line: bytes) -> int | None:
    """A place in the first word of a secret that the line may end in."""
    word = _word_start(line, len(line))
    labels, may_be_last = [], False
    for index, start, end in _scan_clues(line):
        if index > _PRIVATE_KEY or (index < _PRIVATE_KEY and _CLUES[index][1] in SYNTAXES):
            labels.append((index, start, end))
        elif index < _PRIVATE_KEY and start >= word - _LABEL_REACH:
            clue, form = _CLUES[index]
            if form in LABELLED or (start >= word and line[start:end] == clue):
                may_be_last = True
    # Names are common words, and a prompt such as "Press any key to go on" must not wait.
    if labels:
        values, _ = _find_at_clues(line + _RANDOM_ENDING, labels, private_keys.OUTSIDE)
        if starts := [start for start, end in values if start < len(line) < end]:
            return min(starts)
    may_be_last = may_be_last or any(
        line[-length:] in _TOKEN_STARTS and not line[-length - 1 : -length].isalnum()
        for length in range(1, _LONGEST_CLUE + 1)
    )
    return len(line) if may_be_last else None


def _word_start(line: bytes, index: int) -> int:
    return max(line.rfind(b" ", 0, index), line.rfind(b"\t", 0, index)) + 1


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
