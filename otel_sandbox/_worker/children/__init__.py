"""Hooks that give every child of the worker a span, a channel and an exit event.

`child` is what they share. `system_calls` learns how children end and who signalled them. The
`for_*` modules see them start, and report them as their owner's wait returns.
"""

from __future__ import annotations

import atexit
import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otel_sandbox._worker.patches import Patches


def install(patches: Patches) -> None:
    from otel_sandbox._worker.children import for_os_system, for_subprocess, system_calls

    system_calls.install(patches)
    for_subprocess.install(patches)
    for_os_system.install(patches)
    patches.set(_Lifetime(patches), "installed", True)


class _Lifetime:
    """The hooks that are not attributes. Undoing the patch that sets `installed` removes them."""

    def __init__(self, patches: Patches) -> None:
        from otel_sandbox._worker.children import child, for_asyncio, for_multiprocessing
        from otel_sandbox._worker.children.imports import AfterImport

        hooks = for_asyncio.HOOKS | for_multiprocessing.HOOKS
        self._imports = AfterImport({m: functools.partial(f, patches) for m, f in hooks.items()})
        self._release = child.release_all
        atexit.register(self._release)

    def __delattr__(self, name: str) -> None:
        atexit.unregister(self._release)
        self._imports.remove()
        self._release()
