"""`tool_call` and `@tool`."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Final, Protocol, TypeVar, cast, overload

from opentelemetry import context, trace
from opentelemetry.trace import Span

from otel_sandbox import _clock
from otel_sandbox._decode import printable
from otel_sandbox._diagnosis.reasons import check_reason
from otel_sandbox._schema import EXECUTE_TOOL, Attr, Event, rollout_attributes
from otel_sandbox._worker import faults, installed, state
from otel_sandbox._worker.calls import CALL_IN_CONTEXT, Call, add_event, current_rollout
from otel_sandbox._worker.errors import ToolError
from otel_sandbox._worker.sdk.tracing import parent_context

if TYPE_CHECKING:
    from otel_sandbox._worker.session import Session

Function = TypeVar("Function", bound=Callable[..., Any])
Expected = type[BaseException] | tuple[type[BaseException], ...]

# With the other attributes, an exception event stays far below what a receiver takes.
_EXCEPTION_CHARS: Final = 16 * 1024
_STACK_HEAD: Final = 1024
_WITNESS: Final = context.create_key("otel_sandbox.witness")


class HasPid(Protocol):
    @property
    def pid(self) -> int | None: ...


class _Witness:
    """Only contexts refer to it, so it shows whether a copy of one has outlived its call."""


class ToolCall:
    """One tool call, as a context manager for `with` or `async with`."""

    def __init__(self, name: str, call_id: str | None, expected: Expected = ()) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a tool's name cannot be {name!r}: use a string that is not empty")
        self._expected = expected if isinstance(expected, tuple) else (expected,)
        for kind in self._expected:
            if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                raise TypeError(
                    f"expected cannot be {expected!r}: use a tuple of exception classes"
                )
        self._name = name
        self._call_id = call_id
        self._call: _OwnCall | None = None

    @property
    def span(self) -> Span:
        """The call's `execute_tool` span."""
        return self._entered().span

    def fail(self, message: str, *, reason: str | None = None) -> None:
        """Marks the call as failed without an exception. The first failure stands.

        `reason` is a value of `sandbox.failure.reason`. Without it, the call's output is read.
        """
        if reason is not None:
            check_reason(reason)
        call = self._entered()
        with faults.contained:
            call.catch_up(failing=True)
            call.fail(message, reason=reason)

    def record(
        self,
        *,
        command: str | Sequence[str | os.PathLike[str]] | None = None,
        stdout: str | bytes | None = None,
        stderr: str | bytes | None = None,
        exit_code: int | None = None,
        signal: int | str | None = None,
        timed_out: bool = False,
    ) -> None:
        """Records a command that ran out of sight: in a container, over RPC, in a remote sandbox.

        It becomes a child of this call. A signal, a timeout or a non-zero code fails the call,
        unless the code only answers "no", as that of `grep` does.
        """
        call, recording = self._entered(), None
        with faults.contained:
            from otel_sandbox._worker import reported  # which few workers need

            recording = reported
        if recording is None:
            return
        recording.Command.check(command)
        report = recording.Report.of(stdout, stderr, exit_code, signal, timed_out)
        with faults.contained:
            recording.record(call, recording.Command.of(command), report)

    def attach(self, process: int | HasPid) -> None:
        """Says that this call uses a long-lived child, whose output and death are now the call's.

        Writing to its stdin or terminal says the same. This is for other ways, such as a socket.
        """
        pid = getattr(process, "pid", process)
        if isinstance(pid, bool) or not isinstance(pid, int):
            raise TypeError(f"cannot attach {process!r}: use a pid, or an object that has `.pid`")
        if pid <= 0:
            raise ValueError(f"cannot attach {pid}: a pid is positive")
        call = self._entered()
        if call.session is not None:
            with faults.contained:
                from otel_sandbox._worker.children import child

                child.attach(call, pid)

    def _entered(self) -> _OwnCall:
        if self._call is None:
            raise RuntimeError("the tool call has not started: use it in a `with` statement")
        return self._call

    def __enter__(self) -> ToolCall:
        if self._call is not None:
            raise RuntimeError("a tool call can be entered once: call `tool_call` again")
        with faults.contained:
            self._start()
        if self._call is None:  # The program's block runs all the same, with no span.
            self._call = _OwnCall(trace.INVALID_SPAN, self._name, "", None)
        return self

    def _start(self) -> None:
        session, tool = installed.session(), printable(self._name)
        parent, outer = parent_context(), installed.current_call()
        # Another library's call has its conversation's rollout.
        rollout = current_rollout(parent) or (outer.rollout if outer else "")
        attributes = {Attr.OPERATION: EXECUTE_TOOL, Attr.TOOL_NAME: tool}
        if rollout:
            attributes |= rollout_attributes(rollout)
        if self._call_id is not None:
            attributes[Attr.CALL_ID] = printable(str(self._call_id))
        span = installed.tracer().start_span(
            f"{EXECUTE_TOOL} {tool}", parent, attributes=attributes, start_time=_clock.time_ns()
        )
        self._call = _OwnCall(span, tool, rollout, session)
        self._call.open(self, outer, parent)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        try:  # First of all, since a signal's handler may raise in any call that follows.
            self._entered().close(None if isinstance(error, self._expected) else error)
        except BaseException:
            call = self._entered()
            with faults.contained:
                call.close_interrupted()
                raise

    async def __aenter__(self) -> ToolCall:
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, trace)


