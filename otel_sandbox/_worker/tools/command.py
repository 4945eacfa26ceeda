"""`run` and `arun`: a command as a tool call."""

from __future__ import annotations

import codecs
import contextlib
import errno
import functools
import inspect
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._process.descendants import MARK_VARIABLE
from otel_sandbox._process.programs import python_defaults, through_shell
from otel_sandbox._schema import STREAMS, Attr, ProcessExit, Stream
from otel_sandbox._worker import green_threads, state
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.telemetry import name_of
from otel_sandbox._worker.children.unwatched import start_unwatched
from otel_sandbox._worker.errors import ToolError, kind_of_error
from otel_sandbox._worker.tool_call import tool_call
from otel_sandbox._worker.tools import pipes
from otel_sandbox._worker.tools.supervised_child import SupervisedChild
from otel_sandbox._worker.tools.supervision import GRACE, Limits

Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]
OnOutput = Callable[[Stream, Any], object]

_MAX_OUTPUT: Final = 1024 * 1024
# A return code is never None or 0 for want of a status, since `if returncode:` would read that as
# success. These are the shell's, and asyncio's for a status that was lost.
_NOT_FOUND: Final = 127
_CANNOT_EXECUTE: Final = 126
_STATUS_LOST: Final = 255


class Result(NamedTuple):
    """How a command went. `stdout` and `stderr` are text, or bytes with `text=False`."""

    returncode: int  # as in `subprocess`: minus the signal's number if one killed it
    stdout: Any
    stderr: Any
    exit: ProcessExit
    truncated: bool  # the middle of a stream is left out
    error: ToolError | None  # what `check=True` would have raised

    @property
    def ok(self) -> bool:
        return self.error is None


class _Command(NamedTuple):
    argv: Sequence[Word]
    tool: str | None
    call_id: str | None
    input: str | bytes | None
    cwd: Word | None
    env: Mapping[str, str] | None
    limits: Limits
    check: bool
    on_output: OnOutput | None
    text: bool
    max_output: int


def run(
    argv: Sequence[Word],
    *,
    tool: str | None = None,
    call_id: str | None = None,
    input: str | bytes | None = None,
    cwd: Word | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    grace: float = GRACE,
    check: bool = False,
    on_output: OnOutput | None = None,
    text: bool = True,
    max_output: int = _MAX_OUTPUT,
) -> Result:
    """Runs a command as a call of `tool`, and returns how it went, a timeout or a crash included.

    With `check`, anything but exit code 0 raises a `ToolError`. After `timeout` seconds the command
    and its descendants get SIGTERM, and `grace` seconds later SIGKILL. `on_output(stream, data)`
    gets the output as it comes. The result keeps `max_output` bytes of each stream.
    """
    limits = Limits(timeout, grace)
    running = _Running(
        _Command(argv, tool, call_id, input, cwd, env, limits, check, on_output, text, max_output)
    )
    with running.supervised() as supervised:
        if supervised.supervision is not None:
            supervised.supervision.wait()
    return running.result


async def arun(
    argv: Sequence[Word],
    *,
    tool: str | None = None,
    call_id: str | None = None,
    input: str | bytes | None = None,
    cwd: Word | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    grace: float = GRACE,
    check: bool = False,
    on_output: OnOutput | None = None,
    text: bool = True,
    max_output: int = _MAX_OUTPUT,
) -> Result:
    """`run` for asyncio. Cancelling it stops the command as a timeout does."""
    limits = Limits(timeout, grace)
    running = _Running(
        _Command(argv, tool, call_id, input, cwd, env, limits, check, on_output, text, max_output)
    )
    with running.supervised() as supervised:
        if supervised.supervision is not None:
            await supervised.supervision.wait_async()
    return running.result


