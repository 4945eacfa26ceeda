"""Puts batches into the tables, inside a transaction that the caller owns.

The fragments of a line are joined as they arrive, in any order, so that it can be shown and found.
Records stay as they came. The whole text goes in `line` of the last fragment, and `part` marks
the others.
"""

from __future__ import annotations

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import Final

from otel_sandbox._diagnosis.tail import ends_line
from otel_sandbox._schema import CONTAINER_LOG, INFO, ROLLOUT_SPAN, Attr, Event, Span
from otel_sandbox.host._store.batch import Batch, Origin, Row, RowFields, Source, instant, label
from otel_sandbox.host._store.database import EACH, each
from otel_sandbox.host._store.outcomes import judged_by_clean_exits, judged_by_lines, settle
from otel_sandbox.host._store.output import GOES_ON, MERGED
from otel_sandbox.host._store.rollouts import Placer
from otel_sandbox.host._store.spans import Tree, hex_ids, insert_plain, sort_out
from otel_sandbox.host._store.verdicts import settle_rollouts

# Few, large statements: each one gives up the GIL, and a busy program is slow to give it back.
# Few sizes, because SQLite compiles each of them.
_ROWS_PER_STATEMENT: Final = (512, 64, 8, 1)
# The sqlite3 module takes several times longer to bind None than to bind a string.
_VALUES: Final = "(?, ?, ?, ?, ?, ?, nullif(?, ''), nullif(?, ''))"
# A source's or an event's row and index entries, apart from its text.
_ROW_OVERHEAD: Final = 120

# The events that explain a call. They outlast its lines when the store is full.
KEPT_EVENTS: Final = (
    Event.CAPTURE_END,
    Event.CALL_RUNNING,
    Event.CLOSED,
    Event.EXIT,
    Event.GAP,
    Event.SNAPSHOT,
    Event.STREAM_ERROR,
)

# A line is written anew for each fragment that comes, so a longer one is shown as several rows.
_ROW_CHARS: Final = 2**20
_ROW_FRAGMENTS: Final = 2000