class _OwnCall(Call):
    """A call whose span we make, and which the context names from `open` to `close`."""

    is_own = True
    _rescue: object = None  # a weak reference, whose callback closes a call that is left

    def __init__(self, span: Span, tool: str, rollout: str, session: Session | None) -> None:
        super().__init__(span, tool, rollout)
        self.session, self._around, self._pid = session, context.get_current(), os.getpid()

    def open(self, handle: ToolCall, outer: Call | None, parent: context.Context) -> None:
        self.in_context = weakref.ref(witness := _Witness())
        inside = trace.set_span_in_context(self.span, parent)
        try:
            if self.session is not None:
                # Closes the call if `__exit__` never runs. A `__del__` would run after every call,
                # and would swallow an exception that a signal handler raised meanwhile.
                self._rescue = weakref.ref(handle, self.close_interrupted)
                try:
                    if getattr(self.span, "parent", None):
                        self.session.tracing.remember_current(parent)
                    self.session.open_call(self, outer)
                except Exception as error:
                    faults.report_fault(error)
            context.attach(context.Context({**inside, CALL_IN_CONTEXT: self, _WITNESS: witness}))
        except BaseException:
            self.close_interrupted()
            raise

    def close(self, error: BaseException | None) -> None:
        self._leave_context()
        if os.getpid() == self._pid:  # A forked child may be leaving its parent's call.
            try:
                # A generator that its consumer stops early has not failed.
                if error is not None and not isinstance(error, GeneratorExit):
                    record_exception(self, error)
                if self.session is None:
                    self.look_for_oom()
                    self.diagnose()
                elif self.open_in is not None:
                    self.session.close_call(self)
                self.finish()
            except Exception as fault:
                faults.report_fault(fault)
            self.span.end(_clock.time_ns())
        self._rescue = None

    def close_interrupted(
        self, *_: object, is_finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        """After a signal handler's exception has cut `open` or `close` short."""
        self._rescue = None
        if is_finalizing() or os.getpid() != self._pid:
            return
        self._leave_context()
        self.fail("The call was interrupted as it opened or closed.")
        if self.session is not None and self.open_in is not None:
            self.session.close_call(self)
        if self.span.is_recording() and not getattr(self.span, "end_time", None):
            self.span.end(_clock.time_ns())

    def _leave_context(self) -> None:
        # A generator may be collected or resumed in another context, not ours to reset.
        if context.get_value(CALL_IN_CONTEXT) is self:
            context.attach(self._around)  # `detach` would swallow a signal's exception


def record_exception(call: Call, error: BaseException) -> None:
    """In place of the SDK's way, which copies the exception's text without redacting it."""
    call.catch_up(error)
    inner = inner_error(error)
    (name, message), title = _described(inner), type(inner).__name__
    known = vars(inner).get("_diagnosis") if isinstance(inner, ToolError) else None
    call.fail(f"{title}: {message}" if message else title, name, diagnosis=known)
    if call.span.is_recording():
        add_event(call.span, Event.EXCEPTION, exception_attributes(error))
    elif call.rollout:
        call.raised = exception_attributes(error)


def record_raised(call: Call, name: str, message: str, stack: str) -> None:
    """For an exception that a harness has caught, and tells of in words."""
    call.catch_up(failing=True)
    call.fail(f"{name}: {message}" if message else name, name)
    add_event(call.span, Event.EXCEPTION, redacted_exception(printable(name), message, stack))


def exception_attributes(error: BaseException) -> dict[str, str]:
    """Those of its exception event, redacted and bounded. A group goes by its inner error."""
    stack = "".join(traceback.format_exception(error))
    if (inner := inner_error(error)) is not error:  # The last error in a stack gives the reason.
        stack += "\nThe first error of that group:\n\n" + "".join(traceback.format_exception(inner))
    return redacted_exception(*_described(inner), stack)


def inner_error(error: BaseException) -> BaseException:
    """The first error in an exception group, whose own message only counts them."""
    while any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        inner = cast(Any, error).exceptions  # Before Python 3.11, the class is a backport's.
        error = next((each for each in inner if isinstance(each, Exception)), inner[0])
    return error


def _described(error: BaseException) -> tuple[str, str]:
    kind = type(error)
    builtin = kind.__module__ in ("builtins", "__main__")
    name = printable(kind.__qualname__ if builtin else f"{kind.__module__}.{kind.__qualname__}")
    try:
        return name, str(error)
    except Exception:
        return name, ""


def redacted_exception(name: str, message: str, stack: str) -> dict[str, str]:
    redact = state.redactor().text
    stack = printable(redact(stack))
    if len(stack) > _EXCEPTION_CHARS:  # Its start tells a later cut that the end matters.
        stack = f"{stack[:_STACK_HEAD]}...{stack[_STACK_HEAD + 3 - _EXCEPTION_CHARS :]}"
    return {
        Attr.EXCEPTION_TYPE: name,
        Attr.EXCEPTION_MESSAGE: printable(redact(message))[:_EXCEPTION_CHARS],
        Attr.EXCEPTION_STACKTRACE: stack,
    }


def tool_call(name: str, *, call_id: str | None = None, expected: Expected = ()) -> ToolCall:
    """A span for one call of the tool `name`. What is written while it is open belongs to it.

    The exceptions in `expected` are control flow: they pass through, and do not fail the call.
    """
    return ToolCall(name, call_id, expected)


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(*, name: str | None = None) -> Callable[[Function], Function]: ...
def tool(function: Any = None, /, *, name: str | None = None) -> Any:
    """Makes each call of a function, sync or async, a tool call named after it."""
    if function is None:
        return functools.partial(tool, name=name)
    if not callable(function):
        raise TypeError(f"@tool cannot decorate {function!r}: to name it, use @tool(name=...)")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("@tool cannot decorate a generator: put `tool_call` around its consumer")
    label = name or cast(str, getattr(function, "__name__", type(function).__name__))

    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    ):

        @functools.wraps(function)
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with ToolCall(label, None):
                return await function(*args, **kwargs)

        return call_async

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with ToolCall(label, None):
            return function(*args, **kwargs)

    return call