class _Running:
    result: Result

    def __init__(self, command: _Command) -> None:
        self._command = command
        self._argv = _checked(command)
        self._on_output = command.on_output
        self._decoders = {
            s: codecs.getincrementaldecoder("utf-8")("backslashreplace") for s in STREAMS
        }
        self._start_error: OSError | None = None

    @contextlib.contextmanager
    def supervised(self) -> Iterator[SupervisedChild]:
        command, path = self._command, os.fsdecode(self._argv[0])
        tool = name_of(path, command.env) if command.tool is None else command.tool
        with tool_call(tool, call_id=command.call_id) as call:
            child = Child(path, self._argv, fds=(), env=command.env, cwd=command.cwd)
            child.telemetry.takes_answers = not command.check
            call.span.set_attribute(Attr.EXECUTABLE, child.executable)
            with SupervisedChild(tool, child, command.limits, command.max_output) as supervised:
                with pipes.starting:
                    self._start(supervised)
                yield supervised
            for stream in STREAMS:
                self._tell(stream, b"", final=True)
            self.result = self._result(supervised)
            if command.check and self.result.error is not None:
                raise self.result.error

    def _start(self, supervised: SupervisedChild) -> None:
        command = self._command
        data = command.input or b""
        data = data.encode(errors="surrogateescape") if isinstance(data, str) else bytes(data)
        try:
            start = functools.partial(
                start_unwatched,
                stdin=subprocess.DEVNULL if command.input is None else supervised.input_pipe(),
                stdout=self._read(supervised, "stdout"),
                stderr=self._read(supervised, "stderr"),
                cwd=command.cwd,
                env=_environment(supervised.child),
                start_new_session=True,
            )
            try:
                process = start(self._argv)
            except OSError as error:
                words, cwd = [*map(os.fsdecode, self._argv)], os.fsdecode(command.cwd or "")
                if (script := through_shell(error, words, command.env, cwd)) is None:
                    raise
                process = start(script)
        except OSError as error:
            self._start_error = error
            supervised.failed_to_start(error, command.cwd)
        else:
            supervised.supervise(process.pid, data, process if green_threads.are_in_use() else None)

    def _read(self, supervised: SupervisedChild, stream: Stream) -> int:
        return supervised.read(stream, functools.partial(self._receive, supervised, stream))

    def _receive(self, supervised: SupervisedChild, stream: Stream, data: bytes) -> None:
        supervised.keep(stream, data)
        supervised.child.telemetry.record(stream, data)
        self._tell(stream, data)

    def _tell(self, stream: Stream, data: bytes, final: bool = False) -> None:
        if self._on_output is None:
            return
        piece = self._decoders[stream].decode(data, final) if self._command.text else data
        if piece:
            # A callback that has raised is not called again while the command is being stopped.
            on_output, self._on_output = self._on_output, None
            on_output(stream, piece)
            self._on_output = on_output

    def _result(self, supervised: SupervisedChild) -> Result:
        exit, error = supervised.exit, None
        if exit.code or exit_report.is_abnormal(exit):  # also an answer, which fails no span
            error = supervised.failure(kind_of_error(exit))
            error.__cause__ = self._start_error
        stdout, stderr = (self._decoded(supervised.output[stream].content()) for stream in STREAMS)
        truncated = any(excerpt.truncated for excerpt in supervised.output.values())
        local = supervised.supervision.exit if supervised.supervision else exit  # of any client
        return Result(self._returncode(local), stdout, stderr, exit, truncated, error)

    def _decoded(self, data: bytes) -> str | bytes:
        return data.decode(errors="backslashreplace") if self._command.text else data

    def _returncode(self, exit: ProcessExit) -> int:
        if self._start_error is not None:
            return _NOT_FOUND if self._start_error.errno == errno.ENOENT else _CANNOT_EXECUTE
        if exit.signal is not None:
            return -exit.signal
        return _STATUS_LOST if exit.code is None else exit.code


def _environment(child: Child) -> Any:
    """An environment that the caller gave gains only the trace context."""
    if child.env is not None:
        return child.environment()
    defaults = python_defaults(state.settings())
    env = {name.encode(): value.encode() for name, value in defaults.items()}
    env |= child.environment() or environment.inherited()
    # Added to those of the commands above this worker, whose descendant it is too.
    name = MARK_VARIABLE.encode()
    env[name] = env.get(name, b"") + child.evidence.marks.text.encode()
    return env


def _checked(command: _Command) -> list[Word]:
    if isinstance(command.argv, str | bytes | os.PathLike):
        raise TypeError("argv must be a list of words: for a shell command, use ['sh', '-c', text]")
    argv = list(command.argv)
    if not argv:
        raise ValueError("argv must hold at least the program to run")
    for word in argv:
        if not isinstance(word, str | bytes | os.PathLike):
            raise TypeError(f"argv must hold strings or paths, not {type(word).__name__}")
    if not isinstance(command.input, str | bytes | bytearray | memoryview | None):
        raise TypeError(f"input must be a string or bytes, not {type(command.input).__name__}")
    if not isinstance(command.env, Mapping | None):
        raise TypeError(f"env must be a mapping, not {type(command.env).__name__}")
    if not isinstance(command.max_output, int) or command.max_output < 1:
        raise ValueError(f"max_output must be a number of bytes, not {command.max_output!r}")
    on_output = command.on_output
    if on_output is not None and (
        inspect.iscoroutinefunction(on_output) or not callable(on_output)
    ):
        raise TypeError("on_output must be a plain function of (stream, data)")
    command.limits.check()
    return argv
