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


def load() -> Any:
    """The library. Call this to learn now, and not at the first scan, that it is broken."""
    import hyperscan

    return hyperscan


def scanner(words: Iterable[bytes], *, ignore_case: bool = False) -> Scan:
    """Finds every occurrence, overlapping ones too, in the order of their ends.

    No word may be empty or hold a NUL. The time hardly depends on the number of words, but each
    hit costs as much as a kilobyte of text. So choose rare words.
    """
    return _Scanner(list(words), ignore_case).scan


def prefilter(pattern: bytes) -> Scan | None:
    """Finds, in linear time, the end of every match of a PCRE expression, and perhaps more.

    The starts of its hits mean nothing. None if Vectorscan cannot compile the expression.
    """
    hyperscan = load()
    database = hyperscan.Database()
    flags = hyperscan.HS_FLAG_PREFILTER | hyperscan.HS_FLAG_MULTILINE
    try:
        database.compile([pattern], flags=flags)
    except hyperscan.error:
        return None
    return _Scanner([b""], False, database).scan


class _Scanner:
    # The library leaks a small object with each database that is freed, so they are used again.
    _spare_databases: ClassVar[list[Any]] = []

    def __init__(self, words: list[bytes], ignore_case: bool, database: Any = None) -> None:
        self._database = database
        self._words = words
        self._lengths = [len(word) for word in words]
        self._ignore_case = ignore_case
        # A scan needs scratch space to itself, and a thread or a signal handler may start another.
        self._idle_scratch: list[Any] = []

    def __del__(self) -> None:
        if self._database is not None:
            self._spare_databases.append(self._database)

    def scan(self, text: bytes) -> Hits:
        hits: Hits = []
        lengths = self._lengths
        if not (count := len(lengths)):
            return hits
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:
            scratch = self._new_scratch()

        def on_hit(index: int, start: int, end: int, flags: int, context: None) -> None:
            if index < count:  # or else it is a filler
                hits.append((index, end - lengths[index], end))

        self._database.scan(text, on_hit, 0, None, scratch)
        self._idle_scratch.append(scratch)
        return hits

    def _new_scratch(self) -> Any:
        hyperscan = load()
        if self._database is None:
            try:
                database = self._spare_databases.pop()
            except IndexError:
                database = hyperscan.Database()
            flags = hyperscan.HS_FLAG_CASELESS if self._ignore_case else 0
            fillers = _FILLERS[len(self._words) :] if len(self._words) > _FEW_WORDS else []
            database.compile(self._words + fillers, flags=flags, literal=True)
            if self._database is None:  # Another thread may have been quicker.
                self._database = database
        return hyperscan.Scratch(self._database)
