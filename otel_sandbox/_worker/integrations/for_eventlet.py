"""Children of eventlet's `subprocess`."""

from __future__ import annotations

from typing import Final

from otel_sandbox._worker.integrations.green_subprocess import hook_popen

HOOKS: Final = {"eventlet.green.subprocess": hook_popen}
