"""The output of one call, or of one worker outside its calls."""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Final, NamedTuple

from otel_sandbox._diagnosis.output_sample import Kept, OutputSample
from otel_sandbox._diagnosis.tail import split_tail
from otel_sandbox._schema import (
    CONTAINER_LOG,
    STREAMS,
    Attr,
    Attributes,
    Event,
    Stream,
)
from otel_sandbox.host._model import Completeness, Record
from otel_sandbox.host._store.database import EACH, each, reading
from otel_sandbox.host._store.records import Page, containing, read_page
from otel_sandbox.host._store.spans import span_events
from otel_sandbox.host._transcript import full_text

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
