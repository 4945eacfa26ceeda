"""The child's side of `call`, and its answer: one message, whose size shows whether it is whole."""

from __future__ import annotations

import contextlib
import faulthandler
import inspect
import io
import os
import pickle
import signal
import struct
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple

from otel_sandbox._process.descendants import Marks
from otel_sandbox._text.redact.names import secret_variables
from otel_sandbox._worker import waiting
from otel_sandbox._worker.children import environment

_SIZE: Final = struct.Struct("<Q")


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
        reraise = [kind if _travels(kind) else None for kind in self._reraise]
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
        send(self._ends.result, answer)
        if isinstance(answer, Raised):
            sys.exit(1)

    def _settle_in(self) -> None:
        waiting.leave_greenlets_behind()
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

    def _answer(self) -> Returned | Raised:
        try:
            with open(self._ends.work, "rb") as pipe:
                work, reraise = (self._work, self._reraise) if self._work else pickle.load(pipe)
        except Exception as error:
            return _raised(error, (), "could not be unpickled in its process:")
        try:
            value = work.function(*work.args, **work.kwargs)
            if inspect.iscoroutine(value):
                import asyncio

                value = asyncio.run(value)
        except SystemExit:
            raise
        except BaseException as error:
            return _raised(error, reraise)
        return _returned(value)


def _arrive(handles: Sequence[Any], variables: Mapping[bytes, bytes], mark: int) -> FunctionChild:
    return FunctionChild(None, Ends(*(handle.detach() for handle in handles)), variables, mark)


def _line_buffered(fd: int, like: io.TextIOWrapper | None) -> io.TextIOWrapper:
    """A new stream, since another thread may have held the old one's lock at the fork."""
    raw = io.FileIO(fd, "w", closefd=False)
    encoding = like.encoding if like is not None else None
    return io.TextIOWrapper(
        io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True
    )


class Returned(NamedTuple):
    pickled: bytes


class Raised(NamedTuple):
    """`problem` is what went wrong, as the rest of a sentence that begins with the tool."""

    problem: str
    type_name: str
    text: str
    traceback: str
    pickled: bytes | None = None
    # For an exception that its class cannot rebuild from `args`: the class, or its place among
    # those to re-raise, with `args` and the attributes.
    parts: bytes | None = None
    secrets: Mapping[str, str] = {}  # the child's variables that hold some, for the redactor


def _returned(value: object) -> Returned | Raised:
    try:
        return Returned(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    except Exception as error:
        return _raised(error, (), f"returned a {type(value).__name__} that cannot be pickled:")


def _raised(
    error: BaseException, reraise: Sequence[type[BaseException]], problem: str = "raised"
) -> Raised:
    kind = type(error)
    # The first frame is ours.
    frames = error.__traceback__ and error.__traceback__.tb_next
    stack = "".join(traceback.format_exception(kind, error, frames))
    outcome = Raised(problem, kind.__name__, _text_of(error), stack)
    outcome = outcome._replace(secrets=secret_variables(os.environ))
    try:
        pickled = pickle.dumps(error)
        if _text_of(pickle.loads(pickled)) == outcome.text:
            return outcome._replace(pickled=pickled)
    except Exception:
        pass
    if any(base in reraise for base in kind.__mro__):
        return outcome._replace(parts=_parts_at_any_cost(error, reraise))
    try:
        return outcome._replace(parts=pickle.dumps((kind, error.args, vars(error))))
    except Exception:
        return outcome


def _parts_at_any_cost(error: BaseException, reraise: Sequence[type[BaseException]]) -> bytes:
    """A harness's policy violation must not pass for an ordinary error because it holds a lock."""
    kind = type(error)
    name = kind if _travels(kind) else next(reraise.index(k) for k in kind.__mro__ if k in reraise)
    args = tuple(map(_or_its_repr, error.args))
    return pickle.dumps((name, args, {k: _or_its_repr(v) for k, v in vars(error).items()}))


def _or_its_repr(value: object) -> object:
    return value if _travels(value) else object.__repr__(value)


def _travels(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def rebuild(outcome: Raised, reraise: Sequence[type[BaseException]]) -> BaseException | None:
    """The exception itself, or None if it could not make the journey."""
    try:
        if outcome.pickled is not None:
            error = pickle.loads(outcome.pickled)
        elif outcome.parts is not None:
            name, args, attributes = pickle.loads(outcome.parts)
            kind: Any = reraise[name] if isinstance(name, int) else name
            error = kind.__new__(kind)
            error.args = args
            vars(error).update(attributes)
        else:
            return None
    except Exception:
        return None
    return error if isinstance(error, BaseException) else None


def send(fd: int, outcome: Returned | Raised) -> None:
    message = pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL)
    with open(fd, "wb") as pipe:
        pipe.write(_SIZE.pack(len(message)))
        pipe.write(message)


class Inbox:
    def __init__(self) -> None:
        self._data = bytearray()

    def add(self, data: bytes) -> None:
        self._data += data

    @property
    def empty(self) -> bool:
        return not self._data

    @property
    def whole(self) -> bool:
        size = len(self._data) - _SIZE.size
        return size >= 0 and size >= _SIZE.unpack_from(self._data)[0]

    def take(self) -> Returned | Raised | None:
        """None unless a whole, sound message has come."""
        if not self.whole:
            return None
        data, self._data = self._data, bytearray(1)
        try:
            outcome = pickle.loads(memoryview(data)[_SIZE.size :])
        except Exception:
            return None
        return outcome if isinstance(outcome, Returned | Raised) else None