class Ingestion:
    """The work of one transaction: `add` each batch, then `finish`."""

    def __init__(self, db: sqlite3.Connection, *, brief: bool = False) -> None:
        """`brief`: of a call in which nothing went wrong, only what counts and verdicts need."""
        self._brief = brief
        self._placer = Placer(db)
        db.execute("UPDATE progress SET revision = revision + 1")
        self._db = db
        self._tree = Tree(db)
        self._workers: dict[Origin, int] = {}
        self._runs = {"": 0}
        self._unsettled_workers: set[int] = set()
        self._clean_exits: set[int] = set()  # the spans that they are on

    def add(self, batch: Batch) -> None:
        self._add_spans(batch.spans)
        values: list[tuple[object, ...]] = []
        for source, rows in batch.rows.items():
            keys = self._source(source, rows)
            values += [keys + row for row in rows]
        # A request groups its records by scope; readers want them as they were written.
        values.sort(key=itemgetter(1, 2))
        (last,) = self._db.execute("SELECT coalesce(max(id), 0) FROM records").fetchone()
        self._insert(values)
        self._count_after(last)

    def _add_spans(self, spans: list[tuple[Origin, Span]]) -> None:
        self._note_times((self._worker(o), s.start_ns, s.end_ns or s.start_ns) for o, s in spans)
        above, plain, rest = sort_out(self._db, spans, self._brief)
        for origin, span in above:
            self._tree.put(span, self._worker(origin))
        self._register_rollouts()
        insert_plain(self._db, self._placer, self._workers, plain, self._brief)
        for origin, span in rest:
            self._tree.put(span, self._worker(origin))

    def _register_rollouts(self) -> None:
        query = f"SELECT * FROM spans WHERE id IN {EACH}"
        for span in self._db.execute(query, (each(self._tree.rollouts),)).fetchall():
            self._tree.unsettled.update(self._placer.register(span))
        self._tree.rollouts.clear()

    def revisit_all(self) -> None:
        """For a store whose format has changed."""
        self._db.execute(
            f"""UPDATE spans SET rollout = json_extract(attributes, '$."{Attr.ROLLOUT}"')"""
            " WHERE name = ? AND tool IS NULL AND rollout IS NULL",
            (ROLLOUT_SPAN,),
        )
        for key, is_rollout in self._db.execute(
            "SELECT id, tool IS NULL AND rollout IS NOT NULL FROM spans"
        ):
            self._tree.unsettled.add(key)
            self._tree.rollouts += [key] * is_rollout
        self._register_rollouts()
        self._unsettled_workers.update(key for (key,) in self._db.execute("SELECT id FROM workers"))

    def finish(self) -> None:
        # A worker that has ended may have begun another call since.
        query = f"SELECT id FROM workers WHERE exited AND id IN {EACH}"
        for (worker,) in self._db.execute(query, (each(self._workers.values()),)):
            self._unsettled_workers.add(worker)
        self._tree.unsettled |= judged_by_clean_exits(self._db, each(self._clean_exits))
        settle(self._db, self._placer, self._tree.unsettled, self._unsettled_workers)
        settle_rollouts(self._db, self._placer.unsettled)

    def _worker(self, origin: Origin) -> int:
        if origin not in self._workers:
            self._workers[origin] = self._find_or_add(
                "workers",
                instance=origin.instance,
                service=origin.service,
                resource=origin.resource,
            )
        return self._workers[origin]

    def _find_or_add(self, table: str, **columns: object) -> int:
        """The id of the row that has the first column's value."""
        key, value = next(iter(columns.items()))
        if row := self._db.execute(f"SELECT id FROM {table} WHERE {key} = ?", (value,)).fetchone():
            return int(row["id"])
        marks = ", ".join("?" * len(columns))
        statement = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks})"
        return self._db.execute(statement, tuple(columns.values())).lastrowid or 0

    def _source(self, source: Source, rows: list[RowFields]) -> tuple[int, int]:
        """The ids of the source and of its run."""
        worker = self._worker(source.origin)
        if (run := self._runs.get(source.run)) is None:
            run = self._runs[source.run] = self._find_or_add("runs", name=source.run)
        span = None
        if source.ids.trace_id and source.ids.span_id:
            first = Row(*rows[0])
            span = self._tree.mention(source.ids, worker, first.time_ns)
            self._learn_of_span(span, worker, source, first)
            if source.event == Event.EXIT:
                is_clean = all(map(_is_clean_exit_of_child, map(Row._make, rows)))
                (self._clean_exits if is_clean else self._tree.unsettled).add(span)
        if source.event in (Event.EXIT, Event.CAPTURE_END):
            self._unsettled_workers.add(worker)
        identity = json.dumps((worker, run, span, *source[2:]))
        key = self._find_or_add(
            "sources",
            digest=hashlib.blake2b(identity.encode(), digest_size=16).digest(),
            worker=worker,
            run=run,
            span=span,
            flags=source.ids.flags,
            scope=source.scope,
            event=source.event,
            stream=source.stream,
            attributes=source.attributes,
            size=_ROW_OVERHEAD + len(identity),
        )
        return key, run

    def _learn_of_span(self, span: int, worker: int, source: Source, first: Row) -> None:
        if source.run:
            # An application that exports its own spans may give them another resource.
            query = "UPDATE spans SET worker = ? WHERE id = ? AND worker != ?"
            if self._db.execute(query, (worker, span, worker)).rowcount:
                self._tree.unsettled.add(span)
        if source.event == Event.CALL_RUNNING:
            stated = first.attributes or "{}"
            tool = label(json.loads(stated).get(Attr.TOOL_NAME) or "unnamed")
            self._tree.note_running(span, tool, first.time_ns, stated)
        elif f'"{Attr.ATTRIBUTION}":"child"' in source.attributes:
            self._tree.note_child(span)
        elif source.event == Event.SNAPSHOT:
            # A rollout that stalls before its first call has sent nothing else.
            attributes = json.loads(first.attributes or "{}")
            if Attr.TOOL_NAME not in attributes and (name := label(attributes.get(Attr.ROLLOUT))):
                self._placer.place(name, True, worker, *hex_ids(source.ids), first.time_ns)

    def _insert(self, values: list[tuple[object, ...]]) -> None:
        done = 0
        for count in _ROWS_PER_STATEMENT:
            statement = (
                "INSERT OR IGNORE INTO records"
                " (source, run, position, time_ns, severity, body, attributes, uid)"
                f" VALUES {','.join([_VALUES] * count)}"
            )
            while len(values) - done >= count:
                self._db.execute(statement, list(chain.from_iterable(values[done : done + count])))
                done += count

    def _count_after(self, last: int) -> None:
        """Counts what was really added, which leaves out duplicates."""
        added = self._db.execute(
            "SELECT * FROM ("
            " SELECT source, count(*) AS count, min(time_ns) AS first_ns, max(time_ns) AS last_ns,"
            " min(position) AS first, max(position) AS last,"
            f" sum(length(body) + coalesce(length(attributes), 0) + {_ROW_OVERHEAD}) AS size_added"
            " FROM records NOT INDEXED WHERE id > ? GROUP BY source"
            ") JOIN sources ON sources.id = source",
            (last,),
        ).fetchall()
        self._db.executemany(
            "UPDATE sources SET received = received + ?, size = size + ? WHERE id = ?",
            ((s["count"], s["size_added"] * (s["event"] in KEPT_EVENTS), s["id"]) for s in added),
        )
        self._note_times((s["worker"], s["first_ns"], s["last_ns"]) for s in added)
        for source in added:
            join_fragments(self._db, source, source["first"], source["last"])
        spans = {source["span"] for source in added}
        self._tree.unsettled |= judged_by_lines(self._db, each(spans - {None}))

    def _note_times(self, heard: Iterable[tuple[int, int, int]]) -> None:
        """Each is a worker, and two times at which it was heard from."""
        times: dict[int, list[int]] = {}
        for worker, *pair in heard:
            times.setdefault(worker, []).extend(pair)
        self._db.executemany(
            "UPDATE workers SET first_ns = min(coalesce(first_ns, ?1), ?1),"
            " last_ns = max(coalesce(last_ns, ?2), ?2) WHERE id = ?3",
            [(instant(min(its)), instant(max(its)), worker) for worker, its in times.items()],
        )


