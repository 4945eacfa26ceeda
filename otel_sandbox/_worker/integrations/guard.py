"""Runs an integration's hook so that its faults stay its own.

The wrapped function runs exactly once, and its outcome reaches the program, whatever the hook does.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Final, Generic, NoReturn, Protocol, TypeVar

from otel_sandbox._diagnosis.own_faults import describe_fault
from otel_sandbox._worker import faults
from otel_sandbox._worker.integrations.hooks import Function, by_name, hooked

T = TypeVar("T")


class Owner(Protocol):
    """The integration that a hook belongs to, as it is installed."""

    name: str
    is_removed: bool

    def patch(self, target: object, name: str, value: object) -> None: ...
    def warn(self, what: str) -> None: ...
    def skip(self, why: str) -> None: ...


class _Run:
    """One call of a wrapped function."""

    def __init__(
        self, owner: Owner, use: object, original: Function, arguments: dict[str, Any]
    ) -> None:
        self.owner, self.original = owner, original
        self.use = use  # which method of which object
        self._arguments, self._given = arguments, dict(arguments)
        self.has_started = self.is_in_library = False
        self.result: Any = None
        self.error: BaseException | None = None
        self._as_raised: tuple[TracebackType | None, BaseException | None] = None, None

    def proceed(self, function: Callable[[], Any]) -> Any:
        if not self.has_started:
            with self:
                self.result = function()
        return self.outcome()

    async def proceed_async(self, function: Callable[[], Any]) -> Any:
        if not self.has_started:
            with self:
                self.result = await function()
        return self.outcome()

    def __enter__(self) -> None:
        self.has_started = self.is_in_library = True
        self._arguments.update(self._given | self._arguments)  # The hook may have popped one.

    def __exit__(self, _: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.is_in_library = False
        if error is not None:
            self.error, self._as_raised = error, (trace, error.__context__)

    def is_fault(self, error: BaseException | None) -> bool:
        """A cancellation, or a signal handler's exception, is the program's wherever it strikes."""
        if error is self.error or not isinstance(error, Exception | SystemExit):
            return False
        return not faults.is_the_programs(error)

    def hook_raised(self, error: BaseException) -> bool:
        """Whether the error stops here."""
        if is_fault := self.is_fault(error):
            self.owner.skip(f"raised {describe_fault(error)}")  # type: ignore[arg-type]
        return is_fault or error is self.error

    def outcome(self, returned: Any = None) -> Any:
        if self.error is not None:
            self._raise(self.error)
        return self.result if returned is None else returned

    def _raise(self, error: BaseException) -> NoReturn:
        """As the library raised it: without the hook's frames, or what the hook was handling."""
        trace, context = self._as_raised
        try:
            raise BaseException.with_traceback(error, trace)
        finally:
            BaseException.__setattr__(error, "__context__", context)
            del error, trace, context  # or they would be in a cycle with this frame

    def give_up(self) -> None:
        """The hook has ended without `proceed`, so the function is to run as it was called."""
        self.owner.skip("did not call `proceed`")
        self._arguments.update(self._given)

    def forget(self) -> None:
        """A task that began in the function keeps this in its context."""
        self.has_started, self._arguments, self._given = True, {}, {}
        self.result = self.error = None
        self._as_raised, self.is_in_library = (None, None), True


_current: Final = contextvars.ContextVar[_Run | None]("otel_sandbox.hook", default=None)


def running_integration() -> str:
    run = _current.get()
    return run.owner.name if run else "integration"


def guarded(
    owner: Owner,
    hook: Function,
    name: str,
    original: Function,
    known: list[inspect.Parameter],
    needed: Sequence[str],
) -> Function:
    """What takes the place of `original`, which was asked for as `name`."""
    first = known[0].name if known else ""

    def begin(arguments: dict[str, Any]) -> _Run | None:
        use, outer = (hook, name, id(arguments.get(first))), _current.get()
        # An override that calls `super()` is one use of the method.
        if owner.is_removed or (outer and outer.use == use and outer.original is not original):
            return None
        return _Run(owner, use, original, arguments)

    def call(function: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        if (run := begin(arguments)) is None:
            return function()
        returned, token = None, _current.set(run)
        try:
            try:
                returned = hook(lambda: run.proceed(function), arguments)
            except BaseException as error:
                if not run.hook_raised(error):
                    raise
            if run.has_started:
                return run.outcome(returned)
            run.give_up()
        finally:
            run.forget()
            _current.reset(token)
        return function()

    async def call_async(function: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        if (run := begin(arguments)) is None:
            return await function()
        returned, token = None, _current.set(run)
        try:
            try:
                returned = await hook(lambda: run.proceed_async(function), arguments)
            except BaseException as error:
                if not run.hook_raised(error):
                    raise
            if run.has_started:
                return run.outcome(returned)
            run.give_up()
        finally:
            run.forget()
            with contextlib.suppress(ValueError):  # The collector closes it in another context.
                _current.reset(token)
        if inspect.iscoroutine(returned):  # `return proceed()`
            returned.close()
        return await function()

    is_async = inspect.iscoroutinefunction(hook)
    bound = by_name(original, known, needed, call_async if is_async else call)
    return hooked(original, bound, is_async=is_async)


class Shielded(Generic[T]):
    """A call or a rollout that the library's exception fails, and that a hook's fault does not."""

    def __init__(self, inner: AbstractContextManager[T]) -> None:
        self._inner = inner
        self._run: _Run | None = None

    def __enter__(self) -> T:
        run = _current.get()
        self._run = None if run is None or run.is_in_library else run
        return self._inner.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._run is not None and self._run.is_fault(error):
            error = self._run.error
            kind, trace = (type(error), error.__traceback__) if error else (None, None)
        # `contextlib` assigns to the exception, which a frozen dataclass refuses.
        with contextlib.suppress(AttributeError):
            self._inner.__exit__(kind, error, trace)
