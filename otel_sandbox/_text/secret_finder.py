"""Says where the secrets are in a block of text, and where one may be on its way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Final

from otel_sandbox._scanner import Hits, scanner
from otel_sandbox._text import named_secrets, private_keys
from otel_sandbox._text.decode import character_start
from otel_sandbox._text.known_secrets import LONGEST_MATCH, KnownSecrets
from otel_sandbox._text.password_syntax import SYNTAXES
from otel_sandbox._text.private_keys import Span
from otel_sandbox._text.secret_formats import LABELLED, TOKENS, Format, compiled

if TYPE_CHECKING:
    from otel_sandbox._text.user_patterns import UserPattern

# How far a stream looks to either side of a cut. It covers an RSA key of 8,192 bits on one line.
REACH: Final = 8192
# The state between lines is that of `private_keys`, with this bit if a name awaits its value.
AFTER_NAME: Final = 1 << 8

_CLUES: Final = [(clue.encode(), x) for x in (*TOKENS, *LABELLED, *SYNTAXES) for clue in x.clues]
_PRIVATE_KEY: Final = len(_CLUES)  # and the clues after it are those of names
_scan_clues: Final = scanner(
    [*(clue for clue, _ in _CLUES), private_keys.CLUE, *named_secrets.CLUES], ignore_case=True
)
_TOKEN_STARTS: Final = frozenset(
    clue[:length].encode() for x in TOKENS for clue in x.clues for length in range(1, len(clue))
)
_LONGEST_CLUE: Final = max(map(len, _TOKEN_STARTS))
# From a label to its secret: `uthorization": "Bearer    `.
_LABEL_REACH: Final = 32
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
            if end < len(line) or self._patterns or _may_end_in_secret(line):
                end = _word_start(line, end)
        return character_start(line, max(end, len(line) - REACH))


def _find_at_clues(text: bytes, hits: Hits, state: int) -> tuple[list[Span], int]:
    spans: list[Span] = []
    names = []
    key_state = state & ~AFTER_NAME
    has_key = key_state != private_keys.OUTSIDE
    read_to: dict[Format, int] = {}
    for index, start, _ in hits:
        if index > _PRIVATE_KEY:
            names.append(start)
        elif index == _PRIVATE_KEY:
            has_key = True
        elif start >= read_to.get(form := _CLUES[index][1], 0) and (
            match := compiled(form.pattern).match(text, start)
        ):
            read_to[form] = match.end()
            if match.lastindex:
                spans.append(match.span(match.lastindex))
    if has_key:
        material, key_state = private_keys.find(text, key_state)
        spans += material
    after_name = bool(state & AFTER_NAME)
    if names or after_name:
        values, after_name = named_secrets.find(text, names, after_name)
        spans += values
    return spans, key_state | (AFTER_NAME if after_name else 0)


def _may_end_in_secret(line: bytes) -> bool:
    word = _word_start(line, len(line))
    names, syntaxes = [], []
    for index, start, end in _scan_clues(line):
        if index > _PRIVATE_KEY:
            names.append(start)
        elif index < _PRIVATE_KEY and _CLUES[index][1] in SYNTAXES:
            syntaxes.append((index, start, end))
        elif index < _PRIVATE_KEY and start >= word - _LABEL_REACH:
            clue, form = _CLUES[index]
            if form in LABELLED or (start >= word and line[start:end] == clue):
                return True
    # Names are common words, and a prompt such as "Press any key to go on" must not wait.
    if names or syntaxes:
        values, _ = named_secrets.find(line + _RANDOM_ENDING, names, False)
        values += _find_at_clues(line + _RANDOM_ENDING, syntaxes, private_keys.OUTSIDE)[0]
        if any(start < len(line) < end for start, end in values):
            return True
    return any(
        line[-length:] in _TOKEN_STARTS and not line[-length - 1 : -length].isalnum()
        for length in range(1, _LONGEST_CLUE + 1)
    )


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
