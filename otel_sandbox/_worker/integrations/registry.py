"""The integrations, and how each is installed: whole or not at all, when its library is imported.

Most of those for harnesses stand on the public API, as other packages' do. One of ours that is
named `x` is then `integration` in `otel_sandbox._integrations.for_x`. One that must reach deeper is
the module `for_x` beside this file. Its `HOOKS` maps the name of each module that it patches to a
function of a `Hooks` and that module.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Final, NamedTuple

from otel_sandbox._settings import Settings
from otel_sandbox._worker import faults
from otel_sandbox._worker.hooks import AfterImport, Hooks, ShapeError, active
from otel_sandbox._worker.patches import Patches

if TYPE_CHECKING:
    from otel_sandbox._worker.integrations.declared import Integration

_GROUP: Final = "otel_sandbox.integrations"

_Hook = Callable[[Hooks, ModuleType], None]


class Entry(NamedTuple):
    name: str
    library: str  # the top-level module whose import loads it; for another package's, not known yet
    tested_with: str = ""
    unseen: str = ""  # what is lost without it
    # Modules that load it instead. One of them imports `library`, and is only half made by then.
    loaded_by: tuple[str, ...] = ()
    source: str = ""  # `module:name` of its `Integration`, if it stands on the public API
    declared: Integration | None = None

    def resolved(self) -> Entry:
        """With what its `Integration` says, if it has one. That imports its own module."""
        if self.declared or not self.source:
            return self
        from otel_sandbox._worker.integrations.declared import Integration

        module, _, name = self.source.partition(":")
        found = functools.reduce(getattr, name.split(".") if name else (), import_module(module))
        if not isinstance(found, Integration):
            raise ShapeError(f"{self.source} is not an Integration")
        return self._replace(
            library=found.library,
            tested_with=found.tested_with,
            unseen=found.unseen,
            declared=found,
        )

    def explain(self, error: BaseException) -> str:
        why = str(error) if isinstance(error, ShapeError) else f"{type(error).__name__}: {error}"
        why = " ".join(why.split())
        if self.source and not self.declared:
            return f"cannot be loaded ({why}), and is skipped"
        return f"does not fit ({why}; tested with {self.tested_with}). Not seen: {self.unseen}"


def _public(name: str, library: str) -> Entry:
    return Entry(name, library, source=f"otel_sandbox._integrations.for_{name}:integration")


_PYTHON: Final = "Python 3.10 to 3.15"
# `os` is first, since `subprocess` keeps a reference to `os.waitpid`.
INTEGRATIONS: Final = (
    Entry("os", "os", _PYTHON, "os.system, children's resource use, and who killed a child"),
    Entry("subprocess", "subprocess", _PYTHON, "children of subprocess and of asyncio"),
    Entry("pipes", "os", _PYTHON, "what the worker reads from its children, and sessions"),
    Entry("asyncio", "asyncio", _PYTHON, "asyncio's deadlines, and its children's ends on time"),
    Entry("anyio", "anyio", "anyio 4.16", "that a child was stopped for one of its deadlines"),
    Entry("uvloop", "uvloop", "uvloop 0.24", "children of uvloop"),
    Entry("multiprocessing", "multiprocessing", _PYTHON, "children of multiprocessing"),
    Entry(
        "pools",
        "multiprocessing",
        _PYTHON,
        "which calls a pool's dead worker has failed",
        loaded_by=("concurrent.futures.process", "multiprocessing.pool"),
    ),
    Entry("gevent", "gevent", "gevent 26.9", "children of its subprocess module"),
    Entry("eventlet", "eventlet", "eventlet 0.41", "children of its subprocess module"),
    Entry("threads", "concurrent.futures.thread", _PYTHON, "which call a thread pool's job is for"),
    Entry("logging", "logging", _PYTHON, "log records, but for the lines that they print"),
    _public("inspect", "inspect_ai"),
    _public("minisweagent", "minisweagent"),
    _public("swerex", "swerex"),
    Entry("jupyter", "jupyter_client", "jupyter_client 8.10", "its cells"),
    Entry("agentix", "agentix", "Agentix 0.2.6", "its worker and its remote calls"),
    _public("grapharc", "grapharc"),
    _public("harbor", "harbor"),
    _public("verifiers", "verifiers"),
    _public("e2b", "e2b"),
    _public("docker", "docker"),
    _public("openhands", "openhands.sdk"),
    _public("openinference", "openinference.instrumentation.langchain"),
)


def entries() -> list[Entry]:
    """Ours, and then other packages'. Of two with one name, the first stands."""
    found = {entry.name: entry for entry in INTEGRATIONS}
    for name, source in _entry_points():
        found.setdefault(name, Entry(name, "", source=source))
    return list(found.values())


