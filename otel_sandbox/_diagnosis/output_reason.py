"""Finds the line of an output that says why it failed, and reads the reason from it.

A test run has failed for its tests, unless something kept them from running.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from otel_sandbox._diagnosis import reasons
from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.reading import EXCEPTION, Reading, Row, focused, python_frames

# The program went on from a message that more than these follow. Frames do not count at all.
_ORDINARY_LINES: Final = 10
_ANY_LINES: Final = 80
_OTHER_STREAMS_LINES: Final = 50
_STDIO_BUFFER: Final = 8192

# Node lists an error's properties below it, and they say less than its own line.
_PROPERTY: Final = r"  (?:code|errno): '\w+',?$"
# The program's own word that what went wrong before it is over.
_RECOVERED: Final = LazyPattern(
    r"(?i)(?<!no )\b(?:retry|attempt)(?: #?\d+(?:/\d+| of \d+)?)?[:,]? "
    r"(?:was )?(?:succe\w+|worked|ok)\W*$"
    r"|(?<!not )(?<!never )\b(?:succeeded|connected|recovered|successful(?:ly)?) (?:on|after) "
    r"(?:the )?(?:\w+ )?(?:retry|retries|retrying|attempts?|try|tries)\b"
    r"|(?:^|[]:.,] )(?:successfully )?reconnected\b(?![:=])"
)
_EVENT: Final = LazyPattern(r'\{(?:"\w+": ?[^{,]{1,80}, ?){0,4}"(?:type|event)": ?"')
_EVENT_WORDS: Final = r'"(?:subtype|result|error|message|reason|content)": ?"((?:[^"\\]|\\.)+)'
ALARMS: Final = ("crash", "test", "summary", "diagnostic", "exception", "error", "trouble")

# What test runners print.
_TOTALS: Final = LazyPattern(r"(?:Ran \d+ tests?|[= ]*(?:(?:\d+ \w+,? )+|no tests ran )) ?in \d")
_SOME_RAN: Final = LazyPattern(r"Ran [1-9]|\d (?:x?passed|x?failed)")
_COUNT: Final = r"\b(\d+) (?:failed|failing|errors?)\b|(?:failures|errors)=(\d+)"
_CHAINED: Final = ("During handling of", "The above exception", "Caused by")
_PYTEST_PLACE: Final = LazyPattern(r"\S+:\d+: \w+$")


class Evidence(NamedTuple):
    reason: str
    rows: list[Row]  # of one stream
    at: int

    @property
    def row(self) -> Row:
        return self.rows[self.at]


def find_evidence(reading: Reading) -> Evidence | None:
    """None if nothing was printed. Where no rule fits, it is the last line that looks wrong."""
    # Which of two streams was read first is chance, so their order must not decide.
    streams = sorted(reading.streams, key=lambda rows: _stream(reading, rows) != "stderr")
    streams = [_from_last_event(reading, rows) for rows in streams]
    endings = [(rows, list(_ending(reading, rows))) for rows in streams]
    ran_tests = _any_test_ran(streams)
    for rows, ending in endings if ran_tests else ():
        if (at := next((n for n in ending if _tests_failed(rows[n])), None)) is not None:
            return _of_test_run(rows, at)
    found = [evidence for rows, ending in endings if (evidence := _of_ending(rows, ending))]
    if found:
        return min(found, key=lambda e: e.row.kind not in ("exception", "crash", "diagnostic"))
    last = [Evidence(reasons.UNKNOWN, rows, at) for rows, ending in endings for at in ending]
    # A compiler and a test runner go on after an error, and fail for it at their end.
    if not ran_tests or any(e.row.kind in (*ALARMS, "warning") for e in last):
        for rows in streams:
            for at, row in enumerate(rows):
                if ran_tests and row.kind in ("test", "summary") and _tests_failed(row):
                    return _of_test_run(rows, at)
        for rows in () if ran_tests else streams:  # Pages of warnings may follow the error.
            errors = [at for at, row in enumerate(rows) if _is_raised(row) or row.kind == "error"]
            if evidence := _of_ending(rows, errors[::-1]):
                return evidence
        if first := next(filter(None, map(_first_diagnostic, streams)), None):
            return first
    return min(last, key=_vagueness, default=None)


def _from_last_event(reading: Reading, rows: list[Row]) -> list[Row]:
    """In a stream of JSON events, as an agent's command prints, the earlier ones are its past."""
    lines = [reading.lines[row.position].text for row in rows]
    events = [at for at, line in enumerate(lines) if _EVENT.match(line)]
    if not events or len(events) < min(2, len(rows)):
        return rows
    at = events[-1]
    # The rest of an event is ids, times and costs.
    words = ": ".join(dict.fromkeys(re.findall(_EVENT_WORDS, lines[at])))
    return [rows[at]._replace(text=focused(words) or rows[at].text, kind="error"), *rows[at + 1 :]]


def _vagueness(evidence: Evidence) -> int:
    is_wrapper = re.search(r"^g?make\S*: \*\*\*|^npm (?:error|ERR!)|[Ee]xit", evidence.row.text)
    return 2 if evidence.row.kind not in ALARMS else int(bool(is_wrapper))


def _stream(reading: Reading, rows: list[Row]) -> str:
    return reading.lines[rows[0].position].stream


def _tests_failed(row: Row) -> bool:
    return not row.is_source and reasons.tests_failed(row.text)


