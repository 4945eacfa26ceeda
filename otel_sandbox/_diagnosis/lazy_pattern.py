"""Patterns that are compiled at their first use.

The rules take tens of milliseconds to compile, which a worker that never fails should not pay.
Importing them late would not do: a process that has run out of descriptors cannot import.
"""

from __future__ import annotations

import re


class LazyPattern:
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern

    def search(self, text: str) -> re.Match[str] | None:
        return self._compile().search(text)

    def match(self, text: str, position: int = 0) -> re.Match[str] | None:
        return self._compile().match(text, position)

    def _compile(self) -> re.Pattern[str]:
        """Later calls go straight to the compiled pattern: most are made for every line."""
        compiled = re.compile(self.pattern)
        vars(self).update(search=compiled.search, match=compiled.match)
        return compiled
