"""Replaces secrets in strings, attributes and arguments. Importing this is cheap.

`Redactor` is the way in. It asks `finder`, which scans a text once for the clues of these rules:

- `known_values`: the values of secret variables, wherever they stand.
- `shapes`: tokens of a known form, and credentials in URLs and headers.
- `private_keys`: the rows of a PEM key.
- `named_values`: a value beside a secret's name, as in `DB_PASSWORD=tiger`.
- `commands`: passwords in a program's arguments, as in `mysql -pX`.
- `user_patterns`: the matches of `REDACT_PATTERNS`.

`names` says which names are secrets', and `masking` replaces what was found. Output goes through
`finder.StreamRedactor`, since a secret there may lie across a pause or across lines.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final

from otel_sandbox._decode import printable
from otel_sandbox._settings import Settings
from otel_sandbox._text.redact.masking import REDACTED, masked
from otel_sandbox._text.redact.names import is_secret_key, secret_variables, secrets_in

if TYPE_CHECKING:
    from otel_sandbox._text.redact.finder import SecretFinder

__all__ = ["REDACTED", "Redactor", "masked", "redactor_for", "secret_variables"]

# Far beyond real attributes, and far within the interpreter's recursion limit.
_DEEPEST: Final = 32
_CONTAINERS: Final = (dict, list, tuple, set, frozenset, Mapping)
# Spans and events repeat a few short names and values. This many, this long, are remembered.
_REMEMBERED: Final = 1024
_REMEMBERED_LENGTH: Final = 128


class Redactor:
    """Knows the secrets of `environ`, the usual formats, and the user's patterns and names."""

    finder: SecretFinder | None

    def __init__(
        self, environ: Mapping[str, str], patterns: Sequence[str] = (), names: Sequence[str] = ()
    ) -> None:
        from otel_sandbox._text.redact.finder import SecretFinder

        self.finder = SecretFinder(patterns)
        self._patterns = set(patterns)
        self._names = tuple(names)
        self._harmless: set[str] = set()
        self.learn(environ)

    def learn(self, environ: Mapping[str, str], names: Collection[str] = ()) -> None:
        """Adds the secrets of another environment, which may have `names` of its own."""
        if self.finder is None:
            return
        names = (*self._names, *names)
        self.learn_values(secret_variables(environ, names).items(), names)

    def learn_values(
        self, variables: Iterable[tuple[str, str]], names: Collection[str] | None = None
    ) -> None:
        """Adds names and values. Without `names`, each value is a secret whatever its name."""
        if self.finder is not None and self.finder.learn(
            (name, secret)
            for name, value in variables
            for secret in secrets_in(name, value, (name,) if names is None else names)
        ):
            # A new set, so that a thread which is in `text` now adds to the old one.
            self._harmless = set()

    def add_patterns(self, patterns: Collection[str]) -> None:
        """Those of another worker."""
        if self.finder is not None and (new := set(patterns) - self._patterns):
            self._patterns |= new
            self.finder.add_patterns(sorted(new))
            self._harmless = set()

    def text(self, text: str) -> str:
        harmless = self._harmless
        if text in harmless:
            return text
        data = printable(text).encode()
        redacted = self._bytes(data)
        if redacted is not data:
            return redacted.decode()
        if len(text) <= _REMEMBERED_LENGTH:
            if len(harmless) >= _REMEMBERED:
                harmless.clear()
            harmless.add(text)
        return text

    def attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return self._mapping(attributes, False, (id(attributes),))

    def arguments(self, argv: Sequence[str]) -> list[str]:
        from otel_sandbox._text.redact import commands

        return [self.script(word) for word in commands.masked_arguments(argv)]

    def script(self, text: str) -> str:
        """For a shell's text, in which a secret's value ends where its word does."""
        from otel_sandbox._text.redact import commands

        return commands.masked_script(self.text(text))

    def _bytes(self, data: bytes) -> bytes:
        if self.finder is None:
            return data
        if b"\x1b" in data:  # a colour code inside a secret must not hide it
            from otel_sandbox._text.cleaning import without_escapes

            plain = without_escapes(data)
            if spans := self.finder.find(plain)[0]:
                return masked(plain, spans)
        spans, _ = self.finder.find(data)
        return masked(data, spans) if spans else data

    def _value(self, value: Any, secret: bool, parents: tuple[int, ...]) -> Any:
        if isinstance(value, str):
            return REDACTED if secret else self.text(value)
        if value is None or isinstance(value, bool):
            return value
        if not isinstance(value, int) and isinstance(value, _CONTAINERS):
            if id(value) in parents or len(parents) >= _DEEPEST:
                return "..."
            return self._container(value, secret, (*parents, id(value)))
        if secret:
            return REDACTED
        return self._bytes(bytes(value)) if isinstance(value, (bytes, bytearray)) else value

    def _container(self, items: Iterable[Any], secret: bool, parents: tuple[int, ...]) -> Any:
        if isinstance(items, Mapping):
            return self._mapping(items, secret, parents)
        values = [self._value(item, secret, parents) for item in items]
        return tuple(values) if isinstance(items, tuple) else values

    def _mapping(
        self, items: Mapping[Any, Any], secret: bool, parents: tuple[int, ...]
    ) -> dict[Any, Any]:
        redacted = {}
        for key, value in items.items():
            if isinstance(key, str):
                redacted[self.text(key)] = self._value(value, secret or is_secret_key(key), parents)
            else:
                redacted[key] = self._value(value, secret, parents)
        return redacted


class _NoRedactor(Redactor):
    def __init__(self) -> None:
        self.finder = None

    def text(self, text: str) -> str:
        return text

    def attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return dict(attributes)

    def arguments(self, argv: Sequence[str]) -> list[str]:
        return list(argv)

    def script(self, text: str) -> str:
        return text


def redactor_for(settings: Settings, environ: Mapping[str, str]) -> Redactor:
    if not settings.redact:
        return _NoRedactor()
    return Redactor(environ, settings.redact_patterns, settings.redact_env)
