"""The bridge from the `logging` module to the journal.

`wrappers` sees records on their way to the program's handlers, `handler_lookup` reads where they
are going, `record_dispatch` sends each one once, `fields` says what it holds, and `masks` what
the program has hidden of that.
"""

from otel_sandbox._worker.integrations.for_logging.wrappers import hook_logging

HOOKS = {"logging": hook_logging}
