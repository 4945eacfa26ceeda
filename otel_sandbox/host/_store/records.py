"""Reads records a page at a time."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple

from otel_sandbox._schema import Attr, record_uid
from otel_sandbox.host._model import Record
from otel_sandbox.host._store.database import EACH, each, folded
from otel_sandbox.host._store.lines import GOES_ON, LINE, MERGED

# Records larger than this are fetched one by one, and a page ends once it holds this much of them.
_SMALL_RECORD: Final = 4096
_PAGE_CHARACTERS: Final = 2 * 2**20
_EVENTS: Final = 5000
_HIDDEN_GROUPS: Final = ("code", "thread", "process", "exception", "sandbox")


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
    joined: bool = False,
) -> Page:
    """The first `limit` records that match, in the order of the column `key`.

    With `joined`, a line that came in fragments is one record: its last, with all of the text.
    """
    body_column = LINE if joined else "body"
    where = f"{where} AND part IS NOT {MERGED}" if joined else where
    direction = "DESC" if backwards else "ASC"
    order = ", ".join(f"{column} {direction}" for column in dict.fromkeys((key, "id")))
    index = "INDEXED BY records_by_source" if by_source else "NOT INDEXED"
    # One row of JSON for the whole page: every row that is fetched gives up the GIL.
    (packed,) = db.execute(
        f"SELECT json_group_array(json_array({key}, id, source, position, time_ns, severity, part,"
        f" CASE WHEN length({body_column}) + coalesce(length(attributes), 0)"
        f" + coalesce(length(uid), 0) <= {_SMALL_RECORD}"
        f" THEN json_array({body_column}, attributes, uid) END))"
        " FROM records WHERE id IN"
        f" (SELECT id FROM records {index} WHERE {where} ORDER BY {order} LIMIT ?)",
        (*parameters, limit + 1),
    ).fetchone()
    rows = sorted(json.loads(packed), reverse=backwards)
    sources = _sources(db, {row[2] for row in rows})
    records = []
    room = _PAGE_CHARACTERS
    for _, number, source, position, time_ns, severity, part, texts in rows[:limit]:
        if room <= 0:
            break
        if texts is None:
            texts = db.execute(
                f"SELECT {body_column}, attributes, uid FROM records WHERE id = ?", (number,)
            ).fetchone()
            room -= sum(len(text or "") for text in texts)
        body, own, uid = texts
        worker, run, trace_id, span_id, flags, scope, event, stream, shared = sources[source]
        uid = record_uid(run, position) if run else uid
        attributes = shared | (json.loads(own) if own else {}) | ({Attr.UID: uid} if uid else {})
        if joined and stream and shared.get(Attr.PARTIAL):
            attributes[Attr.PARTIAL] = not shared.get(Attr.LINE_END)
            attributes[Attr.LINE_END] = part != GOES_ON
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


def events_named(
    db: sqlite3.Connection, name: str, spans: Iterable[int] | None = None
) -> Iterator[Record]:
    """In order of arrival: all, or those on these spans."""
    on_spans = f"AND span IN {EACH}" * (spans is not None)
    where = f"source IN (SELECT id FROM sources WHERE event = ? {on_spans}) AND id > ?"
    chosen = [name] if spans is None else [name, each(spans)]
    page = Page([], more=True)
    while page.more:
        after = page.records[-1].number if page.records else 0
        page = read_page(db, where, [*chosen, after], "id", False, _EVENTS, spans is not None)
        yield from page.records


def newest_number(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT coalesce(max(id), 0) FROM records").fetchone()[0])


def is_shown(attribute: str) -> bool:
    """Whether the page shows this attribute beside a structured record's body."""
    return attribute != Attr.UID and attribute.partition(".")[0] not in _HIDDEN_GROUPS


def containing(needle: str) -> tuple[str, list[str]]:
    """A condition on all that the page shows of a record, and its parameters."""
    holds, patterns = matching(needle)
    group = "substr(key, 1, instr(key, '.') - 1)"
    shown = f"{group} NOT IN {_HIDDEN_GROUPS} OR key = '{Attr.EXCEPTION_STACKTRACE}'"
    in_pair, in_label = map(holds, ("key || '=' || value", "coalesce(nullif(event, ''), scope)"))
    condition = (
        f"({holds(LINE)} OR attributes IS NOT NULL AND EXISTS (SELECT 1 FROM"
        f" json_each(records.attributes) WHERE ({shown}) AND {in_pair})"
        " AND (SELECT event FROM sources WHERE id = source) NOT LIKE 'sandbox.%'"
        " OR source IN (SELECT id FROM sources WHERE stream = '' AND event NOT LIKE 'sandbox.%'"
        f" AND {in_label}))"
    )
    return condition, patterns * 3


def matching(needle: str) -> tuple[Callable[[str], str], list[str]]:
    """A maker of SQL that tells if a text holds `needle` in any case, and its parameters."""
    needle = folded(needle)
    escaped = "".join(f"\\{c}" if c in "\\%_" else c for c in needle)
    like = "{0} LIKE ? ESCAPE '\\'"
    # LIKE is fast, but knows the cases of ASCII letters only, and not that "ss" may be one letter.
    if needle.isascii() and "ss" not in needle:
        return like.format, [f"%{escaped}%"]
    beyond_ascii = "length({0}) < length(cast({0} AS BLOB)) AND instr(casefold({0}), ?)"
    return f"({like} OR {beyond_ascii})".format, [f"%{escaped}%", needle]
