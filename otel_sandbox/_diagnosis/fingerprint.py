"""What stays the same between instances of one failure, and its hash.

Users store fingerprints and alert on them, so a change here that alters one is a breaking change.
"""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterable
from typing import Final

from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.output_reason import Evidence
from otel_sandbox._diagnosis.reading import (
    EXCEPTION,
    LIBRARY,
    Reading,
    Row,
    frames_below,
    python_frames,
)
from otel_sandbox._diagnosis.reasons import SANDBOX_UNAVAILABLE

_TEXT_CHARS: Final = 600
_TESTS: Final = 50
_MONTH: Final = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec"
# In order. Each is replaced by the second.
_VOLATILE: Final = (
    (r"[\u2018\u2019`\"]", "'"),
    (r"\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b|\b0x[0-9a-fA-F]+", "0"),
    (rf"\b(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? +)?(?:\d+ )?(?:{_MONTH}) +\d+", "0"),
    (r"\d{4}-\d\d-\d\d[T _][\d:._,-]+(?:Z|\+[\d:]+| ?[AP]M| UTC)?", "0"),
    (r"(?<![\w:])(?:::1|localhost)\b", "0"),
    # The random part of a name from mkstemp or mktemp.
    (r"(?<![^\W_])(?:tmp[._-]?|temp[._-](?=\w*\d))\w{6,}|\bcc\w{6}(?=\.[os]\b)", "tmp"),
    (
        r"(/(?:tmp|T)/[\w.-]*?)(?:(?:(?<=[-_.])|(?=\w{0,7}\d))[a-z0-9_]{8}"
        r"|(?<=[-_.])(?=[a-z]*[A-Z0-9])[A-Za-z0-9]{6,10})(?=(?:\.\w+)?(?:[\s':,)]|$))",
        r"\1tmp",
    ),
    # Folders differ between machines. A URL's host and path are part of what failed.
    (r"(?<![\w:/.~@+-])(?:file://)?[\w.~@+-]*/(?:[\w.~@+-]+/)*(?=[\w.])", ""),
    (r"\b[A-Z]:\\(?:[^\s\\]+\\)+", ""),
    (r"(?<![^\W_])(?:(?=[a-f]*\d)[0-9a-f]{7,}|[A-Za-z]*(?:\d+[A-Za-z]+){2,}\d*)(?![^\W_])", "0"),
    # A number is a count, a time or a place, unless it is a code or part of a name.
    (
        r"(?i)\b(HTTP(?:/[\d.]+)?|HTTP Error|status|code|errno|returned error):? (\d{1,3})\b",
        r"\1_\2x",
    ),
    (r"(?<!\w)-?\d[\d.,:]*(?<=\d)(?: ?(?:[nuµm]?s|[mh]|[kKMGT]i?B|B)\b)?", "0"),
    (r"(?<=_)\d{3,}\b|(?<=[a-z])\d{4,}\b", "0"),
    (r"\b(?:(python|pip)[\d.]+|(gw|worker_?)\d+)", r"\1\2"),
    (r"0(?:[\s,:./-]*0)+", "0"),
    (r"(0 \w+?)s\b", r"\1"),
    # These differ between shells, or between a tool's releases.
    (r"^.*?([^\s:]+): (?:command )?not found$", r"\1"),
    (r"[.;] [Dd]id you mean.*| \(0\)(?= panicked)", ""),
    (r"\s+", " "),
)
_FUNCTION: Final = LazyPattern(
    r'", line \d+,? in (\S+)|^\s+at (?:async |new )?([^\s(/]+) ?\(|#\d+ +0x\w+ in (\S+)'
    r"|^([\w./*()\[\]-]+)\(.*\)$"
)


def fingerprint(reason: str, *parts: str) -> str:
    text = "\0".join((reason, *parts))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def stable(text: str) -> str:
    """Without pids, times, addresses, counts, folders and temporary names."""
    return _stable(text[:_TEXT_CHARS])


