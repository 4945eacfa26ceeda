"""Imports what is otherwise imported on first use, while the program can still read our files."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any, Final

from otel_sandbox._worker import installed, state
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.patches import Patches

_LOSING_ACCESS: Final = ("setuid", "seteuid", "setreuid", "setresuid", "chroot")
_OUR_PACKAGES: Final = ("_worker", "_text", "_diagnosis", "_process")
_OTHERS: Final = (
    *("ast", "ctypes", "json", "tempfile", "unicodedata", "urllib.parse"),
    *("encodings.unicode_escape", "opentelemetry.trace.propagation.tracecontext"),
    *(f"multiprocessing.{name}" for name in ("popen_fork", "reduction", "connection")),
)


def public_names() -> None:
    """With no descriptor to spare, importing one of them would raise in the program's own line."""
    for name in ("tool_call", "rollout", "tools.command", "tools.function"):
        import_module(f"otel_sandbox._worker.{name}")


def before_access_is_lost(patches: Patches) -> None:
    """Not at once, since it would add half a second to every `install`."""

    def preloading(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with contained:
                if installed.live_session() is not None:  # not in a fork that is about to exec
                    _preload()
            return function(*args, **kwargs)

        return call

    for name in _LOSING_ACCESS:
        if hasattr(os, name):
            patches.set(os, name, preloading(getattr(os, name)))


@functools.cache
def _preload() -> None:
    import pkgutil

    installed.tracer()
    state.redactor().text("password = x")  # which loads the scanning libraries
    for name in _OTHERS:
        import_module(name)
    for name in _OUR_PACKAGES:
        package = import_module(f"otel_sandbox.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            # Those need the SDK's optional parts, and are imported at start-up if at all.
            if not module.name.startswith("otel_sandbox._worker.sdk."):
                import_module(module.name)
