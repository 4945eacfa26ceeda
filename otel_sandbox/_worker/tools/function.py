"""`call` and `acall`: a Python function, computed in a child process, as a tool call."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import posix  # eventlet makes `os.write` wait, even on a non-blocking pipe
import select
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Final, NoReturn, TypeVar

from otel_sandbox import _clock
from otel_sandbox._decode import shortened
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.tail import without_call_machinery
from otel_sandbox._schema import STREAM_FD, Stream
from otel_sandbox._worker import state, waiting
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.raw_output import RawOutput
from otel_sandbox._worker.descriptor import is_standard_stream
from otel_sandbox._worker.errors import ToolDied, ToolError, kind_of_error
from otel_sandbox._worker.faults import raise_if_the_programs
from otel_sandbox._worker.tool_call import tool_call
from otel_sandbox._worker.tools.function_child import (
    Ends,
    FunctionChild,
    Inbox,
    Raised,
    UnpicklableWork,
    Work,
    rebuild,
)
from otel_sandbox._worker.tools.supervised_child import SupervisedChild, worker_end
from otel_sandbox._worker.tools.supervision import GRACE, Limits, close

Value = TypeVar("Value")
Reraise = type[BaseException] | Iterable[type[BaseException]]

# With the tool's name and the exception's type, a message stays under 1 KiB.
_EXCEPTION_BYTES: Final = 400
_TYPE_BYTES: Final = 100
_LATER_OUTPUT_TIMEOUT: Final = 5.0


class ChildTraceback(Exception):
    """Shows where an exception came from, as its cause, since frames cannot be pickled."""


def call(
    fn: Callable[..., Value | Coroutine[Any, Any, Value]],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tool: str | None = None,
    call_id: str | None = None,
    timeout: float | None = None,
    grace: float = GRACE,
    start_method: str | None = None,
    reraise: Reraise = (),
) -> Value:
    """`fn(*args, **kwargs)`, computed in a child process as a call of `tool`.

    Raises `ToolTimeout` after `timeout` seconds, `ToolDied` if the child ends without a whole
    result, and `ToolError` if `fn` raises, unless the exception's type is one of `reraise`.
    `start_method` is one of `multiprocessing`'s, and by default its default.
    """
    calling = _Calling(_work(fn, args, kwargs), Limits(timeout, grace), start_method, reraise)
    tool = _name_of(fn) if tool is None else tool
    with tool_call(tool, call_id=call_id):
        with calling.running(tool):
            calling.wait()
        value: Value = calling.conclude()
    return value


async def acall(
    fn: Callable[..., Value | Coroutine[Any, Any, Value]],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tool: str | None = None,
    call_id: str | None = None,
    timeout: float | None = None,
    grace: float = GRACE,
    start_method: str | None = None,
    reraise: Reraise = (),
) -> Value:
    """`call` for asyncio. Cancelling it stops the child as a timeout does."""
    calling = _Calling(_work(fn, args, kwargs), Limits(timeout, grace), start_method, reraise)
    tool = _name_of(fn) if tool is None else tool
    with tool_call(tool, call_id=call_id):
        with calling.running(tool):
            await calling.wait_async()
        value: Value = calling.conclude()
    return value


def _work(fn: Any, args: Iterable[Any], kwargs: Mapping[str, Any] | None) -> Work:
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}")
    if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
        raise TypeError("args must be a tuple or a list: for one argument, use (value,)")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    return Work(fn, tuple(args), dict(kwargs or {}))


def _start_method(method: str | None) -> str:
    import multiprocessing  # which `install` does not need. With no free descriptor, this fails.

    methods = multiprocessing.get_all_start_methods()
    # Asking for the default context would fix the start method for the whole program.
    chosen = method or multiprocessing.get_start_method(allow_none=True) or methods[0]
    if chosen not in methods:
        raise ValueError(f"start_method cannot be {method!r}: use {', '.join(methods)}")
    return chosen


class _Calling(SupervisedChild):
    _start_errors = (OSError, EOFError, UnpicklableWork)
    _passes_through = True

    def __init__(self, work: Work, limits: Limits, method: str | None, reraise: Reraise) -> None:
        super().__init__(limits)
        try:
            self._method = _start_method(method)
        except OSError as error:
            self._start_error = error
        self._reraise = tuple(reraise) if isinstance(reraise, Iterable) else (reraise,)
        if not all(isinstance(k, type) and issubclass(k, BaseException) for k in self._reraise):
            raise TypeError(f"reraise must hold exception classes, not {reraise!r}")
        self._work = work
        self._inbox = Inbox()
        self._logs: dict[int, io.FileIO] = {}  # by fd: copies of the write ends of its channel
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self, tool: str) -> Iterator[None]:
        child, output = Child(sys.executable or "python"), RawOutput(tidy=without_call_machinery)
        with self._cleanup, self._supervised(tool, child, output):
            try:
                yield
            finally:  # before the child's end is reported, so that its last line is whole
                for log in self._logs.values():
                    close(log)

    def _start(self) -> None:
        if self._start_error is not None:
            raise self._start_error
        import multiprocessing

        from otel_sandbox._worker.integrations.for_multiprocessing import launching

        child = self._child
        for fd, write_end in child.telemetry.fds.items():
            self._logs[fd] = worker_end(_reopened(write_end), "w")
            self._cleanup.callback(close, self._logs[fd])
        ends = Ends(
            stdout=self._output_pipe("stdout"),
            stderr=self._output_pipe("stderr"),
            result=self._pipe_from_child("result", self._receive_result),
            work=self._input_pipe(),
        )
        variables, mark = child.telemetry.trace_variables(), child.evidence.marks.number
        target = FunctionChild(self._work, ends, variables, mark, self._reraise)
        context: Any = multiprocessing.get_context(self._method)
        process = context.Process(target=target, daemon=False)
        # Not `start()`: that refuses to work in a pool's worker, and lets any thread that starts
        # another process reap this one and take its status.
        with launching(child, self._method):
            popen = process._Popen(process)
        self._cleanup.callback(popen.close)
        is_reaped_for_us = self._method == "forkserver" or waiting.are_threads_green()
        self._supervise(popen.pid, target.pickled_work, popen if is_reaped_for_us else None)

    def _receive(self, stream: Stream, data: bytes) -> None:
        """What the function prints goes where it would have gone without a process of its own."""
        assert self._supervision is not None
        fd = STREAM_FD[stream]
        if fd in self._logs:
            _pass_on(self._logs[fd].fileno(), data, self._supervision.time_to_stop)
        elif is_standard_stream(fd):
            _pass_on(fd, data, self._supervision.time_to_stop)

    def _receive_later(self, stream: Stream, data: bytes) -> None:
        if is_standard_stream(STREAM_FD[stream]):
            _pass_on(STREAM_FD[stream], data, _LATER_OUTPUT_TIMEOUT)

    def _receive_result(self, data: bytes) -> None:
        assert self._supervision is not None
        was_whole = self._inbox.whole
        self._inbox.add(data)
        if self._inbox.whole and not was_whole:
            self._supervision.expect_end()

    def conclude(self) -> Any:
        if isinstance(self._start_error, UnpicklableWork):
            problem = f"or its arguments cannot be pickled, which {self._method} needs:"
            self._raise_about(problem, self._start_error.__cause__ or self._start_error)
        if self._exit.cause in ("spawn_failed", "stream_error", "timeout"):
            raise self._failure(kind_of_error(self._exit)) from self._start_error
        began = not self._inbox.empty
        answer = self._inbox.take()
        if answer is None:
            when = "while it was sending its result" if began else "before it returned a result"
            ending = exit_report.sentence(self._exit, self._tool).removesuffix(".")
            raise self._failure(ToolDied, f"{ending}, {when}.")
        if isinstance(answer, Raised):
            self._raise_again(answer)
        try:
            return pickle.loads(answer.pickled)
        except Exception as error:
            self._raise_about("returned a value that cannot be unpickled:", error)

    def _raise_about(self, problem: str, error: BaseException) -> NoReturn:
        name = type(error).__name__
        message = _message(self._tool, problem, name, str(error))
        raise self._failure(ToolError, message, name) from error

    def _raise_again(self, raised: Raised) -> NoReturn:
        state.add_secrets(raised.secrets)
        origin = ChildTraceback(f"\n{raised.traceback.rstrip()}")
        error = rebuild(raised, self._reraise)
        if error is not None:
            error.__cause__ = origin
            if isinstance(error, self._reraise) and raised.problem == "raised":
                raise error
        problem = raised.problem
        if error is None and problem == "raised":
            problem = "raised an exception that cannot be pickled,"
        message = _message(self._tool, problem, raised.type_name, raised.text)
        self._exit = self._exit._replace(exception_type=raised.type_name)
        failure = self._failure(ToolError, message, raised.type_name, raised.traceback)
        raise failure from (origin if error is None else error)


def _message(tool: str, problem: str, type_name: str, text: str) -> str:
    line = exit_report.on_one_line(" ".join(state.redactor().text(text).split()))
    text = shortened(line, _EXCEPTION_BYTES)
    exception = shortened(exit_report.on_one_line(type_name), _TYPE_BYTES) + (
        f": {text}" if text else ""
    )
    return f"{exit_report.tool_label(tool)} {problem} {exception}"


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _reopened(pipe: int) -> int:
    """A copy that does not block, where that leaves the child's own as it is."""
    try:
        return os.open(f"/proc/self/fd/{pipe}", os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        raise_if_the_programs(error)
        return os.dup(pipe)


def _pass_on(fd: int, data: bytes, seconds: float) -> None:
    """Writes what `fd` takes within the time. A stalled log must not keep a timeout from firing."""
    deadline = _clock.monotonic() + seconds
    poller = waiting.poll()
    poller.register(fd, select.POLLOUT)
    rest = memoryview(data)
    with contextlib.suppress(OSError):
        size = select.PIPE_BUF if os.get_blocking(fd) else len(data)
        while rest and poller.poll(max(deadline - _clock.monotonic(), 0) * 1000):
            with contextlib.suppress(BlockingIOError):  # Another writer has taken the room.
                rest = rest[posix.write(fd, rest[:size]) :]