def _ending(reading: Reading, rows: list[Row]) -> Iterator[int]:
    """The indexes of a stream's lines that are near the end of the output, latest first."""
    later = reading.lines[rows[-1].position + 1 :]
    if reading.in_order and any(_RECOVERED.search(focused(line.text)) for line in later):
        return
    if reading.in_order and len(later) > _OTHER_STREAMS_LINES:
        # What a program had buffered for stdout comes out after the traceback that ends it.
        is_flush = later[0].block == later[-1].block and rows[-1].kind == "exception"
        is_flush = is_flush and sum(len(line.text) + 1 for line in later) <= _STDIO_BUFFER
        if not is_flush and sum(bool(line.text) for line in later) > _OTHER_STREAMS_LINES:
            return
    ordinary = counted = 0
    for at in reversed(range(len(rows))):
        row = rows[at]
        is_repeat = at + 1 < len(rows) and row.text == rows[at + 1].text
        if row.kind != "frame" and not row.is_source and not is_repeat:
            yield at
            counted += 1
            if row.kind in ("plain", "passed") and _RECOVERED.search(row.text):
                return
            is_detail = row.text[0].isspace() and row.kind == "plain"
            ordinary += row.kind in ("plain", "passed", "warning") and not is_detail
        if row.after_gap or ordinary > _ORDINARY_LINES or counted > _ANY_LINES:
            return


def _of_ending(rows: list[Row], ending: list[int]) -> Evidence | None:
    raised = next((at for at in ending if _is_raised(rows[at])), None)
    if raised is not None and _is_bug(rows[raised]):
        return Evidence("exception", rows, raised)
    effect: Evidence | None = None  # what stands unless an earlier line explains it
    for at in ending:
        row, rule = rows[at], _rule_at(rows, at)
        if row.kind == "diagnostic":
            return _first_diagnostic(rows)
        if _is_raised(row) and (rule is None or rule is reasons.UNCAUGHT):
            evidence = _refined(Evidence("exception", rows, at))
            if not _has_stated_cause(rows, at):
                return effect if effect and re.search(_PROPERTY, effect.row.text) else evidence
            effect = effect or evidence
        elif rule is None or row.kind == "passed":
            continue
        elif row.kind == "warning" and not (effect and rule.reason == "network"):
            continue  # but for the retries that come before pip's "No matching distribution"
        elif rule.yields or re.search(_PROPERTY, row.text):
            effect = effect or Evidence(rule.reason, rows, at)
        elif effect and effect.reason == "crash" and rule.reason not in ("crash", "out_of_memory"):
            continue  # What a program printed before it crashed is not why it crashed.
        else:
            return _refined(Evidence(rule.reason, rows, at))
    if effect and effect.reason == "compile_error":
        return _first_diagnostic(rows) or effect
    return effect


def _rule_at(rows: list[Row], at: int) -> reasons.Rule | None:
    return reasons.rule_for(rows[at].text, rows[at + 1].text if at + 1 < len(rows) else "")


def _is_raised(row: Row) -> bool:
    """pytest marks with an "E" the exception that ended a collection or a fixture."""
    mark = row.text.startswith("E   ") and re.match(r"E +", row.text)
    is_marked = mark and (
        EXCEPTION.match(row.text, mark.end()) or re.match(r"E +[\w.]+Warning: ", row.text)
    )
    return row.kind == "exception" or bool(is_marked or reasons.RUBY_BUG.search(row.text))


def _is_bug(row: Row) -> bool:
    if reasons.RUBY_BUG.search(row.text):
        return True
    named = EXCEPTION.search(row.text)
    return bool(named and reasons.BUG.match(row.text, named.start()))


def _has_stated_cause(rows: list[Row], at: int) -> bool:
    """As by `raise ... from`. An error that merely happened in a handler has none."""
    frames = python_frames(rows, at)
    return bool(frames) and "the direct cause of" in rows[max(frames[-1] - 2, 0)].text


def _refined(evidence: Evidence) -> Evidence:
    """One errno has several meanings, which the frame that got it tells apart."""
    frames = python_frames(evidence.rows, evidence.at)
    place = " ".join(row.text for row in evidence.rows[frames[0] : evidence.at]) if frames else ""
    starts_child = re.search(r"_execute_child|fork|spawn|os\.exec", place)
    if evidence.reason == "missing_file" and starts_child:
        return evidence._replace(reason="command_not_found")
    if "BlockingIOError: [Errno 11]" in evidence.row.text and starts_child:
        return evidence._replace(reason="process_limit")
    return evidence


def _first_diagnostic(rows: list[Row]) -> Evidence | None:
    """Later errors often follow from the first."""
    at = next((at for at, row in enumerate(rows) if row.kind == "diagnostic"), None)
    if at is None:
        return None
    rule = _rule_at(rows, at)
    is_missing = rule is not None and rule.reason == "missing_module" and " TS" not in rows[at].text
    if rule is not None and (is_missing or "fatal error" in rows[at].text):
        return Evidence(rule.reason, rows, at)
    return Evidence("compile_error", rows, at)


def _any_test_ran(streams: list[list[Row]]) -> bool:
    """False only where pytest or unittest says that no test's body ran."""
    texts = [row.text for rows in streams for row in rows]
    if any("unittest.loader._FailedTest" in text for text in texts):
        return False
    totals = next(filter(_TOTALS.match, reversed(texts)), None)
    return totals is None or bool(_SOME_RAN.search(totals))


def _of_test_run(rows: list[Row], at: int) -> Evidence:
    reason, at = _outage(rows) or ("test_failure", at)
    return Evidence(reason, rows, at)


def _outage(rows: list[Row]) -> tuple[str, int] | None:
    """The one reason of the environment that every failed test has, and a row that gives it."""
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
    names = {row.failed_test for row in rows if row.kind == "test"}
    summaries = (re.findall(_COUNT, row.text) for row in rows if row.kind == "summary")
    return max(1, len(names), *(sum(int(a or b) for a, b in counts) for counts in summaries))
