"""Says where the secrets are in a block of text, and where one may be on its way in a stream.

One scan finds the clues of all rules, and a rule is tried only at its clues. Text inside a string,
as JSON or `repr` writes it, is read as if it had been printed plainly. So the rules need to know
nothing of escapes, however deep they are nested.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Final

from otel_sandbox._decode import character_start
from otel_sandbox._scanner import Hits, scanner
from otel_sandbox._text.redact import named_values, private_keys
from otel_sandbox._text.redact.commands import SYNTAXES
from otel_sandbox._text.redact.known_values import LONGEST_MATCH, KnownSecrets
from otel_sandbox._text.redact.masking import (
    REDACTED,
    Span,
    masked,
    merged,
    unescaped,
    where_escaped,
)
from otel_sandbox._text.redact.shapes import LABELLED, TOKENS, compiled

if TYPE_CHECKING:
    from otel_sandbox._text.redact.user_patterns import UserPattern

# How far a stream looks to either side of a cut. It covers an RSA key of 8,192 bits on one line.
REACH: Final = 8192
# The state between lines is that of `private_keys`, and above these bits what a name awaits.
_NAME_SHIFT: Final = 8

_CLUES: Final = [(clue.encode(), x) for x in (*TOKENS, *LABELLED, *SYNTAXES) for clue in x.clues]
_PRIVATE_KEY: Final = len(_CLUES)  # and the clues after it are those of names
_ALL_CLUES: Final = [*(clue for clue, _ in _CLUES), private_keys.CLUE, *named_values.CLUES]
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
# An apostrophe neither opens nor closes a string. One that a cut has left open ends with its line.
_STRING: Final = "|".join(
    rf"{q}(?:(?<![\w\\]{q})|(?<=\b[bfru]{q}))([^{q}\\]*(?:(?:\\.?|{q}(?=\w))[^{q}\\]*)*){q}?"
    for q in "\"'"
)
# Outside quotes, as after a cut: a line end that is spelled out, and is not part of a password.
_LINE_END: Final = r"\\n(?:\Z|[\w.#-]{0,80}[\s=:\\])"
_ESCAPE: Final = (
    r"""(\\(?:r\\n|[nrt\\"'/]|(?:x1[bB]|u001[bB]|033)\[[\d;]{0,40}[mK]|u00[2-7][\da-fA-F]))"""
)
# Strings within strings. Each level doubles the backslashes, so real text has few.
_DEEPEST: Final = 6
# Any start of a value looks like a secret once this is added to it.
_RANDOM_ENDING: Final = b"q8Z1x7K2" * 4
# Enough of what stands before a secret to hold its label, such as a URL's scheme and user.
_LABEL: Final = 256


class SecretFinder:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns: list[UserPattern] = []
        self.add_patterns(patterns)
        self._known = KnownSecrets()

    def add_patterns(self, patterns: Sequence[str]) -> None:
        if patterns:
            from otel_sandbox._text.redact.user_patterns import UserPattern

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
        return merged(spans, text) if spans else spans, state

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


class StreamRedactor:
    """Takes a stream's clean text in order: whole lines, or one line's parts and then its rest."""

    __slots__ = ("_context", "_cut_in_secret", "_finder", "_state")

    def __init__(self, finder: SecretFinder | None) -> None:
        self._finder = finder
        self._state = private_keys.OUTSIDE
        self._context = b""  # the end of what was released of the current line, unredacted
        self._cut_in_secret = False

    def lines(self, text: bytes) -> bytes:
        if self._finder is None:
            return text
        spans, self._state = self._finder.find(text, self._state)
        return masked(text, spans) if spans else text

    def safe_length(self, text: bytes) -> int:
        """How much of the current line's unreleased `text` can go before more is known."""
        if self._finder is None:
            return len(text)
        safe = self._finder.safe_length(self._context + text, self._state)
        return max(safe - len(self._context), 0)

    def part(self, text: bytes, length: int) -> bytes:
        """Releases the first `length` bytes of `text`. The others must be given again."""
        return self._release(text, length)[0]

    def rest(self, text: bytes) -> bytes:
        """Releases the end of a line whose start went as parts."""
        released, self._state = self._release(text + b"\n", len(text))
        self._context, self._cut_in_secret = b"", False
        return released

    def snapshot(self, previous: bytes, current: bytes) -> bytes:
        """What is safe of a bar's newest frame, or else the one before. Neither is used up."""
        trial = StreamRedactor(self._finder)
        trial._state = self._state
        finished = trial.lines(previous + b"\n")[:-1]
        newest = trial.part(current, trial.safe_length(current))
        return newest if newest.strip() else finished

    def _release(self, text: bytes, length: int) -> tuple[bytes, int]:
        if self._finder is None:
            return text[:length], self._state
        line = self._context + text
        first, last = len(self._context), len(self._context) + length
        found, state = self._finder.find(line, self._state)
        spans = [(start, end) for start, end in found if end > first and start < last]
        released = masked(
            text[:length], [(max(start - first, 0), end - first) for start, end in spans]
        )
        if spans and spans[0][0] < first and self._cut_in_secret:
            released = released.removeprefix(REDACTED.encode())
        self._cut_in_secret = bool(spans) and spans[-1][1] >= last
        # A token of any length is known by its start, so that is the part to remember.
        if self._cut_in_secret and spans[-1][0] < last - REACH:
            self._context = _slice(line, spans[-1][0] - _LABEL, spans[-1][0] + REACH)
        else:
            context = _slice(line, last - REACH - _LABEL, last)
            # Thousands of calls may be in mid-line at once, and each holds its context.
            self._context = (
                context if self._cut_in_secret else self._finder.needed_end(context, self._state)
            )
        return released, state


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
        values, awaited = named_values.find(text, names, awaited)
        spans += values
    return spans, key_state | awaited << _NAME_SHIFT


def _find_in_strings(text: bytes, hits: Hits, depth: int) -> tuple[list[Span], Hits]:
    """The secrets in strings that have escapes, and the hits that are still to be looked at."""
    spans: list[Span] = []
    places: list[int] = []
    inside: set[int] = set()
    escape = compiled(_ESCAPE)
    for start, end in _strings_around(text, hits):
        places = places or [place for _, place, _ in hits]
        if held := range(bisect.bisect_left(places, start), bisect.bisect_left(places, end)):
            inside.update(held)
            plain = unescaped(string := text[start:end], escape)
            found, _ = _find_at_clues(plain, _scan_clues(plain), private_keys.OUTSIDE, depth + 1)
            spans += [(start + a, start + b) for a, b in where_escaped(found, string, escape)]
    if inside:  # A private key may go on beyond its string.
        hits = [x for n, x in enumerate(hits) if n not in inside or x[0] == _PRIVATE_KEY]
    return spans, hits


def _strings_around(text: bytes, hits: Hits) -> Iterator[Span]:
    """The insides of the strings that have escapes, on each line with a hit that they may hide."""
    start = end = -1  # of the next line that has a backslash
    for index, place, _ in hits:
        if place > end:
            if (backslash := text.find(b"\\", text.rfind(b"\n", 0, place) + 1)) < 0:
                return
            start = text.rfind(b"\n", 0, backslash) + 1
            end = text.find(b"\n", backslash) % (len(text) + 1)
        if place >= start and (
            index not in _COMMON or compiled(_ESCAPE_MAY_MATTER).match(text, place)
        ):
            yield from _strings(text, start, end)
            start = end + 1


def _strings(text: bytes, position: int, end: int) -> Iterator[Span]:
    has_escape, has_line_end = compiled(_ESCAPE).search, compiled(_LINE_END).search
    backslash = text.find(b"\\", position, end)
    for string in compiled(_STRING).finditer(text, position, end):
        if (after := string.end()) > backslash:
            if has_line_end(text, position, string.start()):
                break
            if has_escape(text, *(inside := string.span(string.lastindex or 0))):
                yield inside
            if (backslash := text.find(b"\\", after, end)) < 0:
                return
        position = after
    if has_line_end(text, position, end):
        yield position, end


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


def _slice(text: bytes, start: int, end: int) -> bytes:
    return text[character_start(text, max(start, 0)) : character_start(text, end)]
