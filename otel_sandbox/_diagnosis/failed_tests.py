"""Whether a test run failed for its tests, or for something that kept them from running."""

from __future__ import annotations

import re
from typing import Final

from otel_sandbox._diagnosis import reasons
from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.line_kinds import EXCEPTION, FAILED_TEST
from otel_sandbox._diagnosis.reading import Row

_TOTALS: Final = LazyPattern(r"(?:Ran \d+ tests?|[= ]*(?:(?:\d+ \w+,? )+|no tests ran )) ?in \d")
_SOME_RAN: Final = LazyPattern(r"Ran [1-9]|\d (?:x?passed|x?failed)")
_COUNT: Final = r"\b(\d+) (?:failed|failing|errors?)\b|(?:failures|errors)=(\d+)"
_CHAINED: Final = ("During handling of", "The above exception", "Caused by")
_PYTEST_PLACE: Final = LazyPattern(r"\S+:\d+: \w+$")


def any_ran(streams: list[list[Row]]) -> bool:
    """False only where pytest or unittest says that no test's body ran."""
    texts = [row.text for rows in streams for row in rows]
    if any("unittest.loader._FailedTest" in text for text in texts):
        return False
    totals = next(filter(_TOTALS.match, reversed(texts)), None)
    return totals is None or bool(_SOME_RAN.search(totals))


def outage(rows: list[Row]) -> tuple[str, int] | None:
    """The one reason of the environment that every failure has, and a row that gives it."""
    raised: list[tuple[str, int]] = []
    under_test: dict[int, tuple[str, int]] = {}  # for runners that print no exception
    test = -1
    for at, row in enumerate(rows):
        test = at if row.kind == "test" else test
        if row.is_source or row.kind in ("frame", "warning", "passed", "summary"):
            continue
        if _is_cause(rows, at):
            if not (reason := _of_environment(row.text.removeprefix("E "))):
                return None
            raised.append((reason, at))
        elif test >= 0 and (reason := _of_environment(_words_of(row))):
            under_test.setdefault(test, (reason, at))
    found = max(raised, [*under_test.values()], key=len)
    is_one = len({reason for reason, _ in (*raised, *under_test.values())}) == 1
    return found[-1] if is_one and len(found) >= _failures(rows) else None


def _is_cause(rows: list[Row], at: int) -> bool:
    """Whether it is the error or the assertion with which one test ended."""
    text = rows[at].text
    if rows[at].kind not in ("exception", "assertion") or _PYTEST_PLACE.match(text):
        return False
    if text.startswith("E ") and at and rows[at - 1].text.startswith("E "):
        return False
    return not any(row.text.startswith(_CHAINED) for row in rows[at + 1 : at + 3])


def _words_of(row: Row) -> str:
    """A test's name may hold any words."""
    return row.text.partition(" - ")[2] if row.kind == "test" else row.text


def _of_environment(words: str) -> str:
    named = EXCEPTION.search(words)
    if re.match(r"\s*(?:assert |Failed: )", words) or (
        named and reasons.BUG.match(words, named.start())
    ):
        return ""
    rule = reasons.rule_for(words)
    return rule.reason if rule and reasons.ORIGINS[rule.reason] == "environment" else ""


def _failures(rows: list[Row]) -> int:
    found = (FAILED_TEST.search(row.text) for row in rows if row.kind == "test")
    names = {name[name.lastindex or 0] for name in found if name}
    summaries = (re.findall(_COUNT, row.text) for row in rows if row.kind == "summary")
    return max(1, len(names), *(sum(int(a or b) for a, b in counts) for counts in summaries))
