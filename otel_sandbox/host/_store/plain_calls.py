"""The short way into the store, for the many calls in which nothing went wrong.

Such a call has ended well with all its children, and comes in one batch with them. Nothing about
it needs judging, so its rows are written once, complete.
"""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from otel_sandbox._diagnosis.outcome import SpanState
from otel_sandbox._diagnosis.panes import command_of
from otel_sandbox._schema import STATUS_ERROR, Attr, Event, Span, called_tool, is_tool_call
from otel_sandbox.host._store.batch import Origin, instant, label, text, to_json
from otel_sandbox.host._store.rollouts import Placer, rollout_name
from otel_sandbox.host._store.spans import CALL_OF_SPAN, SPAN_OVERHEAD, Standing, hex_ids

_Key = tuple[int, int]
_Item = tuple[Origin, Span]

# What is stored already must be linked to such a span, or replaced by it.
_KNOWN: Final = (
    "SELECT key FROM (SELECT key, substr(value, 1, 32) AS trace, substr(value, 33) AS span"
    " FROM json_each(?)) WHERE EXISTS (SELECT 1 FROM spans WHERE trace_id = trace"
    " AND span_id = span) OR EXISTS (SELECT 1 FROM spans WHERE trace_id = trace"
    " AND parent_id = span) OR EXISTS (SELECT 1 FROM spans WHERE trace_id = trace"
    f" AND parent_id IS NULL AND standing = {Standing.CHILD.value})"
)
_INSERT: Final = (
    "INSERT INTO spans (trace_id, span_id, parent_id, worker, name, start_ns, end_ns,"
    " attributes, size, tool, outcome, command, rollout, rollout_key, touched, standing, owner)"
    f" VALUES (?1, ?2, ?3, {', '.join('?' * 11)}, 0, {Standing.ENDED.value},"
    f" (SELECT {CALL_OF_SPAN} FROM spans WHERE trace_id = ?1 AND span_id = ?3))"
)


class PlainCall(NamedTuple):
    origin: Origin
    span: Span
    children: list[_Item]


def sort_out(
    db: sqlite3.Connection, spans: list[_Item], brief: bool
) -> tuple[list[_Item], list[PlainCall], list[_Item]]:
    """The spans that are no calls or processes, the plain calls, and the rest, to store in turn."""
    ends = Counter(span.ids[:2] for _, span in spans if span.end_ns)
    spans = [item for item in spans if item[1].end_ns or item[1].ids[:2] not in ends]
    below: dict[_Key, list[_Item]] = {}
    for item in spans:
        below.setdefault((item[1].ids[0], item[1].parent_id), []).append(item)
    calls: dict[_Key, PlainCall] = {}
    for origin, span in spans:
        if _is_plain(span) and is_tool_call(span.attributes) and ends[span.ids[:2]] == 1:
            children = below.get(span.ids[:2], [])
            if all(_is_plain_leaf(child, below) for _, child in children):
                calls[span.ids[:2]] = PlainCall(origin, span, children)
    owners = [(key, span.ids) for key, c in calls.items() for _, span in (c[:2], *c.children)]
    names = json.dumps(["".join(hex_ids(ids)) for _, ids in owners])
    for (index,) in db.execute(_KNOWN, (names,)):
        calls.pop(owners[index][0], None)
    taken = {id(span) for call in calls.values() for _, span in (call[:2], *call.children)}
    for _, span in spans if brief else ():
        if _says_all(span):
            its = (child for _, child in below.get(span.ids[:2], ()))
            taken.update(id(c) for c in its if c.ids[:2] not in below and _only_exited(c))
    above: list[_Item] = []
    rest: list[_Item] = []
    for item in spans:
        if id(item[1]) not in taken:
            is_step = is_tool_call(item[1].attributes) or Attr.EXECUTABLE in item[1].attributes
            (rest if is_step else above).append(item)
    return above, list(calls.values()), rest


def _is_plain(span: Span) -> bool:
    is_well = span.status != STATUS_ERROR and not span.events and Attr.HIDDEN not in span.attributes
    return bool(span.end_ns) and is_well and Attr.RECONSTRUCTED not in span.attributes


def _is_plain_leaf(span: Span, below: Mapping[_Key, object]) -> bool:
    return Attr.EXECUTABLE in span.attributes and span.ids[:2] not in below and _is_plain(span)


def _says_all(call: Span) -> bool:
    """Whether a summary needs nothing from the children of this failed call."""
    if Attr.FINGERPRINT not in call.attributes or Attr.COMMAND_LINE not in call.attributes:
        return False
    return is_tool_call(call.attributes) and any(e.name == Event.OUTPUT for e in call.events)


def _only_exited(child: Span) -> bool:
    exits = SpanState(True, None, {}, child.events).exits
    has_code = Attr.EXIT_CODE in child.attributes
    return has_code and all(exit.kind == "exited" and not exit.crashed for exit in exits)


def insert_plain(
    db: sqlite3.Connection,
    placer: Placer,
    workers: Mapping[Origin, int],
    calls: list[PlainCall],
    brief: bool,
) -> None:
    def row(origin: Origin, span: Span) -> tuple[Any, ...]:
        attributes = "{}" if brief else to_json(span.attributes)
        parent_id = f"{span.parent_id:016x}" if span.parent_id else None
        ids = (*hex_ids(span.ids), parent_id, workers[origin])
        times = (instant(span.start_ns), instant(span.end_ns))
        return *ids, label(span.name), *times, attributes, SPAN_OVERHEAD + len(attributes)

    rows = []
    for origin, span, children in calls:
        own = row(origin, span)
        children = sorted({item[1].ids: item for item in children}.values(), key=_start)
        name, is_named = rollout_name(span.attributes, origin.resource, origin.instance)
        key = placer.place(name, is_named, workers[origin], own[0], own[2], own[5])
        tool = label(called_tool(span.name, span.attributes) or "unnamed")
        command = text(command_of(span.attributes, (child.attributes for _, child in children)))
        rows.append((*own, tool, "ok", command, name, key))
        rows += [(*row(*child), None, None, "", None, None) for child in children if not brief]
    db.executemany(_INSERT, rows)


def _start(item: _Item) -> int:
    return item[1].start_ns
