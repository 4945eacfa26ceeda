"""The OTLP/HTTP endpoints."""

from __future__ import annotations

import asyncio
import json
import sqlite3
import zlib
from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

from aiohttp import web
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

from otel_sandbox._settings import MIB
from otel_sandbox.host._intake import from_json, from_protobuf
from otel_sandbox.host._store.batch import Batch, MalformedError, TooLargeError, text
from otel_sandbox.host._store.writer import Writer

# The Collector's limit, so that what suits one suits the other.
MAX_BODY: Final = 20 * MIB
# All the bodies in memory at once: a few seconds of work on a core of its own.
MAX_WAITING: Final = 80 * MIB
# Exits and spans come in requests of this size at most, nearly always. Floods of lines cannot
# take the last of the room from them.
_SMALL_BODY: Final = MIB // 8
_RESERVED: Final = 16 * MIB
# A sender that stops halfway must not hold its share of that for ever.
_READ_SECONDS: Final = 30.0
_RETRY_SECONDS: Final = 1

_PROTOBUF: Final = "application/x-protobuf"
_JSON: Final = "application/json"
_Decoder = Callable[[bytes], Batch]
_DECODERS: Final[dict[tuple[str, str], _Decoder]] = {
    ("logs", _PROTOBUF): from_protobuf.decode_logs,
    ("traces", _PROTOBUF): from_protobuf.decode_spans,
    ("logs", _JSON): from_json.decode_request,
    ("traces", _JSON): from_json.decode_request,
}
_WINDOW_BITS: Final = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class _Rejected(NamedTuple):
    """OTLP's partial success. With no records, the reason is a warning."""

    records: int
    reason: str


# One endpoint serves all of an SDK's signals, and a 404 would fill the sender's log with errors.
_METRICS: Final = _Rejected(0, "otel-sandbox view does not keep metrics")


class _OverloadError(Exception):
    pass


class Intake:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._waiting = 0
        self._storing: dict[tuple[_Decoder, bytes], asyncio.Future[_Rejected]] = {}

    async def receive(self, request: web.Request) -> web.Response:
        # A web page cannot send these types to another origin without asking first.
        if request.content_type not in (_PROTOBUF, _JSON):
            return refusal(request, 415, f"the content type must be {_PROTOBUF} or {_JSON}")
        encoding = request.headers.get("Content-Encoding", "").strip().lower()
        if encoding not in ("", "identity", *_WINDOW_BITS):
            return refusal(request, 415, "the content encoding must be gzip, deflate or none")
        parts: list[bytes] = []
        try:
            await asyncio.wait_for(self._read(request, encoding, parts), _READ_SECONDS)
            decode = _DECODERS.get((request.match_info["signal"], request.content_type))
            if decode is None:
                return _success(request, _METRICS)
            parts[:] = [b"".join(parts)]
            return _success(request, await self._store(decode, parts[0]))
        except TooLargeError as error:
            return refusal(request, 413, str(error))
        except MemoryError:
            return refusal(request, 413, "there is no memory for a request of this size")
        except MalformedError as error:
            return refusal(request, 400, str(error))
        except (asyncio.TimeoutError, ConnectionError, web.RequestPayloadError):
            return refusal(request, 503, "the body did not arrive whole")
        except _OverloadError:
            return refusal(request, 503, "too many requests are waiting to be stored")
        except sqlite3.OperationalError as error:
            return refusal(request, 503, f"the store cannot be written: {error}")
        finally:
            self._waiting -= sum(map(len, parts))

    def _store(self, decode: _Decoder, body: bytes) -> asyncio.Future[_Rejected]:
        """A sender that tires of waiting sends the same again, and must not double the work."""
        key = (decode, body)
        if key not in self._storing:
            self._storing[key] = asyncio.ensure_future(self._commit(decode, body))
            self._storing[key].add_done_callback(lambda _: self._storing.pop(key))
        return self._storing[key]

    async def _commit(self, decode: _Decoder, body: bytes) -> _Rejected:
        rejected = _Rejected(0, "")

        def decoded() -> Batch:
            nonlocal rejected
            batch = decode(body)
            if batch.rejected and not len(batch):
                raise MalformedError(batch.rejection)
            rejected = _Rejected(batch.rejected, batch.rejection)
            return batch

        await asyncio.wrap_future(self._writer.submit(decoded, bulky=len(body) > _SMALL_BODY))
        return rejected

    async def _read(self, request: web.Request, encoding: str, parts: list[bytes]) -> None:
        too_large = TooLargeError(f"the body is larger than {MAX_BODY // MIB} MiB")
        if (request.content_length or 0) > MAX_BODY:
            raise too_large
        inflater = _Inflater(_WINDOW_BITS[encoding]) if encoding in _WINDOW_BITS else None
        sent = size = 0
        async for chunk in request.content.iter_any():
            sent += len(chunk)
            part = inflater.feed(chunk, MAX_BODY + 1 - size) if inflater else chunk
            size += len(part)
            if max(sent, size) > MAX_BODY:
                raise too_large
            room = MAX_WAITING - (_RESERVED if size > _SMALL_BODY else 0)
            if self._waiting + len(part) > room:
                raise _OverloadError
            self._waiting += len(part)
            parts.append(part)
        if inflater and sent and not inflater.finished:
            raise MalformedError("the compressed body is cut short")


class _Inflater:
    """Never makes more than it is asked for. A gzip body may be several members in a row."""

    def __init__(self, window_bits: int) -> None:
        self._new_member = partial(zlib.decompressobj, window_bits)
        self._member = self._new_member()

    @property
    def finished(self) -> bool:
        return self._member.eof

    def feed(self, data: bytes, most: int) -> bytes:
        made = bytearray()
        while data and len(made) < most:
            if self._member.eof:
                self._member = self._new_member()
            try:
                made += self._member.decompress(data, most - len(made))
            except zlib.error:
                raise MalformedError("the body cannot be decompressed") from None
            data = self._member.unused_data
        return bytes(made)


def _success(request: web.Request, rejected: _Rejected) -> web.Response:
    if request.content_type == _JSON:
        name = "rejectedSpans" if request.match_info["signal"] == "traces" else "rejectedLogRecords"
        count = {name: str(rejected.records)} if rejected.records else {}
        details = {"partialSuccess": {**count, "errorMessage": rejected.reason}}
        body = json.dumps(details if rejected.reason else {}).encode()
    else:
        # The other signals' responses have the same fields under other names.
        response = ExportLogsServiceResponse()
        if rejected.reason:
            response.partial_success.rejected_log_records = rejected.records
            response.partial_success.error_message = text(rejected.reason)
        body = response.SerializeToString()
    return web.Response(body=body, content_type=request.content_type)


def refusal(request: web.Request, status: int, message: str) -> web.Response:
    """An error in the form that OTLP asks for: a Status, encoded as the request was."""
    headers = {"Retry-After": str(_RETRY_SECONDS)} if status == 503 else {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if request.content_type == _PROTOBUF:
        body, kind = Status(message=message).SerializeToString(), _PROTOBUF
    else:
        body, kind = json.dumps({"message": message}).encode(), _JSON
    return web.Response(status=status, body=body, content_type=kind, headers=headers)