def _is_clean_exit_of_child(exit: Row) -> bool:
    return exit.severity == INFO and Attr.EXIT_OF_WORKER not in exit.attributes


def join_fragments(db: sqlite3.Connection, source: sqlite3.Row, first: int, last: int) -> None:
    """Records of `source` have been added, between these two positions."""
    is_gap = source["event"] == Event.GAP
    if not (is_gap or (source["stream"] and f'"{Attr.PARTIAL}":true' in source["attributes"])):
        return
    writers: dict[tuple[str, object], _FragmentedStream] = {}
    gaps = []
    for other in db.execute(
        "SELECT id, event, stream, attributes FROM sources INDEXED BY sources_by_worker"
        " WHERE worker = ? AND event IN ('', ?) AND span IS ? AND run = ?",
        (source["worker"], Event.GAP, source["span"], source["run"]),
    ).fetchall():
        if other["event"]:
            gaps.append(other["id"])
        elif other["stream"] and (is_gap or other["stream"] == source["stream"]):
            attributes = json.loads(other["attributes"])
            key = (other["stream"], str(attributes.get(Attr.PID)))
            writer = writers.setdefault(key, _FragmentedStream(db, gaps))
            if attributes.get(Attr.PARTIAL) is True:
                writer.line_ends[other["id"]] = attributes.get(Attr.LINE_END)
            else:
                writer.whole.append(other["id"])
    for writer in writers.values():
        if writer.line_ends:
            writer.join(first, last)


class _FragmentedStream:
    """One process's stream on one span."""

    def __init__(self, db: sqlite3.Connection, gaps: list[int]) -> None:
        self._db = db
        self._gaps = gaps
        self.line_ends: dict[int, bool | None] = {}  # for each source of fragments
        self.whole: list[int] = []  # the sources of whole lines

    def join(self, first: int, last: int) -> None:
        row: list[sqlite3.Row] = []  # the fragments of the row that is being put together
        size = size_before = 0
        has_ended = True
        for fragment in self._fragments_from(self._start_of_row_before(first)):
            goes_on = bool(row) and not has_ended and not self._is_broken(row[-1], fragment)
            if row and (not goes_on or size >= _ROW_CHARS or len(row) >= _ROW_FRAGMENTS):
                self._write(row, GOES_ON if goes_on else None)
                # The row after the last new record may have lost fragments to it.
                if row[0]["position"] > last:
                    return
                row, size = [], 0
            length = len(fragment["body"].encode())
            line_end = self.line_ends[fragment["source"]]
            has_ended = ends_line(line_end, length, size_before if goes_on else 0)
            row.append(fragment)
            size, size_before = size + len(fragment["body"]), length
        if row:
            self._write(row, None)

    def _start_of_row_before(self, position: int) -> int:
        """The position after the last row that new records from this one on cannot change."""
        shown = self._db.execute(
            "SELECT position FROM records INDEXED BY records_by_source"
            f" WHERE source IN {EACH} AND position < ? AND part IS NOT {MERGED}"
            " ORDER BY position DESC LIMIT 1 OFFSET 1",
            (each(self.line_ends), position),
        ).fetchone()
        return int(shown["position"]) + 1 if shown else 0

    def _fragments_from(self, position: int) -> Iterator[sqlite3.Row]:
        query = (
            "SELECT id, source, position, body, part, line FROM records WHERE id IN (SELECT id FROM"
            f" records INDEXED BY records_by_source WHERE source IN {EACH} AND position >= ?"
            " ORDER BY position LIMIT 64) ORDER BY position"
        )
        while rows := self._db.execute(query, (each(self.line_ends), position)).fetchall():
            yield from rows
            position = rows[-1]["position"] + 1

    def _is_broken(self, earlier: sqlite3.Row, later: sqlite3.Row) -> bool:
        """Whether a whole line or a gap stands between two fragments."""
        return later["position"] > earlier["position"] + 1 and bool(
            self._db.execute(
                "SELECT 1 FROM records INDEXED BY records_by_source"
                f" WHERE source IN {EACH} AND position BETWEEN ? AND ?"
                f""" AND json_extract(attributes, '$."{Attr.GAP_REASON}"') IS NOT ?""",
                (
                    each(self.whole + self._gaps),
                    earlier["position"],
                    later["position"],
                    CONTAINER_LOG,
                ),
            ).fetchone()
        )

    def _write(self, row: list[sqlite3.Row], last_part: int | None) -> None:
        whole = "".join(fragment["body"] for fragment in row) if len(row) > 1 else None
        for fragment in row:
            part, line = (last_part, whole) if fragment is row[-1] else (MERGED, None)
            if (part, line) == (fragment["part"], fragment["line"]):
                continue
            self._db.execute(
                "UPDATE records SET part = ?, line = ? WHERE id = ?", (part, line, fragment["id"])
            )
            self._db.execute(
                "UPDATE sources SET joined = joined + ? WHERE id = ?",
                (bool(part) - bool(fragment["part"]), fragment["source"]),
            )
