"""A line's severity, from the level that it states. The stream that it is on says nothing."""

from __future__ import annotations

import functools
import json
import re
from typing import Final

from otel_sandbox._decode import DIGITS_ALIKE
from otel_sandbox._scanner import scanner
from otel_sandbox._schema import DEBUG, ERROR, FATAL, INFO, WARN
from otel_sandbox._text.pieces import Block

_TRACE: Final = 1
_LEVELS: Final = {
    name: severity
    for severity, names in (
        (_TRACE, b"trace"),
        (DEBUG, b"debug dbg dbug"),
        (INFO, b"info notice inf"),
        (WARN, b"warning warn wrn w"),
        (ERROR, b"error err severe fail e"),
        (FATAL, b"fatal critical crit ftl panic emerg alert f"),
    )
    for name in names.split()
}
_NUMBERED_LEVELS: Final = {10: _TRACE, 20: DEBUG, 40: WARN, 50: ERROR, 60: FATAL}  # pino, bunyan
_JSON_FIELDS: Final = ("level", "severity", "levelname", "log.level", "severity_text", "lvl")

_OPENS_JSON: Final = ord("{")
# `json.loads` spends longer on the white space around a short record than on the record.
_scan_json: Final = json.JSONDecoder().raw_decode
_ONE_INFO: Final = bytes([INFO])
# A level that is not in a JSON object stands within this much of its line's start.
_HEAD: Final = 400

_LEVEL_CLUES: Final = (
    b"TRACE trace DEBUG debug Debug DBG dbug: WARN warn Warn WRN ERR error Error SEVERE FATAL "
    b'fatal Fatal FTL CRIT crit Crit "err" [err] PANIC emerg] alert]'
).split()
_NUMBER_CLUES: Final = [b'"level":%s%c' % (gap, digit) for gap in (b"", b" ") for digit in b"12456"]
_LETTER_CLUES: Final = [
    clue % letter for letter in b"WEF" for clue in (b"\n%c0", b"\n%c1", b" %c0", b" %c1", b":[%c")
]
_scan_clues: Final = scanner(
    [*_LEVEL_CLUES, *_NUMBER_CLUES, *_LETTER_CLUES, b"\nfail: ", b" W ", b" E ", b" F "]
)

_NAME: Final = "trace|debug|info|notice|warning|warn|error|err|severe|fatal|critical|crit"
_UPPER: Final = rf"({_NAME.upper()}|DBG|INF|WRN|FTL|PANIC(?=:))(?=[\s:|\]!]|/[A-Z][a-z]|\Z)(?! ?= )"
# Each form has one group, the level. A level in lower case is also an ordinary word, so it
# needs a colon or brackets.
_MARKERS: Final = (
    _UPPER,
    # After a place in a source file: compilers, type checkers and Python's warnings.
    r"[^\s:(]{1,256}(?::\d+(?::\d+)?|\([\d,]+\)): "
    r"(?:(?:fatal )?(error|warning)(?: [A-Z]+\d+)?|[A-Za-z]{0,40}(Warning)):",
    r"(?:PHP (?:Parse )?)?(?i:(debug|warning|warn|error|fatal|critical)(?: error)?)"
    r"(?:\[[\w-]+\])?:(?!:)",
    rf"(?:##)?\[ ?(?:\w{{1,20}}:)?(?i:({_NAME}|emerg|alert|dbg|inf|wrn|ftl)) {{0,8}}\]",
    # After a program's name, as gcc, ld and argparse write it.
    r"(?<!^ )[\w./+-]{1,80}: (?:fatal )?(error|warning): ",
    rf"""(?:(?:time|ts|t)=(?:"[^"\n]{{1,40}}"|\S{{1,40}}) )?(?:level|lvl)=(?i:({_NAME}))\b""",
    r"npm (ERR|WARN|error|warn)\b",
    r"\[?([WEF])\d{3,4} \d\d:\d\d:\d\d",  # glog, and PyTorch's copy of it
    r"(dbug|fail|crit): [\w.]+\[\d+\]",  # .NET
)

