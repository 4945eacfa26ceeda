"""Tries an endpoint with a request that holds no records, and names what is wrong with it."""

from __future__ import annotations

from contextlib import closing
from typing import Final

from otel_sandbox._otlp import encoder, transport
from otel_sandbox._otlp.endpoint import Endpoint, Protocol
from otel_sandbox._otlp.protocols import open_transport
from otel_sandbox._otlp.transport import ExportResult, ExportStatus
from otel_sandbox._schema import SCOPE, Attr

_DIALECTS: Final[tuple[tuple[Protocol, bool], ...]] = (
    ("http/protobuf", False),
    ("grpc", False),
    ("http/protobuf", True),
    ("grpc", True),
)
# The port has just shown that it is open, so the right protocol gets its answer quickly.
_GUESS_TIMEOUT: Final = 2.0


def probe(endpoint: Endpoint) -> ExportResult:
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
        return transport.SPEAKS_TLS if tls else transport.SPEAKS_NO_TLS
    return transport.SPEAKS_GRPC if protocol == "grpc" else transport.SPEAKS_HTTP
