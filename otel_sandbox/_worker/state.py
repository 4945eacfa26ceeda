"""The settings in force in this process, and the redactor that follows from them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

from otel_sandbox import _settings
from otel_sandbox._settings import Settings
from otel_sandbox._text.redact import Redactor, redactor_for, secret_memory
from otel_sandbox._worker.faults import warn

installed_settings: Settings | None = None
# Secret variables for the redactor, which may be gone from `os.environ` before it is next used.
_new_secrets = secret_memory.SecretMemory()
# Gives the secrets that children have set, if there are new ones. A session replaces it.
secrets_of_children: Callable[[], Mapping[str, str]] = dict
_redactor: tuple[Settings, Redactor] | None = None


def settings() -> Settings:
    return installed_settings or _settings.load(os.environ, warn=warn)


def add_secrets(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        with secret_memory.lock:
            _new_secrets.add(name, value)


def redactor() -> Redactor:
    global _redactor, _new_secrets
    current = settings()
    if _redactor is None or _redactor[0] != current:
        _redactor = (current, redactor_for(current, os.environ))
    else:
        _redactor[1].learn(os.environ)
    with secret_memory.lock:
        if _new_secrets:
            new, _new_secrets = _new_secrets, secret_memory.SecretMemory()
            _redactor[1].learn_values(new, current.redact_env)
        if of_children := secrets_of_children():
            _redactor[1].learn_values(secret_memory.unpacked(of_children), current.redact_env)
    return _redactor[1]
