"""Reads records a page at a time, and the output of one call or of one worker outside its calls."""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

from otel_sandbox._diagnosis.output_sample import Kept, OutputSample
from otel_sandbox._diagnosis.tail import split_tail
from otel_sandbox._schema import CONTAINER_LOG, STREAMS, Attr, Attributes, Event, Stream, record_uid
from otel_sandbox.host._model import Completeness, Record, full_text
from otel_sandbox.host._store.database import EACH, each, folded, reading
from otel_sandbox.host._store.spans import span_events

# For a line that came in fragments: its whole text, and the values of `part`.
_LINE: Final = "coalesce(line, body)"
MERGED: Final = 1  # its text is in a later record's `line`
GOES_ON: Final = 2  # it is shown, and the line goes on in the next record that is

# Bookkeeping that the outcome and the completeness already tell of.
HIDDEN_EVENTS: Final = (Event.CALL_RUNNING, Event.CAPTURE_END, Event.CLOSED)

# A call's span, and every span under it. UNION ends the walk if parents go in a circle.
SPANS_OF_CALL: Final = (
    "WITH RECURSIVE tree(id) AS (SELECT ? UNION SELECT spans.id FROM spans JOIN tree"
    " ON owner = tree.id) SELECT id FROM tree"
)
_BLANK_LINES: Final = 8  # that may end an output, and are passed over
_READ_ALL_PAGE: Final = 2000
LINES_TO_JUDGE: Final = 50_000
_GAPS: Final = 20
_SOURCE_COLUMNS: Final = "sources.id, run, span, event, stream, received, removed, joined"

# Records larger than this are fetched one by one, and a page ends once it holds this much of them.
_SMALL_RECORD: Final = 4096
_PAGE_CHARACTERS: Final = 2 * 2**20
_EVENTS: Final = 5000
_HIDDEN_GROUPS: Final = ("code", "thread", "process", "exception", "sandbox")


class Tail(NamedTuple):
    """The end of a stream, as it travels on a span."""

    stream: Stream
    sure: bool  # or else it was written while calls overlapped
    text: str


def tails_of(span: sqlite3.Row) -> list[Tail]:
    """Those of stderr come last."""
    return [
        Tail(stream, sure, text)
        for stream in STREAMS
        for _, _, output in span_events(span, Event.OUTPUT)
        for sure, text in zip((True, False), split_tail(output, stream), strict=True)
        if text.strip()
    ]


