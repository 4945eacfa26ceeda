"""Which variables, keys and flags hold secrets, going by their names."""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Collection, Mapping
from typing import Final

# A shorter value would be found all over ordinary text.
SHORTEST_SECRET: Final = 8
# But for one that mixes letters with digits or signs, as `hunter2` does.
_SHORT_PASSWORD: Final = re.compile(r"(?=.*[A-Za-z])(?=.*[\d!@#$%^&*?])\S{6,7}")

# These count at the end of a word too, as in PGPASSWORD.
_SECRET_ENDINGS: Final = ("token", "secret", "password", "passwd", "passphrase", "apikey")
_SECRET_WORDS: Final = frozenset(
    ("auth", "authorization", "cookie", "credential", "credentials", "jwt", "pat", "secrets")
)
# Secret in a variable's name, but common in other senses among attributes and flags.
_VARIABLE_WORDS: Final = frozenset(("key", "keys", "pass", "psk", "pwd", "pw", "salt", "webhook"))
KINDS_OF_KEY: Final = frozenset(
    ("access", "account", "api", "encryption", "license", "master", "private", "secret", "signing")
)
# Before "key", these words mean a key to look something up by.
_LOOKUP_KEY: Final = (
    "cache|dedup|foreign|group|hash|host|idempotency|index|lock|lookup|message|object|partition"
    "|primary|restore|routing|row|s3|shard|sort|unique|websocket"
)
# After a secret's name, these words mean something that is derived from it or describes it.
_DERIVED: Final = (
    "address|arn|checksum|commit|digest|error|exception|fingerprint|hash|ids|md|ref|sha|uid|uuid"
    "|version"
)
# As the last word, these make it a setting about a secret: TOKEN_FILE, SSH_AUTH_SOCK.
_ABOUT_A_SECRET: Final = re.compile(
    "algorithm|backend|dir|domain|enabled|endpoint|file|header|helper|host|id|issuer|method|mode"
    "|model|name|path|prefix|provider|region|scheme|sock|socket|store|type|uri|url|user|username"
)
_PASSWORD: Final = re.compile(
    r"(?:password|passwd|pass_?phrase|secret|(?:\b|_)(?:pwd|psk)|_pw"
    r"|(?:db|user|admin|root|smtp|mail|ftp|ssh|sql|pg|redis|proxy|auth|wifi|store|key)_?pass"
    r"|(?:api|secret|secret_access)_?key|(?:access|api|auth|refresh)_?token)$"
)
# The working folder, sudo's rule, and switches: `ask_password`, `hasSecret`.
_NO_PASSWORD: Final = re.compile(
    r"(?:PWD|NOPASSWD)$|-*(?i:no|is|has|use|ask|show|hide|needs?|requires?)(?:[_-]|[A-Z][a-z])"
)
_WORD: Final = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
FILE_PATH: Final = re.compile(r"(?:~|\.\.?)?/[\w/-]*\.[\w./-]+")
_OTLP_HEADERS: Final = re.compile(r"OTEL_EXPORTER_OTLP_(?:\w+_)?HEADERS")
_URL_PASSWORD: Final = re.compile(r"://[^\s/:@]*:([^\s/]+)@")


class Kind(enum.Enum):
    """What a name in a text says of the value beside it."""

    PASSWORD = enum.auto()  # people choose its value, which may be a word and a number
    TOKEN = enum.auto()
    PERHAPS = enum.auto()  # `stripe_key`, `token_2`
    BARE_KEY = enum.auto()


def secret_variables(environ: Mapping[str, str], names: Collection[str] = ()) -> dict[str, str]:
    """The variables whose values are secrets or hold some. `names` count whatever they hold."""
    # Decoding `os.environ` takes far longer than seeing that it has not changed.
    encoded = getattr(environ, "_data", None) if environ is os.environ else None
    if encoded is not None:
        return dict(_secret_variables_of_process(tuple(encoded.copy().items()), tuple(names)))
    return {name: value for name, value in environ.items() if secrets_in(name, value, names)}


@functools.lru_cache(maxsize=2)
def _secret_variables_of_process(
    encoded: tuple[tuple[bytes, bytes], ...], names: tuple[str, ...]
) -> dict[str, str]:
    return secret_variables({os.fsdecode(k): os.fsdecode(v) for k, v in encoded}, names)


def secrets_in(name: str, value: str, names: Collection[str] = ()) -> list[str]:
    """The secrets in one variable: its value, or the parts of it that are credentials."""
    value = value.strip()
    named = [value] if value and name.upper() in map(str.upper, names) else []
    if len(value) < SHORTEST_SECRET:
        return [value] if _SHORT_PASSWORD.fullmatch(value) and is_password(name) else named
    found = []
    if is_secret_variable(name) and not FILE_PATH.fullmatch(value):
        found.append(value)
    if _OTLP_HEADERS.fullmatch(name):
        for header in value.split(","):
            for form in _plain_and_decoded(header.partition("=")[2].strip()):
                found += (form, form.rpartition(" ")[2])  # with and without "Bearer"
    if "@" in value:
        # A proxy's URL may lack its scheme.
        url = f"://{value}" if name.lower().endswith("_proxy") else value
        for password in _URL_PASSWORD.findall(url):
            found += _plain_and_decoded(password)
    return named + [secret for secret in found if len(secret) >= SHORTEST_SECRET]


@functools.lru_cache(maxsize=1024)
def is_password(name: str) -> bool:
    """Whether this name holds a credential and hardly ever anything else, as `token` may."""
    is_named = name == "--pass" or _PASSWORD.search("_".join(words_of(name)))
    return bool(is_named) and not _NO_PASSWORD.match(name)


@functools.lru_cache(maxsize=1024)
def is_secret_key(name: str) -> bool:
    """Whether an attribute or a flag of this name holds a secret: `db.password`, `--api-key`."""
    *_, before, last = "", "", *words_of(name)
    return _is_secret_word(last) or (last == "key" and before in KINDS_OF_KEY)


def is_secret_flag(flag: str) -> bool:
    return bool(re.fullmatch(r"--?(?!no-)\w[\w.-]*", flag)) and is_secret_key(flag)


@functools.lru_cache(maxsize=1024)
def is_secret_variable(name: str) -> bool:
    """Wider than `is_secret_key`: `STRIPE_KEY`, `TOKEN_2`."""
    words = words_of(name)
    if words in ([], ["pwd"]) or "public" in words:
        return False
    if _ABOUT_A_SECRET.fullmatch(words[-1]) and words[-2:] != ["webhook", "url"]:
        return False
    return any(_is_secret_word(word) or word in _VARIABLE_WORDS for word in words)


def kind_of(name: str) -> Kind | None:
    *_, before, last = words = "", "", *words_of(name)
    if "public" in words:
        return None
    if last.endswith(("password", "passwd", "passphrase", "secret")) or last in ("pass", "pwd"):
        return None if name in ("PWD", "pass", "Pass", "PASS") else Kind.PASSWORD
    if is_secret_key(name):
        return Kind.TOKEN
    if name.lower() == "key":
        return Kind.BARE_KEY
    if re.fullmatch(_DERIVED, last) or re.fullmatch(f"({_LOOKUP_KEY}) keys?", f"{before} {last}"):
        return None
    return Kind.PERHAPS if is_secret_variable(name) else None


def _is_secret_word(word: str) -> bool:
    return word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS)


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _plain_and_decoded(text: str) -> tuple[str, ...]:
    if "%" not in text:
        return (text,)
    from urllib.parse import unquote  # milliseconds of the worker's start, and seldom needed

    return text, unquote(text)
