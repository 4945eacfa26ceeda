"""Stores spans as they are mentioned and as they arrive, and keeps each under its tool call."""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Final, NamedTuple

from otel_sandbox._diagnosis.outcome import SpanState
from otel_sandbox._diagnosis.panes import command_of
from otel_sandbox._schema import (
    STATUS_ERROR,
    Attr,
    Event,
    Span,
    SpanEvent,
    SpanIds,
    called_tool,
    is_rollout,
    is_tool_call,
)
from otel_sandbox.host._store.batch import Origin, instant, label, text, to_json
from otel_sandbox.host._store.rollouts import Placer, rollout_name

# A span's row and index entries, apart from its attributes and events.
_SPAN_OVERHEAD: Final = 480

# For a row of `spans`: the call that it is, or that it is under.
CALL_OF_SPAN: Final = "CASE WHEN spans.tool IS NULL THEN spans.owner ELSE spans.id END"
_SET_OWNER: Final = "UPDATE spans SET owner = nullif(?1, id) WHERE id = ?2 AND owner IS NOT ?1"

_Key = tuple[int, int]
_Item = tuple[Origin, Span]


class Standing(IntEnum):
    """How much is known of a span. What has a higher standing replaces what has a lower one."""

    MENTIONED = 0
    CHILD = 1  # a child's output is on it
    RUNNING = 2
    STARTED = 3  # only a journal has a span's start
    RECONSTRUCTED = 4
    ENDED = 5


def hex_ids(ids: SpanIds) -> tuple[str, str]:
    return f"{ids.trace_id:032x}", f"{ids.span_id:016x}"


def span_state(span: sqlite3.Row) -> SpanState:
    attributes = json.loads(span["attributes"])
    return SpanState(span["end_ns"] is not None, span["error"], attributes, span_events(span))


def span_events(span: sqlite3.Row, name: str = "") -> list[SpanEvent]:
    """Those of that name, or else all. Oldest first."""
    stored = span["events"]
    if stored == "[]" or name not in stored:  # Parsing costs far more than looking.
        return []
    return [SpanEvent(*event) for event in json.loads(stored) if name in ("", event[0])]