class Output:
    """Valid for as long as the connection's transaction."""

    def __init__(
        self, db: sqlite3.Connection, sources: list[sqlite3.Row], span: int | None = None
    ) -> None:
        self._db = db
        self._span = span
        self._sources = sources
        # Within a run the counter is exact. Between senders there is only the time to go by.
        self._order = "position" if len({source["run"] for source in sources}) < 2 else "time_ns"

    @classmethod
    def of_span(cls, db: sqlite3.Connection, span: int) -> Output:
        query = f"SELECT {_SOURCE_COLUMNS} FROM sources WHERE span IN ({SPANS_OF_CALL})"
        return cls(db, db.execute(query, (span,)).fetchall(), span)

    @classmethod
    def of_worker(cls, db: sqlite3.Connection, worker: int) -> Output:
        query = (
            f"SELECT {_SOURCE_COLUMNS} FROM sources LEFT JOIN spans ON spans.id = span"
            " WHERE sources.worker = ? AND tool IS NULL AND owner IS NULL"
        )
        return cls(db, db.execute(query, (worker,)).fetchall())

    @classmethod
    def where(cls, db: sqlite3.Connection, query: str, parameters: Sequence[object]) -> Output:
        """Of the sources whose ids `query` selects."""
        columns = f"SELECT {_SOURCE_COLUMNS} FROM sources WHERE id IN ({query})"
        return cls(db, db.execute(columns, parameters).fetchall())

    def page(
        self,
        limit: int,
        beyond: int | None = None,
        backwards: bool = False,
        inclusive: bool = False,
        streams: Collection[str] = (),
        needle: str = "",
        joined: bool = True,
        condition: str = "1",
    ) -> Page:
        """Records from one end, or those beyond the record with the number `beyond`."""
        chosen = (
            source["id"]
            for source in self._sources
            if (source["stream"] in streams if streams else source["event"] not in HIDDEN_EVENTS)
        )
        where = [f"source IN {EACH}", condition]
        parameters: list[object] = [each(chosen)]
        if beyond is not None:
            query = f"SELECT {self._order}, id FROM records WHERE id = ?"
            if anchor := self._db.execute(query, (beyond,)).fetchone():
                sign = ("<" if backwards else ">") + ("=" if inclusive else "")
                where.append(f"({self._order}, id) {sign} (?, ?)")
                parameters += anchor
            elif backwards:
                return Page([], False)  # it was removed to make room, and so was all before it
        if needle:
            has_needle, patterns = containing(needle)
            where.append(has_needle)
            parameters += patterns
        selection = (" AND ".join(where), parameters, self._order, backwards, limit)
        return read_page(self._db, *selection, by_source=True, joined=joined)

    def holds(self, number: int) -> bool:
        query = f"SELECT 1 FROM records WHERE id = ? AND source IN {EACH}"
        keys = each(source["id"] for source in self._sources)
        return bool(self._db.execute(query, (number, keys)).fetchone())

    def kept(self, whole: bool = True) -> Kept:
        """What key lines and a reason are worked out from.

        That is done again as lines arrive, so only the end is read until all of them have.
        """
        limit = LINES_TO_JUDGE if whole and self.completeness().closed else _READ_ALL_PAGE
        sample = OutputSample()
        for record in reversed(self.page(limit, backwards=True).records):
            if not record.event:
                sample.add_text(record.stream or "log", full_text(record) + "\n")
        return sample.kept()

    def first_gap(self) -> Record | None:
        keys = each(source["id"] for source in self._sources if source["event"] == Event.GAP)
        gaps = read_page(self._db, f"source IN {EACH}", [keys], self._order, False, _GAPS, True)
        return next((gap for gap in gaps.records if is_loss(gap.attributes)), None)

    def snapshots(self, limit: int) -> list[Record]:
        """The latest, newest first."""
        keys = each(source["id"] for source in self._sources if source["event"] == Event.SNAPSHOT)
        return read_page(
            self._db, f"source IN {EACH}", [keys], "time_ns", True, limit, True
        ).records

    def last_words(self) -> Record | None:
        """The last record of either stream that is not blank."""
        pages = (self.page(1 + _BLANK_LINES, backwards=True, streams=[s]) for s in STREAMS)
        said = [next((r for r in page.records if r.body.strip()), None) for page in pages]
        return max(filter(None, reversed(said)), key=lambda record: record.time_ns, default=None)

    def completeness(self) -> Completeness:
        return self.account()[0]

    def account(self) -> tuple[Completeness, int]:
        """And how many of the lines that it lacks were removed to make room."""
        received: Counter[object] = Counter()
        for source in self._sources:
            if source["stream"]:
                received[source["span"], source["run"]] += source["received"]
        promised: Counter[object] = Counter()
        for writer, attributes in self._events(Event.CLOSED):
            promised[writer] += sum(_count(attributes, key) or 0 for key in Attr.LINES.values())
        dropped: Counter[object] = Counter()
        uncounted = False
        for writer, attributes in self._events(Event.GAP):
            if not is_loss(attributes):
                continue
            lines = _count(attributes, Attr.GAP_LINES)
            dropped[writer] += lines or 0
            uncounted |= lines is None and Attr.GAP_SPANS not in attributes
        writers = received.keys() | promised.keys() | dropped.keys()
        absent = sum(max(promised[w] - received[w], dropped[w]) for w in writers)
        joined = sum(source["joined"] for source in self._sources)
        counted = all(w in promised and promised[w] >= received[w] for w in writers)
        removed = sum(source["removed"] for source in self._sources if source["stream"])
        completeness = Completeness(
            lines=received.total() - joined - removed,
            missing=absent + removed,
            closed=counted and not self._span_awaits_more(heard=bool(writers)),
            uncounted_gap=uncounted,
        )
        unexplained = promised - received - dropped
        if unexplained:
            removed += sum(unexplained[writer] for writer in self._writers_removed_before())
        return completeness, removed

    def _writers_removed_before(self) -> set[object]:
        """A count may arrive after its lines were removed, together with all record of them."""
        rows = self._db.execute(
            "SELECT span, run FROM sources JOIN workers ON workers.id = sources.worker"
            f" LEFT JOIN spans ON spans.id = span WHERE sources.id IN {EACH} AND removed_ns"
            " AND (end_ns IS NULL OR start_ns <= removed_ns)",
            (each(source["id"] for source in self._sources),),
        )
        return set(map(tuple, rows))

    def _span_awaits_more(self, heard: bool) -> bool:
        """A span can overtake all of its lines, and then only its tail tells of them."""
        query = "SELECT outcome, events FROM spans WHERE id = ?"
        if (span := self._db.execute(query, (self._span,)).fetchone()) is None:
            return False
        overtook = not heard and any(tail.sure for tail in tails_of(span))
        return overtook or span["outcome"] == "running"

    def _events(self, name: str) -> list[tuple[object, Attributes]]:
        writers = {s["id"]: (s["span"], s["run"]) for s in self._sources if s["event"] == name}
        query = f"SELECT source, attributes FROM records WHERE source IN {EACH}"
        return [
            (writers[source], json.loads(attributes or "{}"))
            for source, attributes in self._db.execute(query, (each(writers),))
        ]


def read_all(
    database: Path, read: Callable[[sqlite3.Connection, int, int | None], Page]
) -> Iterator[Record]:
    """Every record, with no transaction left open between pages.

    `read` takes a limit, and the number of the last record so far.
    """
    page, beyond = Page([], more=True), None
    while page.more:
        with reading(database) as db:
            page = read(db, _READ_ALL_PAGE, beyond)
        beyond = page.records[-1].number if page.records else beyond
        yield from page.records


def is_loss(gap: Attributes) -> bool:
    """Lines that only the container's log lacks were recorded."""
    return gap.get(Attr.GAP_REASON) != CONTAINER_LOG


def _count(attributes: Attributes, key: str) -> int | None:
    value = attributes.get(key)
    return value if isinstance(value, int) and value >= 0 else None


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
    body_column = _LINE if joined else "body"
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
        f"({holds(_LINE)} OR attributes IS NOT NULL AND EXISTS (SELECT 1 FROM"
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
