"""Changes to other people's objects, kept so that they can be undone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

_ABSENT: Final = object()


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
