"""What `run` and `call` share: one supervised child, its pipes, and how its end fails the call."""

from __future__ import annotations

import _thread
import contextlib
import functools
import io
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Final

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.failure import Diagnosis, diagnose_exception
from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._diagnosis.spans import diagnose_process
from otel_sandbox._schema import STREAMS, ProcessExit, Stream
from otel_sandbox._worker import waiting
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.environment import redactor_with
from otel_sandbox._worker.children.raw_output import RawOutput
from otel_sandbox._worker.descriptor import above_stdio
from otel_sandbox._worker.errors import LAST_BYTES, ToolError
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.tools.supervision import READ_SIZE, Limits, Source, Supervision, close

# A fork that kept one of these open would keep another tool from seeing the end of its input.
_worker_ends: Final[weakref.WeakSet[io.FileIO]] = weakref.WeakSet()
# Held while a tool starts. A fork in the middle of another thread's start would inherit that
# child's ends, and among them the pipe whose closing `subprocess` waits for.
_starting = _thread.RLock()


def _after_fork() -> None:
    global _starting
    _starting = _thread.RLock()
    for end in list(_worker_ends):
        close(end)


os.register_at_fork(after_in_child=_after_fork)


def worker_end(fd: int, mode: str) -> io.FileIO:
    end = io.FileIO(above_stdio(fd), mode)
    _worker_ends.add(end)
    return end


