"""The integrations, and how each is installed: whole or not at all, when its library is imported.

The one named `x` is the module `for_x`. Its `HOOKS` maps the name of each module that it patches to
a function of a `Hooks` and that module.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Final, NamedTuple

from otel_sandbox._settings import Settings
from otel_sandbox._worker import faults
from otel_sandbox._worker.integrations.after_import import AfterImport
from otel_sandbox._worker.integrations.hooks import Hooks, ShapeError, active
from otel_sandbox._worker.patches import Patches


class Integration(NamedTuple):
    name: str
    library: str  # the top-level module whose import loads it
    tested_with: str
    unseen: str  # what is lost without it
    # Modules that load it instead. One of them imports `library`, and is only half made by then.
    loaded_by: tuple[str, ...] = ()

    def load(self) -> Mapping[str, Callable[[Hooks, ModuleType], None]]:
        module = import_module(f"{__package__}.for_{self.name}")
        return dict(module.HOOKS)

    def explain(self, error: Exception) -> str:
        why = str(error) if isinstance(error, ShapeError) else f"{type(error).__name__}: {error}"
        return f"does not fit ({why}; tested with {self.tested_with}). Not seen: {self.unseen}"


_PYTHON: Final = "Python 3.10 to 3.15"
# `os` is first, since `subprocess` keeps a reference to `os.waitpid`.
INTEGRATIONS: Final = (
    Integration("os", "os", _PYTHON, "os.system, children's resource use, and who killed a child"),
    Integration("subprocess", "subprocess", _PYTHON, "children of subprocess and of asyncio"),
    Integration("pipes", "os", _PYTHON, "what the worker reads from its children, and sessions"),
    Integration(
        "asyncio", "asyncio", _PYTHON, "asyncio's deadlines, and its children's ends on time"
    ),
    Integration(
        "anyio", "anyio", "anyio 4.16", "that a child was stopped for one of its deadlines"
    ),
    Integration("uvloop", "uvloop", "uvloop 0.24", "children of uvloop"),
    Integration("multiprocessing", "multiprocessing", _PYTHON, "children of multiprocessing"),
    Integration(
        "pools",
        "multiprocessing",
        _PYTHON,
        "which calls a pool's dead worker has failed",
        loaded_by=("concurrent.futures.process", "multiprocessing.pool"),
    ),
    Integration("gevent", "gevent", "gevent 26.9", "children of its subprocess module"),
    Integration("eventlet", "eventlet", "eventlet 0.41", "children of its subprocess module"),
    Integration(
        "threads", "concurrent.futures.thread", _PYTHON, "which call a thread pool's job is for"
    ),
    Integration("logging", "logging", _PYTHON, "log records, but for the lines that they print"),
    Integration("inspect", "inspect_ai", "Inspect 0.3.298", "its samples, tool calls and `exec`"),
    Integration("minisweagent", "minisweagent", "mini-swe-agent 2.4.6", "its runs and actions"),
    Integration("swerex", "swerex", "SWE-ReX 1.4.0", "its actions and commands"),
    Integration("jupyter", "jupyter_client", "jupyter_client 8.10", "its cells"),
    Integration("agentix", "agentix", "Agentix 0.2.6", "its worker and its remote calls"),
    Integration("grapharc", "grapharc", "GraphARC 0.1.7", "its runs and tool calls"),
)


def is_disabled(integration: Integration, settings: Settings) -> bool:
    name = integration.name
    return name in settings.disable or (name == "logging" and not settings.logging)


def unknown_names(disable: Sequence[str]) -> Iterator[str]:
    """A message for each. The other names still count."""
    known = [integration.name for integration in INTEGRATIONS]
    for name in disable:
        if name not in known:
            yield f"there is no integration {name!r} to disable: use {', '.join(known)}"


def install(patches: Patches, settings: Settings) -> None:
    for message in unknown_names(settings.disable):
        faults.warn(message)
    imports = AfterImport()
    patches.on_undo(imports.remove)
    for integration in INTEGRATIONS:
        if not is_disabled(integration, settings):
            installer = _Installer(integration, imports)
            patches.on_undo(installer.remove)
            for name in integration.loaded_by or [integration.library]:
                installer.after_import(name, installer.load)


class _Installer:
    """A library's modules may be imported far apart. If one does not fit, all are restored."""

    def __init__(self, integration: Integration, imports: AfterImport) -> None:
        self._integration = integration
        self._imports = imports
        self._patches = Patches()
        self._removed = False

    def after_import(self, name: str, hook: Callable[[Hooks, ModuleType], None]) -> None:
        self._imports.add(name, functools.partial(self._apply, hook))

    def load(self, _: Hooks, library: ModuleType) -> None:
        if self._integration.name in active:
            return
        active.add(self._integration.name)
        for name, hook in self._integration.load().items():
            # A module that has been renamed would be waited for in silence. Deeper ones are left
            # to `doctor`, since looking for a module imports its parent.
            parent = name.rpartition(".")[0]
            if name not in sys.modules and parent in sys.modules and not find_spec(name):
                raise ShapeError(f"there is no module {name}")
            self.after_import(name, hook)

    def _apply(self, hook: Callable[[Hooks, ModuleType], None], module: ModuleType) -> None:
        if self._removed:
            return
        try:
            hooks = Hooks()
            hook(hooks, module)
            for owner, name, value in hooks.replacements:
                self._patches.set_with_copies(owner, name, value)
        except Exception as error:
            already_told = self._removed
            self.remove()
            faults.raise_if_the_programs(error)
            if not already_told:
                faults.warn(
                    f"the {self._integration.name} integration {self._integration.explain(error)}"
                )

    def remove(self) -> None:
        self._removed = True
        active.discard(self._integration.name)
        self._patches.undo()


def check(integration: Integration) -> str | None:
    """Why it does not fit, or None. This imports the library, and patches nothing."""
    try:
        import_module(integration.library)
        for name, hook in integration.load().items():
            try:
                module = import_module(name)
            except ModuleNotFoundError as error:
                if (error.name or "").partition(".")[0] == integration.library:
                    raise
                continue  # It needs an extra that is not installed, so nothing can use it.
            hook(Hooks(), module)
    except Exception as error:
        return integration.explain(error)
    return None
