"""Finds secrets whose values are known, also when they are escaped, quoted or half printed."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from otel_sandbox._decode import printable
from otel_sandbox._scanner import Scan, scanner
from otel_sandbox._text.redact import secret_memory
from otel_sandbox._text.redact.masking import Span, unescaped, where_escaped
from otel_sandbox._text.redact.names import SHORTEST_SECRET

# A longer value is sought in parts, so that a stream need not hold more to see one whole.
_LONGEST_PART: Final = 256
# Batches are merged up to this many characters. More would stall the relay while one compiles.
_BATCH_SIZE: Final = 256 * 1024
_BATCH_VALUES: Final = 512
# A URL inside a URL's query is quoted twice.
_URL_DEPTH: Final = 2
_ESCAPE_DEPTH: Final = 3
# The most that one part can take up in a text, since quoting makes three bytes of one.
LONGEST_MATCH: Final[int] = _LONGEST_PART * 3**_URL_DEPTH
# Part of a value is a secret from half its length on, but within these bounds for a token.
_SHORTEST_PIECE: Final = 12
_LONG_PIECE: Final = 24
_TOKEN: Final = re.compile(rb"[\w.~+/=-]*")
_PERCENT_ESCAPE: Final = re.compile(rb"(%[0-9A-Fa-f]{2})")
_NEVER_QUOTED: Final = re.compile(r"[A-Za-z0-9]*")


class KnownSecrets:
    """A set of values that can grow at a flat cost. One of several lines is sought line by line.

    A scanner cannot be added to, and one for all values would be compiled anew for each. So
    there are several, and two are merged when the newer has grown as large as the older.
    """

    def __init__(self) -> None:
        self._memory = secret_memory.SecretMemory()
        self._batches: tuple[_Batch, ...] = ()
        self._may_be_quoted = False

    def learn(self, secrets: Iterable[tuple[str, str]]) -> bool:
        """Takes variables' names and their secrets. True if any is new."""
        with secret_memory.lock:
            new = {value: name for name, value in secrets if value not in self._memory}
            if not new:
                return False
            self._may_be_quoted |= not all(map(_NEVER_QUOTED.fullmatch, new))
            forgotten = [x for value, name in new.items() for x in self._memory.add(name, value)]
            batches, values = list(self._batches), list(new)
            for batch in self._batches if forgotten else ():
                batch.forgotten += sum(value in batch.values for value in forgotten)
                if batch.forgotten * 2 > len(batch.values):
                    batches.remove(batch)
                    values += (value for value in batch.values if value in self._memory)
            newest = _Batch(values)
            while batches and newest.can_absorb(batches[-1]):
                older = [value for value in batches.pop().values if value in self._memory]
                newest = _Batch([*older, *newest.values])
            self._batches = (*batches, newest)
            return True

    def find(self, text: bytes, depth: int = _URL_DEPTH) -> list[Span]:
        spans = []
        for batch in self._batches:
            spans += batch.find(text)
        # Libraries differ in which characters they quote, so the text is unquoted instead.
        if depth and self._may_be_quoted and b"%" in text and _PERCENT_ESCAPE.search(text):
            unquoted = self.find(unescaped(text, _PERCENT_ESCAPE), depth - 1)
            spans += where_escaped(unquoted, text, _PERCENT_ESCAPE)
        return spans

    def unfinished(self, text: bytes) -> int:
        """Where the longest ending of `text` that could grow into a secret starts."""
        starts = [batch.unfinished(text) for batch in self._batches]
        last_word = text.rpartition(b" ")[2]
        if self._may_be_quoted and b"%" in last_word:
            # A percentage ends many a progress bar, and is held only if a secret starts that way.
            before, _, after = last_word.partition(b"%")
            is_escape = re.match(rb"[0-9A-Fa-f]", after)
            if is_escape or (not after and (not before or self.unfinished(before) < len(before))):
                starts.append(len(text) - len(last_word))
        return min(starts, default=len(text))


class _Tile(NamedTuple):
    """A few bytes by which a value is noticed though it is cut short, wrapped or partly masked."""

    value: bytes
    at: int
    enough: int  # how much of the value must stand around them


class _Sought(NamedTuple):
    words: list[bytes]  # sorted
    short_rows: set[bytes]  # the words that count only at the edge of a line
    tiles: dict[bytes, _Tile]
    scan: Scan  # for the words, and then the tiles