def _entry_points() -> Iterator[tuple[str, str]]:
    """Not through `importlib.metadata`, which would add a tenth to the time of `install()`."""
    for folder in sys.path:
        try:
            names = sorted(os.listdir(folder or "."))
        except (OSError, TypeError, ValueError):
            continue
        for name in names:
            if isinstance(name, str) and name.endswith((".dist-info", ".egg-info")):
                yield from _listed_in(os.path.join(folder, name, "entry_points.txt"))


def _listed_in(path: str) -> Iterator[tuple[str, str]]:
    try:
        with open(path, "rb", buffering=0) as file:
            section = file.read().partition(f"[{_GROUP}]".encode())[2].partition(b"\n[")[0]
    except OSError:
        return
    for line in section.decode(errors="replace").splitlines():
        name, is_entry, source = line.strip().partition("=")
        if is_entry and not name.startswith("#"):
            yield name.strip().lower(), source.partition("[")[0].replace(" ", "")


def is_disabled(entry: Entry, settings: Settings) -> bool:
    name = entry.name
    return name in settings.disable or (name == "logging" and not settings.logging)


def unknown_names(disable: Sequence[str], entries: Sequence[Entry]) -> Iterator[str]:
    """A message for each. The other names still count."""
    known = [entry.name for entry in entries]
    for name in disable:
        if name not in known:
            yield f"there is no integration {name!r} to disable: use {', '.join(known)}"


def install(patches: Patches, settings: Settings) -> None:
    known = entries()
    for message in unknown_names(settings.disable, known):
        faults.warn(message)
    imports = AfterImport()
    patches.on_undo(imports.remove)
    for entry in known:
        if not is_disabled(entry, settings):
            installer = _Installer(entry, imports)
            patches.on_undo(installer.remove)
            installer.start()


class _Installer:
    """A library's modules may be imported far apart. If one does not fit, all are restored."""

    def __init__(self, entry: Entry, imports: AfterImport) -> None:
        self.name = entry.name
        self.is_removed = False
        self._entry = entry
        self._imports = imports
        self._patches = Patches()

    def start(self) -> None:
        try:
            if not self._entry.library:
                self._entry = self._entry.resolved()
        except (Exception, SystemExit) as error:
            self._does_not_fit(error)
            return
        for name in self._entry.loaded_by or [self._entry.library]:
            self._after_import(name, self._load)

    def _after_import(self, name: str, hook: _Hook) -> None:
        self._imports.add(name, functools.partial(self._apply, hook))

    def _load(self, _: Hooks, library: ModuleType) -> None:
        if self.name in active:
            return
        active.add(self.name)
        self._entry = self._entry.resolved()
        hooks, optional = _hooks(self._entry, self)
        for name, hook in hooks.items():
            # A module that has been renamed would be waited for in silence. Deeper ones are left
            # to `doctor`, since looking for a module imports its parent.
            parent = name.rpartition(".")[0]
            is_due = name not in sys.modules and name not in optional and parent in sys.modules
            if is_due and not find_spec(name):
                raise ShapeError(f"there is no module {name}")
            self._after_import(name, hook)

    def _apply(self, hook: _Hook, module: ModuleType) -> None:
        if self.is_removed:
            return
        try:
            hooks = Hooks()
            hook(hooks, module)
            for replacement in hooks.replacements:
                self.patch(*replacement)
        except Exception as error:
            self._does_not_fit(error)

    def patch(self, target: object, name: str, value: object) -> None:
        if not self.is_removed:
            self._patches.set_with_copies(target, name, value)

    def _does_not_fit(self, error: BaseException) -> None:
        already_told = self.is_removed
        self.remove()
        faults.raise_if_the_programs(error)
        if not already_told:
            self.warn(self._entry.explain(error))

    def skip(self, why: str) -> None:
        if not self.is_removed:
            self.remove()
            self.warn(f"{why}, and is skipped from now on. Not seen: {self._entry.unseen}")

    def warn(self, what: str) -> None:
        faults.warn(f"the {self.name} integration {what}")

    def remove(self) -> None:
        self.is_removed = True
        active.discard(self.name)
        self._patches.undo()


def _hooks(entry: Entry, installer: _Installer) -> tuple[Mapping[str, _Hook], Collection[str]]:
    """By module, and the modules that may be missing."""
    if entry.declared is None:
        return import_module(f"{__package__}.for_{entry.name}").HOOKS, ()
    from otel_sandbox._worker.integrations.declared import hooks_of

    return hooks_of(entry.declared, installer)


def check(entry: Entry) -> str | None:
    """Why it does not fit, or None. This imports the library, and patches nothing."""
    imports = AfterImport()
    imports.remove()
    try:
        entry = entry.resolved()
        import_module(entry.library)
        hooks, optional = _hooks(entry, _Installer(entry, imports))
        for name, hook in hooks.items():
            try:
                module = import_module(name)
            except ModuleNotFoundError as error:
                if name not in optional and (error.name or "").partition(".")[0] == entry.library:
                    raise
                continue  # Or it needs an extra that is not installed, so nothing can use it.
            hook(Hooks(), module)
    except (Exception, SystemExit) as error:
        return entry.explain(error)
    return None
