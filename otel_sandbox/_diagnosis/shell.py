"""What a command line's shape says of its exit code: that it is an answer, or may hide a failure.

This is no shell. It finds the simple commands and what joins them, and gives up on the rest.
It runs for commands that succeed too, which a parser such as bashlex is far too slow for.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.exit_report import SHELLS, is_wrapper
from otel_sandbox._diagnosis.lazy_pattern import LazyPattern


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MAX_TOKENS: Final = 1000
_TOKEN: Final = LazyPattern(
    r"(?s)(?:[ \t\r]|\\\n|#[^\n]*)*(?:(?P<redirect>(?:\d?>[>&|]?|&>>?|<<<|<<-?|<&?)(?!\())"
    r"|(?P<joint>&&|\|[|&]?|[;&\n()])"
    r"""|(?P<word>(?:[$<>]\((?:[^()]|\([^()]*\))*\)|[^\s'"`\\|&;<>()$]+|\$|\\.|'[^']*'|`[^`]*`"""
    r"""|"[^"\\]*(?:\\.[^"\\]*)*")+)|\Z)"""
)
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
            inner = _steps("".join(shlex.split(script)) if quoted else script)
            yield next(inner)._replace(joint=joint)
            yield from inner
    else:
        if program == "test" and not word.startswith(("/bin/", "/usr/bin/")):
            program = word  # `./test` is a project's own.
        yield Step(joint, program, words[start + 1 :], writes, under_xargs)


def _script_in(words: list[str]) -> str:
    """Also behind a client, as in `docker exec box bash -lc SCRIPT`."""
    in_shell = False
    for word, following in itertools.pairwise(words):
        in_shell = in_shell or word.rpartition("/")[2] in SHELLS
        if in_shell and re.fullmatch("-[a-z]*c[a-z]*", word):
            return following
    return ""
