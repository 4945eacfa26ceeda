"""The HTTP server, on a thread and an event loop of its own, and who may send to it and read it."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
import logging
import re
import socket
import threading
from importlib.resources import files
from pathlib import Path
from typing import Final

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from otel_sandbox.host._intake.files import Progress
from otel_sandbox.host._intake.otlp_http import Intake, refusal
from otel_sandbox.host._model import Tokens
from otel_sandbox.host._store.writer import Writer
from otel_sandbox.host._web.api import Api

_HEADERS: Final = {
    # With Trusted Types required and no policy allowed, no string can become markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_FILE_TYPES: Final = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
# Hundreds of sandboxes can start, or come back after an outage, at the same moment.
_BACKLOG: Final = 1024
_SHUTDOWN_SECONDS: Final = 5.0

_LOGGER: Final = logging.getLogger("otel_sandbox.host")

_HOST_HEADER: Final = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::[0-9]*)?")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Bytes that are not HTTP get a 400. They must not also fill the host's log with tracebacks."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


_LOGGER.addFilter(_is_our_fault)


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=_BACKLOG)


class Server:
    """Owns `listener`."""

    def __init__(
        self,
        listener: socket.socket,
        database: Path,
        writer: Writer,
        tokens: Tokens | None,
        loading: Progress,
    ) -> None:
        self._tokens = tokens
        self._files = {
            file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()
        }
        app = web.Application(middlewares=[self._guard])
        app.on_response_prepare.append(_add_headers)
        app.router.add_post("/v1/{signal:logs|traces|metrics}", Intake(writer).receive)
        app.router.add_routes(Api(database, tokens is not None, loading).routes())
        app.router.add_get(r"/{name:([a-z]+\.[a-z]+)?}", self._file)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="otel-sandbox-http", daemon=True
        )
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(app, listener), self._loop).result()

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, app: web.Application, listener: socket.socket) -> None:
        # The intake decompresses, so that it can stop at the limit.
        self._runner = web.AppRunner(
            app,
            logger=_LOGGER,
            access_log=None,
            auto_decompress=False,
            shutdown_timeout=_SHUTDOWN_SECONDS,
        )
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=_BACKLOG).start()

    async def _stop(self) -> None:
        await self._runner.cleanup()
        await self._loop.shutdown_default_executor()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._tokens is None:
            if not _names_loopback(request.headers.get("Host", "")):
                return refusal(request, 403, "without tokens, only localhost is answered")
        elif request.match_info.handler != self._file:
            sends = request.method == "POST"
            token = self._tokens.send if sends else self._tokens.read
            offered = request.headers.get("Authorization", "")
            if not _presents(offered, token):
                reason = f"this needs the {'send' if sends else 'read'} token"
                if not sends and _presents(offered, self._tokens.send):
                    reason += ", and that is the send token"
                return refusal(request, 401, reason)
        return await handler(request)

    async def _file(self, request: web.Request) -> web.Response:
        name = request.match_info["name"] or "index.html"
        kind = _FILE_TYPES.get(name.rpartition(".")[2])
        if name not in self._files or kind is None:
            raise web.HTTPNotFound
        return web.Response(body=self._files[name], content_type=kind, charset="utf-8")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address.lower() == "localhost"


def tokens_for(address: str, given: Tokens | None) -> Tokens | None:
    """Only a loopback address may go without."""
    return given or (None if _is_loopback(address) else Tokens())


def _names_loopback(host_header: str) -> bool:
    """A web page can make its own name resolve to loopback, but it cannot change this header."""
    match = _HOST_HEADER.fullmatch(host_header)
    return match is not None and _is_loopback(match["v6"] or match["name"])


def _presents(authorization: str, token: str) -> bool:
    scheme, _, offered = authorization.partition(" ")
    matches = hmac.compare_digest(offered.strip().encode(errors="replace"), token.encode())
    return matches and scheme.lower() == "bearer"
