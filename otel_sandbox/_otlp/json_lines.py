"""Records as OTLP JSON, one export request a line, as the file exporter's specification has it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import islice
from json.encoder import encode_basestring
from typing import Any, Final

from google.protobuf.message import Message
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from otel_sandbox._journal.items import plain
from otel_sandbox._otlp import messages
from otel_sandbox._otlp.encoder import owner_of
from otel_sandbox._otlp.endpoint import Signal
from otel_sandbox._schema import (
    INFO,
    Attr,
    Lines,
    Record,
    Span,
    record_uid,
    severity_text,
)

# The Collector's file receiver cuts a line at 1 MiB.
_LONGEST_LINE: Final = 1_000_000
_KEYS: Final = {
    "logs": (b"resourceLogs", b"scopeLogs", b"logRecords"),
    "traces": (b"resourceSpans", b"scopeSpans", b"spans"),
}
# The keys and brackets around one resource and one scope.
_GROUP_OVERHEAD: Final = 80
# A block of empty lines grows some hundred times as JSON, so it is written by degrees.
_LINES_AT_ONCE: Final = 128
_SEVERITIES: Final = [
    f'"severityNumber":{n},"severityText":"{severity_text(n)}"' for n in range(256)
]


class JsonLinesWriter:
    """Gathers one signal's records into lines. Call `flush` after the last."""

    def __init__(self, signal: Signal, run_id: str, write: Callable[[bytes], object]) -> None:
        self._keys = _KEYS[signal]
        self._run_id = run_id
        self._write = write
        self._groups: dict[bytes, dict[bytes, list[bytes]]] = {}
        self._size = 0
        self._headings = messages.Headings(lambda message: _one_line(_json(message)), _schema_url)
        self.count = 0
        self.overlong = 0  # lines that one record alone makes too long

    def add(self, record: Record) -> None:
        resource, scope = self._headings.of(record)
        if isinstance(record, Lines):
            texts = _lines(record, self._run_id)
            while items := [*map(_one_line, islice(texts, _LINES_AT_ONCE))]:
                self._gather(resource, scope, items)
        else:
            message = (
                messages.span(record)
                if isinstance(record, Span)
                else messages.log_record(record, self._run_id)
            )
            self._gather(resource, scope, [_one_line(_json(message))])

    def flush(self) -> None:
        if not self._groups:
            return
        resources_key, scopes_key, items_key = self._keys
        by_resource = []
        for resource, scopes in self._groups.items():
            by_scope = b",".join(
                b'{"scope":%b,"%b":[%b]}' % (scope, items_key, b",".join(items))
                for scope, items in scopes.items()
            )
            by_resource.append(b'{"resource":%b,"%b":[%b]}' % (resource, scopes_key, by_scope))
        line = b'{"%b":[%b]}\n' % (resources_key, b",".join(by_resource))
        self.overlong += len(line) > _LONGEST_LINE
        self._write(line)
        self._groups, self._size = {}, 0

    def _gather(self, resource: bytes, scope: bytes, items: list[bytes]) -> None:
        growth = sum(map(len, items)) + len(items)
        if scope not in self._groups.get(resource, ()):
            growth += len(resource) + len(scope) + _GROUP_OVERHEAD
        if self._size + growth <= _LONGEST_LINE or (len(items) == 1 and not self._groups):
            self._groups.setdefault(resource, {}).setdefault(scope, []).extend(items)
            self._size += growth
            self.count += len(items)
        elif len(items) > 1:
            for item in items:
                self._gather(resource, scope, [item])
        else:
            self.flush()
            self._gather(resource, scope, items)


def _schema_url(url: str) -> bytes:
    """The field that follows a resource or a scope."""
    return _one_line(f',"schemaUrl":{encode_basestring(url)}')


def _lines(block: Lines, run_id: str) -> Iterator[str]:
    """Written from a template, which is many times as fast as by way of messages."""
    ids, attributes = _owner(owner_of(block))
    texts = block.text.decode().split("\n")[:-1]
    for index, text in enumerate(map(encode_basestring, texts)):
        time = str(block.time_ns + index)
        severity = _SEVERITIES[block.severities[index] if block.severities else INFO]
        uid = encode_basestring(record_uid(run_id, block.sequence + index))
        yield (
            f'{{"timeUnixNano":"{time}","observedTimeUnixNano":"{time}",{ids}{severity},'
            f'"body":{{"stringValue":{text}}},'
            f'"attributes":[{attributes},{{"key":"{Attr.UID}","value":{{"stringValue":{uid}}}}}]}}'
        )


@lru_cache(maxsize=512)
def _owner(encoded: bytes) -> tuple[str, str]:
    """The ids and the attributes that all lines of a block have."""
    message = LogRecord.FromString(encoded)
    ids = (_writer(f)(value) + "," for f, value in message.ListFields() if f.name != "attributes")
    return "".join(ids), ",".join(map(_json, message.attributes))


def _json(message: Message) -> str:
    """Protobuf's own printer is several times slower, and has ids in base 64 where OTLP has hex."""
    return "{" + ",".join([_writer(field)(value) for field, value in message.ListFields()]) + "}"


@cache
def _writer(field: Any) -> Callable[[Any], str]:
    key = f'"{field.json_name}":'
    if field.type == field.TYPE_STRING:
        return lambda text: key + encode_basestring(text)
    if field.type == field.TYPE_MESSAGE:
        return lambda value: (
            key
            + (_json(value) if isinstance(value, Message) else f"[{','.join(map(_json, value))}]")
        )
    if field.name.endswith("_id"):
        return lambda data: f'{key}"{data.hex()}"'
    if field.type in (field.TYPE_INT64, field.TYPE_FIXED64):
        return lambda number: f'{key}"{number}"'
    return lambda value: key + json.dumps(plain(value))


def _one_line(text: str) -> bytes:
    # JSON allows these in a string, but some readers, such as `str.splitlines`, end a line there.
    if not text.isascii():
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode()
