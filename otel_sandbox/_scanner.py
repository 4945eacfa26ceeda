"""One pass over a block that says where slower patterns are worth trying.

This is the only module that uses Vectorscan (the package `hyperscan`). It is imported, and a
scanner is compiled, at the first scan: a module can declare one and still be cheap to import.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Final

# The index of the word, its start and its end, for each hit.
Hits = list[tuple[int, int, int]]
Scan = Callable[[bytes], Hits]

# For a few dozen words, Vectorscan picks an engine (Teddy) that takes two to three times as long on
# logs as the one for longer lists (FDR). So such a list is filled up with words that are no text.
_FEW_WORDS: Final = 16
_FILLERS: Final = [b"\xff" * 7 + bytes([last]) for last in range(128, 228)]
# The library's HS_FLAG_ values, which are needed before it is imported.
_CASELESS, _MULTILINE, _SINGLEMATCH, _PREFILTER = 1, 4, 8, 128


def load() -> Any:
    """The library. Call this to learn now, and not at the first scan, that it is broken."""
    import hyperscan

    return hyperscan


def scanner(words: Iterable[bytes], *, ignore_case: bool = False, once: bool = False) -> Scan:
    """Finds every occurrence, overlapping ones too, in the order of their ends.

    No word may be empty or hold a NUL. The time hardly depends on the number of words, but each
    hit costs as much as a kilobyte of text. So choose rare words, or ask for each only `once`.
    """
    words = list(words)
    fillers = _FILLERS[len(words) :] if len(words) > _FEW_WORDS else []
    flags = (_CASELESS if ignore_case else 0) | (_SINGLEMATCH if once else 0)
    return _Scanner(words + fillers, [len(word) for word in words], flags, literal=True).scan


def prefilter(pattern: bytes) -> Scan | None:
    """Finds, in linear time, the end of every match of a PCRE expression, and perhaps more.

    The starts of its hits mean nothing. None if Vectorscan cannot compile the expression.
    """
    compiled = _Scanner([pattern], [0], _PREFILTER | _MULTILINE)
    try:
        compiled.scan(b"")
    except load().error:
        return None
    return compiled.scan


class _Scanner:
    # The library leaks a small object with each database that is freed, so they are used again.
    _spare_databases: ClassVar[list[Any]] = []

    def __init__(
        self, expressions: list[bytes], lengths: list[int], flags: int, literal: bool = False
    ) -> None:
        self._database: Any = None
        self._expressions, self._flags, self._literal = expressions, flags, literal
        # A scan needs scratch space to itself, and a thread or a signal handler may start another.
        self._idle_scratch: list[Any] = []
        count = len(lengths)

        def on_hit(index: int, start: int, end: int, flags: int, hits: Hits) -> None:
            if index < count:  # or else it is a filler
                hits.append((index, end - lengths[index], end))

        self._on_hit = on_hit

    def __del__(self) -> None:
        if self._database is not None:
            self._spare_databases.append(self._database)

    def scan(self, text: bytes) -> Hits:
        hits: Hits = []
        if not self._expressions:
            return hits
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:
            scratch = self._new_scratch()
        self._database.scan(text, self._on_hit, 0, hits, scratch)
        self._idle_scratch.append(scratch)
        return hits

    def _new_scratch(self) -> Any:
        hyperscan = load()
        if self._database is None:
            try:
                database = self._spare_databases.pop()
            except IndexError:
                database = hyperscan.Database()
            database.compile(self._expressions, flags=self._flags, literal=self._literal)
            if self._database is None:  # Another thread may have been quicker.
                self._database = database
        return hyperscan.Scratch(self._database)
