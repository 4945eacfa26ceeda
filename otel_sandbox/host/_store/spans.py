"""Stores spans as they are mentioned and as they arrive, and keeps each under its tool call."""

from __future__ import annotations

import json
import sqlite3
from enum import IntEnum
from typing import Final

from otel_sandbox._diagnosis.outcome import SpanState
from otel_sandbox._schema import (
    STATUS_ERROR,
    Attr,
    Span,
    SpanEvent,
    SpanIds,
    called_tool,
    is_rollout,
    is_tool_call,
)
from otel_sandbox.host._store.batch import instant, label, text, to_json

# A span's row and index entries, apart from its attributes and events.
SPAN_OVERHEAD: Final = 480

# For a row of `spans`: the call that it is, or that it is under.
CALL_OF_SPAN: Final = "CASE WHEN spans.tool IS NULL THEN spans.owner ELSE spans.id END"
_SET_OWNER: Final = "UPDATE spans SET owner = nullif(?1, id) WHERE id = ?2 AND owner IS NOT ?1"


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
            (*key, worker, Standing.MENTIONED, time_ns, SPAN_OVERHEAD),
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
                SPAN_OVERHEAD + len(attributes) + len(events) + len(span.status_message),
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
