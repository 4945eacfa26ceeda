"""Makes one record of each traceback, panic or dump in a stream of clean lines."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Callable
from typing import Final, NamedTuple

from otel_sandbox._decode import DIGITS_ALIKE
from otel_sandbox._scanner import Hits, scanner
from otel_sandbox._schema import Attr
from otel_sandbox._text.failure_rules import CLUES, STATES, Report
from otel_sandbox._text.pieces import Failure

# A failure goes on in another record after this much. Its text is in the record twice, as the body
# and as the stack trace, and the record must fit a request of 1 MiB with room to spare.
_RECORD_SIZE: Final = 128 * 1024
# A longer line is never part of a failure, and no more than this is held in doubt.
_DOUBT_SIZE: Final = 32 * 1024
# Room for a message of many lines. Lines in doubt are delayed, and then read a second time.
_DOUBT_LINES: Final = 24
_DOUBTS_AT_ONCE: Final = _DOUBT_LINES - 2  # A message is reached in two lines at most.
_TITLE_SIZE: Final = 4096
_LONGEST_PREFIX: Final = 200
_REMEMBERED_LINE: Final = 400
# Common lines with a clue that start no trace: pytest's report, source code, and Node's frames.
_NO_START: Final = r"E  |FAILED |> |[\w./-]+\.py:\d+: | +(?:raise|except) |.*  at "

# Only a traceback that reaches the bottom of the stack can have ended the program or its thread.
_UNCAUGHT: Final = re.compile(
    rb'\):\n  File ".*", line \d+, in (?:<module>|_run_module_as_main|_bootstrap(?:_inner)?)\n'
)
_RAISE_OF_LITERAL: Final = re.compile(rb"""\n    raise [\w.]+\((["'])[^\\\n]*\1\)\n""")
_OTHER_OUTPUT: Final = re.compile(
    rb"\[?(?:DEBUG|INFO|WARN|ERROR|CRITICAL|FATAL)|\[?\d[\d:/-]{7}|\{\"|[+$] |===|---"
    rb"|(?:g?make|bash|sh|ninja|error|warning)(?:\[\d+\])?: "
)
# The part of a prefix that may change from line to line: a time of day, or seconds since a start.
_TIME: Final = re.compile(
    rb"(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?|(?<![\d.])\d+\.\d+(?![\d.])"
)

_scan_clues: Final = scanner(CLUES)


class _Step(NamedTuple):
    match: Callable[[bytes, int], re.Match[bytes] | None]
    targets: tuple[str, ...]  # by the number of the group that matched
    report: Report | None
    is_title: bool
    # Reads many lines that stay in this state, as the frames of a stack do.
    match_run: Callable[[bytes, int, int], re.Match[bytes] | None] | None


@functools.cache
def _step(state: str) -> _Step:
    report, edges, is_title = STATES[state]
    lines = "|".join(f"((?:{line})\n)" for line in edges) or "(?!)"
    match = re.compile(lines.encode(), re.MULTILINE).match
    targets, run = ("", *edges.values()), None
    if state in targets and not is_title:
        *leaving, staying = list(edges)[: targets.index(state)]
        unless = "".join(f"(?!(?:{line})\n)" for line in leaving)
        repeat = "+" if report else f"{{1,{_DOUBTS_AT_ONCE}}}"
        run = re.compile(f"(?:{unless}(?:{staying})\n){repeat}".encode(), re.MULTILINE).match
    return _Step(match, targets, report, is_title, run)


@functools.cache
def _prefix_pattern() -> re.Pattern[bytes]:
    """Matches the shortest prefix after which a failure could start."""
    starts = "|".join(STATES["start"].edges)
    prefix = rf"(?!{_NO_START}).{{0,{_LONGEST_PREFIX}}}?[ \t:|\]]"
    return re.compile(rf"{prefix}(?=(?:{starts})\n)".encode())


@functools.lru_cache(maxsize=512)
def _start(line: bytes) -> tuple[str, int]:
    """The state in which to read a failure from this line on, if any, and its prefix's length."""
    if _step("start").match(line, 0):
        return "start", 0
    if prefix := _prefix_pattern().match(line, 0, _TITLE_SIZE):
        return "start", prefix.end()
    return "loose start" if _step("loose start").match(line, 0) else "", 0


class Grouper:
    """Takes whole lines, and gives them back in order as runs of plain lines and failures."""

    __slots__ = (
        "_doubts",
        "_held",
        "_margin",
        "_report",
        "_state",
        "_sure",
        "_titles",
        "is_merged",
        "opened_at",
    )

    def __init__(self) -> None:
        self.opened_at: float | None = None  # when the oldest line that it holds came
        # Both streams in one: what follows a last traceback is then stdout's buffer, and no note.
        self.is_merged = False
        self._held = b""
        self._state = ""
        self._margin: Margin | None = None
        self._report: Report | None = None
        self._sure = 0  # how many bytes from the failure's start are not in doubt
        self._doubts = 0  # lines after those
        self._titles: list[int] = []  # offsets from the failure's start

    @property
    def held_lines(self) -> int:
        return self._held.count(b"\n")

    @property
    def has_title(self) -> bool:
        return bool(self._titles) and self._report is not None

    def feed(self, text: bytes, now: float) -> list[bytes | Failure]:
        hits = _scan_clues(text)
        if not self._state and not hits:
            return [text]
        return self._read(text, hits, now, None)

    def end(self, following: bytes = b"") -> list[bytes | Failure]:
        """Gives up all that it holds. `following` is the start of a line that cannot join."""
        return self._read(b"", [], 0.0, following) if self._state else []

    def _read(
        self, new: bytes, hits: Hits, now: float, following: bytes | None
    ) -> list[bytes | Failure]:
        text, position = self._held + new, len(self._held)
        items: list[bytes | Failure] = []
        start = given = 0
        in_held = [clue for _, clue, _ in _scan_clues(self._held)] if self._held else []
        clues = iter(in_held + [position + clue for _, clue, _ in hits])
        while True:
            if not self._state:
                for clue in clues:
                    if clue >= position:
                        start = text.rfind(b"\n", 0, clue) + 1
                        if self._begin(text, start):
                            break
                        position = text.find(b"\n", clue) + 1
                else:
                    start, self.opened_at = len(text), None
                    break
                self.opened_at, position = now, start
            position = self._follow(text, start, position)
            is_full = self._sure >= _RECORD_SIZE
            if position == len(text) and following is None and not is_full:
                break
            after = text[position : position + _TITLE_SIZE] or following or b""
            had_margin = self._margin is not None and self._report is None
            failure, size = self._close(text[start:position], after, is_full)
            if failure:
                items += (text[given:start], failure)
                given = start = position = start + size
            elif had_margin and _step("loose start").match(text, start):
                self._state, position = "loose start", start
            else:
                position = text.find(b"\n", start) + 1 or len(text)
        self._held = text[start:]
        return [item for item in (*items, text[given:start]) if item]

    def _begin(self, text: bytes, start: int) -> bool:
        """Whether the line at `start` may be the first of a failure."""
        line = text[start : text.find(b"\n", start) + 1]
        find_start = _start if len(line) <= _REMEMBERED_LINE else _start.__wrapped__
        self._state, prefix = find_start(line.translate(DIGITS_ALIKE))
        self._margin = Margin(line[:prefix]) if prefix else None
        return bool(self._state)

    def _follow(self, text: bytes, start: int, position: int) -> int:
        """Reads on while lines fit the failure at `start`, and says where it stopped."""
        name, sure, doubts = self._state, start + self._sure, self._doubts
        match, targets, report, is_title, match_run = _step(name)
        margin = self._margin
        while doubts < _DOUBT_LINES and sure - start < _RECORD_SIZE:
            content = position if margin is None else margin.end(text, position)
            line = None if content is None else match(text, content)
            if line is None or (end := line.end()) - sure > _DOUBT_SIZE:
                break
            target = targets[line.lastindex or 0]
            if target != name:
                name = target
                match, targets, report, is_title, match_run = _step(name)
            if is_title:
                self._titles.append(position - start)
            if report:
                reach = min(end + _DOUBT_SIZE, start + _RECORD_SIZE)
                if match_run and margin is None and (run := match_run(text, end, reach)):
                    end = run.end()
                self._report, sure, doubts = report, end, 0
            else:
                doubts += 1
                has_room = doubts + _DOUBTS_AT_ONCE <= _DOUBT_LINES and margin is None
                if match_run and has_room and (run := match_run(text, end, sure + _DOUBT_SIZE)):
                    doubts, end = doubts + run[0].count(b"\n"), run.end()
            position = end
        self._state, self._sure, self._doubts = name, sure - start, doubts
        return position

    def _close(self, text: bytes, after: bytes, goes_on: bool) -> tuple[Failure | None, int]:
        """The failure that `text` starts with, if there is one, and its size."""
        state, report, size, margin = self._state, self._report, self._sure, self._margin
        titles = self._titles
        self._sure, self._doubts, self._titles = 0, 0, []
        if not goes_on:
            self._state, self._report, self._margin = "", None, None
        if report is None or not size:
            return None, 0
        titles = [offset for offset in titles if offset < size]
        bare = bytes if margin is None else margin.removed
        if state == "python message":
            lines = io.BytesIO(text[size:]).readlines()
            # Behind a prefix, it is the end of that writer's lines that counts as its pause.
            has_paused = not after or (margin is not None and margin.end(after, 0) is None)
            following = [*map(bare, lines)] if margin else lines
            count = _continuation(bare(text[:size]), following, has_paused and not self.is_merged)
            size += sum(map(len, lines[:count]))
        title = text[titles[-1] : size - 1] if titles else b""
        if state == "python frames" and not goes_on:
            # The exception's line may be too long to join, or unfinished; it still has the type.
            named = re.match(rb"[\w.]+: .*", bare(after[:_TITLE_SIZE]))
            return _failure(text[: size - 1].decode(), report, named[0] if named else b""), size
        return _failure(text[: size - 1].decode(), report, bare(title[:_TITLE_SIZE])), size


def _starts_failure(line: bytes) -> bool:
    return bool(_step("start").match(line, 0) or _step("loose start").match(line, 0))


@functools.cache
def _title_pattern(report: Report) -> re.Pattern[bytes]:
    return re.compile(report.title.encode(), re.MULTILINE)


def _failure(body: str, report: Report, title: bytes) -> Failure:
    attributes = {Attr.EXCEPTION_STACKTRACE: body}
    named = _title_pattern(report).match(title)
    parts = named.groupdict(b"") if named else {}
    if name := parts.get("type", b"").decode(errors="ignore") or report.type:
        attributes[Attr.EXCEPTION_TYPE] = name
    if message := parts.get("message", b"").decode(errors="ignore").strip():
        attributes[Attr.EXCEPTION_MESSAGE] = message
    return Failure(body, report.severity, attributes)


def _continuation(traceback: bytes, following: list[bytes], stream_paused: bool) -> int:
    """How many of the `following` lines belong to the exception on a Python traceback's last line.

    Nothing marks the further lines of a message, or an exception's notes, off from whatever the
    program prints next. So they join the traceback only on evidence.
    """
    if stream_paused and _may_be_last_words(traceback):
        count = _leading(following, lambda x: not (_OTHER_OUTPUT.match(x) or _starts_failure(x)))
    elif traceback.endswith((b":\n", b": \n")):
        count = _leading(following, lambda x: x != b"\n" and not _OTHER_OUTPUT.match(x))
    else:
        last_frame = traceback[traceback.rfind(b'  File "') : traceback.rfind(b"\n", 0, -1)]
        count = last_frame.count(b"\\n") if b"raise " in last_frame else 0
        count = min(count, len(following))
        count += _leading(following[count:], lambda x: x[0] in b" \t" and not _starts_failure(x))
    while count and following[count - 1].isspace():
        count -= 1
    return count


def _may_be_last_words(traceback: bytes) -> bool:
    last = traceback[max(traceback.rfind(b"Traceback (most"), 0) :]
    # An exception that was made and raised in the only frame has had no chance to get a note.
    is_bare = last.count(b'\n  File "') == 1 and _RAISE_OF_LITERAL.search(last)
    return bool(_UNCAUGHT.search(last)) and not is_bare


def _leading(lines: list[bytes], belongs: Callable[[bytes], bool]) -> int:
    return next((index for index, line in enumerate(lines) if not belongs(line)), len(lines))


class Margin:
    """The prefix that a launcher puts before every line: a rank, a worker's name, a time."""

    def __init__(self, prefix: bytes) -> None:
        self._first, *self._after_times = _TIME.split(prefix)

    def end(self, text: bytes, start: int) -> int | None:
        """Where the prefix ends on the line at `start`, or None if that line is another's."""
        if text.startswith(b"\n", start):
            return start  # Some launchers leave an empty line bare.
        constant = self._first
        for following in self._after_times:
            start += len(constant)
            if not (text.endswith(constant, 0, start) and (time := _TIME.match(text, start))):
                return None
            start, constant = time.end(), following
        if text.startswith(constant, start):
            return start + len(constant)
        trimmed = constant.rstrip()
        return start + len(trimmed) if text.startswith(trimmed + b"\n", start) else None

    def removed(self, lines: bytes) -> bytes:
        return b"\n".join([x[self.end(x + b"\n", 0) or 0 :] for x in lines.split(b"\n")])
