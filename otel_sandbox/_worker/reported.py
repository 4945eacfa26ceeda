"""A command that ran where we cannot see it, recorded from what its caller reports."""

from __future__ import annotations

import functools
import operator
import os
import shlex
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from otel_sandbox._decode import printable, shortened
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._diagnosis.shell import ExitMeaning
from otel_sandbox._schema import Attr, ProcessExit, Stream
from otel_sandbox._worker import state
from otel_sandbox._worker.calls import Call
from otel_sandbox._worker.children.raw_output import RawOutput
from otel_sandbox._worker.children.telemetry import ChildTelemetry

Text = str | bytes | bytearray | memoryview

_COMMAND_BYTES: Final = 4096
# More is redacted than is kept, so that the cut cannot split a secret.
_REDACTED_CHARS: Final = 4 * _COMMAND_BYTES
_CHARS_AT_ONCE: Final = 256 * 1024
_MAX_SIGNAL: Final = 127
_WORD_TYPES: Final = (str, bytes, os.PathLike)


class Command(NamedTuple):
    """Its line is redacted and bounded. A script has no one executable."""

    line: str = ""
    executable: str = "command"
    whole: str | Sequence[str] = ""  # as it was given: never shown, and only read for its shape

    @staticmethod
    def check(command: object) -> None:
        words = command if isinstance(command, Sequence) else [command]
        if not isinstance(command, (*_WORD_TYPES, type(None))) and not all(
            isinstance(word, _WORD_TYPES) for word in words
        ):
            raise TypeError("command must be a string, or a list of strings")

    @classmethod
    def of(cls, command: Any) -> Command:
        cls.check(command)
        if command is None:
            return cls()
        if isinstance(command, _WORD_TYPES):
            script = state.redactor().script(*_bounded([command]))
            return cls(shortened(script, _COMMAND_BYTES), whole=os.fsdecode(command))
        words = state.redactor().arguments(_bounded(command))
        line = shortened(shlex.join(words), _COMMAND_BYTES)
        return cls(line, *words[:1])._replace(whole=[*map(os.fsdecode, command)])

    def show_on(self, call: Call) -> None:
        """A call has its latest command, or the one that failed it."""
        if self.line and not call.failed and call.span.is_recording():
            call.span.set_attribute(Attr.COMMAND_LINE, self.line)


def _bounded(words: Sequence[Any]) -> list[str]:
    kept, room = [], _REDACTED_CHARS
    for word in words:
        kept.append(printable(os.fsdecode(word)[:room]))
        if (room := room - len(kept[-1]) - 1) <= 0:
            break
    return kept


class Report(NamedTuple):
    """What a command printed, and how it ended."""

    output: Mapping[Stream, Text]
    exit: ProcessExit

    @classmethod
    def of(
        cls,
        stdout: object = None,
        stderr: object = None,
        exit_code: object = None,
        signal: object = None,
        timed_out: object = False,
    ) -> Report:
        output: dict[Stream, Text] = {}
        given: dict[Stream, object] = {"stdout": stdout, "stderr": stderr}
        for stream, text in given.items():
            if isinstance(text, Text):
                output[stream] = text
            elif text is not None:
                raise TypeError(f"{stream} cannot be a {type(text).__name__}: use str or bytes")
        if not isinstance(timed_out, bool):
            raise TypeError(f"timed_out cannot be {timed_out!r}: use True or False")
        code = None if exit_code is None else _exit_code(exit_code)
        number = None if signal is None else _signal_number(signal)
        # As `subprocess` gives a signal. But most sandboxes' -1 only says that there is no code.
        if number is None and code is not None and -_MAX_SIGNAL <= code < -1:
            number = -code
        exit = ProcessExit(None, "", "exited", code, reported=True)
        if number is not None:
            exit = exit._replace(cause="signaled", code=None, signal=number)
        return cls(output, exit._replace(cause="timeout") if timed_out else exit)


def _integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} cannot be {value!r}: use an integer")
    return int(operator.index(value))


def _exit_code(value: object) -> int:
    code = _integer("exit_code", value)
    if code.bit_length() > 32:
        raise ValueError("exit_code must fit 32 bits")
    return code


def _signal_number(value: object) -> int:
    if isinstance(value, str):
        number = int(signal.Signals.__members__.get("SIG" + value.upper().removeprefix("SIG"), 0))
    else:
        number = _integer("signal", value)
    if not 0 < number <= _MAX_SIGNAL:
        raise ValueError(f"signal cannot be {value!r}: use a number such as 11, or 'SIGSEGV'")
    return number


def reported_child(
    call: Call | None, command: Command, start_ns: int | None = None
) -> ChildTelemetry:
    """A child's span with no process behind it. Its end fails `call` only as FAIL_ON says."""
    child = ChildTelemetry(command.executable, (), None, (), False, call=call, start_ns=start_ns)
    child.show_command(command.line)
    child.meaning = ExitMeaning(command.whole, may_lack_code=True)
    return child


def record_text(child: ChildTelemetry, stream: Stream, text: Text) -> None:
    for data in _pieces(text):
        child.meaning.note_output(stream, data)
        child.record(stream, data)


def record(call: Call, command: Command, report: Report) -> None:
    command.show_on(call)
    child, had_failed = reported_child(call, command), call.shows_failure
    for stream, text in report.output.items():
        record_text(child, stream, text)
    output = functools.cache(lambda: output_of(report))
    if child.session is None:  # Otherwise the relay keeps the tail and the key lines.
        child.own_output = output
    fail_if_abnormal(call, child.ended(report.exit._replace(executable=child.executable)))
    if call.shows_failure and not had_failed:
        child.show_output(output)


def fail_if_abnormal(call: Call, exit: ProcessExit) -> None:
    if exit_report.is_abnormal(exit):
        error_type = ExitEvent(exit_report.attributes(exit)).error_type
        call.fail(exit_report.sentence(exit, call.tool), error_type)


def _pieces(text: Text) -> Iterator[bytes]:
    """The text may be most of the worker's memory, so it is never copied as a whole."""
    for start in range(0, len(text), _CHARS_AT_ONCE):
        piece = text[start : start + _CHARS_AT_ONCE]
        yield piece.encode(errors="backslashreplace") if isinstance(piece, str) else bytes(piece)


def output_of(report: Report) -> RawOutput:
    output = RawOutput()
    for stream, text in report.output.items():
        for data in _pieces(text):
            output.add(stream, data)
    return output
