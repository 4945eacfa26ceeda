"""Patching a module once the program has imported it, so that we need not import it ourselves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from otel_sandbox._worker.faults import contained


class AfterImport:
    """A finder that leaves the finding to the others, and runs a hook after the module's code."""

    def __init__(self, hooks: Mapping[str, Callable[[ModuleType], None]]) -> None:
        self._hooks = {name: hook for name, hook in hooks.items() if name not in sys.modules}
        if self._hooks:
            sys.meta_path.insert(0, self)
        for name in hooks.keys() - self._hooks.keys():
            with contained:
                __import__(name)  # waits, if another thread is in the middle of importing it
                hooks[name](sys.modules[name])

    def remove(self) -> None:
        self._hooks = {}
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Taken out while the others look, since one of them may ask every finder in its turn.
        hook = self._hooks.pop(name, None)
        if hook is None:
            return None
        try:
            for finder in list(sys.meta_path):
                spec = (
                    finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                )
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec, hook)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._hooks[name] = hook


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec, hook: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        with contained:
            self._hook(module)
