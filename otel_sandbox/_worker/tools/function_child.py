"""The child's side of `call`."""

from __future__ import annotations

import contextlib
import faulthandler
import inspect
import io
import os
import pickle
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from otel_sandbox._process.descendants import Marks
from otel_sandbox._worker import green_threads
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.tools import function_result


class Work(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Ends(NamedTuple):
    """The child's ends of its pipes."""

    stdout: int
    stderr: int
    result: int
    work: int


class UnpicklableWork(Exception):
    pass


class FunctionChild:
    """The target of the child process. A fork inherits it; other children get it pickled."""

    def __init__(
        self,
        work: Work | None,
        ends: Ends,
        variables: Mapping[bytes, bytes],
        mark: int,
        reraise: Sequence[type[BaseException]] = (),
    ) -> None:
        self.pickled_work = b""
        self._work = work
        self._ends = ends
        self._variables = variables
        self._mark = mark
        self._reraise = reraise

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd, ForkingPickler

        # A class that cannot be named in the child cannot be raised there either.
        reraise = [kind if function_result.travels(kind) else None for kind in self._reraise]
        # Pickled now, when queues and locks may be, but sent through a pipe of our own: the write
        # that `multiprocessing` makes blocks, and for ever if the child dies before it reads.
        try:
            self.pickled_work = bytes(ForkingPickler.dumps((self._work, reraise)))
        except Exception as error:
            raise UnpicklableWork from error
        return _arrive, ([DupFd(fd) for fd in self._ends], self._variables, self._mark)

    def __call__(self) -> None:
        self._settle_in()
        pid = os.getpid()
        answer = self._answer()
        if os.getpid() != pid:
            os._exit(0)  # The function has forked, and only one of the two may answer.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        function_result.send(self._ends.result, answer)
        if isinstance(answer, function_result.Raised):
            sys.exit(1)

    def _settle_in(self) -> None:
        green_threads.leave_others_behind()
        # A fork has the worker's handlers, and would tell the worker's event loop of its signals.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Some Pythons would try to join the parent's pool threads at exit, and so exit with 1.
        if thread_pools := sys.modules.get("concurrent.futures.thread"):
            getattr(thread_pools, "_threads_queues", {}).clear()
        os.setsid()
        Marks(self._mark).put_on(0)  # before the function can fork, and the worker may be late
        for fd, end in ((1, self._ends.stdout), (2, self._ends.stderr)):
            os.dup2(end, fd)
            os.close(end)
        os.set_inheritable(self._ends.result, False)
        environment.set_own_trace(self._variables)
        # Whatever the worker has put in their place, such as a buffer, would die with this process.
        sys.stdout = _line_buffered(1, sys.__stdout__)
        sys.stderr = _line_buffered(2, sys.__stderr__)
        faulthandler.enable(2, all_threads=False)

    def _answer(self) -> function_result.Returned | function_result.Raised:
        try:
            with open(self._ends.work, "rb") as pipe:
                work, reraise = (self._work, self._reraise) if self._work else pickle.load(pipe)
        except Exception as error:
            return function_result.raised(error, (), "could not be unpickled in its process:")
        try:
            value = work.function(*work.args, **work.kwargs)
            if inspect.iscoroutine(value):
                import asyncio

                value = asyncio.run(value)
        except SystemExit:
            raise
        except BaseException as error:
            return function_result.raised(error, reraise)
        return function_result.returned(value)


def _arrive(handles: Sequence[Any], variables: Mapping[bytes, bytes], mark: int) -> FunctionChild:
    return FunctionChild(None, Ends(*(handle.detach() for handle in handles)), variables, mark)


def _line_buffered(fd: int, like: io.TextIOWrapper | None) -> io.TextIOWrapper:
    """A new stream, since another thread may have held the old one's lock at the fork."""
    raw = io.FileIO(fd, "w", closefd=False)
    encoding = like.encoding if like is not None else None
    return io.TextIOWrapper(
        io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True
    )
