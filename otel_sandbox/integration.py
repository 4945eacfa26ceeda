"""What an integration of a harness or a sandbox client is made of. See docs/integrations.md.

An `Integration` says which functions to wrap. Its hooks tell what those do with `sample`,
`tool_use` and `command`, each of which joins what is open or watched already. None of them raises
for a value's size or type.
"""

from otel_sandbox._worker.integrations.declared import Integration
from otel_sandbox._worker.integrations.harness import (
    Call,
    Command,
    Sample,
    command,
    helpers,
    sample,
    tool_use,
)

__all__ = ["Call", "Command", "Integration", "Sample", "command", "helpers", "sample", "tool_use"]
