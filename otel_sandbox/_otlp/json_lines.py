"""Records as OTLP JSON, one export request a line, as the file exporter's specification has it."""

from __future__ import annotations

import json
from base64 import b64decode
from collections.abc import Callable, Iterator
from json.encoder import encode_basestring
from typing import Any, Final

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from otel_sandbox._otlp import lines, messages
from otel_sandbox._otlp.endpoint import Signal
from otel_sandbox._schema import (
    INFO,
    STREAM_SCOPE,
    Attr,
    Attributes,
    Lines,
    Log,
    Record,
    Span,
    record_uid,
    severity_text,
)

# The Collector's file receiver cuts a line at 1 MiB.
LONGEST_LINE: Final = 1_000_000
_KEYS: Final = {
    "logs": (b"resourceLogs", b"scopeLogs", b"logRecords"),
    "traces": (b"resourceSpans", b"scopeSpans", b"spans"),
}
# The keys and brackets around one resource and one scope.
_GROUP_OVERHEAD: Final = 80


class JsonLinesWriter:
    """Gathers one signal's records into lines. Call `flush` after the last."""

    def __init__(self, signal: Signal, run_id: str, write: Callable[[bytes], object]) -> None:
        self._keys = _KEYS[signal]
        self._run_id = run_id
        self._write = write
        self._groups: dict[bytes, dict[bytes, list[bytes]]] = {}
        self._size = 0
        self._resource: tuple[Attributes | None, bytes] = (None, b"")
        self.count = 0
        self.overlong = 0  # lines that one record alone makes too long

    def add(self, record: Record) -> None:
        if self._resource[0] is not record.resource:
            self._resource = (record.resource, _json(messages.resource(record.resource)))
        resource = self._resource[1]
        scope, items = _scope_and_items(record, self._run_id)
        if isinstance(record, Span):
            resource_url, scope_url = map(_schema_url, messages.schema_urls(record))
            resource, scope = resource + resource_url, scope + scope_url
        for item in items:
            if self._size + self._growth(resource, scope, item) > LONGEST_LINE:
                self.flush()
            self._size += self._growth(resource, scope, item)
            self._groups.setdefault(resource, {}).setdefault(scope, []).append(item)
            self.count += 1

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
        self.overlong += len(line) > LONGEST_LINE
        self._write(line)
        self._groups, self._size = {}, 0

    def _growth(self, resource: bytes, scope: bytes, item: bytes) -> int:
        if scope in self._groups.get(resource, ()):
            return len(item) + 1
        return len(item) + len(resource) + len(scope) + _GROUP_OVERHEAD


def _scope_and_items(record: Record, run_id: str) -> tuple[bytes, Iterator[bytes]]:
    if isinstance(record, Lines):
        return _json(messages.scope(STREAM_SCOPE[record.stream], "")), _lines(record, run_id)
    if isinstance(record, Log):
        item = _json(messages.log_record(record, run_id))
        return _json(messages.scope(record.scope, "")), iter([item])
    item = _json(messages.span(record))
    return _json(messages.span_scope(record)), iter([item])


def _schema_url(url: str) -> bytes:
    """The field that follows a resource or a scope."""
    return _one_line(f',"schemaUrl":{encode_basestring(url)}') if url else b""


def _lines(block: Lines, run_id: str) -> Iterator[bytes]:
    """Written from a template, which is many times as fast as protobuf's JSON printer."""
    owner = _fields(lines.owner_record(block))
    attributes = _dumps(owner.pop("attributes"))[1:-1]
    ids = f"{_dumps(owner)[1:-1]}," if owner else ""
    for index, text in enumerate(block.text.decode().split("\n")[:-1]):
        time = block.time_ns + index
        severity = block.severities[index] if block.severities else INFO
        uid = encode_basestring(record_uid(run_id, block.sequence + index))
        yield _one_line(
            f'{{"timeUnixNano":"{time}","observedTimeUnixNano":"{time}",{ids}'
            f'"severityNumber":{severity},"severityText":"{severity_text(severity)}",'
            f'"body":{{"stringValue":{encode_basestring(text)}}},'
            f'"attributes":[{attributes},{{"key":"{Attr.UID}","value":{{"stringValue":{uid}}}}}]}}'
        )


def _fields(message: Message) -> dict[str, Any]:
    fields = MessageToDict(message, use_integers_for_enums=True)
    # Here OTLP departs from protobuf's own JSON, which has all bytes in base 64.
    for owner in (fields, *fields.get("links", ())):
        for key in owner.keys() & {"traceId", "spanId", "parentSpanId"}:
            owner[key] = b64decode(owner[key]).hex()
    return fields


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _json(message: Message) -> bytes:
    return _one_line(_dumps(_fields(message)))


def _one_line(text: str) -> bytes:
    # JSON allows these in a string, but some readers, such as `str.splitlines`, end a line there.
    if not text.isascii():
        for separator in "\x85\u2028\u2029":
            text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode()
