"""A line's severity, from the level that it states. The stream that it is on says nothing."""

from __future__ import annotations

import functools
import json
import re
from typing import Final

from otel_sandbox._schema import DEBUG, ERROR, FATAL, INFO, WARN
from otel_sandbox._text.scanner import scanner

_TRACE: Final = 1
_LEVELS: Final = {
    name: severity
    for severity, names in (
        (_TRACE, b"trace"),
        (DEBUG, b"debug"),
        (INFO, b"info notice"),
        (WARN, b"warning warn w"),
        (ERROR, b"error err severe e"),
        (FATAL, b"fatal critical crit f"),
    )
    for name in names.split()
}
_NUMBERED_LEVELS: Final = {10: _TRACE, 20: DEBUG, 40: WARN, 50: ERROR, 60: FATAL}  # pino, bunyan
_JSON_FIELDS: Final = ("level", "severity", "levelname", "log.level", "severity_text", "lvl")

_LEVEL_CLUES: Final = (
    b"TRACE trace DEBUG debug Debug WARN warn Warn ERR error Error SEVERE FATAL fatal Fatal CRIT "
    b'crit Crit "err"'
).split()
_NUMBER_CLUES: Final = [b'"level":%s%c' % (gap, digit) for gap in (b"", b" ") for digit in b"12456"]
_GLOG_CLUES: Final = [b"\n%c%c" % (letter, month) for letter in b"WEF" for month in b"01"]
_scan_clues: Final = scanner(_LEVEL_CLUES + _NUMBER_CLUES + _GLOG_CLUES)

_NAME: Final = "trace|debug|info|notice|warning|warn|error|err|severe|fatal|critical|crit"
_UPPER: Final = rf"({_NAME.upper()})(?=[\s:|\]!]|/[A-Z][a-z]|\Z)(?! ?= )"
_TIME: Final = r"\[?(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d[\d.,:+Z-]{0,20}"
_ZONE: Final = r"(?: [+-]\d{4}| UTC)?\]?"
# Each form has one group, the level. A level in lower case is also an ordinary word, so it
# needs a colon or brackets.
_MARKERS: Final = (
    # After a place in a source file: compilers, type checkers and Python's warnings. It is
    # first since a build has many.
    r"[^\s:]{1,256}:\d+(?::\d+)?: (?:(?:fatal )?(error|warning)|[A-Za-z]{0,40}(Warning)):",
    _UPPER,
    r"(?i:(debug|warning|warn|error|fatal|critical)(?: error)?)(?:\[[\w-]+\])?:(?!:)",
    rf"\[ ?(?i:({_NAME})) {{0,5}}\]",
    # After a program's name, as gcc, ld and argparse write it; and after a thread's, as SLF4J does.
    r"(?<! )[\w./+-]{1,80}: (?:fatal )?(error|warning): ",
    rf"\[[\w.-]{{1,80}}\] {_UPPER}",
    # After a time, and perhaps a logger's or a thread's name.
    rf"{_TIME}{_ZONE}[ \t|:-]{{1,5}}(?:\[[^\]\n]{{1,80}}\] {{1,3}}|\S{{1,80}} [|-] )??"
    rf"(?:\[?{_UPPER}|\[({_NAME}) {{0,8}}\])",
    rf"""(?:(?:time|ts|t)=(?:"[^"\n]{{1,40}}"|\S{{1,40}}) )?(?:level|lvl)=(?i:({_NAME}))\b""",
    r"npm (ERR|WARN|error|warn)\b",
    r"([WEF])[01]\d{3} \d\d:\d\d:\d\d",  # glog
)


@functools.cache
def _marker() -> re.Pattern[bytes]:
    return re.compile(f" ?(?:{'|'.join(_MARKERS)})".encode())


def severities(text: bytes, line_count: int) -> bytes:
    """One severity for each line of `text`, or nothing if all are INFO."""
    text = b"\n" + text
    hits = _scan_clues(text)
    if not hits:
        return b""
    match_marker = _marker().match
    found = bytearray((INFO,)) * line_count
    index = counted = end = 0
    for _, _, hit in hits:
        if hit <= end:
            continue
        start, end = text.rfind(b"\n", 0, hit) + 1, text.find(b"\n", hit)
        if marker := match_marker(text, start, end):
            severity = _LEVELS[marker[marker.lastindex or 0].lower()]
        elif text.startswith(b"{", start):
            severity = _json_severity(text[start:end])
        else:
            continue
        index += text.count(b"\n", counted, start)
        counted = start
        found[index - 1] = severity
    return b"" if found.count(INFO) == line_count else bytes(found)


def _json_severity(line: bytes) -> int:
    try:
        record = json.loads(line.decode())
    except (ValueError, RecursionError):
        return INFO
    for field in _JSON_FIELDS:
        level = record.get(field)
        if isinstance(level, str) and len(level) > 1:
            return _LEVELS.get(level.lower().encode(errors="replace"), INFO)
        # Python's logging numbers its levels otherwise, so a number needs pino's other fields.
        if isinstance(level, int) and "time" in record and "msg" in record:
            return _NUMBERED_LEVELS.get(level, INFO)
    return INFO
