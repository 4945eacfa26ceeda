"""Where a command's exit code misleads: a 1 that only answers "no", and a 0 that hides a failure.

The command's shape says whether either can be, and only then is the end of its output read.
A false alarm is worse than a miss, so whatever is in doubt goes by its exit code.

This is no shell. It finds the simple commands and what joins them, and gives up on the rest.
It runs for commands that succeed too, which a parser such as bashlex is far too slow for.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from otel_sandbox._diagnosis import reasons
from otel_sandbox._diagnosis.exit_report import SHELLS, is_wrapper
from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.output_reason import ALARMS, find_evidence
from otel_sandbox._diagnosis.reading import EXCEPTION, Reading, Row, python_frames


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MAX_TOKENS: Final = 1000
_TOKEN: Final = LazyPattern(
    r"(?s)(?:[ \t\r]|\\\n|#[^\n]*)*(?:(?P<redirect>(?:\d?>[>&|]?|&>>?|<<<|<<-?|<&?)(?!\())"
    r"|(?P<joint>&&|\|[|&]?|[;&\n()])"
    r"""|(?P<word>(?:[$<>]\((?:[^()]|\([^()]*\))*\)|[^\s'"`\\|&;<>()$]+|\$|\\.|'[^']*'|`[^`]*`"""
    r"""|"[^"\\]*(?:\\.[^"\\]*)*")+)|\Z)"""
)
_QUOTING: Final = r"""(?s)'([^']*)'|"([^"\\]*(?:\\.[^"\\]*)*)"|\\(.)|[ \t\r\n]"""
_KEYWORDS: Final = _names("if then elif else fi while until do done { } !")
_PREFIXES: Final = _names("sudo env time timeout nice nohup exec stdbuf xargs")
_PREFIX_ARGUMENT: Final = LazyPattern(r"-|\w+=|[\d.]+[smhd]?$|\{\}$")
_INTERPRETER: Final = LazyPattern(r"(?:python|pypy)[\d.]*$|(?:node|ruby|perl|php|uvx?|npx)$")

_SEARCHES: Final = _names("grep egrep fgrep zgrep rg ag ack")
# Each exits with 1 to say "no".
_ANSWERERS: Final = _SEARCHES | _names(
    "diff cmp test [ [[ which type hash pgrep pkill pidof killall lsof fuser printenv"
)
_ANSWERING_FORMS: Final = LazyPattern(
    r"git (?:-C \S+ |--\S+ )*(?:grep|check-ignore|merge-base|diff\S* .*--(?:quiet|exit-code|no-ind)"
    r"|config .*--get|(?:rev-parse|show-ref) .*(?:-q|--quiet))"
    r"|command -[vV] |find .* -exec (?:[ef]?grep|rg) .*\+$|jq (?:.* )?-e |dpkg(?:-query)? -[slW] "
    r"|(?:python[\d.]* -m )?pip[\d.]* show "
)
# What these print is a file's text, whatever it says.
_READERS: Final = _SEARCHES | _names(
    "cat tac head tail sed awk nl less more cut sort uniq tr strings zcat bat jq yq diff xxd od"
    " curl find journalctl dmesg history man tmux screen"
)
_READING_FORMS: Final = LazyPattern(
    r"git (?:-C \S+ |--\S+ )*(?:show|log|diff|grep|blame|cat-file|stash show)\b"
    r"|(?:docker|podman|kubectl|gh)\b.* (?:logs|cat|tail|head|--log\S*)\b"
)
# These print little, and say so when they fail.
_QUIET: Final = _names(
    "echo printf true : cd pushd popd export unset set source . exit sleep wait kill rm rmdir mkdir"
    " cp mv ln touch chmod ls pwd wc tee date for command"
)
_READER_WENT_AWAY: Final = 141  # 128 + SIGPIPE, under `set -o pipefail`
_UNDER_XARGS: Final = 123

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
# What runtimes, test runners and compilers print after their last word on a failure.
_AFTERWORD: Final = LazyPattern(
    r"Node\.js v\d|(?:Destroying|Preserving) test database|DO \*NOT\* COMMIT|in [\d.]+ seconds"
    r"|(?:Snapshots|Time|Require stack):|- /\S+$|Ran all test suites|note: run with|exit status \d"
    r"|FAIL$|\[notice\]|[}\]]$|Thread 0x|Stack \(most recent|g?make\S*: Leaving|stack backtrace:"
    r"|Testing against Django|Found \d+ test|System check identified"
    r"|\S+:\d+:\d+: (?:note|warning): |\S+: (?:In|At) .*:$|In file included from |\s*\+\+\+ \|"
    r"|cc1\w*: \w+ warnings being treated"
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
        evidence = find_evidence(Reading.of(said)) if said else None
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
        rows = Reading.of(re.sub(_COLOUR, "", text)).rows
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


class Step(NamedTuple):
    """One simple command."""

    joint: str  # what comes before it: "|", "&&", "||", or ";" for anything else
    program: str  # without its folder
    arguments: Sequence[str]  # as they are written, with their quotes
    writes: str = ""  # the file that its output goes to
    under_xargs: bool = False

    @property
    def text(self) -> str:
        return " ".join((self.program, *self.arguments))

    @property
    def answers(self) -> bool:
        return self.program in _ANSWERERS or bool(_ANSWERING_FORMS.match(self.text))

    @property
    def reads(self) -> bool:
        return self.program in _READERS or bool(_READING_FORMS.match(self.text))

    @property
    def runs(self) -> bool:
        """Whether it is a program that may print anything, and fail in any way."""
        return not (self.program in _QUIET or self.reads or self.answers)

    @property
    def is_script(self) -> bool:
        if self.program in SHELLS:  # Without a script, it is a session.
            return self.joint == "|" or any(word[:1] != "-" for word in self.arguments)
        return self.program.endswith((".sh", ".bash"))


class Shape(NamedTuple):
    steps: Sequence[Step] = ()

    @classmethod
    def of(cls, command: str | Sequence[str]) -> Shape:
        """Of a script, or of a program and its arguments. Empty if it is not understood."""
        try:
            if isinstance(command, str):
                return cls([*_steps(command)])
            return cls([*_unwrapped(";", [*command], "", quoted=False)])
        except (ValueError, RecursionError):
            return cls()

    def may_answer(self, code: int | None) -> bool:
        """Whether this exit code means "no", unless the output shows that something went wrong."""
        if code == _READER_WENT_AWAY:
            return any(step.joint == "|" and step.reads for step in self.steps)
        after = ";"
        for step in reversed(self.steps):  # Any link of the last `&&` chain may have ended it.
            if after != "|":
                if step.answers:
                    is_lookup = step.program in ("command", "type") and code == 127  # in dash
                    return is_lookup or code == (_UNDER_XARGS if step.under_xargs else 1)
                if step.runs or step.program == "exit":
                    return False
            if (after := step.joint) not in ("&&", "|"):
                break
        return False

    @property
    def has_question(self) -> bool:
        return any(step.answers for step in self.steps)

    @property
    def answers_in_silence(self) -> bool:
        """Whether it is one search or test, whose "no" comes with no output at all."""
        first, *piped = [step for step in self.steps if step.program != "cd"]
        last = piped[-1] if piped else first
        counts = any(re.match(r"-[a-zA-Z]*[cL]|--count|--files-w", word) for word in last.arguments)
        is_one = all(step.joint == "|" and not step.runs for step in piped) and not first.runs
        return is_one and not counts and last.program in (*_SEARCHES, "test", "[", "[[")

    @property
    def drops_status(self) -> bool:
        """Whether it exits with 0 even if the last program that it runs, or any tool, fails."""
        for step in reversed(self.steps):
            if step.runs:
                return step.is_script
            if step.joint != "&&" and step is not self.steps[0]:
                return True
        return False

    @property
    def shows_a_file(self) -> bool:
        """Other than one that a program has just written, as in `make > log; tail log`."""
        written = {step.writes for step in self.steps if step.runs}
        shown = False
        for step in self.steps:
            if step.joint != "|" and shown:
                break
            if step.writes or step.runs or step.text.startswith("sed -i"):
                shown = False
            elif step.reads and (step.joint != "|" or step.under_xargs):
                shown = not written.intersection(step.arguments)
        return shown

    @property
    def program(self) -> str:
        """The main one, such as "make", "python train.py" or "npm test". Empty if not known."""
        steps = [step for step in self.steps if step.runs]
        steps = steps or [step for step in self.steps if step.joint != "|"]
        if not steps:
            return ""
        program, arguments = steps[-1].program, steps[-1].arguments
        first = next((word for word in arguments if word == "-c" or word[:1] != "-"), "")
        names_it = program in SHELLS or _INTERPRETER.match(program)
        if names_it or program in ("npm", "cargo", "go", "git", "pip", "docker"):
            return f"{program} {first.rpartition('/')[2]}".rstrip()
        return program


def is_answer(command_line: str, exit_code: int) -> bool:
    """Whether a command whose output gives no reason for a failure has only answered "no"."""
    return Shape.of(command_line).may_answer(exit_code)


def _steps(script: str) -> Iterator[Step]:
    words: list[str] = []
    here_documents: list[str] = []
    joint, redirect, writes, position = ";", "", "", 0
    for _ in range(_MAX_TOKENS):
        if (token := _TOKEN.match(script, position)) is None:
            break
        position, kind = token.end(), token.lastgroup
        if kind == "redirect":
            redirect = token[kind]
        elif kind == "word" and not redirect:
            words.append(token[kind])
        elif kind == "word":
            if redirect in ("<<", "<<-"):
                here_documents.append(token[kind].strip("'\"\\"))
            elif redirect.lstrip("1&") in (">", ">>"):
                writes = token[kind]
            redirect = ""
        else:
            steps = [*_unwrapped(joint, words, writes)] if words else []
            yield from steps
            if kind is None:
                return
            while token[kind] == "\n" and here_documents:
                position = _after_here_document(script, position, here_documents.pop(0))
            if token[kind] in ("&&", "||", "|", "|&"):
                joint = token[kind].replace("|&", "|")
            elif steps:
                joint = ";"
            words, writes = [], ""
    raise ValueError("too long, or a quote is left open")


def _after_here_document(script: str, start: int, mark: str) -> int:
    while (start := script.find(mark, start)) >= 0:
        line_start, start = script.rfind("\n", 0, start) + 1, start + max(len(mark), 1)
        if script[start : start + 1] in "\n" and script[line_start:start].lstrip("\t") == mark:
            return start
    raise ValueError("a here-document has no end")


def _unwrapped(joint: str, words: list[str], writes: str, *, quoted: bool = True) -> Iterator[Step]:
    """Without `sudo`, `timeout 5` and the like. For `bash -c`, the steps of its script."""
    start, under_xargs = 0, False
    for word in words:
        program = word.rpartition("/")[2]
        is_setting = ("=" in word or start) and _PREFIX_ARGUMENT.match(word)
        if not (word in _KEYWORDS or program in _PREFIXES or is_setting):
            break
        start, under_xargs = start + 1, under_xargs or program == "xargs"
    else:
        return
    script = _script_in(words[start:]) if is_wrapper(program) else ""
    if script:
        with contextlib.suppress(StopIteration):
            inner = _steps(re.sub(_QUOTING, _unquoted, script) if quoted else script)
            yield next(inner)._replace(joint=joint)
            yield from inner
    else:
        if program == "test" and not word.startswith(("/bin/", "/usr/bin/")):
            program = word  # `./test` is a project's own.
        yield Step(joint, program, words[start + 1 :], writes, under_xargs)


def _unquoted(part: re.Match[str]) -> str:
    """As `shlex` would, which takes a step of Python for each character of a script."""
    single, double, escaped = part.groups("")
    return single or escaped or re.sub(r'\\(["\\])', r"\1", double)


def _script_in(words: list[str]) -> str:
    """Also behind a client, as in `docker exec box bash -lc SCRIPT`."""
    in_shell = False
    for word, following in itertools.pairwise(words):
        in_shell = in_shell or word.rpartition("/")[2] in SHELLS
        if in_shell and re.fullmatch("-[a-z]*c[a-z]*", word):
            return following
    return ""
