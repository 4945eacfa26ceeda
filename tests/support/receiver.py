"""An OTLP/HTTP receiver on a loopback port, inside the test's process.

with Receiver() as receiver:
    receiver.script(Reply(503, {"Retry-After": "1"}), RESET)   # then 200 again
    run(env=receiver.environ)
    receiver.wait_for(lambda: receiver.logs)
"""

import contextlib
import gzip
import socket
import socketserver
import struct
import threading
import time
import zlib
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

SIGNALS = ("logs", "traces")


@dataclass(slots=True)
class LogRecord:
    body: object
    scope: str
    attributes: dict
    resource: dict
    trace_id: str  # Ids are hex, and empty when absent.
    span_id: str
    time_ns: int
    observed_ns: int
    severity: int
    severity_text: str
    event_name: str
    uid: str


@dataclass(slots=True)
class SpanEvent:
    name: str
    time_ns: int
    attributes: dict


@dataclass(slots=True)
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    kind: int  # As OTLP numbers it: 1 is INTERNAL, 3 is CLIENT.
    attributes: dict
    resource: dict
    scope: str
    status_code: int  # 2 is ERROR.
    status_message: str
    start_ns: int
    end_ns: int
    events: list[SpanEvent]


@dataclass(frozen=True)
class Reply:
    """What to do with one request. Its records are kept only when the status is 200."""

    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    fault: str = ""


OK = Reply()
RESET = Reply(0, fault="reset")
HANG = Reply(0, fault="hang")  # No answer until the receiver stops.
TRICKLE = Reply(0, fault="trickle")  # An answer that never ends, a byte at a time.


@dataclass
class Request:
    signal: str
    path: str
    headers: dict  # with lower-case names
    body: bytes  # decompressed
    client_port: int
    time: float  # monotonic
    reply: Reply = OK

    def records(self):
        return parse_logs(self.body) if self.signal == "logs" else parse_spans(self.body)


class Receiver:
    """`max_body` refuses larger requests with `oversize`. `tls` is a server's SSLContext."""

    def __init__(self, *, max_body=None, oversize=None, tls=None, listening=True):
        self.logs: list[LogRecord] = []
        self.spans: list[Span] = []
        self.requests: list[Request] = []
        self.max_body = max_body
        self.oversize = oversize or Reply(413)
        self._scripts = {signal: deque() for signal in SIGNALS}
        self._standing = dict.fromkeys(SIGNALS, OK)
        self._changed = threading.Condition()
        self._listening = listening
        self._server = _Server(self, tls)
        self.port = self._server.server_address[1]
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.environ = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_LOGS_EXPORTER": "otlp",
            "OTEL_TRACES_EXPORTER": "otlp",
        }

    def __enter__(self):
        if self._listening:
            self.listen()
        return self

    def __exit__(self, *_):
        self._server.stop()

    def listen(self):
        """With `listening=False` the port is held, and refuses connections until this call."""
        self._server.start()

    def script(self, *replies, signal=None):
        """Give these replies to the next requests of one signal, or of each signal."""
        for name in [signal] if signal else SIGNALS:
            self._scripts[name].extend(replies)

    def always(self, reply, signal=None):
        """The reply when no script is left: a `Reply`, or a function from `Request` to one."""
        for name in [signal] if signal else SIGNALS:
            self._standing[name] = reply

    def recover(self):
        """Accepts all from now on, but not a request that a sender left under way as it ended."""
        # Connections are accepted in order, so all earlier ones are known once this one is closed.
        with socket.create_connection(self._server.server_address) as probe:
            probe.shutdown(socket.SHUT_WR)
            probe.recv(1)
        self.wait_for(lambda: self._server.connections <= self._server.faulted)
        self.always(OK)

    def wait_for(self, predicate, timeout=30.0):
        """Return what `predicate()` returns once it is true. It may look beyond this receiver."""
        deadline = time.monotonic() + timeout
        with self._changed:
            while not (result := predicate()):
                assert time.monotonic() < deadline, (
                    f"not true after {timeout} s, with {len(self.logs)} log records, "
                    f"{len(self.spans)} spans and {len(self.requests)} requests"
                )
                self._changed.wait(0.05)
        return result

    def take(self, request):
        """Record one request and choose its reply."""
        with self._changed:
            script = self._scripts[request.signal]
            if self.max_body is not None and len(request.body) > self.max_body:
                reply = self.oversize
            else:
                reply = script.popleft() if script else self._standing[request.signal]
            request.reply = reply(request) if callable(reply) else reply
            if request.reply.status == 200:
                (self.logs if request.signal == "logs" else self.spans).extend(request.records())
            self.requests.append(request)
            self._changed.notify_all()
        return request.reply


