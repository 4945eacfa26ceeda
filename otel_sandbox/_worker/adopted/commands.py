"""An adopted call's command and its end, as the library's own span tells them.

Frameworks wrap both in JSON of their own, or in a sentence. The shapes are read, and no framework.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

from otel_sandbox._diagnosis import clients, exit_report, spans
from otel_sandbox._diagnosis.failure import diagnose_exit, from_output
from otel_sandbox._diagnosis.lazy_pattern import LazyPattern
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._diagnosis.reasons import UNKNOWN
from otel_sandbox._diagnosis.shell import ExitMeaning
from otel_sandbox._schema import INPUT_ATTRIBUTES, OUTPUT_ATTRIBUTES, Attr, Event
from otel_sandbox._worker import installed, reported
from otel_sandbox._worker.calls import Call, has_error_status
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.sdk import private

_END_CHARS: Final = 8192

# Where the conventions had them before: an event, and its attribute.
_ARGUMENTS_EVENT: Final = ("gen_ai.tool.message", "content")
_RESULT_EVENT: Final = ("gen_ai.choice", "message")

_COMMAND_KEYS: Final = ("command", "cmd", "script", "commands")
_AROUND_ARGUMENTS: Final = ("", "kwargs", "action", "args", "arguments", "input", "inputs")
_CODE_KEYS: Final = ("exit_code", "exitCode", "returncode", "return_code", "exit_status")
_AROUND_RESULT: Final = ("", "text", "content", "result", "response", "return_value")
_AROUND_ANY_RESULT: Final = (*_AROUND_RESULT, "output", "data", "json", "artifact", "metadata")
_STDERR_KEYS: Final = ("stderr", "error")
_SHELL_TOOL: Final = LazyPattern(
    r"(?i)(?:\w+_)?(?:bash|sh|shell|terminal|command|cmd|exec|execute)(?:_?tool)?$"
)
_FILE_TOOL: Final = LazyPattern(r"(?i)(?:\w*(?:read|view|open|get)\w*file|read|view|cat)$")
_MAX_VALUES: Final = 1000
_EDGE_CHARS: Final = 300

_SAYS_CODE: Final = (
    r"\[?(?:exit[ _](?:code|status)|return ?code|(?:process|command) (?:exited|failed|succeeded|"
    r"finished) with (?:exit )?(?:code|status))[:=]? ?(-?\d{1,3})\.?\]?"
)
_CODE_AT_START: Final = LazyPattern(
    rf"(?i)(?:(?:chunk id|wall time): .*\n)*(?:error: )?{_SAYS_CODE}(?:\n(?:Output:\n)?|\Z)"
)
_CODE_AT_END: Final = LazyPattern(rf"(?im)(?:^{_SAYS_CODE}\s*)+\Z")
_TIMED_OUT: Final = LazyPattern(r"(?i)\W*(?:error: |the )?(?:command|execution) timed out\b")
_STOPPED: Final = (None, -1, -9, -15, 124, 137, 143)

_Values = list[tuple[str, object]]


class _Result(NamedTuple):
    stdout: str
    stderr: str
    exit_code: int | None
    timed_out: bool


class Told:
    """What one call's span tells. Its arguments may come at its start, or only at its end."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._arguments: object = None
        self._command = reported.Command()

    def show_command(self, *, may_be_childs: bool = False) -> None:
        """With `may_be_childs`, a span that has no arguments gets the script of its last shell."""
        call = self._call
        arguments = _content(call.span, INPUT_ATTRIBUTES, _ARGUMENTS_EVENT)
        if arguments is None:
            self._command = reported.Command.of(_script_in(call.ran) if may_be_childs else None)
        elif arguments != self._arguments:
            values = [*_values(arguments, _AROUND_ARGUMENTS, _AROUND_ARGUMENTS)]
            given, session = _command_in(values, call.tool), installed.live_session()
            if given and session and (variables := _environment_in(values)):
                session.learn_secrets(environment.as_text(variables))
            self._command = reported.Command.of(given)
        self._arguments, line = arguments, self._command.line
        if line and Attr.COMMAND_LINE not in private.span_attributes(call.span):
            call.span.set_attribute(Attr.COMMAND_LINE, line)

    def read_result(self) -> None:
        """Where no child was watched, the exit code in the span's result counts."""
        call, watched = self._call, self._call.last_exit
        if call.failed or (watched is not None and watched.executable not in clients.TYPISTS):
            return
        has_command = bool(self._command.line) or self._arguments is None
        if (result := _result_in(call.span, call.tool, has_command=has_command)) is not None:
            _note_result(call, self._command, result)


def _script_in(argv: object) -> str | None:
    if not isinstance(argv, tuple) or len(argv) != 3 or argv[1] not in ("-c", "-lc"):
        return None
    return str(argv[2]) if os.path.basename(argv[0]) in exit_report.SHELLS else None


def _note_result(call: Call, command: reported.Command, result: _Result) -> None:
    report = reported.Report.of(
        result.stdout, result.stderr, result.exit_code, None, result.timed_out
    )
    exit, meaning = report.exit._replace(executable="sh"), ExitMeaning(command.whole)
    meaning.note_output("stdout", result.stdout[-_END_CHARS:].encode(errors="replace"))
    meaning.note_output("stderr", result.stderr[-_END_CHARS:].encode(errors="replace"))
    has_failed = exit_report.is_abnormal(exit) and not meaning.is_answer(exit.code)
    call.hidden = {}
    call.note_command(call.key, exit.code, is_told=True)
    if not (has_failed or meaning.hides_failure(exit.code)):
        return
    raw = reported.output_of(report)
    output = raw.digest()._replace(program=meaning.shape.program)
    if not has_failed and output.reason == UNKNOWN:
        return
    ended = exit_report.attributes(exit)
    diagnosis = diagnose_exit(ended, output) if has_failed else from_output(output)
    diagnosis, cause = diagnosis._replace(basis="output"), ExitEvent(ended).cause
    call.told_output = raw.tails(), output
    if has_error_status(call.span):
        call.span.set_attributes({**diagnosis.attributes(), Attr.CAUSE: cause})
    else:
        call.hidden = spans.hidden_attributes(diagnosis, cause if has_failed else "exit 0")


