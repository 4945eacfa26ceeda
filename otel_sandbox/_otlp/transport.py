"""What HTTP and gRPC have in common: one request, and what its answer means."""

from __future__ import annotations

import enum
from typing import Final, NamedTuple, Protocol

from otel_sandbox._otlp.endpoint import Endpoint


class ExportStatus(enum.Enum):
    ACCEPTED = enum.auto()
    ABSENT = enum.auto()  # Nothing listens there.
    UNAVAILABLE = enum.auto()  # Any other fault that may pass.
    REFUSED = enum.auto()  # For the request's size, or for something in it.
    ERRORED = enum.auto()  # A server error: an outage, or a refusal that a collector passes on.
    DROPPED = enum.auto()  # Unexplained, as by a reset: perhaps for its size, perhaps by chance.
    DENIED = enum.auto()  # Waiting will not mend it: credentials, certificates, a wrong address.


class ExportResult(NamedTuple):
    status: ExportStatus
    reason: str = ""  # for the user, and free of credentials
    retry_after: float | None = None
    rejected: int = 0  # records that a partial success left out
    guarded: bool = False  # by credentials or a certificate
    timed_out: bool = False
    throttled: bool = False  # by a rate limit

    @property
    def understood(self) -> bool:
        """Whether the server speaks the protocol that it was spoken to in."""
        return self.guarded or self.status is ExportStatus.ACCEPTED


SPEAKS_TLS: Final = ExportResult(
    ExportStatus.DENIED, "it speaks TLS: begin the endpoint with https://"
)
SPEAKS_NO_TLS: Final = ExportResult(
    ExportStatus.DENIED, "it does not speak TLS: begin the endpoint with http://"
)
SPEAKS_GRPC: Final = ExportResult(
    ExportStatus.DENIED,
    "it speaks gRPC, not HTTP: set OTEL_EXPORTER_OTLP_PROTOCOL=grpc, or use its HTTP port (4318)",
)
SPEAKS_HTTP: Final = ExportResult(
    ExportStatus.DENIED,
    "it speaks HTTP, not gRPC: set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, "
    "or use its gRPC port (4317)",
)


class Transport(Protocol):
    """One connection to a collector, used by one thread."""

    def export(self, request: bytes) -> ExportResult:
        """Send a request, and wait for its answer until the endpoint's timeout."""

    def interrupt(self) -> None:
        """From another thread: make a waiting `export` return."""

    def close(self) -> None: ...


def accepted(endpoint: Endpoint, response: bytes) -> ExportResult:
    """A success, with what its body says about records that were left out."""
    if len(response) <= 2:  # Nothing, or an empty `partial_success`.
        return ExportResult(ExportStatus.ACCEPTED)
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

    try:
        # The response for traces has the same fields under other names.
        partial = ExportLogsServiceResponse.FromString(response).partial_success
    except (DecodeError, UnicodeDecodeError):
        return ExportResult(ExportStatus.ACCEPTED)
    reason = endpoint.without_secrets(partial.error_message)
    return ExportResult(
        ExportStatus.ACCEPTED, reason, rejected=max(partial.rejected_log_records, 0)
    )


def unanswered(endpoint: Endpoint, peer: str = "it") -> ExportResult:
    reason = f"{peer} gave no answer in {endpoint.timeout:g} s"
    return ExportResult(ExportStatus.UNAVAILABLE, reason, timed_out=True)


def unavailable(status: str, retry_after: float | None, is_vague: bool) -> ExportResult:
    if is_vague and retry_after is None:
        return ExportResult(ExportStatus.ERRORED, f"it fails on the request ({status})")
    return ExportResult(ExportStatus.UNAVAILABLE, f"it is unavailable ({status})", retry_after)


def unauthorised(endpoint: Endpoint, status: str) -> ExportResult:
    variable = endpoint.sources.get("HEADERS")
    advice = f"check {variable}" if variable else "set them in OTEL_EXPORTER_OTLP_HEADERS"
    reason = f"it wants valid credentials ({status}): {advice}"
    return ExportResult(ExportStatus.DENIED, reason, guarded=True)


def untrusted(detail: str) -> ExportResult:
    advice = "check the host name and OTEL_EXPORTER_OTLP_CERTIFICATE"
    reason = f"its TLS certificate is not trusted ({detail}): {advice}"
    return ExportResult(ExportStatus.DENIED, reason, guarded=True)


def unsupported(endpoint: Endpoint, status: str) -> ExportResult:
    name = endpoint.signal.upper()
    return ExportResult(
        ExportStatus.DENIED,
        f"it takes no {endpoint.signal} ({status}): "
        f"set OTEL_EXPORTER_OTLP_{name}_ENDPOINT, or OTEL_{name}_EXPORTER=none",
    )


def unusable_certificates(endpoint: Endpoint, error: OSError) -> ExportResult:
    settings = ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
    names = " or ".join(endpoint.sources[name] for name in settings if name in endpoint.sources)
    return ExportResult(
        ExportStatus.DENIED, f"TLS cannot use the file in {names}: {error.strerror or error}"
    )
