"""Children of gevent's `subprocess`, and what passes through their pipes."""

from __future__ import annotations

from types import ModuleType
from typing import Final

from otel_sandbox._worker.hooks import Hooks
from otel_sandbox._worker.integrations.for_pipes import hook_copies
from otel_sandbox._worker.integrations.green_subprocess import hook_popen


def _hook_files(hooks: Hooks, module: ModuleType) -> None:
    hook_copies(hooks, module, read="_read", write="_write")


HOOKS: Final = {"gevent.subprocess": hook_popen, "gevent._fileobjectposix": _hook_files}
