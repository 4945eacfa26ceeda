"""Journals and exports in a store of their own, so that every reader judges them as the view does.

Lines are nearly all of a run, and a failure's span says what they show. So they are left out, and
read in a second pass only for the failures that say nothing of themselves.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final

from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._journal.folder import run_id_of, state_of
from otel_sandbox._journal.reader import Damage, read_outline, read_run
from otel_sandbox._journal.recover import closing_spans, missing_ends
from otel_sandbox._journal.runs import parts_of
from otel_sandbox._schema import NO_SPAN, Attr, Attributes, Event, Lines, Log, Record, Span
from otel_sandbox.host._intake.files import damage_words, export_batches, noting_faults
from otel_sandbox.host._store.batch import Batch, Origin, Origins, Row, RowFields, Source
from otel_sandbox.host._store.ingest import Ingestion
from otel_sandbox.host._store.opening import open_temporary
from otel_sandbox.host._store.output import LINES_TO_JUDGE

_RECORDS_PER_BATCH: Final = 2500
_TELLING_EVENTS: Final = (
    Event.EXIT,
    Event.CAPTURE_END,
    Event.GAP,
    Event.SNAPSHOT,
    Event.CALL_RUNNING,
)
_UNEXPLAINED: Final = f"""
WITH RECURSIVE wanted(id) AS (
    SELECT span FROM failures JOIN spans ON spans.id = span WHERE CASE kind
        WHEN 'process' THEN counted WHEN 'rollout' THEN 0 ELSE kind != 'worker'
        AND NOT (instr(attributes, '{Attr.FINGERPRINT}') AND instr(events, '"{Event.OUTPUT}"')) END
    UNION SELECT id FROM spans WHERE +tool IS NULL AND +owner IS NULL
        AND worker IN (SELECT worker FROM failures WHERE kind = 'worker')
    UNION SELECT spans.id FROM spans JOIN wanted ON owner = wanted.id
) SELECT trace_id, span_id FROM wanted JOIN spans USING (id)
"""
_FAILED_WORKERS: Final = (
    "SELECT instance FROM failures JOIN workers ON workers.id = worker WHERE kind = 'worker'"
)


class TemporaryStore:
    def __init__(self, *, brief: bool = False) -> None:
        """`brief`: only what a summary needs, which is little of the calls that went well."""
        self.db = open_temporary()
        self.damage: list[Damage] = []
        self._brief = brief
        self._batch, self._records = Batch(), 0
        self._ingestion: Ingestion | None = None  # of what is stored, and not yet judged
        self._judges_each_batch = True
        self._with_output: dict[Path, list[Path]] = {}  # exports, and journals with their parts

    def close(self) -> None:
        self.db.close()

    def load(self, sources: Sequence[Path], done: Callable[[list[str]], None]) -> None:
        """`done` is given the problems of each journal or export in turn."""
        for source in sources:
            problems: list[str] = []
            with noting_faults(source, problems):
                if source.is_file():
                    self._read_export(source, problems)
                else:
                    self._read_outline(source, problems)
            done(problems)
        self._judge()
        # The rollouts have ended by now, and each batch would have a long one judged whole again.
        self._judges_each_batch = False
        self._read_lines_of_unexplained()
        self._judge()

    def _read_outline(self, run: Path, problems: list[str]) -> None:
        run_id, parts, workers, ended = run_id_of(run), parts_of(run), set(), set()
        self._with_output[run] = parts
        for part in parts:
            for item in read_outline(part, with_clean_exits=not self._brief):
                if isinstance(item, Damage):
                    self.damage.append(item)
                    problems.append(damage_words(part, item))
                    continue
                workers.add(worker := item.resource.get(Attr.INSTANCE_ID))
                if isinstance(item, Span):
                    self._add(run_id, item)
                elif isinstance(item, Log) and self._tells(item.event_name, item.attributes):
                    if (
                        item.event_name == Event.CAPTURE_END
                        or Attr.EXIT_OF_WORKER in item.attributes
                    ):
                        ended.add(worker)
                    self._add(run_id, item)
        closed = closing_spans(run) if state_of(parts[-1]) == "abandoned" else ()
        # Looking for ends reads the whole run again.
        for record in (*closed, *(missing_ends(run) if any(workers - ended) else ())):
            self._add(run_id, record)

    def _read_export(self, path: Path, problems: list[str]) -> None:
        for batch in export_batches(path, problems):
            if batch.rows:
                self._with_output[path] = []
            self._batch.spans += batch.spans
            self._count(len(batch.spans))
            for source, rows in batch.rows.items():
                if source.event in _TELLING_EVENTS:
                    told = [row for row in rows if self._tells(source.event, _attributes(row))]
                    self._add_rows(source, told)

    def _tells(self, event: str, attributes: Attributes) -> bool:
        """A summary needs no child's exit by a code, of which the child's span says all."""
        if not (self._brief and event == Event.EXIT):
            return event in _TELLING_EVENTS
        exit = ExitEvent(attributes)
        is_explained = Attr.FINGERPRINT in attributes or not attributes.get(Attr.EXIT_CODE)
        return exit.kind != "exited" or exit.crashed or exit.of_worker or not is_explained

    def _read_lines_of_unexplained(self) -> None:
        spans = {(int(t, 16), int(s, 16)) for t, s in self.db.execute(_UNEXPLAINED)}
        workers = {instance for (instance,) in self.db.execute(_FAILED_WORKERS)}
        origins = Origins()

        def is_wanted(ids: Sequence[int], origin: Origin) -> bool:
            return ids[:2] in spans or (ids[:2] == NO_SPAN[:2] and origin.instance in workers)

        for path, parts in self._with_output.items() if spans or workers else ():
            with noting_faults(path, []):  # They were told of in the first pass.
                if parts:
                    run_id = run_id_of(path)
                    wanted = (r for r in _output(parts) if is_wanted(r.ids, origins.of(r.resource)))
                    for record in _last_lines(wanted):
                        self._add(run_id, record)
                    continue
                for batch in export_batches(path, []):
                    for source, rows in batch.rows.items():
                        if is_wanted(source.ids, source.origin):
                            self._add_rows(source, rows)

    def _add(self, run_id: str, record: Record) -> None:
        self._batch.add_record(run_id, record)
        self._count(record.line_count if isinstance(record, Lines) else 1)

    def _add_rows(self, source: Source, rows: list[RowFields]) -> None:
        if rows:
            self._batch.rows[source] += rows
            self._count(len(rows))

    def _count(self, records: int) -> None:
        self._records += records
        if self._records >= _RECORDS_PER_BATCH:
            self._store()
            if self._judges_each_batch:
                self._judge()

    def _store(self) -> None:
        if self._records:
            batch, self._batch, self._records = self._batch, Batch(), 0
            if self._ingestion is None:
                self.db.execute("BEGIN")
                self._ingestion = Ingestion(self.db, brief=self._brief)
            self._ingestion.add(batch)

    def _judge(self) -> None:
        self._store()
        if self._ingestion is not None:
            self._ingestion.finish()
            self._ingestion = None
            self.db.execute("COMMIT")


def _attributes(row: RowFields) -> Attributes:
    attributes: Attributes = json.loads(Row(*row).attributes or "{}")
    return attributes


def _output(parts: list[Path]) -> Iterator[Lines | Log]:
    for part in parts:
        for item in read_run(part, ["lines", "events"]):
            if isinstance(item, Lines) or (
                isinstance(item, Log) and item.event_name in ("", Event.CLOSED)
            ):
                yield item


def _last_lines(records: Iterable[Lines | Log]) -> Iterator[Record]:
    """Of each span, as many as are read to judge it."""
    kept: dict[object, deque[tuple[int, Record]]] = {}
    for record in records:
        series = kept.setdefault((record.ids, record.resource.get(Attr.INSTANCE_ID)), deque())
        count = record.line_count if isinstance(record, Lines) else 1
        series.append((count + (series[-1][0] if series else 0), record))
        while series[-1][0] - series[0][0] >= LINES_TO_JUDGE:
            series.popleft()
    for series in kept.values():
        while series:
            yield series.popleft()[1]