def _command_in(arguments: _Values, tool: str) -> str | list[str] | None:
    """A script, or a program and its arguments."""
    bare: list[str] = []
    for wrapper, value in arguments:
        if isinstance(value, str) and wrapper in ("", "input") and not value.startswith("{'"):
            bare.append(value)
        if not isinstance(value, Mapping):
            continue
        for key in _COMMAND_KEYS:
            found = value.get(key)
            # Beside a path, one word is an editor's: "view", or "create".
            if found and isinstance(found, str) and ("path" not in value or " " in found):
                return found
            if found and isinstance(found, list) and all(isinstance(w, str) for w in found):
                return "\n".join(found) if key == "commands" else found
    # LangChain's instrumentation gives a tool's only argument without its name.
    return bare[0] if len(bare) == 1 and _SHELL_TOOL.match(tool) else None


def _environment_in(arguments: _Values) -> object:
    """The variables that the tool is to give its command."""
    given = (value for _, value in arguments if isinstance(value, Mapping))
    return next(filter(None, (each.get("env") or each.get("envs") for each in given)), None)


def _result_in(span: Any, tool: str, *, has_command: bool) -> _Result | None:
    """None unless it says how a command ended. Only a command's tool is taken at its words.

    Any other may return a file or a record that tells of somebody else's command.
    """
    if _FILE_TOOL.match(tool):
        return None
    content = _content(span, OUTPUT_ATTRIBUTES, _RESULT_EVENT)
    if content is None:
        raised = _content(span, (), (Event.EXCEPTION, Attr.EXCEPTION_MESSAGE))
        content = raised or span.status.description
    # Most results are no command's, and some are large: those are not parsed.
    if not has_command and isinstance(content, str) and not any(k in content for k in _CODE_KEYS):
        return None
    codes: list[int] = []
    stdout: list[str] = []
    stderr: list[str] = []
    timed_out = says_timed_out = False
    for key, value in _values(content, _AROUND_RESULT, None if has_command else _AROUND_ANY_RESULT):
        if key in _CODE_KEYS and type(value) is int and value.bit_length() < 32:
            codes.append(value)
        elif key in _CODE_KEYS and isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,3}", value):
            codes.append(int(value))
        elif key in ("timed_out", "timeout"):
            timed_out |= value is True
        elif isinstance(value, str):
            if key in _AROUND_RESULT or key in ("stdout", "output", *_STDERR_KEYS):
                (stderr if key in _STDERR_KEYS else stdout).append(value)
            if key != "stdout" and _TIMED_OUT.match(value):
                says_timed_out = True
    text, said = _without_codes("\n".join(stdout))
    # The command may have printed such a sentence itself, so the tool's 0 prevails.
    code = codes[0] if codes else min(said, key=abs, default=None) if has_command else None
    if has_command and code in _STOPPED:
        timed_out |= says_timed_out or bool(code and _TIMED_OUT.match(text))
    if code is None and not (timed_out and has_command):
        return None
    text = text.removeprefix("[stderr] ").replace("\n[stderr] ", "\n")
    return _Result(text, "\n".join(stderr), code, timed_out)


def _without_codes(text: str) -> tuple[str, list[int]]:
    codes = []
    if last := _CODE_AT_END.search(text[-_EDGE_CHARS:]):
        codes.append(int(last[1]))
        text = text.removesuffix(last[0])
    if first := _CODE_AT_START.match(text[:_EDGE_CHARS]):
        codes.append(int(first[1]))
        text = text[first.end() :]
    return text, codes


def _content(span: Any, names: tuple[str, ...], in_event: tuple[str, str]) -> object:
    attributes = private.span_attributes(span)
    for name in names:
        if (found := attributes.get(name)) not in (None, "{}"):
            return found
    return next((e.attributes.get(in_event[1]) for e in span.events if e.name == in_event[0]), None)


def _values(
    content: object, wrappers: tuple[str, ...], entered: tuple[str, ...] | None
) -> Iterator[tuple[str, object]]:
    """Each value and its key, outermost first. JSON in a wrapper's text comes after all else.

    With `entered`, a mapping or a list under any other key is passed over.
    """
    ready: deque[tuple[str, object]] = deque([("", content)])
    inside_text: deque[tuple[str, object]] = deque()
    for _ in range(_MAX_VALUES):
        if not (ready or inside_text):
            return
        key, value = (ready or inside_text).popleft()
        if isinstance(value, str):
            if key in wrappers and (parsed := _parsed(value)) is not None:
                inside_text.append((key, parsed))
                continue
        elif isinstance(value, (list, tuple, Mapping)):
            if entered is not None and key not in entered:
                continue
            items = value.items() if isinstance(value, Mapping) else ((key, v) for v in value)
            ready.extend(itertools.islice(items, _MAX_VALUES))
        yield key, value


def _parsed(text: str) -> object:
    if not text.startswith(("{", "[", '"')):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
