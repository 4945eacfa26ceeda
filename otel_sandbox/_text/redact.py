"""Removes secrets from text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from otel_sandbox._settings import Settings


def secret_variables(environ: Mapping[str, str], names: Sequence[str] = ()) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if name in names or (len(value) >= 8 and re.search("TOKEN|SECRET|PASSWORD|_KEY$", name))
    }


class Redactor:
    def __init__(
        self, environ: Mapping[str, str], patterns: Sequence[str] = (), names: Sequence[str] = ()
    ) -> None:
        self._names = names
        self._values: set[str] = set()
        self.learn(environ)

    def learn(self, environ: Mapping[str, str]) -> None:
        self._values.update(filter(None, secret_variables(environ, self._names).values()))

    def text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, "[REDACTED]")
        return text

    def attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {k: self.text(v) if isinstance(v, str) else v for k, v in attributes.items()}

    def arguments(self, argv: Sequence[str]) -> list[str]:
        return [self.text(word) for word in argv]


class _Off(Redactor):
    def learn(self, environ: Mapping[str, str]) -> None:
        pass


def redactor_for(settings: Settings, environ: Mapping[str, str]) -> Redactor:
    if not settings.redact:
        return _Off({})
    return Redactor(environ, settings.redact_patterns, settings.redact_env)
