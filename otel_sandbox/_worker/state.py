"""The settings in force in this process, and the redactor that follows from them."""

from __future__ import annotations

import os
from typing import Final

from otel_sandbox import _settings
from otel_sandbox._settings import Settings
from otel_sandbox._text.redact import Redactor, redactor_for
from otel_sandbox._worker.faults import warn

installed_settings: Settings | None = None
# Secret variables for the redactor, which may be gone from `os.environ` before it is next used.
new_secrets: Final[set[tuple[str, str]]] = set()
_redactor: tuple[Settings, Redactor] | None = None


def settings() -> Settings:
    return installed_settings or _settings.load(os.environ, warn=warn)


def redactor() -> Redactor:
    global _redactor
    current = settings()
    if _redactor is None or _redactor[0] != current:
        _redactor = (current, redactor_for(current, os.environ))
    else:
        _redactor[1].learn(os.environ)
    for name, value in new_secrets.copy():
        _redactor[1].learn({name: value})
        new_secrets.discard((name, value))
    return _redactor[1]
