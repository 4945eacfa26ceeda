"""Patterns that are compiled at their first use.

The rules take tens of milliseconds to compile, which a worker that never fails should not pay.
Importing them late would not do: a process that has run out of descriptors cannot import.
"""

from __future__ import annotations

import functools
import re


class LazyPattern:
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern

    @functools.cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    def search(self, text: str) -> re.Match[str] | None:
        return self._compiled.search(text)

    def match(self, text: str, position: int = 0) -> re.Match[str] | None:
        return self._compiled.match(text, position)
