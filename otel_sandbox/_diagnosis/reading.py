"""A sample's lines, each with its kind: a failed test, a diagnostic, a frame.

Key lines, reasons and fingerprints are all made from these. The patterns are searched for, not
matched from the start, since a line often follows a time, a level or a job's name. Lines are short
by then: see `focused`.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Final, Literal, NamedTuple

from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.output_sample import CUT, LOGGED, Kept, kept_of

Kind = Literal[
    "crash", "test", "summary", "diagnostic", "exception", "assertion", "error", "trouble",
    "frame", "warning", "passed", "plain",
]  # fmt: skip

_LINE_CHARS: Final = 600
_LOGGED_LINES: Final = 100  # at either end
_FRAMES_SEEN: Final = 60

# A line with none of these, in lower case and after a line end, is plain or a frame. Most are, and
# this saves time. It is twice as fast while every alternative starts with a fixed character.
_ALARM: Final = LazyPattern(
    r"a(?:ssert|bort|ctual)|c(?:an(?:no|')t|ouldn't|onflict|ritical|urrent thread)"
    r"|d(?:enied|umped|ata race)|e(?:rr|x(?:ce[pe]|pect|pired|it))|f(?:a(?:il|tal|ult)|orbidden)"
    r"|in(?:valid|terrupt)|killed|left:|multiple def|no(?:t | s[pu])|out of|p(?:anic|ass|roblem)"
    r"|r(?:efused|eceived|ight:)|s(?:anitizer|ig[sabif])|t(?:ime|erminat)|un(?:able|defined)"
    r"|violation|w(?:arn|rong|ould )|\) |\*\*\*|●|✕|✗|✘|✖|\u00d7|❌|\u2a2f"
    r"|\n(?:e[ :] |rspec |ok)|\.(?:go|py):|#test|: (?:note: |in )"
)
_SOURCE: Final = r"(?:[\w)\]]\.[A-Za-z]\w{0,5}|<stdin>|<string>)"  # the end of a file's name
EXCEPTION: Final = LazyPattern(
    r"(?:^|(?<=[\s\]]))(?P<type>(?:[\w$]+\.)*(?:[A-Z][\w$]*)?"
    r"(?:Error|Exception|Interrupt|Expired|Timeout|Failure)|socket\.\w+error)"
    r"(?: \[\w+\])?(?::(?: |$)|$)"
)
_PYTHON_FRAME: Final = LazyPattern(r'File "[^"]*", line \d+')
_FRAME: Final = LazyPattern(
    r"\s+(?:at \S.*[\d)>\]]( \{)?$|#\d+ +0x|\d+: +\S|from \S+:\d+|\.\.\. \d+ )"
    r"|\t\S+:\d+(?: \+0x\w+)?$|[\w./*()\[\]-]+\((?:0x|\{|\.\.\.|\)).*(?<=\))$"  # Go
    r"|goroutine \d+ .*\]:$|created by \S+\."
)
PYTHON_LIBRARY: Final = LazyPattern(
    r"(?:site|dist)-packages|/lib(?:64)?/python\d|/otel_sandbox/|<frozen "
)
LIBRARY: Final = LazyPattern(
    rf"{PYTHON_LIBRARY.pattern}|node_modules|node:|/rustc/|\bruntime[./]"
    r"|\btesting[./]|\b(?:core|std)::|at (?:javax?|jdk|sun|org\.(?:junit|apache|gradle))\."
)
# Each alternative's one group is the test's name.
_FAILED_TEST: Final = LazyPattern(
    r"\b(?:FAILED|ERROR) +(\S+::\S+|\S+\.py\b)"  # pytest
    r"|(?<!\S)(\S+::\S+) (?:FAILED|ERROR)\b"
    r"|\b(?:FAIL|ERROR): (\w+ \([\w.]+\))"  # unittest
    r"|--- FAIL: (\S+)"  # go test
    r"|\btest (\S+)(?: - .*)? \.\.\. FAILED"  # cargo
    r"|\bFAIL +(?:\[.*?\] +)?(\S+\.\w+ > .*|\S+\.[cm]?[jt]sx?\b)"  # Jest, Vitest
    r"|^\s*● (?!Console|Test suite failed|Validation|Deprecation)(.+)"
    r"|^\s*[✕✗✘] (.+)"
    r"|^\s*not ok \d+ (?!.*# (?:TODO|SKIP))(?:- )?(.+)"  # TAP
    r"|(?<!\S)(\S*[^\s,]) +(?:-- )?Time elapsed: [^<]*<<< (?:FAILURE|ERROR)!$"  # Maven
    r"|(?<!\S)(\S+ > .+) FAILED$"  # Gradle
    r"|\[ *FAIL(?:ED)? *\] +(?!\d+ tests?,)(.+)"  # GoogleTest, Ginkgo
    r"|^rspec \S+ # (.+)|^\s*\d+ - (\S+) \((?:Failed|SEGFAULT|Timeout)\)"  # RSpec, CTest
    r"|^(\w+#test\w*)(?: \[\S+\])?:$"  # minitest
)
# In the order in which they are tried.
_SHAPES: Final[tuple[tuple[Kind, str], ...]] = (
    (
        "passed",
        r"^\W*(?:ok|PASS|PASSED|SKIP|SKIPPED|XFAIL|XPASS|RUN|CONT|PAUSE|OK)\b|[✓✔√]"
        r"| (?:PASSED|SKIPPED|XFAIL)\b|\.\.\. (?:ok|skipped|ignored|expected failure)"
        r"|test result: ok|Failures: 0, Errors: 0|^\s*(?:Compiling|Download\w+|Checking) ",
    ),
    ("test", _FAILED_TEST.pattern),
    # A test's name may hold any words, and so may a script that is being echoed.
    ("passed", r"^\S+\.py::|^\s*(?:// |echo )"),
    (
        "crash",
        r"Fatal Python error|^Current thread |^\s*panic: "
        r"|panicked at|^fatal (?:runtime )?error: "
        r"|Segmentation fault|\(core dumped\)|\wSanitizer: |terminate called|\bSIG(?:SEGV|ABRT"
        r"|BUS|ILL|FPE)\b|Assertion [`'].* failed|FATAL ERROR"
        r"|internal compiler error|DATA RACE",
    ),
    (
        "summary",
        r"(?<![\w.:/#-])[1-9]\d* (?:\w+ )?(?:[Ff]ailed|failing|failures?|errors?|problems?)\b"
        r"|(?i:\b(?:failures|errors|failed)(?::|=) *[1-9])|\bBUILD FAIL|^FAIL\b|result: FAILED"
        r"|^> Task \S+ FAILED|^[#\u2139] fail [1-9]|\.\.\.Failed$",
    ),
    (
        "warning",
        r"(?i:\bwarn(?:ing)?\b[]:! ])(?<!as warning )"
        r"|^\s*\S+:\d+: \w+Warning|: note: |^\S+: In ",
    ),
    (
        "diagnostic",
        rf"{_SOURCE}(?::\d+|\(\d+)[\d:,) -]*(?:fatal )?(?:error"
        rf"|ERROR)\b|\berror(?:\[\w+\]:| TS\d)"
        rf"|\[ERROR\] \S+:\[\d+,|^\s*\S+\.go:\d+:\d+: |^e: "
        rf"|undefined reference to|multiple definition of"
        rf"|^\s+\d+:\d+ +error |{_SOURCE}:\d+:\d+: [A-Z]+\d+:? ",
    ),
    (
        "assertion",
        r"^E   +\S|Error Trace:|^\s*(?:[-+] )?(?:Expected|Received"
        r"|Actual|expected|actual|left|right)\b.{0,12}:"
        r"|^\s*expect\(|[Aa]ssertion.{0,24} failed|^\S+:\d+: \w*(?:Error|Exception|Failure)$",
    ),
    ("exception", rf"(?!Error\b|Failure|Timeout\b){EXCEPTION.pattern}"),
    (
        "error",
        r"(?i:(?<![\w/.-])(?:error|fatal|failure)(?::(?!:)"
        r"|\]))|\b(?:ERROR|FATAL|CRITICAL|FAILED"
        r"|FAILURE|FAIL)\b|\bERR[!_]|^\s*(?:npm )?(?:error|Error) |^E: |\*\*\* |What went wrong"
        r"|[✖\u00d7❌\u2a2f]|: (?:command )?not found"
        r"|No such file or|Permission denied|No space left"
        r"|^\s+\d+\) \S",
    ),
    (
        "trouble",
        r"(?i)(?<![\w/.=-])(?<!\b0 )(?<!\bno )(?:errors?|fail(?:ed|ures?|s|ing)?|cannot|can't"
        r"|could ?n[o']t|unable to|not found|denied|refused|timed out|killed|aborted|invalid"
        r"|unexpected|exceeded|out of memory|conflict|violations?|would reformat|forbidden"
        r"|exit(?:ed with)? (?:code|status):? [1-9]\d*)(?![\w/=-]"
        r"|\.\w|\"?: (?:0|false|true)\b)",
    ),
)
# The slowest shapes are tried only on a line that has one of their words.
_WORDS: Final[dict[Kind, LazyPattern]] = {
    "test": LazyPattern(r"FAIL|ERROR|●|✕|✗|✘|not ok |rspec |Failed|SEGFAULT|Timeout|#test"),
    "summary": LazyPattern(r"ail|AIL|rror|RROR|problem"),
    "diagnostic": LazyPattern(r"error|ERROR|e: |undefined ref|multiple def|:\d+:\d+: "),
}
_KINDS: Final = tuple((kind, _WORDS.get(kind), LazyPattern(shape)) for kind, shape in _SHAPES)

_SAYS_NOTHING: Final = LazyPattern(r"[-=_~^*+|\s─━⎯]*$")
_QUOTED_CODE: Final = LazyPattern(r"[\s>]*(?:\d+ ?|\s)\|(?: |$)")
# Code that raises or handles an error, also as a diff or grep shows it.
_STATEMENT: Final = LazyPattern(
    r"(?:[-+<>]|(?:\S+[:-])?\d+[:-])?[\s}]*(?:raise|except|throw|catch|rescue|from \S+ import)"
    r" +\(?(?:new |[\w.:]*[A-Z])"
)
_UNDERLINE: Final = LazyPattern(r"\s*~*\^[~^]*\s*$")
_RAISED: Final = LazyPattern(r"[\s|]*[A-Za-z_][\w.<>]*(?::(?: |$)|$)")
# Colour codes that `cat -v` or a CI service has spelled out, so that cleaning left them in.
_SPELLED_COLOUR: Final = r"\^\[\[[0-9;]{0,24}[mK]"


class Line(NamedTuple):
    stream: str
    text: str
    block: int
    after_gap: bool


class Row(NamedTuple):
    """A line that is neither blank nor a mere rule or underline."""

    position: int  # among the lines of all streams
    text: str
    kind: Kind
    after_gap: bool
    is_source: bool = False  # code that a traceback or a compiler quotes, which reports nothing

    @property
    def failed_test(self) -> str:
        """The name of the test that it says has failed, if any."""
        name = _FAILED_TEST.search(self.text) if self.kind == "test" else None
        return name[name.lastindex or 0] if name else ""


class Reading:
    def __init__(self, kept: Kept) -> None:
        lines = [
            Line(stream, text, block, after_gap and not index)
            for stream, block, after_gap, data in kept.runs
            for index, text in enumerate(_decoded(data))
        ]
        self.lines, errors = _merge_logged(lines)
        self.in_order = kept.in_order
        self.floods = {text: count for line, count in kept.floods for text in _decoded(line)}
        by_stream: dict[str, list[tuple[int, Line]]] = {}
        for position, line in enumerate(self.lines):
            by_stream.setdefault(line.stream, []).append((position, line))
        # Neighbours are sought within a stream, since another's lines may come at any point.
        self.streams = [rows for some in by_stream.values() if (rows := list(_rows(some, errors)))]
        self.rows = [row for rows in self.streams for row in rows]

    @classmethod
    def of(cls, text: str) -> Reading:
        return cls(kept_of({"stderr": text}))


def _decoded(data: bytes) -> list[str]:
    text = re.sub(_SPELLED_COLOUR, "", data.decode(errors="ignore"))
    return text.removesuffix("\n").split("\n") if text else []


def _merge_logged(lines: list[Line]) -> tuple[list[Line], set[str]]:
    """Drops the logged errors that were also printed, and says which lines are logged errors."""
    logged = list(dict.fromkeys(line.text for line in lines if line.stream == LOGGED))
    if not logged:
        return lines, set()
    printed = "".join(f"{line.text}\n" for line in lines if line.stream != LOGGED)
    errors, unprinted = set(), set()
    for text in {*logged[:_LOGGED_LINES], *logged[-_LOGGED_LINES:]}:
        if (at := printed.rfind(text)) < 0:
            unprinted.add(text)
        elif text.strip():
            errors.add(printed[printed.rfind("\n", 0, at) + 1 : printed.find("\n", at)])
    merged = [line for line in lines if line.stream != LOGGED or line.text in unprinted]
    return merged, errors | unprinted


def _rows(lines: list[tuple[int, Line]], logged_errors: set[str]) -> Iterator[Row]:
    frame_column = -1  # where the last Python frame began, while its traceback lasts
    after_gap = False
    for index, (position, line) in enumerate(lines):
        after_gap |= line.after_gap or line.text == CUT  # Key lines may be read again.
        text = focused(line.text.rstrip())
        if text == CUT or _SAYS_NOTHING.match(text):
            continue
        kind, is_source = kind_of(text), False
        is_logged = line.text in logged_errors and not text.startswith("Traceback")
        if is_logged and kind in ("plain", "trouble"):
            kind = "error"
        following = lines[index + 1][1].text if index + 1 < len(lines) else ""
        if kind == "frame" and (frame := _PYTHON_FRAME.search(text)):
            frame_column = frame.start()
        elif frame_column >= 0 and text.startswith(("  ", "[Previous line"), frame_column):
            kind, is_source = "plain", True
        elif frame_column >= 0:
            # A traceback ends with its exception, whatever that is called.
            if _RAISED.match(text, max(frame_column - 2, 0)) and "Extension modules" not in text:
                kind = "exception"
            frame_column = -1
        elif _is_code(text, kind, following):
            kind, is_source = "plain", True
        elif kind == "error" and following.lstrip().startswith("--> "):  # rustc's place
            kind = "diagnostic"
        yield Row(position, text, kind, after_gap, is_source)
        after_gap = False


def _is_code(text: str, kind: Kind, following: str) -> bool:
    if _STATEMENT.match(text) or (_QUOTED_CODE.match(text) and kind != "exception"):
        return True
    # Node, Ruby, javac and clang quote code without a margin, and put a caret below it.
    return kind in ("plain", "trouble") and bool(_UNDERLINE.match(following))


def focused(line: str) -> str:
    """A very long line's start, or the place where it turns to trouble, as after a row of dots."""
    if len(line) <= _LINE_CHARS:
        return line
    alarm = re.search(r"[Ee]rror|ERROR|[Ff]atal|FAIL|Traceback|panic", line)
    start = alarm.start() - 60 if alarm and alarm.start() > _LINE_CHARS // 3 else 0
    end = start + _LINE_CHARS
    return (CUT if start else "") + line[start:end] + (CUT if end < len(line) else "")


