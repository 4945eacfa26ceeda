"""`run` and `arun`: a command as a tool call."""

from __future__ import annotations

import codecs
import contextlib
import functools
import inspect
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from otel_sandbox._decode import whole_characters
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._process.descendants import MARK_VARIABLE
from otel_sandbox._process.programs import python_defaults, through_shell
from otel_sandbox._schema import STREAMS, Attr, ProcessExit, Stream
from otel_sandbox._worker import state, waiting
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.observer import start_unwatched
from otel_sandbox._worker.children.raw_output import RawOutput
from otel_sandbox._worker.children.telemetry import name_of
from otel_sandbox._worker.errors import ToolError, kind_of_error
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.tool_call import tool_call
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
_REST_OF_CHARACTER: Final = bytes(range(0x80, 0xC0))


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
    command = _Command(argv, input, cwd, env, Limits(timeout, grace), on_output, text, max_output)
    with command.running(tool, call_id, check):
        command.wait()
    return command.result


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
    command = _Command(argv, input, cwd, env, Limits(timeout, grace), on_output, text, max_output)
    with command.running(tool, call_id, check):
        await command.wait_async()
    return command.result


class _Command(SupervisedChild):
    result: Result

    def __init__(
        self,
        argv: Sequence[Word],
        input: str | bytes | None,
        cwd: Word | None,
        env: Mapping[str, str] | None,
        limits: Limits,
        on_output: OnOutput | None,
        text: bool,
        max_output: int,
    ) -> None:
        self._argv = _checked(argv, input, env, on_output, max_output)
        super().__init__(limits)
        self._input, self._cwd, self._env = input, cwd, env
        self._on_output, self._text = on_output, text
        self._excerpts = {stream: _Excerpt(max_output) for stream in STREAMS}
        self._decoders = {
            s: codecs.getincrementaldecoder("utf-8")("backslashreplace") for s in STREAMS
        }

    @contextlib.contextmanager
    def running(self, tool: str | None, call_id: str | None, check: bool) -> Iterator[None]:
        path = os.fsdecode(self._argv[0])
        tool = name_of(path, self._env) if tool is None else tool
        with tool_call(tool, call_id=call_id) as call:
            child = Child(path, self._argv, fds=(), env=self._env, cwd=self._cwd)
            child.telemetry.takes_answers = not check
            call.span.set_attribute(Attr.EXECUTABLE, child.executable)
            with self._supervised(tool, child, RawOutput(self._env)):
                yield
            for stream in STREAMS:
                self._tell(stream, b"", final=True)
            self.result = self._result()
            if check and self.result.error is not None:
                raise self.result.error

    def _start(self) -> None:
        data = self._input or b""
        data = data.encode(errors="surrogateescape") if isinstance(data, str) else bytes(data)
        start = functools.partial(
            start_unwatched,
            stdin=subprocess.DEVNULL if self._input is None else self._input_pipe(),
            stdout=self._output_pipe("stdout"),
            stderr=self._output_pipe("stderr"),
            cwd=self._cwd,
            env=_environment(self._child),
            start_new_session=True,
        )
        try:
            process = start(self._argv)
        except OSError as error:
            words, cwd = [*map(os.fsdecode, self._argv)], os.fsdecode(self._cwd or "")
            if (script := through_shell(error, words, self._env, cwd)) is None:
                raise
            process = start(script)
        self._supervise(process.pid, data, process if waiting.are_threads_green() else None)

    def _receive(self, stream: Stream, data: bytes) -> None:
        self._excerpts[stream].add(data)
        self._child.telemetry.record(stream, data)
        self._tell(stream, data)

    def _receive_later(self, stream: Stream, data: bytes) -> None:
        telemetry = self._child.telemetry
        with contained:
            telemetry.record(stream, data) if data else telemetry.end_of_late_output(stream)

    def _tell(self, stream: Stream, data: bytes, final: bool = False) -> None:
        if self._on_output is None:
            return
        piece = self._decoders[stream].decode(data, final) if self._text else data
        if piece:
            # A callback that has raised is not called again while the command is being stopped.
            on_output, self._on_output = self._on_output, None
            on_output(stream, piece)
            self._on_output = on_output

    def _result(self) -> Result:
        exit, error = self._exit, None
        if exit.code or exit_report.is_abnormal(exit):  # also an answer, which fails no span
            error = self._failure(kind_of_error(exit))
            error.__cause__ = self._start_error
        stdout, stderr = (self._decoded(self._excerpts[stream].content()) for stream in STREAMS)
        truncated = any(excerpt.truncated for excerpt in self._excerpts.values())
        return Result(self._returncode(), stdout, stderr, exit, truncated, error)

    def _decoded(self, data: bytes) -> str | bytes:
        return data.decode(errors="backslashreplace") if self._text else data

    def _returncode(self) -> int:
        if self._supervision is None:
            is_missing = isinstance(self._start_error, FileNotFoundError)
            return _NOT_FOUND if is_missing else _CANNOT_EXECUTE
        exit = self._supervision.exit  # of the client, where the command runs elsewhere
        if exit.signal is not None:
            return -exit.signal
        return _STATUS_LOST if exit.code is None else exit.code


class _Excerpt:
    """Keeps at most `limit` bytes of a stream: half from its start and half from its end."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._start, self._end = bytearray(), bytearray()
        self._size = 0

    def add(self, data: bytes) -> None:
        self._size += len(data)
        self._start += data[: self._limit // 2 - len(self._start)]
        self._end += data
        del self._end[: -self._limit]

    @property
    def truncated(self) -> bool:
        return self._size > self._limit

    def content(self) -> bytes:
        """Everything, or both ends, cut between characters, around a line that counts the rest."""
        if not self.truncated:
            return bytes(self._end)
        head, tail = bytes(self._start), bytes(self._end[len(self._start) :])
        head = head[: whole_characters(head)]
        tail = tail[:3].lstrip(_REST_OF_CHARACTER) + tail[3:]
        return b"%b\n[... %d bytes omitted ...]\n%b" % (head, self._size - len(head + tail), tail)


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


def _checked(
    words: Sequence[Word], input: object, env: object, on_output: object, max_output: object
) -> list[Word]:
    if isinstance(words, str | bytes | os.PathLike):
        raise TypeError("argv must be a list of words: for a shell command, use ['sh', '-c', text]")
    argv = list(words)
    if not argv:
        raise ValueError("argv must hold at least the program to run")
    for word in argv:
        if not isinstance(word, str | bytes | os.PathLike):
            raise TypeError(f"argv must hold strings or paths, not {type(word).__name__}")
    if not isinstance(input, str | bytes | bytearray | memoryview | None):
        raise TypeError(f"input must be a string or bytes, not {type(input).__name__}")
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must be a mapping, not {type(env).__name__}")
    if not isinstance(max_output, int) or max_output < 1:
        raise ValueError(f"max_output must be a number of bytes, not {max_output!r}")
    if on_output is not None and (
        inspect.iscoroutinefunction(on_output) or not callable(on_output)
    ):
        raise TypeError("on_output must be a plain function of (stream, data)")
    return argv
