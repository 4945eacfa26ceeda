"""An OTLP/HTTP receiver, run as a process of its own.

While the clock runs it only stores each request with its time of arrival, so that it takes next to
no CPU from the contender. `tally` decodes them afterwards.
"""

import struct
import sys
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

_HEAD = struct.Struct("<d?I")
_ACCEPTED = b"HTTP/1.1 200 OK\r\nContent-Type: application/x-protobuf\r\nContent-Length: 0\r\n\r\n"


class Request(NamedTuple):
    arrived: float  # by `time.monotonic`, which all processes share
    is_logs: bool
    body: bytes


def stored_requests(spool: Path) -> Iterator[Request]:
    with spool.open("rb") as file:
        while head := file.read(_HEAD.size):
            arrived, is_logs, size = _HEAD.unpack(head)
            yield Request(arrived, is_logs, file.read(size))


def serve(spool: Path) -> None:
    """Prints its port, accepts requests after a first line on stdin, and ends with stdin."""
    accepting, lock = threading.Event(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            size = int(self.headers["Content-Length"])
            body = self.rfile.read(size)
            if len(body) < size:
                return  # The sender has died.
            accepting.wait()
            with lock:
                file.write(_HEAD.pack(time.monotonic(), self.path == "/v1/logs", size))
                file.write(body)
            self.wfile.write(_ACCEPTED)

    with spool.open("wb") as file, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
        print(server.server_port, flush=True)
        sys.stdin.readline()
        accepting.set()
        sys.stdin.read()
        lock.acquire()  # The file must not close in the middle of a request.


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