@functools.lru_cache(maxsize=2048)  # A child, its call and its next try print much the same.
def kind_of(line: str) -> Kind:
    if _FRAME.match(line) or _PYTHON_FRAME.search(line):
        return "frame"
    if _ALARM.search(f"\n{line.lower()}"):
        for kind, words, shape in _KINDS:
            if (words is None or words.search(line)) and shape.search(line):
                return kind
    return "plain"


def python_frames(rows: list[Row], index: int) -> list[int]:
    """The indexes of the frames of the traceback that ends with this row, innermost first."""
    above = range(index - 1, max(index - 3 * _FRAMES_SEEN, -1), -1)
    inside = itertools.takewhile(lambda at: rows[at].is_source or 'File "' in rows[at].text, above)
    return [at for at in inside if rows[at].kind == "frame"]


def frames_below(rows: list[Row], index: int) -> list[int]:
    """Of the stack that follows this row, as most runtimes print it: the innermost first."""
    frames: list[int] = []
    for at in range(index + 1, min(index + _FRAMES_SEEN, len(rows))):
        if rows[at].after_gap or at > (frames[-1] + 1 if frames else index + 6):
            break
        if rows[at].text.startswith("Traceback"):
            break
        if rows[at].kind == "frame":
            frames.append(at)
    return frames
