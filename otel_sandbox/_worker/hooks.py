"""What an integration patches with. Each request checks the shape of what it would replace.

A module is patched once the program has imported it, so that we need not import it ourselves.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker.patches import hide_our_frames

Function = Callable[..., Any]

active: Final[set[str]] = set()  # the names of the integrations that are installed
Hook = Callable[[ModuleType], None]


class ShapeError(Exception):
    """The library is not as the integration expects."""


class Hooks:
    """Only collects replacements. The registry makes them once every check has passed."""

    def __init__(self) -> None:
        self.replacements: list[tuple[object, str, object]] = []

    def replace(self, owner: object, name: str, make: Callable[[Any], object]) -> None:
        """Puts `make(original)` in the place of a function."""
        original = require(owner, name)
        if not callable(original):
            raise ShapeError(f"{_label(owner)}.{name} is not a function")
        self.replacements.append((owner, name, make(original)))

    def wrap(self, owner: object, name: str, hook: Function, *, bind: Sequence[str] = ()) -> None:
        """Has calls of a function or a plain method go to `hook(original, *args, **kwargs)`.

        With `bind`, the parameters that the hook needs, it is `hook(proceed, arguments)` instead.
        `arguments` is a dict by name, and `proceed()` calls the original with what it then holds.
        The hook of an async function is async too.
        """

        def make(original: Function) -> Function:
            is_async = inspect.iscoroutinefunction(hook)
            layers = (original, inspect.unwrap(original))
            if is_async != any(map(inspect.iscoroutinefunction, layers)):
                raise ShapeError(f"{_label(owner)}.{name} is {'not ' * is_async}async")
            call = by_name(original, parameters(owner, name, *bind), bind, hook) if bind else hook
            return hooked(original, call, is_async=is_async)

        self.replace(owner, name, make)


def hooked(original: Function, hook: Function, *, is_async: bool = False) -> Function:
    """A function that calls `hook(original, *args, **kwargs)`, and shows in no traceback."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return hook(original, *args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        try:
            return await hook(original, *args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return functools.wraps(original)(call_async if is_async else call)


def require(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise ShapeError(f"{_label(owner)} has no {name}")
    return getattr(owner, name)


def require_fields(kind: Any, *names: str) -> None:
    """For attributes of instances, which show only as names in the code of `__init__`."""
    for name in names:
        if name not in inspect.unwrap(kind.__init__).__code__.co_names:
            require(kind, name)


def parameters(owner: object, name: str, *needed: str) -> list[inspect.Parameter]:
    found = inspect.signature(require(owner, name)).parameters
    if missing := [each for each in needed if each not in found]:
        raise ShapeError(f"{_label(owner)}.{name} takes no {', '.join(missing)}")
    return list(found.values())


def by_name(
    original: Function, known: list[inspect.Parameter], needed: Sequence[str], hook: Function
) -> Function:
    """Not `Signature.bind`, which would work all this out again at each call."""
    positional = [each.name for each in known if each.kind < each.VAR_POSITIONAL]
    defaults = {each.name: each.default for each in known if each.default is not each.empty}
    required = frozenset(needed)
    rest = next((each.name for each in known if each.kind is each.VAR_POSITIONAL), None)

    def call(_: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = positional[: len(args)]
        arguments = {**defaults, **dict(zip(given, args, strict=False)), **kwargs}
        if rest in required:
            arguments.setdefault(rest, args[len(given) :])
        if not required <= arguments.keys():
            return original(*args, **kwargs)  # which raises the caller's TypeError

        def proceed() -> Any:
            # Each goes on as it came, since another library's wrapper may count on that.
            keywords = {name: arguments[name] for name in kwargs}
            for name, default in defaults.items():
                if arguments[name] is not default and name not in given:
                    keywords[name] = arguments[name]
            return original(*map(arguments.__getitem__, given), *args[len(given) :], **keywords)

        return hook(proceed, arguments)

    return call


def _label(owner: object) -> str:
    return getattr(owner, "__name__", type(owner).__name__)


class AfterImport:
    """A finder that leaves the finding to the others, and runs a hook after the module's code."""

    def __init__(self) -> None:
        self._hooks: dict[str, list[Hook]] = {}
        sys.meta_path.insert(0, self)

    def add(self, name: str, hook: Hook) -> None:
        if name not in sys.modules:
            self._hooks.setdefault(name, []).append(hook)
        elif sys.modules[name] is not None:  # which is how a program forbids an import
            __import__(name)  # waits, if another thread is in the middle of importing it
            hook(sys.modules[name])

    def remove(self) -> None:
        self._hooks = {}
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Taken out while the others look, since one of them may ask every finder in its turn.
        hooks = self._hooks.pop(name, None)
        if hooks is None:
            return None
        try:
            for finder in list(sys.meta_path):
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec, hooks)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._hooks[name] = hooks


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, hooks: list[Hook]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._hooks = hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for hook in self._hooks:
            hook(module)
