"""What a line of a tool's output is, going by its shape: a failed test, a diagnostic, a frame.

The patterns are searched for, not matched from the start, since a line often follows a time, a
level or a job's name. Lines are short by then: see `focused`.
"""

from __future__ import annotations

import re
from typing import Final, Literal

from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.output_sample import CUT

Kind = Literal[
    "crash", "test", "summary", "diagnostic", "exception", "assertion", "error", "trouble",
    "frame", "warning", "passed", "plain",
]  # fmt: skip

_LINE_CHARS: Final = 600

# A line with none of these, in lower case, is plain or a frame. Most are, and this saves time.
_ALARM: Final = LazyPattern(
    r"err|fa(?:il|tal|ult)|panic|ex(?:ce[pe]|pect|pired|it)"
    r"|assert|warn|abort|denied|refused|not |\) "
    r"|no s[pu]|c(?:an(?:no|')t|ouldn't|onflict|ritical|urrent thread)|un(?:able|defined)|invalid"
    r"|multiple def|time|killed|terminat|out of|sanitizer|wrong|interrupt|violation|received|actual"
    r"|problem|would |forbidden|dumped|data race|\*\*\*"
    r"|[●✕✗✘✖\u00d7❌\u2a2f]|^e[ :] |\.(?:go|py):|left:"
    r"|right:|sig[sabif]|^rspec |#test|: note: |: in |pass|^ok"
)
_SOURCE: Final = r"(?:[\w)\]]\.[A-Za-z]\w{0,5}|<stdin>|<string>)"  # the end of a file's name
EXCEPTION: Final = LazyPattern(
    r"(?:^|(?<=[\s\]]))(?P<type>(?:[\w$]+\.)*(?:[A-Z][\w$]*)?"
    r"(?:Error|Exception|Interrupt|Expired|Timeout|Failure)|socket\.\w+error)"
    r"(?: \[\w+\])?(?::(?: |$)|$)"
)
PYTHON_FRAME: Final = LazyPattern(r'File "[^"]*", line \d+')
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
FAILED_TEST: Final = LazyPattern(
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
    ("test", FAILED_TEST.pattern),
    # A test's name may hold any words, and so may a script that is being echoed.
    ("passed", r"^\S+\.py::|^\s*(?:// |echo )"),
    (
        "crash",
        r"Fatal Python error|^Current thread |^\s*panic: "
        r"|panicked at|^fatal (?:runtime )?error: "
        r"|Segmentation fault|\(core dumped\)|\w+Sanitizer: |terminate called|\bSIG(?:SEGV|ABRT"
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
_KINDS: Final = tuple((kind, LazyPattern(pattern)) for kind, pattern in _SHAPES)


def focused(line: str) -> str:
    """A very long line's start, or the place where it turns to trouble, as after a row of dots."""
    if len(line) <= _LINE_CHARS:
        return line
    alarm = re.search(r"[Ee]rror|ERROR|[Ff]atal|FAIL|Traceback|panic", line)
    start = alarm.start() - 60 if alarm and alarm.start() > _LINE_CHARS // 3 else 0
    end = start + _LINE_CHARS
    return (CUT if start else "") + line[start:end] + (CUT if end < len(line) else "")


def kind_of(line: str) -> Kind:
    if _FRAME.match(line) or PYTHON_FRAME.search(line):
        return "frame"
    if not _ALARM.search(line.lower()):
        return "plain"
    return next((kind for kind, pattern in _KINDS if pattern.search(line)), "plain")
