"""Reads records a page at a time."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from otel_sandbox._schema import Attr, record_uid
from otel_sandbox.host._model import Record
from otel_sandbox.host._store.database import EACH, each

# Records larger than this are fetched one by one, and a page ends once it holds this much of them.
_SMALL_RECORD: Final = 4096
_PAGE_CHARACTERS: Final = 2 * 2**20


class Page(NamedTuple):
    records: list[Record]  # in the order asked for
    more: bool


def read_page(
    db: sqlite3.Connection,
    where: str,
    parameters: Sequence[object],
    key: str,
    backwards: bool,
    limit: int,
    by_source: bool = False,
) -> Page:
    """The first `limit` records that match, in the order of the column `key`."""
    direction = "DESC" if backwards else "ASC"
    order = ", ".join(f"{column} {direction}" for column in dict.fromkeys((key, "id")))
    index = "INDEXED BY records_by_source" if by_source else "NOT INDEXED"
    # One row of JSON for the whole page: every row that is fetched gives up the GIL.
    (packed,) = db.execute(
        f"SELECT json_group_array(json_array({key}, id, source, position, time_ns, severity,"
        " CASE WHEN length(body) + coalesce(length(attributes) + length(uid), length(attributes),"
        f" length(uid), 0) <= {_SMALL_RECORD} THEN json_array(body, attributes, uid) END))"
        " FROM records WHERE id IN"
        f" (SELECT id FROM records {index} WHERE {where} ORDER BY {order} LIMIT ?)",
        (*parameters, limit + 1),
    ).fetchone()
    rows = sorted(json.loads(packed), reverse=backwards)
    sources = _sources(db, {row[2] for row in rows})
    records = []
    room = _PAGE_CHARACTERS
    for _, number, source, position, time_ns, severity, texts in rows[:limit]:
        if room <= 0:
            break
        if texts is None:
            texts = db.execute(
                "SELECT body, attributes, uid FROM records WHERE id = ?", (number,)
            ).fetchone()
            room -= sum(len(text or "") for text in texts)
        body, own, uid = texts
        worker, run, trace_id, span_id, flags, scope, event, stream, shared = sources[source]
        uid = record_uid(run, position) if run else uid
        attributes = shared | (json.loads(own) if own else {}) | ({Attr.UID: uid} if uid else {})
        records.append(
            Record(
                number,
                worker,
                time_ns,
                severity,
                body,
                stream or None,
                scope,
                event or None,
                uid,
                trace_id,
                span_id,
                flags,
                attributes,
            )
        )
    return Page(records, len(records) < len(rows))


def _sources(db: sqlite3.Connection, keys: set[int]) -> dict[int, list[Any]]:
    (packed,) = db.execute(
        "SELECT json_group_array(json_array(sources.id, instance, runs.name, trace_id, span_id,"
        " flags, scope, event, stream, json(sources.attributes)))"
        " FROM sources JOIN workers ON workers.id = sources.worker"
        " LEFT JOIN runs ON runs.id = run LEFT JOIN spans ON spans.id = span"
        f" WHERE sources.id IN {EACH}",
        (each(keys),),
    ).fetchone()
    return {key: source for key, *source in json.loads(packed)}


def newest_number(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT coalesce(max(id), 0) FROM records").fetchone()[0])


def containing(needle: str) -> tuple[str, str]:
    """A condition on a record's body, in any letter case, and its parameter."""
    if needle.isascii():
        escaped = "".join(f"\\{c}" if c in "\\%_" else c for c in needle)
        return "body LIKE ? ESCAPE '\\'", f"%{escaped}%"
    # LIKE is faster, but knows the cases of ASCII letters only.
    return "body GLOB ?", f"*{''.join(map(_either_case, needle))}*"


def _either_case(character: str) -> str:
    forms = {form for form in (character, character.lower(), character.upper()) if len(form) == 1}
    return f"[{''.join(sorted(forms))}]" if len(forms) > 1 or character in "*?[" else character
