"""OTLP over HTTP, on `http.client`: urllib3 takes twice as long to import, in every sandbox."""

from __future__ import annotations

import contextlib
import http.client
import io
import math
import os
import socket
import ssl
import time
import zlib
from datetime import timezone
from email.utils import parsedate_to_datetime
from typing import Any, Final
from urllib.parse import quote

from otel_sandbox._otlp import answers
from otel_sandbox._otlp.answers import ExportResult, ExportStatus
from otel_sandbox._otlp.endpoint import Endpoint, basic_credentials, origin
from otel_sandbox._version import __version__

# An answer holds a count and a sentence. A longer one is cut, and its connection closed.
MAX_RESPONSE_SIZE: Final = 64 * 1024
_WINDOW_BITS: Final = {"gzip": 31, "deflate": 15}
# Records repeat so much that the fastest level is nearly as small as the default.
_COMPRESSION_LEVEL: Final = 1
_BROKEN: Final = (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError)
# The type, flags and stream of the SETTINGS frame with which an HTTP/2 server begins.
_HTTP2_GREETING: Final = b"\x04\x00\x00\x00\x00\x00"


class HttpTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._connection: http.client.HTTPConnection | None = None
        self._context: ssl.SSLContext | None = None
        self._interrupted = False

    def export(self, request: bytes) -> ExportResult:
        endpoint = self._endpoint
        if endpoint.tls and self._context is None:
            try:
                self._context = _tls_context(endpoint)
            except OSError as error:
                return answers.unusable_certificates(endpoint, error)
        if bits := _WINDOW_BITS.get(endpoint.compression):
            compressor = zlib.compressobj(_COMPRESSION_LEVEL, wbits=bits)
            request = compressor.compress(request) + compressor.flush()
        reused = self._connection is not None
        result = self._attempt(request)
        if reused and result.status is ExportStatus.DROPPED and not self._interrupted:
            # Servers close idle connections, and the next request is the first to find out.
            result = self._attempt(request)
        return result

    def interrupt(self) -> None:
        self._interrupted = True
        if (connection := self._connection) and (sock := connection.sock):
            with contextlib.suppress(OSError):
                # SSLSocket's own method would take the TLS state from under the other thread.
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()

    def _attempt(self, body: bytes) -> ExportResult:
        endpoint = self._endpoint
        try:
            connection = self._connection or self._connect()
            connection.sock.settimeout(endpoint.timeout)
            # A server may answer, and close, before it has read a body that it does not want.
            with contextlib.suppress(*_BROKEN):
                connection.request("POST", _target(endpoint), body, _headers(endpoint))
            with connection.getresponse() as response:
                content = response.read(MAX_RESPONSE_SIZE)
                reusable = response.isclosed() and not response.will_close
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            self.close()
            return _failure(endpoint, error)
        if not reusable:
            self.close()
        return _answer(endpoint, response, content)

    def _connect(self) -> http.client.HTTPConnection:
        endpoint = self._endpoint
        url, proxy = endpoint.url, endpoint.proxy
        host, port = url.hostname or "", url.port or (443 if endpoint.tls else 80)
        peer = (proxy.hostname or "", proxy.port or 80) if proxy else (host, port)
        connection: Any
        if endpoint.tls:
            connection = http.client.HTTPSConnection(
                *peer, timeout=endpoint.timeout, context=self._context
            )
            if proxy:
                connection.set_tunnel(host, port, _proxy_headers(endpoint))
        else:
            connection = http.client.HTTPConnection(*peer, timeout=endpoint.timeout)
        connection.response_class = lambda sock, *rest, **named: http.client.HTTPResponse(
            _Answer(sock, endpoint.timeout),  # type: ignore[arg-type]
            *rest,
            **named,
        )
        self._connection = connection
        connection.connect()
        return connection  # type: ignore[no-any-return]


class _Answer(io.RawIOBase):
    """The socket as a response reads it. A timeout for each read would let it trickle for ever."""

    def __init__(self, sock: socket.socket, timeout: float) -> None:
        self._socket = sock
        self._file = sock.makefile("rb", buffering=0)
        self._deadline = time.monotonic() + timeout
        self._begun = False

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(left)
        count = self._file.readinto(buffer)
        if not self._begun and bytes(buffer[:count])[3:9] == _HTTP2_GREETING:
            raise _SpeaksHttp2
        self._begun = True
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


class _SpeaksHttp2(http.client.HTTPException):
    pass


def _tls_context(endpoint: Endpoint) -> ssl.SSLContext:
    if os.path.isdir(endpoint.certificate):
        context = ssl.create_default_context(capath=endpoint.certificate)
    else:
        context = ssl.create_default_context(cafile=endpoint.certificate or None)
    if not endpoint.certificate:
        # The SDK trusts this bundle, and slim images have none of their own.
        with contextlib.suppress(ImportError):
            import certifi

            context.load_verify_locations(certifi.where())
    if endpoint.client_certificate:
        # With no password at all, OpenSSL would ask for one on the workload's terminal.
        context.load_cert_chain(endpoint.client_certificate, endpoint.client_key or None, "")
    return context


def _target(endpoint: Endpoint) -> str:
    url = endpoint.url
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    path = quote(path, safe="%/?=&:;@!$'()*+,", errors="surrogateescape")
    return origin(url) + path if endpoint.proxy and not endpoint.tls else path