class SupervisedChild:
    """A subclass starts the child, and says what becomes of its output."""

    _start_errors: ClassVar[tuple[type[Exception], ...]] = (OSError,)
    _passes_through: ClassVar[bool] = False  # its output goes to the worker's own streams

    def __init__(self, limits: Limits) -> None:
        limits.check()
        self._limits = limits
        self._supervision: Supervision | None = None
        self._start_error: Exception | None = None
        self._sources: list[Source] = []
        self._feed: io.FileIO | None = None
        self._child_ends: list[io.FileIO] = []

    def _start(self) -> None:
        """Ends with `_supervise`."""
        raise NotImplementedError

    def _receive(self, stream: Stream, data: bytes) -> None:
        raise NotImplementedError

    def _receive_later(self, stream: Stream, data: bytes) -> None:
        """From a background process, where no relay reads for us. `b""` is the end."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _supervised(self, tool: str, child: Child, output: RawOutput) -> Iterator[None]:
        """To be used inside the tool call, around `wait`."""
        self._tool, self._child, self._output = tool, child, output
        self._exit = ProcessExit(None, child.executable, "unknown")
        child.is_supervised, child.telemetry.own_output = True, lambda: output
        try:
            try:
                with _starting:
                    self._start()
            except self._start_errors as error:
                self._start_error = error
            yield
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    def wait(self) -> None:
        if self._supervision is not None:
            self._supervision.wait()

    async def wait_async(self) -> None:
        if self._supervision is not None:
            await self._supervision.wait_async()

    def _output_pipe(self, stream: Stream) -> int:
        return self._pipe_from_child(stream, functools.partial(self._keep, stream))

    def _keep(self, stream: Stream, data: bytes) -> None:
        self._output.add(stream, data)
        self._child.telemetry.meaning.note_output(stream, data)
        self._receive(stream, data)

    def _pipe_from_child(self, name: str, receive: Callable[[bytes], None]) -> int:
        """The child's end of a new pipe, whose bytes go to `receive`."""
        read_end, write_end = os.pipe()
        # Lets a child that changes its user open /dev/stderr. A relay's pipes have another mode.
        with contextlib.suppress(OSError):
            os.fchmod(write_end, 0o602)
        marks = self._child.evidence.marks
        self._child.evidence.marks = marks._replace(pipes=(*marks.pipes, os.fstat(read_end).st_ino))
        self._sources.append(Source(name, worker_end(read_end, "r"), receive))
        return self._child_end(write_end, "w")

    def _input_pipe(self) -> int:
        """The child's end of the pipe that `_supervise` feeds."""
        read_end, write_end = os.pipe()
        self._feed = worker_end(write_end, "w")
        return self._child_end(read_end, "r")

    def _child_end(self, fd: int, mode: str) -> int:
        self._child_ends.append(io.FileIO(above_stdio(fd), mode))
        return self._child_ends[-1].fileno()

    def _supervise(self, pid: int, data: bytes, popen: Any = None) -> None:
        child = self._child
        child.pid = pid
        child.evidence.marks.put_on(pid)
        self._supervision = Supervision(child, self._sources, self._feed, data, self._limits, popen)
        while self._child_ends:
            close(self._child_ends.pop())
        with contained:
            child.started(pid, attended=True, ask=None if popen is None else lambda: None)

    def _end(self, error: BaseException | None) -> None:
        # The sources refer to us, and such a cycle would keep all the output alive.
        child, supervision, sources = self._child, self._supervision, self._sources
        self._sources = []
        for end in self._child_ends:
            close(end)
        if supervision is None:
            for pipe in (self._feed, *(source.pipe for source in sources)):
                close(pipe)
            if (cause := self._start_error or error) is not None:
                self._exit = child.failed_to_start(cause)
            return
        still_open = supervision.close()
        with contained:
            if supervision.read_error is not None:
                child.telemetry.stream_failed(*supervision.read_error)
        self._exit = child.report(supervision.exit)
        child.telemetry.own_output = None
        if (call := child.telemetry.call) is not None and call.hidden:
            with contained:
                child.telemetry.show_output(lambda: self._output)
        for source in still_open:
            self._take_over(source)
        if error is not None and not isinstance(error, Exception):
            self._fail_call()

    def _take_over(self, source: Source) -> None:
        """A background process still holds this pipe, and must not get SIGPIPE."""
        name, pipe, channel = source.name, source.pipe, self._child.telemetry.channel
        if name not in STREAMS or (
            channel and channel.hand_over(name, pipe.fileno(), passthrough=self._passes_through)
        ):
            close(pipe)
            return
        receive = functools.partial(self._receive_later, name)
        try:
            waiting.unpatched("_thread", "start_new_thread")(_drain, (pipe, receive))
        except RuntimeError:
            close(pipe)

    def _fail_call(
        self, message: str = "", error_type: str = "", diagnosis: Diagnosis | None = None
    ) -> None:
        telemetry, exit = self._child.telemetry, self._exit
        if telemetry.call is None or exit.detail == exit_report.ANSWER:
            return
        telemetry.call.fail(
            message or exit_report.sentence(exit, self._tool),
            error_type or ExitEvent(exit_report.attributes(exit)).error_type,
            diagnosis=diagnosis,
        )
        telemetry.show_output(lambda: self._output)

    def _failure(
        self, kind: type[ToolError], message: str = "", error_type: str = "", traceback: str = ""
    ) -> ToolError:
        """Fails the tool call, and returns the error that says why."""
        child, exit, output = self._child, self._exit, self._output
        sentence = exit_report.sentence(exit, self._tool)
        with contained:
            redact = redactor_with(child.env).text
            message, traceback = redact(message or sentence), redact(traceback)
            if error_type:
                diagnosis = diagnose_exception(error_type, "" if traceback else message, traceback)
            else:
                diagnosis = child.telemetry.diagnosis or diagnose_process(exit, output.digest())
            self._fail_call(message, error_type, diagnosis)
            stdout, stderr = (output.last_lines(stream, LAST_BYTES) for stream in STREAMS)
            error = kind(
                message, self._tool, exit, stdout=stdout, stderr=stderr, traceback=traceback
            )
            error._kept, error._diagnosis = output.kept(), diagnosis
            error._stuck = child.evidence.stuck
            return error
        # The redactor could not be loaded, say, so this has none of the workload's text.
        with contained:
            self._fail_call(sentence, error_type)
        return kind(sentence, self._tool, exit)


def _drain(pipe: io.FileIO, receive: Callable[[bytes], None]) -> None:
    with contextlib.suppress(OSError, ValueError), pipe:
        os.set_blocking(pipe.fileno(), True)
        while data := pipe.read(READ_SIZE):
            receive(data)
    receive(b"")
