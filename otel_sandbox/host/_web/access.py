"""Who may send and who may read. No I/O."""

from __future__ import annotations

import hmac
import ipaddress
import re
import secrets
from dataclasses import dataclass, field
from typing import Final

_HOST_HEADER: Final = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::[0-9]*)?")
# What passes unchanged through a header, a URL and OTEL_EXPORTER_OTLP_HEADERS.
_TOKEN: Final = re.compile(r"[A-Za-z0-9._~+/=-]+")


def _new_token() -> str:
    return secrets.token_urlsafe(24)


@dataclass(frozen=True)
class Tokens:
    """Sandboxes get `send`, which cannot read. People get `read`, which cannot send."""

    send: str = field(default_factory=_new_token, repr=False)
    read: str = field(default_factory=_new_token, repr=False)

    def __post_init__(self) -> None:
        if not (_TOKEN.fullmatch(self.send) and _TOKEN.fullmatch(self.read)):
            raise ValueError("a token must be made of letters, digits and . _ ~ + / = -")
        if self.send == self.read:
            raise ValueError("the two tokens must differ, or every sandbox could read the others")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address.lower() == "localhost"


def tokens_for(address: str, given: Tokens | None) -> Tokens | None:
    """Only a loopback address may go without."""
    return given or (None if is_loopback(address) else Tokens())


def names_loopback(host_header: str) -> bool:
    """A web page can make its own name resolve to loopback, but it cannot change this header."""
    match = _HOST_HEADER.fullmatch(host_header)
    return match is not None and is_loopback(match["v6"] or match["name"])


def presents(authorization: str, token: str) -> bool:
    scheme, _, offered = authorization.partition(" ")
    matches = hmac.compare_digest(offered.strip().encode(errors="replace"), token.encode())
    return matches and scheme.lower() == "bearer"
