"""Changes to other people's objects, kept so that they can be undone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any, Final

_ABSENT: Final = object()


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


class OsFunction:
    """Takes the place of a function of `os`: like a builtin, it pickles and is never bound."""

    def __init__(self, name: str, hook: Callable[..., Any], original: Any) -> None:
        self._original = original
        functools.update_wrapper(self, self._original, updated=())
        self.__module__ = "os"
        self._name = name
        self._hook = hook

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._hook(self._original, *args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def __reduce__(self) -> str:
        return self._name


class Patches:
    def __init__(self) -> None:
        self._undoers: list[Callable[[], object]] = []

    def set(self, target: object, name: str, value: Any) -> None:
        before = vars(target).get(name, _ABSENT)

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

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undoers.append(action)

    def undo(self) -> None:
        while self._undoers:
            self._undoers.pop()()
