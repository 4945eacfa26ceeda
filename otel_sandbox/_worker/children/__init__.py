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
    from otel_sandbox._worker.children import child
    from otel_sandbox._worker.integrations import for_asyncio, for_multiprocessing, for_subprocess
    from otel_sandbox._worker.integrations.after_import import AfterImport
    from otel_sandbox._worker.integrations.for_os import system, system_calls

    system_calls.install(patches)
    for_subprocess.install(patches)
    system.install(patches)
    hooks = for_asyncio.HOOKS | for_multiprocessing.HOOKS
    imports = AfterImport({name: functools.partial(hook, patches) for name, hook in hooks.items()})
    atexit.register(child.release_all)
    patches.on_undo(child.release_all)
    patches.on_undo(imports.remove)
    patches.on_undo(lambda: atexit.unregister(child.release_all))
