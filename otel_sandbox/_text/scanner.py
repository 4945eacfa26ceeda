"""One pass over a block that says where slower patterns are worth trying."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ahocorasick_rs import BytesAhoCorasick, MatchKind

# Gives the index of the word, its start and its end, for each hit.
Scan = Callable[[bytes], list[tuple[int, int, int]]]


def scanner(words: Iterable[bytes]) -> Scan:
    # Only the leftmost kinds get the library's SIMD search, which is over ten times faster.
    return BytesAhoCorasick(words, MatchKind.LeftmostLongest).find_matches_as_indexes
