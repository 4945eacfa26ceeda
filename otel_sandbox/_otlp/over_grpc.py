"""OTLP over gRPC. Requests are already encoded, so the call takes and returns plain bytes."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Final

# gRPC's core writes each failed handshake to fd 2, and reads this variable as it loads.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

from otel_sandbox._otlp import answers
from otel_sandbox._otlp.answers import ExportResult, ExportStatus
from otel_sandbox._otlp.endpoint import Endpoint
from otel_sandbox._version import __version__

_METHODS: Final = {
    "logs": "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
}
_COMPRESSIONS: Final = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
# What the Collector answers when its backend's refusal has no gRPC code of its own.
_VAGUE_CODES: Final = (grpc.StatusCode.UNKNOWN, grpc.StatusCode.INTERNAL)
_HEADER: Final = re.compile(r"[0-9a-z_.-]+(-bin=.*|=[ -~]*)")
_OPTIONS: Final = (
    ("grpc.primary_user_agent", f"otel-sandbox/{__version__}"),
    # Otherwise a new channel inherits the last one's connection, and its reconnection delay.
    ("grpc.use_local_subchannel_pool", 1),
)
# gRPC gives every failure to connect one code, and tells them apart only in its text.
_CONNECTION_FAILURES: Final = {
    "connection refused": ExportResult(ExportStatus.ABSENT, "it refused the connection"),
    "^dns |^errors resolving": ExportResult(ExportStatus.UNAVAILABLE, "DNS cannot find it"),
    "http1.x|expected settings frame|alpn": answers.SPEAKS_HTTP,
    "wrong_version_number": answers.SPEAKS_NO_TLS,
    "certificate_verify_failed": answers.untrusted("unknown issuer"),
    "verification check failed|not in peer certificate": answers.untrusted("wrong name"),
    "socket closed|connection reset|end of tcp stream|handshake|broken pipe": ExportResult(
        ExportStatus.DROPPED, "it closed the connection without an answer"
    ),
}


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._channel: grpc.Channel | None = None
        self._call: grpc.Future[Any] | None = None

    def export(self, request: bytes) -> ExportResult:
        endpoint = self._endpoint
        if not all(_HEADER.fullmatch(f"{name}={text}") for name, text in endpoint.headers.items()):
            variable = endpoint.sources["HEADERS"]
            return ExportResult(
                ExportStatus.DENIED, f"gRPC cannot carry one of the headers in {variable}"
            )
        try:
            channel = self._channel = self._channel or _open_channel(endpoint)
        except OSError as error:
            return answers.unusable_certificates(endpoint, error)
        method: Any = channel.unary_unary(_METHODS[endpoint.signal])
        metadata = [
            (name, value.encode(errors="surrogateescape") if name.endswith("-bin") else value)
            for name, value in endpoint.headers.items()
        ]
        call = self._call = method.future(request, endpoint.timeout, metadata)
        if call.code() is grpc.StatusCode.OK:
            return answers.accepted(endpoint, call.result())
        result = _failure(endpoint, call)
        if call.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            # A channel that has failed waits out a backoff of its own, which a flush cannot cut.
            self.close()
        return result

    def interrupt(self) -> None:
        if call := self._call:
            call.cancel()

    def close(self) -> None:
        channel, self._channel, self._call = self._channel, None, None
        if channel is not None:
            channel.close()


def _open_channel(endpoint: Endpoint) -> grpc.Channel:
    target = endpoint.url.netloc.rpartition("@")[2] or endpoint.url.path
    compression = _COMPRESSIONS.get(endpoint.compression)
    if not endpoint.tls:
        return grpc.insecure_channel(target, _OPTIONS, compression)
    # One file may hold both the certificate and its key.
    key = endpoint.client_certificate and (endpoint.client_key or endpoint.client_certificate)
    paths = (endpoint.certificate, key, endpoint.client_certificate)
    credentials = grpc.ssl_channel_credentials(
        *(Path(p).read_bytes() if p else None for p in paths)
    )
    return grpc.secure_channel(target, credentials, _OPTIONS, compression)


def _failure(endpoint: Endpoint, call: grpc.Call) -> ExportResult:
    code, details = call.code(), call.details() or ""
    status = f"gRPC {code.name}"
    if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
        return answers.unauthorised(endpoint, status)
    if code in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.NOT_FOUND):
        return answers.unsupported(endpoint, status)
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return answers.unanswered(endpoint)
    delay = _retry_delay(call)
    # A collector may pass on the text of its own failure to connect, which says nothing about ours.
    if delay is None and details.lower().startswith(("failed to connect", "dns ", "errors resolv")):
        for signs, result in _CONNECTION_FAILURES.items():
            if re.search(signs, details, re.IGNORECASE):
                return result
    if details:
        status += f": {endpoint.without_secrets(details)}"
    is_exhausted = code is grpc.StatusCode.RESOURCE_EXHAUSTED and delay is None
    if is_exhausted or code is grpc.StatusCode.INVALID_ARGUMENT:
        # Rate limiters use that code too, and then no record is to blame.
        is_vague = is_exhausted and "larger than max" not in details
        kind = ExportStatus.DROPPED if is_vague else ExportStatus.REFUSED
        return ExportResult(kind, f"it refuses the request ({status})")
    result = answers.unavailable(status, delay, is_vague=code in _VAGUE_CODES)
    return result._replace(throttled=code is grpc.StatusCode.RESOURCE_EXHAUSTED)


def _retry_delay(call: grpc.Call) -> float | None:
    trailers: dict[str, Any] = dict(call.trailing_metadata() or ())
    try:
        details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        found = [detail.value for detail in details if detail.Is(RetryInfo.DESCRIPTOR)]
        encoded = found[0] if found else trailers.get("google.rpc.retryinfo-bin")
        if encoded is None:
            return None
        delay = RetryInfo.FromString(encoded).retry_delay
    except DecodeError:
        return None
    return max(float(delay.seconds + delay.nanos / 1e9), 0.0)
