"""The bridge from the `logging` module to the journal.

`hooks` sees records on their way to the program's handlers, `handler_lookup` reads where they are
going, `record_dispatch` sends each one once, and `fields` says what it holds.
"""

from __future__ import annotations

from otel_sandbox._settings import Settings
from otel_sandbox._worker.patches import Patches


def install(patches: Patches, settings: Settings) -> None:
    if settings.logging:
        from otel_sandbox._worker.integrations.for_logging import hooks

        hooks.install(patches)
