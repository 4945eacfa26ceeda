"""Chooses between HTTP and gRPC."""

from otel_sandbox._otlp.endpoint import Endpoint
from otel_sandbox._otlp.transport import Transport


def open_transport(endpoint: Endpoint) -> Transport:
    """Imports what the protocol needs. Connects only when there is something to send."""
    if endpoint.protocol == "grpc":
        from otel_sandbox._otlp.over_grpc import GrpcTransport

        return GrpcTransport(endpoint)
    from otel_sandbox._otlp.over_http import HttpTransport

    return HttpTransport(endpoint)
