"""A gRPC receiver, an HTTP proxy and certificates, all on loopback."""

import contextlib
import select
import socket
import socketserver
import ssl
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
import trustme

from tests.support.receiver import parse_logs, parse_spans

_SERVICES = {
    "logs": "opentelemetry.proto.collector.logs.v1.LogsService",
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
}


class GrpcReply(NamedTuple):
    code: grpc.StatusCode = grpc.StatusCode.OK
    trailers: tuple = ()
    body: bytes = b""


class GrpcReceiver:
    def __init__(self, *, signals=tuple(_SERVICES), max_body=4 << 20, credentials=None):
        self.logs, self.spans, self.metadata, self.times = [], [], [], []
        self.script = deque()
        self.choose = lambda body: GrpcReply()
        self._pool = ThreadPoolExecutor(3)
        options = [("grpc.max_receive_message_length", max_body), ("grpc.so_reuseport", 0)]
        handlers = [
            grpc.method_handlers_generic_handler(
                _SERVICES[signal],
                {"Export": grpc.unary_unary_rpc_method_handler(partial(self._export, signal))},
            )
            for signal in signals
        ]
        self._server = grpc.server(self._pool, handlers, options=options)
        if credentials:
            self.port = self._server.add_secure_port("127.0.0.1:0", credentials)
        else:
            self.port = self._server.add_insecure_port("127.0.0.1:0")
        self.endpoint = f"{'https' if credentials else 'http'}://127.0.0.1:{self.port}"
        self.environ = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        }

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._pool.shutdown()

    def _export(self, signal, body, context):
        self.times.append(time.monotonic())
        self.metadata.append(dict(context.invocation_metadata()))
        reply = self.script.popleft() if self.script else self.choose(body)
        if reply.code is not grpc.StatusCode.OK:
            context.set_trailing_metadata(reply.trailers)
            context.abort(reply.code, "scripted")
        if signal == "logs":
            self.logs.extend(parse_logs(body))
        else:
            self.spans.extend(parse_spans(body))
        return reply.body


class Certificates:
    """An authority of its own, with a certificate for 127.0.0.1 and one for a client."""

    def __init__(self, folder):
        self._authority = trustme.CA()
        self._server = self._authority.issue_cert("127.0.0.1")
        client = self._authority.issue_cert("client.test")
        blobs = {
            "CERTIFICATE": self._authority.cert_pem,
            "CLIENT_CERTIFICATE": client.cert_chain_pems[0],
            "CLIENT_KEY": client.private_key_pem,
        }
        for name, blob in blobs.items():
            blob.write_to_path(folder / name)
        self.mutual = {f"OTEL_EXPORTER_OTLP_{name}": str(folder / name) for name in blobs}
        self.trusting = {"OTEL_EXPORTER_OTLP_CERTIFICATE": str(folder / "CERTIFICATE")}

    def for_http(self, *, mutual=False):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._server.configure_cert(context)
        if mutual:
            self._authority.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    def for_grpc(self, *, mutual=False):
        pair = (self._server.private_key_pem.bytes(), self._server.cert_chain_pems[0].bytes())
        return grpc.ssl_server_credentials([pair], self._authority.cert_pem.bytes(), mutual)


class Proxy(socketserver.ThreadingTCPServer):
    """Passes every connection on to one loopback port, whatever host it asks for."""

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target = ("127.0.0.1", target_port)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.heads = []
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        head = b""
        while not head.endswith(b"\r\n\r\n") and (byte := self.request.recv(1)):
            head += byte
        self.server.heads.append(head.decode())
        with socket.create_connection(self.server.target) as target, contextlib.suppress(OSError):
            if head.startswith(b"CONNECT"):
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                url = head.split()[1]
                target.sendall(head.replace(url, urlsplit(url).path, 1))
            other = {target: self.request, self.request: target}
            while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                other[source].sendall(data)
