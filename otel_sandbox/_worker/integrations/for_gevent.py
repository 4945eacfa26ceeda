"""Children of gevent's `subprocess`."""

from __future__ import annotations

from typing import Final

from otel_sandbox._worker.integrations.green_subprocess import hook_popen

HOOKS: Final = {"gevent.subprocess": hook_popen}