# What may stand before the level: a launcher's prefix, and the first fields of a log format.
_BRACKETS: Final = r"\[[^\]\n]{1,80}\]:?"
_PREFIX: Final = (
    rf"(?:{_BRACKETS} ?|\([^)\n]{{1,80}}\) |[A-Za-z][\w.-]{{0,60}} {{1,30}}\| |\d{{1,4}}: (?=\S)"
    r"|#\d+ \d+\.\d+ |[DIWEF], )"
)
_DATE: Final = r"(?:[A-Z][a-z]{2} {1,2}){0,2}(?:[^\s\d]{0,40}\d\S{0,60} ){0,4}?"
_CLOCK: Final = r"(?:\S{0,40}?[T_:-])?\d\d:\d\d:\d\d[\d.,:+Z-]{0,20}"
_TIME: Final = rf"(?:\[?{_DATE}{_CLOCK}\]?:?|\d{{6}} \d{{6}})[ \t]"
_USUAL_TIME: Final = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,Z]* "  # a short cut for the above
# A pid, a host, a logger, a zone or a separator.
_FIELD: Final = (
    rf"(?:{_BRACKETS}|(?=[^\s\d.:_\[]{{0,40}}[\d.:_\[])[^\s\[]{{1,80}}(?:\[\d+\]:?)?|[|:-]{{1,3}}"
    r"|[A-Z]{2,12}\]?) ?[ \t]"
)
# After a time, these are levels too: in a padded column, in Laravel's, zap's and Android's forms.
_AFTER_TIME: Final = (
    rf"[ \t]{{0,30}}(?:[a-z]{{1,20}}\.)?{_UPPER}",
    rf"(?i:({_NAME}))(?:\t|  )",
    r"(?<=\d )([WEF]) [\w.-]{1,40} *: ",
)


@functools.cache
def _at_start() -> re.Pattern[bytes]:
    """Matches up to the level, or else, with no group, up to the end of a time."""
    prefixes = f"(?:{_PREFIX}){{0,3}}?"
    markers = "|".join(_MARKERS)
    return re.compile(f"{_USUAL_TIME}| ?(?:{prefixes}(?:{markers})|{prefixes}{_TIME})".encode())


@functools.cache
def _after_time() -> re.Pattern[bytes]:
    """One plain word among the fields is a logger's or a host's name. Two are a sentence."""
    fields = rf" ?(?:{_FIELD}){{0,5}}?(?:[\w-]{{1,40}} (?:{_FIELD}){{0,2}}?)??"
    return re.compile(f"{fields}(?:{'|'.join(_MARKERS + _AFTER_TIME)})".encode())


def graded(lines: bytes) -> Block:
    """Whole lines, with their severities."""
    text = b"\n" + lines
    levels = bytearray()
    counted = end = 0
    for _, _, hit in _scan_clues(text):
        if hit <= end:
            continue
        start, end = text.rfind(b"\n", 0, hit) + 1, text.find(b"\n", hit)
        if text[start] == _OPENS_JSON:
            severity = _json_severity(text[start:end].decode())
        else:
            head = text[start : end if end - start < _HEAD else start + _HEAD]
            severity = _stated(head.translate(DIGITS_ALIKE))
        if severity != INFO:
            levels += _ONE_INFO * text.count(b"\n", counted + 1, start)
            levels.append(severity)
            counted = end
    rest = text.count(b"\n", counted + 1)
    return Block(lines, len(levels) + rest, bytes(levels) + _ONE_INFO * rest if levels else b"")


@functools.lru_cache(maxsize=512)
def _stated(head: bytes) -> int:
    marker = _at_start().match(head)
    if marker and not marker.lastindex:
        marker = _after_time().match(head, marker.end())
    return _LEVELS[marker[marker.lastindex or 0].lower()] if marker else INFO


def _json_severity(line: str) -> int:
    try:
        record, end = _scan_json(line)
    except (ValueError, RecursionError):
        return INFO
    if line[end:].strip(" \t\r"):
        return INFO
    for field in _JSON_FIELDS:
        level = record.get(field)
        if isinstance(level, str) and len(level) > 1:
            return _LEVELS.get(level.lower().encode(errors="replace"), INFO)
        # Python's logging numbers its levels otherwise, so a number needs pino's other fields.
        if isinstance(level, int) and "time" in record and "msg" in record:
            return _NUMBERED_LEVELS.get(level, INFO)
    return INFO