class _Batch:
    """A fixed set of values. All the work is put off until there is text to search."""

    def __init__(self, values: Iterable[str]) -> None:
        self.values = frozenset(values)
        self.forgotten = 0  # how many of them need no longer be found
        self._size = sum(map(len, self.values))
        self._sought: _Sought | None = None

    def can_absorb(self, older: _Batch) -> bool:
        return (
            len(older.values) <= len(self.values) <= _BATCH_VALUES - len(older.values)
            and older._size + self._size <= _BATCH_SIZE
        )

    def find(self, text: bytes) -> list[Span]:
        words, short_rows, tiles, scan = self._sought or self._prepare()
        spans = []
        read_to = 0
        for index, start, end in scan(text):
            if index < len(words):
                if words[index] not in short_rows or _is_row(text, start, end):
                    spans.append((start, end))
            elif end > read_to:
                value, at, enough = tiles[text[start:end]]
                before = text[max(start - min(at, _LONGEST_PART), 0) : start]
                first = start - _shared(before[::-1], value[at - len(before) : at][::-1])
                ahead = value[at : at + 2 * _LONGEST_PART]
                last = start + _shared(text[start : start + len(ahead)], ahead)
                if last - first >= enough:
                    first += text.startswith(b" ", first)
                    spans.append((first, read_to := last))
        return spans

    def unfinished(self, text: bytes) -> int:
        words = (self._sought or self._prepare()).words
        for start in range(max(len(text) - _LONGEST_PART, 0), len(text)):
            index = bisect.bisect_left(words, ending := text[start:])
            if index < len(words) and words[index].startswith(ending):
                return start
        return len(text)

    def _prepare(self) -> _Sought:
        anywhere: set[bytes] = set()
        short_rows: set[bytes] = set()
        tiles: dict[bytes, _Tile] = {}
        for value in self.values:
            rows = [row.strip() for row in printable(value).encode().splitlines()]
            for row in rows:
                if len(rows) == 1 or (len(row) >= SHORTEST_SECRET and not row.startswith(b"-----")):
                    anywhere.update(_parts(row), _parts(row.replace(b" ", b"+")))  # as in a form
                    tiles.update(_tiles(row))
                elif 1 < len(row) < SHORTEST_SECRET and any(map(str.isalnum, row.decode())):
                    short_rows.add(row)
            for form in _escaped_forms(value):
                anywhere.update(_parts(form.encode()))
        words = sorted(anywhere | short_rows)
        self._sought = _Sought(words, short_rows - anywhere, tiles, scanner([*words, *tiles]))
        return self._sought


def _tiles(value: bytes) -> Iterator[tuple[bytes, _Tile]]:
    """Any piece that is long enough holds a whole tile. Far into a value there are fewer."""
    longest = _LONG_PIECE if _TOKEN.fullmatch(value) else _LONGEST_PART
    enough = max(min(len(value) // 2, longest), _SHORTEST_PIECE)
    size = enough // 2
    at = 0
    while enough < len(value) >= at + size:
        yield value[at : at + size], _Tile(value, at, enough)
        at += size if at < _LONGEST_PART else _LONGEST_PART


def _shared(one: bytes, other: bytes) -> int:
    """How many bytes both begin with."""
    if one == other:
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def _escaped_forms(value: str) -> set[str]:
    """The value as it looks in JSON and in a Python `repr`, nested too, where that differs."""
    if re.fullmatch(r"[A-Za-z0-9_.~+=-]*", value):
        return set()
    import json

    in_json = json.dumps(value)[1:-1]
    forms = {value}
    if len(value) <= _LONGEST_PART:
        forms |= {
            repr(value.encode(errors="replace"))[2:-1],
            printable(json.dumps(value, ensure_ascii=False)[1:-1]),
            in_json.replace("/", r"\/"),  # PHP
            re.sub("[<>&]", lambda sign: rf"\u{ord(sign[0]):04x}", in_json),  # Go
        }
    for _ in range(_ESCAPE_DEPTH if len(value) <= _LONGEST_PART else 1):
        # `repr` escapes an apostrophe only in a text that has both kinds of quote.
        forms |= {
            form
            for x in forms
            for form in (json.dumps(x)[1:-1], repr(x)[1:-1], repr(f'{x}"')[1:-2])
        }
    return forms - {value}


def _parts(value: bytes) -> Iterator[bytes]:
    for start in range(0, len(value) - _LONGEST_PART, _LONGEST_PART):
        yield value[start : start + _LONGEST_PART]
    yield value[-_LONGEST_PART:]


def _is_row(text: bytes, start: int, end: int) -> bool:
    before, after = text[max(start - 1, 0) : start], text[end : end + 1]
    at_edge = before in b"\n" or after in b"\r\n"
    return at_edge and not before.isalnum() and not after.isalnum()
