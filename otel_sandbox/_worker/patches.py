"""Changes to other people's objects, kept so that they can be undone."""

from __future__ import annotations

from typing import Any, Final

_ABSENT: Final = object()


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[object, str, object, object]] = []

    def set(self, target: object, name: str, value: Any) -> None:
        self._made.append((target, name, vars(target).get(name, _ABSENT), value))
        setattr(target, name, value)

    def undo(self) -> None:
        """A patch that someone has since wrapped or replaced stays, since theirs would go too."""
        while self._made:
            target, name, before, value = self._made.pop()
            if vars(target).get(name) is not value:
                continue
            if before is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, before)
