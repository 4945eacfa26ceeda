"""Children of eventlet's `subprocess`, and what passes through their pipes."""

from __future__ import annotations

from types import ModuleType
from typing import Final

from otel_sandbox._worker.hooks import Hooks, require
from otel_sandbox._worker.integrations.for_gevent import hook_popen
from otel_sandbox._worker.integrations.for_pipes import hook_copies


def _hook_files(hooks: Hooks, module: ModuleType) -> None:
    hook_copies(hooks, require(module, "_original_os"), read="read", write="write")


HOOKS: Final = {"eventlet.green.subprocess": hook_popen, "eventlet.greenio.py3": _hook_files}
