"""`Integration`: the functions that it asks to wrap, and the guard around each of its hooks.

A wrapped function runs exactly once, and its outcome reaches the program, whatever the hook does.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType, TracebackType
from typing import Any, Final, Generic, Literal, NamedTuple, Protocol, TypeVar

from otel_sandbox._diagnosis.exit_report import describe_fault
from otel_sandbox._worker import faults
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import (
    Function,
    Hooks,
    ShapeError,
    by_name,
    hooked,
    parameters,
    require,
)

T = TypeVar("T")
Hook = TypeVar("Hook", bound=Function)

_INIT_SUBCLASS: Final = "__init_subclass__"


class _Request(NamedTuple):
    module: str
    name: str  # Without one, `hook` is a check of the module.
    hook: Function | None = None  # None only requires that the name is there.
    bind: Sequence[str] = ()
    subclasses: bool = False
    optional: bool | Literal["module"] = False


class Owner(Protocol):
    """The integration that a hook belongs to, as it is installed."""

    name: str
    is_removed: bool

    def patch(self, target: object, name: str, value: object) -> None: ...
    def warn(self, what: str) -> None: ...
    def skip(self, why: str) -> None: ...


class Integration:
    """The hooks for one library. They are put in place as the program imports its modules.

    `library` is its top-level module. `tested_with` is a version, and `unseen` says what is lost
    without the integration, as in "its tool calls". Both are for `doctor` and for the one message
    of an integration that is skipped.
    """

    def __init__(self, *, library: str, tested_with: str, unseen: str) -> None:
        if not isinstance(library, str) or not all(map(str.isidentifier, library.split("."))):
            raise ValueError(f"library cannot be {library!r}: use the name that is imported")
        self.library = library
        self.tested_with = tested_with
        self.unseen = unseen
        self._requests: list[_Request] = []

    def wrap(
        self,
        module: str,
        name: str,
        *,
        bind: Sequence[str] = (),
        subclasses: bool = False,
        optional: bool | Literal["module"] = False,
    ) -> Callable[[Hook], Hook]:
        """Decorates `hook(proceed, arguments)`, which then stands around each call of a function.

        `name` is a function of `module`, or `Class.method`. The hook of an async function is async
        too, and awaits `proceed()`. `arguments` is a dict by name, with `self` and the defaults.
        `proceed()` calls the function with what that dict then holds, and the hook returns its
        result. `bind` names the parameters that the hook reads, so that they are checked first.

        An abstract method is wrapped in each subclass, present or future. `subclasses` asks that
        for another method. If an `optional` function or its module is missing, the rest still fits.
        With "module", only the whole module may be missing.

        Whatever the hook does, the function runs once, and its exception reaches the program. So
        does its result, unless the hook returns another. A hook that raises, or that never calls
        `proceed`, ends its integration, with one message.
        """
        if isinstance(bind, str):
            raise TypeError(f"bind cannot be {bind!r}: use a list of names")

        def decorate(hook: Hook) -> Hook:
            self._requests.append(_Request(module, name, hook, tuple(bind), subclasses, optional))
            return hook

        return decorate

    def require(self, module: str, *names: str) -> None:
        """Says that the integration fits only if `module` has these, which its hooks use."""
        self._requests += [_Request(module, name) for name in names]

    def check(self, module: str, check: Callable[[ModuleType], object]) -> None:
        """Says that the integration does not fit if `check` raises for that module."""
        self._requests.append(_Request(module, "", check, optional=True))


def hooks_of(integration: Integration, owner: Owner) -> tuple[dict[str, Function], set[str]]:
    """In the form of a `HOOKS`, and the modules that may be missing."""
    requests = integration._requests

    def patch(name: str, hooks: Hooks, module: ModuleType) -> None:
        for request in requests:
            if request.module == name:
                _patch(request, owner, hooks, module)

    table: dict[str, Function] = {r.module: functools.partial(patch, r.module) for r in requests}
    return table, table.keys() - {r.module for r in requests if not r.optional}


def _patch(request: _Request, owner: Owner, hooks: Hooks, module: ModuleType) -> None:
    if request.hook and not request.name:
        request.hook(module)
        return
    *path, name = request.name.split(".")
    try:
        holder = functools.reduce(require, path, module)
        found = require(holder, name)
    except ShapeError:
        if request.optional is True:
            return
        raise
    if request.hook is None:
        return
    if not callable(found) or isinstance(found, type):
        raise ShapeError(f"{request.name} is not a function")
    known = parameters(holder, name, *request.bind)
    if known and known[-1].kind is known[-1].VAR_KEYWORD and known[-1].name in request.bind:
        raise ShapeError(f"**{known[-1].name} cannot be bound: its items are among the arguments")
    original = _asked_for(hooks, holder, name) or inspect.getattr_static(holder, name, found)
    hooks.replacements.append((holder, name, _wrapped(request, owner, original, known)))
    is_abstract = getattr(found, "__isabstractmethod__", False)
    if isinstance(holder, type) and (request.subclasses or is_abstract):
        _patch_subclasses(request, owner, hooks, holder, known)


def _asked_for(hooks: Hooks, holder: object, name: str) -> Any:
    """Two hooks of one integration may ask for one function."""
    return next((new for *at, new in reversed(hooks.replacements) if at == [holder, name]), None)


def _wrapped(request: _Request, owner: Owner, member: Any, known: list[inspect.Parameter]) -> Any:
    """`known` serves for an override that has other names, or only `*args`."""
    assert request.hook is not None
    is_method = isinstance(member, staticmethod | classmethod)
    function = member.__func__ if is_method else member
    is_async = inspect.iscoroutinefunction(request.hook)
    if is_async != any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function)))):
        raise ShapeError(f"{request.name} is {'not ' * is_async}async")
    own = inspect.signature(function).parameters
    signature = list(own.values()) if own.keys() >= set(request.bind) else known
    wrapper = _guarded(owner, request.hook, request.name, function, signature, request.bind)
    return type(member)(wrapper) if is_method else wrapper


def _patch_subclasses(
    request: _Request, owner: Owner, hooks: Hooks, base: type, known: list[inspect.Parameter]
) -> None:
    name = request.name.rpartition(".")[2]

    def patch(kind: type, put: Callable[[object, str, object], None]) -> None:
        # What it inherits from the family is wrapped there. A mixin's is not.
        definer = next(each for each in kind.__mro__ if name in vars(each))
        member = vars(definer)[name]
        is_function = inspect.isfunction(getattr(member, "__func__", member))
        if is_function and (definer is kind or base not in definer.__mro__):
            try:
                put(kind, name, _wrapped(request, owner, member, known))
            except ShapeError as error:
                owner.warn(f"leaves out {kind.__name__}, whose {error}")

    family: list[type] = type.__subclasses__(base)
    for kind in family:
        children: list[type] = type.__subclasses__(kind)
        family += [each for each in children if each not in family]
        patch(kind, lambda *replacement: hooks.replacements.append(replacement))

    before = _asked_for(hooks, base, _INIT_SUBCLASS) or vars(base).get(_INIT_SUBCLASS)

    def init_subclass(kind: type, /, **keywords: Any) -> None:
        inherited: Any = super(base, kind)
        (before.__get__(None, kind) if before else inherited.__init_subclass__)(**keywords)
        with contained:
            patch(kind, owner.patch)

    hooks.replacements.append((base, _INIT_SUBCLASS, classmethod(init_subclass)))


def _guarded(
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
        with run:
            run.returned = hook(lambda: run.proceed(function), arguments)
        return run.end(function)

    async def call_async(function: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        if (run := begin(arguments)) is None:
            return await function()
        with run:
            run.returned = await hook(lambda: run.proceed_async(function), arguments)
        return run.end(function) if run.has_started else await run.end(function)

    is_async = inspect.iscoroutinefunction(hook)
    bound = by_name(original, known, needed, call_async if is_async else call)
    return hooked(original, bound, is_async=is_async)


class _Run:
    """One call of a wrapped function. As a context manager, it stands around the hook."""

    def __init__(
        self, owner: Owner, use: object, original: Function, arguments: dict[str, Any]
    ) -> None:
        self.owner, self.original = owner, original
        self.use = use  # which method of which object
        self._arguments, self._given = arguments, dict(arguments)
        self.has_started = self.is_in_library = False
        self.returned: Any = None  # by the hook
        self._result: Any = None
        self.error: BaseException | None = None  # the function's own
        self._as_raised: tuple[TracebackType | None, BaseException | None] = None, None

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, _: object, error: BaseException | None, trace: object) -> bool:
        with contextlib.suppress(ValueError):  # The collector closes a coroutine in any context.
            _current.reset(self._token)
        if self.is_fault(error):
            self.owner.skip(f"raised {describe_fault(error)}")  # type: ignore[arg-type]
        elif error is not None and error is not self.error:
            self._forget()
            return False
        return True

    def is_fault(self, error: BaseException | None) -> bool:
        """A cancellation, or a signal handler's exception, is the program's wherever it strikes."""
        if error is self.error or not isinstance(error, Exception | SystemExit):
            return False
        return not faults.is_the_programs(error)

    def proceed(self, function: Callable[[], Any]) -> Any:
        if self._start():
            try:
                self._result = function()
            except BaseException as error:
                self.error, self._as_raised = error, (error.__traceback__, error.__context__)
            self.is_in_library = False
        return self._outcome()

    async def proceed_async(self, function: Callable[[], Any]) -> Any:
        if self._start():
            try:
                self._result = await function()
            except BaseException as error:
                self.error, self._as_raised = error, (error.__traceback__, error.__context__)
            self.is_in_library = False
        return self._outcome()

    def _start(self) -> bool:
        if self.has_started:
            return False
        self.has_started = self.is_in_library = True
        self._arguments.update(self._given | self._arguments)  # The hook may have popped one.
        return True

    def _outcome(self) -> Any:
        if self.error is None:
            return self._result if self.returned is None else self.returned
        try:  # As the library raised it: without the hook's frames, or what the hook was handling.
            raise BaseException.with_traceback(self.error, self._as_raised[0])
        finally:
            BaseException.__setattr__(self.error, "__context__", self._as_raised[1])

    def end(self, function: Callable[[], Any]) -> Any:
        """After a hook that has not called `proceed`, the function runs as it was called."""
        try:
            if self.has_started:
                return self._outcome()
            self.owner.skip("did not call `proceed`")
            self._arguments.update(self._given)
            if inspect.iscoroutine(self.returned):  # `return proceed()` in an async hook
                self.returned.close()
        finally:
            self._forget()
        return function()

    def _forget(self) -> None:
        """A task that began in the function keeps this in its context."""
        self.has_started = self.is_in_library = True
        self._arguments, self._given, self._as_raised = {}, {}, (None, None)
        self.returned = self._result = self.error = None


_current: Final = contextvars.ContextVar[_Run | None]("otel_sandbox.hook", default=None)


def running_integration() -> str:
    run = _current.get()
    return run.owner.name if run else "integration"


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
