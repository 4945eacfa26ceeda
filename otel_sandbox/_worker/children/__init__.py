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
    from otel_sandbox._worker.children import (
        child,
        for_asyncio,
        for_multiprocessing,
        for_os_system,
        for_subprocess,
        system_calls,
    )
    from otel_sandbox._worker.children.imports import AfterImport

    system_calls.install(patches)
    for_subprocess.install(patches)
    for_os_system.install(patches)
    hooks = for_asyncio.HOOKS | for_multiprocessing.HOOKS
    imports = AfterImport({name: functools.partial(hook, patches) for name, hook in hooks.items()})
    atexit.register(child.release_all)
    patches.on_undo(child.release_all)
    patches.on_undo(imports.remove)
    patches.on_undo(lambda: atexit.unregister(child.release_all))
