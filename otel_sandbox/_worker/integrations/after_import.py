"""Patching a module once the program has imported it, so that we need not import it ourselves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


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