@functools.lru_cache(maxsize=256)
def _stable(text: str) -> str:
    for pattern, replacement in _VOLATILE:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def signature(reading: Reading, evidence: Evidence) -> str:
    """The words that tell this failure from others with the same reason."""
    rows, index = evidence.rows, evidence.at
    if evidence.reason == "test_failure":
        return "\n".join(_failed_tests(reading.rows) or [stable(evidence.row.text)])
    if evidence.reason == "crash":
        index = _start_of_crash(rows, index)
    text = rows[index].text
    if evidence.reason == "sandbox_unavailable" and (said := SANDBOX_UNAVAILABLE.search(text)):
        return functools.reduce(
            lambda words, name: words.replace(name, "", 1), filter(None, said.groups()), said[0]
        )
    if rows[index].kind in ("exception", "assertion") and (named := EXCEPTION.search(text)):
        text = text[named.start() :]  # A rank or a host may come first.
    elif (title := text.find("Fatal Python error")) > 0:
        text = text[title:]
    parts = [text]
    if (text.endswith(":") or "terminate called" in text) and index + 1 < len(rows):
        parts.append(rows[index + 1].text)  # Rust's and C++'s message
    if evidence.reason == "compile_error" and not re.search("['\"`\u2018]", text):
        # "mismatched types" names nothing, so the code that it points at must.
        below = rows[index + 1 : index + 4]
        parts += [row.text for row in below if row.is_source or "symbol:" in row.text][:1]
    parts = list(map(stable, parts))
    if evidence.reason in ("exception", "crash", "syntax_error"):
        parts += _place(rows, index, has_message=": " in text and evidence.reason != "syntax_error")
    return "\n".join(parts)


def _start_of_crash(rows: list[Row], index: int) -> int:
    """A sanitizer's summary and Go's signal line follow the title, and have no frames below."""
    above = range(max(index - 200, 0), index + 1)
    marks = ("ERROR: ", "WARNING: ") if "SUMMARY: " in rows[index].text else ()
    return next(
        (at for at in above if rows[at].kind == "crash" and any(m in rows[at].text for m in marks)),
        index,
    )


def _place(rows: list[Row], index: int, *, has_message: bool) -> list[str]:
    """The innermost function of the program's own. A line's number moves with any edit."""
    current = (at for at in range(index, len(rows)) if rows[at].text.startswith("Current thread"))
    frames = python_frames(rows, index) or frames_below(rows, next(current, index))
    named = [(at, found) for at in frames if (found := _FUNCTION.search(rows[at].text))]
    own = [(at, found) for at, found in named if not LIBRARY.search(rows[at].text)]
    place = [stable(found[found.lastindex or 0]) for _, found in (own or named)[:1]]
    # A bare `assert` or a syntax error is told from the next only by its statement.
    if not has_message and frames and frames[0] + 1 < len(rows) and rows[frames[0] + 1].is_source:
        place.append(stable(rows[frames[0] + 1].text))
    return place


def _failed_tests(rows: list[Row]) -> list[str]:
    """Sorted, as tests may run in any order, and without parameters, which come in any number."""
    names = {re.sub(r"\[.*| \(.*|/\d+$", "", r.failed_test) for r in rows if r.kind == "test"}
    if not names:  # Mocha numbers its failures, and others give only their errors.
        errors = (row for row in rows if row.kind in ("exception", "assertion", "error"))
        names = {re.sub(r"^\s*\d+\) ", "", row.text) for row in errors}
    raised = (EXCEPTION.search(row.text) for row in rows if row.text.startswith(("E  ", "FAILED ")))
    return [*_least(names), *_least(named["type"] for named in raised if named)]


def _least(texts: Iterable[str]) -> list[str]:
    return sorted(set(map(_stable_name, sorted(set(texts))[:_TESTS])))


def _stable_name(test: str) -> str:
    """The number in `test_issue_1234` is part of its name."""
    file, _, name = test.rpartition("::")
    return f"{stable(file)}::{name}".lstrip(":") if name.isidentifier() else stable(test)