class Tree:
    """The changes of one transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.unsettled: set[int] = set()  # spans whose call must be judged again
        self.rollouts: list[int] = []  # the spans of those that have begun or ended

    def mention(self, ids: SpanIds, worker: int, time_ns: int) -> int:
        key = hex_ids(ids)
        row = self._db.execute(
            "SELECT id FROM spans WHERE trace_id = ? AND span_id = ?", key
        ).fetchone()
        if row:
            return int(row["id"])
        added = self._db.execute(
            "INSERT INTO spans (trace_id, span_id, worker, standing, start_ns, touched, size)"
            " VALUES (?, ?, ?, ?, ?, 0, ?)",
            (*key, worker, Standing.MENTIONED, time_ns, _SPAN_OVERHEAD),
        )
        return added.lastrowid or 0

    def note_child(self, span: int) -> None:
        if self._raise(span, Standing.CHILD):
            self._assume_owner(span)

    def note_running(self, span: int, tool: str, start_ns: int, attributes: str) -> None:
        if self._raise(span, Standing.RUNNING):
            self._db.execute(
                "UPDATE spans SET tool = ?, name = ?, start_ns = ?, attributes = ?, owner = NULL,"
                " size = size + ? WHERE id = ?",
                (tool, tool, start_ns, attributes, len(attributes), span),
            )
            self._link(span)

    def put(self, span: Span, worker: int) -> None:
        key = self.mention(span.ids, worker, instant(span.start_ns))
        ended = (
            Standing.RECONSTRUCTED if span.attributes.get(Attr.RECONSTRUCTED) else Standing.ENDED
        )
        standing = ended if span.end_ns else Standing.STARTED
        is_call = is_tool_call(span.attributes)
        tool = (called_tool(span.name, span.attributes) or "unnamed") if is_call else None
        attributes, events = to_json(span.attributes), to_json(span.events)
        is_news = self._db.execute(
            "UPDATE spans SET standing = ?1, parent_id = ?, tool = coalesce(?, tool), name = ?,"
            " start_ns = ?, end_ns = ?, error = ?, attributes = ?, events = ?, size = ?"
            " WHERE id = ? AND standing < ?1",
            (
                standing.value,
                f"{span.parent_id:016x}" if span.parent_id else None,
                tool and label(tool),
                label(span.name),
                instant(span.start_ns),
                instant(span.end_ns) or None,
                text(span.status_message) if span.status == STATUS_ERROR else None,
                attributes,
                events,
                _SPAN_OVERHEAD + len(attributes) + len(events) + len(span.status_message),
                key,
            ),
        ).rowcount
        if not is_news:
            return
        if is_rollout(span.name, span.attributes) and not is_call:
            name = label(span.attributes[Attr.ROLLOUT])
            self._db.execute("UPDATE spans SET rollout = ? WHERE id = ?", (name, key))
            self.rollouts.append(key)
        self._link(key)

    def _raise(self, span: int, standing: Standing) -> bool:
        return bool(
            self._db.execute(
                "UPDATE spans SET standing = ? WHERE id = ? AND standing < ?",
                (standing, span, standing),
            ).rowcount
        )

    def _link(self, key: int) -> None:
        """Finds the span's owner, and hands down the result to what arrived before it."""
        span = self._db.execute(
            f"SELECT trace_id, span_id, tool, start_ns, end_ns, (SELECT {CALL_OF_SPAN} FROM spans"
            " WHERE trace_id = own.trace_id AND span_id = own.parent_id) AS above"
            " FROM spans AS own WHERE id = ?",
            (key,),
        ).fetchone()
        pending = [(key, span["span_id"], span["tool"], span["above"])]
        seen = {key}  # a sender can make parents go in a circle
        while pending:
            node, span_id, tool, owner = pending.pop()
            self._db.execute(_SET_OWNER, (owner, node))
            self.unsettled.add(node)
            call = owner if tool is None else node
            for below in self._db.execute(
                "SELECT id, span_id, tool FROM spans"
                " WHERE trace_id = ? AND parent_id = ? AND owner IS NOT ?",
                (span["trace_id"], span_id, call),
            ).fetchall():
                if below["id"] not in seen:
                    seen.add(below["id"])
                    pending.append((below["id"], below["span_id"], below["tool"], call))
        if span["tool"] is not None:
            for child in self._db.execute(
                "SELECT id FROM spans WHERE trace_id = :trace_id AND parent_id IS NULL"
                " AND standing = :child AND start_ns BETWEEN :start_ns AND coalesce(:end_ns, 9e999)"
                " UNION SELECT id FROM spans WHERE owner = :key AND standing = :child",
                {**span, "key": key, "child": Standing.CHILD},
            ).fetchall():
                self._assume_owner(child["id"])

    def _assume_owner(self, child: int) -> None:
        """A running child's parent is not known until its span arrives.

        Until then its output is shown with the one call of its worker and trace that was open
        when it first wrote, and with none if there are several.
        """
        span = self._db.execute("SELECT * FROM spans WHERE id = ?", (child,)).fetchone()
        begun = (
            "SELECT id FROM spans INDEXED BY calls_by_end WHERE tool IS NOT NULL"
            " AND trace_id = :trace_id AND worker = :worker AND start_ns <= :start_ns"
        )
        calls = self._db.execute(
            f"{begun} AND end_ns IS NULL UNION ALL {begun} AND end_ns >= :start_ns LIMIT 2",
            {**span},
        ).fetchall()
        owner = calls[0]["id"] if len(calls) == 1 else None
        self._db.execute(_SET_OWNER, (owner, child))


# What is stored already must be linked to such a span, or replaced by it.
_KNOWN_SPANS: Final = (
    "SELECT key FROM (SELECT key, substr(value, 1, 32) AS trace, substr(value, 33) AS span"
    " FROM json_each(?)) WHERE EXISTS (SELECT 1 FROM spans WHERE trace_id = trace"
    " AND span_id = span) OR EXISTS (SELECT 1 FROM spans WHERE trace_id = trace"
    " AND parent_id = span) OR EXISTS (SELECT 1 FROM spans WHERE trace_id = trace"
    f" AND parent_id IS NULL AND standing = {Standing.CHILD.value})"
)
_INSERT_PLAIN: Final = (
    "INSERT INTO spans (trace_id, span_id, parent_id, worker, name, start_ns, end_ns,"
    " attributes, size, tool, outcome, command, rollout, rollout_key, touched, standing, owner)"
    f" VALUES (?1, ?2, ?3, {', '.join('?' * 11)}, 0, {Standing.ENDED.value},"
    f" (SELECT {CALL_OF_SPAN} FROM spans WHERE trace_id = ?1 AND span_id = ?3))"
)


class PlainCall(NamedTuple):
    """One of the many calls that have ended well with all their children, in one batch with them.

    Nothing about it needs judging, so its rows are written once, complete.
    """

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
    for (index,) in db.execute(_KNOWN_SPANS, (names,)):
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
        return *ids, label(span.name), *times, attributes, _SPAN_OVERHEAD + len(attributes)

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
    db.executemany(_INSERT_PLAIN, rows)


def _start(item: _Item) -> int:
    return item[1].start_ns
