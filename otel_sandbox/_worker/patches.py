"""Changes to other people's objects, kept so that they can be undone."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any, Final

_ABSENT: Final = object()
_KEEP_ORIGINALS: Final = ("posix", "os", "gevent", "eventlet", "otel_sandbox")


def is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("otel_sandbox.")


def hide_our_frames(error: BaseException) -> None:
    """A traceback may be a tool's answer to its model. A bare `raise` must follow, to add none."""
    theirs, trace = [], error.__traceback__
    while trace is not None:
        if not is_ours(trace.tb_frame):
            theirs.append(trace)
        trace = trace.tb_next
    for outer in reversed(theirs):
        outer.tb_next, trace = trace, outer
    BaseException.with_traceback(error, trace)  # An assignment would fail on a frozen dataclass.


def is_hook(function: object) -> bool:
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return isinstance(function, _Builtin) or module.startswith("otel_sandbox.")


class _Builtin:
    """A hook that passes for the builtin that it replaces, since guards look for `os.system`."""

    __slots__ = ("__call__", "__dict__", "__weakref__")  # so a call goes straight to the hook
    __wrapped__: Any

    def __init__(self, hook: Any, original: Any, module: ModuleType, name: str) -> None:
        functools.update_wrapper(self, original, updated=())
        self.__call__ = hook
        self._place = module.__name__, name

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return BuiltinFunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> Any:
        module, name = self._place
        if getattr(sys.modules.get(self.__module__), self.__name__, None) is self:
            return self.__name__
        # With the original in it, an unpickler that refuses `posix.system` refuses this too.
        return getattr, (_Module(module), name, self.__wrapped__)


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> Any:
        return importlib.import_module, (self._name,)


def _like_original(target: object, name: str, hook: Any) -> Any:
    """Gives a hook the kind, the name and the module of the function that it replaces."""
    if not isinstance(target, ModuleType | type) or isinstance(hook, _Builtin):
        return hook
    original = getattr(target, name, None)
    if isinstance(target, ModuleType) and isinstance(original, BuiltinFunctionType):
        return _Builtin(hook, original, target, name)
    function = hook.__func__ if isinstance(hook, staticmethod) else hook
    if is_hook(function) and callable(original) and not hasattr(function, "__wrapped__"):
        functools.update_wrapper(function, original)
    return hook


class Patches:
    def __init__(self) -> None:
        self._undoers: list[Callable[[], object]] = []

    def set(self, target: object, name: str, value: Any) -> None:
        before = vars(target).get(name, _ABSENT)
        value = _like_original(target, name, value)

        def restore() -> None:
            # A patch that someone has since wrapped or replaced stays, since theirs would go too.
            if vars(target).get(name) is not value:
                return
            if before is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, before)

        self.on_undo(restore)
        setattr(target, name, value)

    def set_with_copies(self, target: object, name: str, value: Any) -> None:
        """Also where `from os import NAME` has run already, as it has at the top of a program."""
        original = getattr(target, name)
        self.set(target, name, value)
        for module in list(sys.modules.values()) if target is os else ():
            has_copy = type(module) is ModuleType and vars(module).get(name) is original
            if has_copy and module.__name__.partition(".")[0] not in _KEEP_ORIGINALS:
                self.set(module, name, getattr(os, name))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undoers.append(action)

    def undo(self) -> None:
        while self._undoers:
            self._undoers.pop()()
