"""The functions of `os` that start, signal and reap children."""

from otel_sandbox._worker.integrations.for_os.system_calls import hook_os, hook_pty

HOOKS = {"os": hook_os, "pty": hook_pty}