def parse_logs(body):
    records = []
    for by_resource in ExportLogsServiceRequest.FromString(body).resource_logs:
        resource = _attributes(by_resource.resource.attributes)
        for by_scope in by_resource.scope_logs:
            for record in by_scope.log_records:
                attributes = _attributes(record.attributes)
                records.append(
                    LogRecord(
                        body=_value(record.body),
                        scope=by_scope.scope.name,
                        attributes=attributes,
                        resource=resource,
                        trace_id=record.trace_id.hex(),
                        span_id=record.span_id.hex(),
                        time_ns=record.time_unix_nano,
                        observed_ns=record.observed_time_unix_nano,
                        severity=record.severity_number,
                        severity_text=record.severity_text,
                        event_name=record.event_name,
                        uid=attributes.get("log.record.uid", ""),
                    )
                )
    return records


def parse_spans(body):
    return [
        Span(
            name=span.name,
            trace_id=span.trace_id.hex(),
            span_id=span.span_id.hex(),
            parent_id=span.parent_span_id.hex(),
            kind=span.kind,
            attributes=_attributes(span.attributes),
            resource=_attributes(by_resource.resource.attributes),
            scope=by_scope.scope.name,
            status_code=span.status.code,
            status_message=span.status.message,
            start_ns=span.start_time_unix_nano,
            end_ns=span.end_time_unix_nano,
            events=[
                SpanEvent(e.name, e.time_unix_nano, _attributes(e.attributes)) for e in span.events
            ],
        )
        for by_resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for by_scope in by_resource.scope_spans
        for span in by_scope.spans
    ]


def _attributes(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return _attributes(value.kvlist_value.values)
    return getattr(value, kind) if kind else None


class _Server(socketserver.ThreadingTCPServer):
    request_queue_size = 128

    def __init__(self, receiver, tls):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        self.receiver = receiver
        self.stopping = threading.Event()
        self._tls = tls
        self.connections = set()
        self.faulted = set()
        self._thread = threading.Thread(target=self._accept, daemon=True)

    def start(self):
        self.server_activate()
        self._thread.start()

    def stop(self):
        self.stopping.set()
        if self._thread.is_alive():
            socket.create_connection(self.server_address).close()
            self._thread.join()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.server_close()

    def _accept(self):
        while not self.stopping.is_set():
            self.handle_request()

    def get_request(self):
        connection, address = super().get_request()
        if self._tls:
            connection = self._tls.wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        self.connections.add(connection)
        return connection, address

    def close_request(self, request):
        self.connections.discard(request)
        super().close_request(request)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # Senders get killed, and handshakes fail, on purpose.
            super().handle()

    def log_message(self, *_):
        pass

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionAbortedError
        headers = {name.lower(): value for name, value in self.headers.items()}
        unpack = {"gzip": gzip.decompress, "deflate": zlib.decompress}
        body = unpack.get(headers.get("content-encoding"), bytes)(body)
        signal = "traces" if "traces" in self.path else "logs"
        port = self.client_address[1]
        request = Request(signal, self.path, headers, body, port, time.monotonic())
        reply = self.server.receiver.take(request)
        if reply.fault:
            self._misbehave(reply.fault)
            return
        self.send_response(reply.status)
        for name, value in ({"Content-Type": "application/x-protobuf"} | reply.headers).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        self.wfile.write(reply.body)

    def _misbehave(self, fault):
        self.close_connection = True
        self.server.faulted.add(self.connection)
        if fault == "hang":
            self.server.stopping.wait()
        elif fault == "trickle":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            while not self.server.stopping.wait(0.05):
                self.wfile.write(b".")
        else:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
