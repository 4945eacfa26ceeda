"""The functions of `os` that start, signal and reap children."""

from otel_sandbox._worker.integrations.for_os.system_calls import hook_os

HOOKS = {"os": hook_os}
