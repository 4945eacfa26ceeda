"""Opens HTTP or gRPC to an endpoint, and probes one to name what is wrong with it."""

from __future__ import annotations

import typing
from contextlib import closing
from typing import Final

from otel_sandbox._otlp import answers, encoder
from otel_sandbox._otlp.answers import ExportResult, ExportStatus
from otel_sandbox._otlp.endpoint import Endpoint, Protocol
from otel_sandbox._schema import SCOPE, Attr

_DIALECTS: Final[tuple[tuple[Protocol, bool], ...]] = (
    ("http/protobuf", False),
    ("grpc", False),
    ("http/protobuf", True),
    ("grpc", True),
)
# The port has just shown that it is open, so the right protocol gets its answer quickly.
_GUESS_TIMEOUT: Final = 2.0


class Transport(typing.Protocol):
    """One connection to a collector, used by one thread."""

    def export(self, request: bytes) -> ExportResult:
        """Send a request, and wait for its answer until the endpoint's timeout."""

    def interrupt(self) -> None:
        """From another thread: make a waiting `export` return."""

    def close(self) -> None: ...


def open_transport(endpoint: Endpoint) -> Transport:
    """Imports what the protocol needs. Connects only when there is something to send."""
    if endpoint.protocol == "grpc":
        from otel_sandbox._otlp.over_grpc import GrpcTransport

        return GrpcTransport(endpoint)
    from otel_sandbox._otlp.over_http import HttpTransport

    return HttpTransport(endpoint)


def probe(endpoint: Endpoint) -> ExportResult:
    """Tries it with a request that holds no records."""
    if endpoint.problem:
        return ExportResult(ExportStatus.DENIED, endpoint.problem)
    result = _try(endpoint)
    # A server that is spoken to in the wrong protocol often just hangs up.
    if result.status is ExportStatus.DROPPED and endpoint.url.netloc:
        for protocol, tls in _DIALECTS:
            is_other = (protocol, tls) != (endpoint.protocol, endpoint.tls)
            if is_other and _try(_in_protocol(endpoint, protocol, tls)).understood:
                return _mismatch(endpoint, protocol, tls)
    return result


def _try(endpoint: Endpoint) -> ExportResult:
    with closing(open_transport(endpoint)) as connection:
        return connection.export(encoder.empty_request({Attr.SERVICE_NAME: SCOPE}))


def _in_protocol(endpoint: Endpoint, protocol: Protocol, tls: bool) -> Endpoint:
    """The same host and port, without the credentials: a guess may go unencrypted."""
    host = endpoint.url.netloc.rpartition("@")[2]
    if endpoint.url.port is None:
        host += ":443" if endpoint.tls or endpoint.protocol == "grpc" else ":80"
    url = endpoint.url._replace(
        scheme="https" if tls else "http", netloc=host, path=f"/v1/{endpoint.signal}", query=""
    )
    return endpoint._replace(
        protocol=protocol, tls=tls, url=url, headers={}, timeout=_GUESS_TIMEOUT
    )


def _mismatch(endpoint: Endpoint, protocol: Protocol, tls: bool) -> ExportResult:
    if tls != endpoint.tls:
        return answers.SPEAKS_TLS if tls else answers.SPEAKS_NO_TLS
    return answers.SPEAKS_GRPC if protocol == "grpc" else answers.SPEAKS_HTTP
