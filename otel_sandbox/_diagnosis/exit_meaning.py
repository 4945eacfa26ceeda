"""Where an exit code misleads: a 1 that only answers "no", and a 0 that hides a failure.

The command's shape says whether either can be, and only then is the end of its output read.
A false alarm is worse than a miss, so whatever is in doubt goes by its exit code.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Final

from otel_sandbox._diagnosis import reasons
from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.line_kinds import EXCEPTION
from otel_sandbox._diagnosis.output_reason import ALARMS, find_evidence
from otel_sandbox._diagnosis.output_sample import kept_of
from otel_sandbox._diagnosis.reading import Reading, Row
from otel_sandbox._diagnosis.shell import Shape
from otel_sandbox._diagnosis.stacks_in_output import python_frames

_END_BYTES: Final = 8192
_FEW_LINES: Final = 3
_COLOUR: Final = r"\x1b\[[0-9;?]*[A-Za-z]|\r(?=\n)"

_FROM_SHELL: Final = LazyPattern(r"(?:\S*sh: (?:-c: |eval: )?(?:line )?(?:\d+: )?|\S+: line \d+: )")
_FROM_PROFILE: Final = LazyPattern(r"\S*(?:rc|profile(?:\.d/\S+)?): ")
_NOT_FOUND: Final = LazyPattern(r"([^\s:]+): (?:command )?not found$")
# What comes with a "no", and lines of a diff or of a search before it.
_PART_OF_ANSWER: Final = LazyPattern(
    r"(?:.*\b(?:type|hash): )?\S+:? not found$|which: no |WARNING: Package|dpkg-query: "
    r"|grep: .*(?:binary file matches|Is a directory)$|[<>+-]|(?:\S+[:-])?\d+[:-](?!\d)"
)
# Most outputs that end well have none of these near their end, and need no closer look.
_HINT: Final = LazyPattern(
    r"rror|ERR|FAIL|[Ff]a(?:il|tal|ult)|Exception|not found|No (?:such|module|space)|denied"
    r"|Killed|Abort|panic|\n\s+(?:at |File )|E: |curl: |Extension modules"
)
# What runtimes and test runners print after their last word on a failure.
_AFTERWORD: Final = LazyPattern(
    r"Node\.js v\d|(?:Destroying|Preserving) test database|DO \*NOT\* COMMIT|in [\d.]+ seconds"
    r"|(?:Snapshots|Time|Require stack):|- /\S+$|Ran all test suites|note: run with|exit status \d"
    r"|FAIL$|\[notice\]|[}\]]$|Thread 0x|Stack \(most recent|g?make\S*: Leaving|stack backtrace:"
    r"|Testing against Django|Found \d+ test|System check identified"
)
_GAVE_UP: Final = LazyPattern(
    r"g?make\S*: \*\*\* |npm (?:error|ERR!) |(?:ERROR|E|fatal|error(?:\[\w+\])?): |curl: \(\d+\) "
    r"|compilation terminated|\d+ errors? generated|collect2: |BUILD FAILED|Killed$"
    r"|Extension modules: |\S*python[\d.]*: |\S+: error while loading shared libraries"
)
_READER_LEFT: Final = LazyPattern(r"Broken ?[Pp]ipe|\bEPIPE\b")


class ExitMeaning:
    """Of one command."""

    def __init__(self, command: str | Sequence[str] = (), *, may_lack_code: bool = False) -> None:
        self.shape = Shape.of(command) if command else Shape()
        self._drops_status = self.shape.drops_status
        self._may_lack_code = may_lack_code  # A harness may tell only what it printed.
        self._may_mislead = may_lack_code or self._drops_status or self.shape.has_question
        self._ends: dict[str, bytes] = {}

    def note_output(self, stream: str, *pieces: bytes) -> None:
        """Raw, since nothing of it is ever shown."""
        for data in pieces if self._may_mislead else ():
            self._ends[stream] = (self._ends.get(stream, b"") + data[-_END_BYTES:])[-_END_BYTES:]

    def depends_on_output(self, code: int | None) -> bool:
        """Whether output that has not been noted is worth asking for."""
        if code == 0:
            return self._drops_status and any(step.runs for step in self.shape.steps)
        return self.shape.may_answer(code)

    def is_answer(self, code: int | None) -> bool:
        return self.shape.may_answer(code) and not any(map(self._complains, self._texts()))

    def hides_failure(self, code: int | None) -> bool:
        is_dropped = self._may_lack_code if code is None else code == 0 and self._drops_status
        return is_dropped and any(map(self._ends_in_failure, self._texts()))

    def _texts(self) -> Iterator[str]:
        return filter(None, (end.decode(errors="replace").rstrip() for end in self._ends.values()))

    def _complains(self, text: str) -> bool:
        """As after a `cd` that failed, or in a container that is gone."""
        lines = re.sub(_COLOUR, "", text).split("\n")
        if len(lines) > _FEW_LINES and not any(step.runs for step in self.shape.steps):
            speakers = tuple(f"{step.program}: " for step in self.shape.steps)
            lines = [line for line in lines if line.startswith(speakers) or _FROM_SHELL.match(line)]
        said = "\n".join(
            line for line in lines if not (_PART_OF_ANSWER.match(line) or _FROM_PROFILE.match(line))
        )
        evidence = find_evidence(Reading(kept_of({"stderr": said}))) if said else None
        if evidence is None or _READER_LEFT.search(evidence.row.text):
            return False
        if evidence.reason != reasons.UNKNOWN or evidence.row.kind in ALARMS:
            return True
        return self.shape.answers_in_silence and evidence.row.kind != "warning"

    def _ends_in_failure(self, text: str) -> bool:
        steps = self.shape.steps
        if self.shape.shows_a_file or not any(step.runs for step in steps):
            return self._is_own_complaint(text[-256:].rpartition("\n")[2])
        if not _HINT.search(text[-1024:]):
            return False
        reading = Reading(kept_of({"stderr": re.sub(_COLOUR, "", text)}))
        rows = [row for stream in reading.streams for row in stream]
        at = len(rows) - 1
        while at >= 0 and self._is_afterword(rows[at]):
            at -= 1
        if at < 0 or _READER_LEFT.search(rows[at].text):
            return False
        if self._is_failure(rows, at):
            return True
        # What a script's own last `echo` prints is not known.
        earlier = rows[max(at - 2, 0) : at] if any(step.is_script for step in steps) else []
        return any(self._is_shells(row) or reasons.tests_failed(row.text) for row in earlier)

    def _is_own_complaint(self, line: str) -> bool:
        """A file may hold any words, but hardly those about a program of this very command."""
        if line.startswith("curl: ("):
            return any(step.program == "curl" for step in self.shape.steps)
        missing = line.endswith("not found") and _FROM_SHELL.match(line) and _NOT_FOUND.search(line)
        return bool(missing and any(step.program == missing[1] for step in self.shape.steps))

    def _is_afterword(self, row: Row) -> bool:
        is_detail = row.text[0].isspace() and row.kind in ("plain", "trouble")
        if row.kind == "frame" or row.is_source or is_detail or _AFTERWORD.match(row.text):
            return True
        for step in self.shape.steps:
            if step.program in ("echo", "printf"):
                words = " ".join(word for word in step.arguments if word not in ("-e", "-n"))
                start = re.split(r"[$%`]|(?<=.)\\", re.sub(r"['\"]|\\n", "", words))[0].strip()
                if row.text.startswith(start) if start else row.text.isdigit():
                    return True
        return False

    def _is_shells(self, row: Row) -> bool:
        if _FROM_PROFILE.match(row.text) or not _FROM_SHELL.match(row.text):
            return False
        return not re.search(r"\b(?:type|hash|kill): | Terminated\b", row.text)

    def _is_failure(self, rows: list[Row], at: int) -> bool:
        row = rows[at]
        has_stack = any(r.kind == "frame" for r in rows[at:]) or bool(python_frames(rows, at))
        if row.kind == "exception":
            if has_stack or rows[at - 1].text.startswith("Traceback ("):
                return not _caught(rows, at)
            # The program may have caught and printed it, but what it lacks is missing all the same.
            is_cut = re.fullmatch(r"tail -(?:n ?)?1", self.shape.steps[-1].text)
            is_lacking = re.search("No module named|cannot open shared object", row.text)
            return bool((is_cut or is_lacking) and EXCEPTION.match(row.text))
        if row.kind in ("crash", "diagnostic") or (row.kind == "error" and has_stack):
            return True
        speakers = tuple(f"{step.program}: " for step in self.shape.steps if step.runs)
        return bool(
            _GAVE_UP.match(row.text)
            or row.text.startswith(speakers)
            or self._is_shells(row)
            or reasons.tests_failed(row.text)
            or re.search(r"\d errors? in [\d.]+ ?s", row.text)
            or "panicked at" in rows[at - 1].text
        )


def _caught(rows: list[Row], at: int) -> bool:
    """Whether a Python traceback shows that the program printed it, and did not die of it."""
    first = min(python_frames(rows, at), default=0)
    if not first or not rows[first - 1].text.startswith("Traceback"):
        return False
    is_outermost = re.search(r"in (?:<module>|_run_module_as_main)$|line \d+$", rows[first].text)
    before = rows[first - 2].text if first > 1 else ""
    return not is_outermost or bool(re.search(r"(?i)caught|expected|ignored|retry", before))