def _headers(endpoint: Endpoint) -> dict[str, bytes]:
    headers = {
        "content-type": "application/x-protobuf",
        "user-agent": f"otel-sandbox/{__version__}",
    }
    if endpoint.compression in _WINDOW_BITS:
        headers["content-encoding"] = endpoint.compression
    if credentials := basic_credentials(endpoint.url):
        headers["authorization"] = f"Basic {credentials}"
    if not endpoint.tls:
        headers |= _proxy_headers(endpoint)
    headers |= endpoint.headers
    return {name: value.encode(errors="surrogateescape") for name, value in headers.items()}


def _proxy_headers(endpoint: Endpoint) -> dict[str, str]:
    credentials = endpoint.proxy and basic_credentials(endpoint.proxy)
    return {"proxy-authorization": f"Basic {credentials}"} if credentials else {}


def _answer(endpoint: Endpoint, response: http.client.HTTPResponse, content: bytes) -> ExportResult:
    code = response.status
    status = f"HTTP {code}"
    content_type = response.getheader("Content-Type", "").lower()
    if content_type.startswith("application/grpc"):
        return answers.SPEAKS_GRPC
    if 200 <= code < 300:
        if "html" in content_type and content.lstrip().startswith(b"<"):
            return ExportResult(ExportStatus.DENIED, "it answers with a web page, not with OTLP")
        return answers.accepted(endpoint, content)
    if code in (401, 403):
        return answers.unauthorised(endpoint, status)
    if code == 407:
        return _proxy_wants_credentials(endpoint)
    if code in (404, 405, 501):
        return answers.unsupported(endpoint, status)
    if 300 <= code < 400:
        # Following it would hand the credentials to whoever it names.
        return ExportResult(
            ExportStatus.DENIED, f"it redirects ({status}): set the final address instead"
        )
    if code == 400 and b"HTTPS" in content and not endpoint.tls:
        return answers.SPEAKS_TLS
    if explanation := endpoint.without_secrets(_explanation(content_type, content)):
        status += f": {explanation}"
    if code in (400, 413, 422):
        return ExportResult(ExportStatus.REFUSED, f"it refuses the request ({status})")
    if code in (408, 429) or code >= 500:
        delay = retry_after(response.getheader("Retry-After", ""), time.time())
        return answers.unavailable(status, delay, is_vague=code == 500)._replace(
            throttled=code == 429
        )
    return ExportResult(ExportStatus.DENIED, f"it does not take OTLP requests ({status})")


def _explanation(content_type: str, content: bytes) -> str:
    if "protobuf" not in content_type:
        return "" if "html" in content_type else content.decode(errors="replace")
    from google.protobuf.message import DecodeError
    from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

    try:
        return str(Status.FromString(content).message)
    except (DecodeError, UnicodeDecodeError):
        return ""


def retry_after(value: str, now: float) -> float | None:
    """The seconds that a `Retry-After` header asks for, as a number or as a date."""
    try:
        seconds = float(value)
    except ValueError:
        try:
            date = parsedate_to_datetime(value)
        except (ValueError, OverflowError):
            return None
        seconds = date.replace(tzinfo=date.tzinfo or timezone.utc).timestamp() - now
    return max(seconds, 0.0) if math.isfinite(seconds) else None


def _proxy_wants_credentials(endpoint: Endpoint) -> ExportResult:
    variable = endpoint.sources.get("PROXY", "the proxy")
    return ExportResult(
        ExportStatus.DENIED, f"a proxy wants valid credentials (HTTP 407): check {variable}"
    )


def _failure(endpoint: Endpoint, error: Exception) -> ExportResult:
    peer = f"the proxy {origin(endpoint.proxy)}" if endpoint.proxy else "it"
    detail = endpoint.without_secrets(getattr(error, "strerror", None) or str(error))
    if isinstance(error, ConnectionRefusedError):
        return ExportResult(ExportStatus.ABSENT, f"{peer} refused the connection")
    if isinstance(error, socket.gaierror | UnicodeError):
        return ExportResult(ExportStatus.UNAVAILABLE, f"DNS cannot find {peer} ({detail})")
    if isinstance(error, TimeoutError):
        return answers.unanswered(endpoint, peer)
    if isinstance(error, (*_BROKEN, http.client.IncompleteRead)):
        return ExportResult(ExportStatus.DROPPED, f"{peer} closed the connection without an answer")
    if isinstance(error, ssl.SSLError):
        return _tls_failure(error)
    if isinstance(error, _SpeaksHttp2):
        return answers.SPEAKS_GRPC
    if isinstance(error, http.client.HTTPException):
        return ExportResult(ExportStatus.DROPPED, f"{peer} does not answer in HTTP")
    if detail.startswith("Tunnel connection failed: 407"):
        return _proxy_wants_credentials(endpoint)
    # Where a sandbox has no network, or no IPv6, "localhost" fails in other ways than a refusal.
    status = ExportStatus.ABSENT if endpoint.is_default else ExportStatus.UNAVAILABLE
    return ExportResult(status, f"{peer} cannot be reached ({detail})")


def _tls_failure(error: ssl.SSLError) -> ExportResult:
    if isinstance(error, ssl.SSLCertVerificationError):
        return answers.untrusted(error.verify_message)
    reason = (getattr(error, "reason", None) or "error").lower().replace("_", " ")
    if reason in ("wrong version number", "record layer failure"):
        return answers.SPEAKS_NO_TLS
    if "certificate" in reason or "unknown ca" in reason:
        return ExportResult(
            ExportStatus.DENIED,
            f"it wants a valid TLS client certificate ({reason}): "
            "check OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE",
            guarded=True,
        )
    return ExportResult(ExportStatus.UNAVAILABLE, f"TLS failed ({reason})")
