"""Journals and exports in a store of their own, so that every reader judges them as the view does.

Lines are nearly all of a run, and a failure's span says what they show. So they are left out, and
read in a second pass only for the failures that say nothing of themselves.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Final

from otel_sandbox._diagnosis.outcome import ExitEvent
from otel_sandbox._journal.folder import run_id_of
from otel_sandbox._journal.reader import Damage, read_outline, read_run
from otel_sandbox._journal.recover import closing_spans, missing_ends
from otel_sandbox._journal.runs import parts_of
from otel_sandbox._schema import NO_SPAN, Attr, Attributes, Event, Lines, Log, Record, Span
from otel_sandbox.host._intake.files import damage_words, export_batches, noting_faults
from otel_sandbox.host._store.batch import Batch, Origin, Source, origin_of
from otel_sandbox.host._store.ingest import Ingestion
from otel_sandbox.host._store.output import LINES_TO_JUDGE
from otel_sandbox.host._store.upgrade import open_temporary

_RECORDS_PER_BATCH: Final = 2500
_TELLING_EVENTS: Final = (Event.EXIT, Event.CAPTURE_END, Event.GAP, Event.SNAPSHOT)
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
        self._resource: Attributes = {}
        self._origin = origin_of(self._resource)

    def close(self) -> None:
        self.db.close()

    def load(self, sources: Sequence[Path], done: Callable[[list[str]], None]) -> None:
        """`done` is given the problems of each journal or export in turn."""
        for source in sources:
            problems: list[str] = []
            with noting_faults(source, problems):
                if source.is_file():
                    self._read_export(source, problems, lambda each: bool(each.event))
                else:
                    self._read_outline(source, problems)
            done(problems)
        self._store()
        self._read_lines_of_unexplained(sources)

    def _read_outline(self, run: Path, problems: list[str]) -> None:
        run_id, workers, ended = run_id_of(run), set(), set()
        for part in parts_of(run):
            for item in read_outline(part, with_clean_exits=not self._brief):
                if isinstance(item, Damage):
                    self.damage.append(item)
                    problems.append(damage_words(part, item))
                    continue
                workers.add(worker := item.resource.get(Attr.INSTANCE_ID))
                if isinstance(item, Span):
                    self._add(run_id, item)
                elif isinstance(item, Log) and item.event_name in _TELLING_EVENTS:
                    if (
                        item.event_name == Event.CAPTURE_END
                        or Attr.EXIT_OF_WORKER in item.attributes
                    ):
                        ended.add(worker)
                    if not (self._brief and _is_on_its_span(item)):
                        self._add(run_id, item)
        # Looking for ends reads the whole run again.
        for record in (*closing_spans(run), *(missing_ends(run) if any(workers - ended) else ())):
            self._add(run_id, record)

    def _read_export(
        self, path: Path, problems: list[str], takes: Callable[[Source], bool]
    ) -> None:
        for batch in export_batches(path, problems):
            self._batch.spans += batch.spans
            self._records += len(batch.spans)
            for source in filter(takes, batch.rows):
                self._batch.rows[source] += batch.rows[source]
                self._records += len(batch.rows[source])
            if self._records >= _RECORDS_PER_BATCH:
                self._store()

    def _read_lines_of_unexplained(self, sources: Sequence[Path]) -> None:
        spans = {(int(t, 16), int(s, 16)) for t, s in self.db.execute(_UNEXPLAINED)}
        workers = {instance for (instance,) in self.db.execute(_FAILED_WORKERS)}

        def is_wanted(ids: Sequence[int], origin: Origin) -> bool:
            return ids[:2] in spans or (ids[:2] == NO_SPAN[:2] and origin.instance in workers)

        for source in sources if spans or workers else ():
            with noting_faults(source, []):  # They were told of in the first pass.
                if source.is_file():
                    self._read_export(source, [], lambda each: is_wanted(each.ids, each.origin))
                    continue
                wanted = (r for r in _output(source) if is_wanted(r.ids, self._origin_of(r)))
                for record in _last_lines(wanted):
                    self._add(run_id_of(source), record)
        self._store()

    def _origin_of(self, record: Record) -> Origin:
        if record.resource is not self._resource:  # A lane's records of one worker share it.
            is_same = record.resource == self._resource
            self._resource = record.resource
            self._origin = self._origin if is_same else origin_of(record.resource)
        return self._origin

    def _add(self, run_id: str, record: Record) -> None:
        self._batch.add_record(self._origin_of(record), run_id, record)
        self._records += record.line_count if isinstance(record, Lines) else 1
        if self._records >= _RECORDS_PER_BATCH:
            self._store()

    def _store(self) -> None:
        if self._records:
            batch, self._batch, self._records = self._batch, Batch(), 0
            self.db.execute("BEGIN")
            ingestion = Ingestion(self.db, brief=self._brief)
            ingestion.add(batch)
            ingestion.finish()
            self.db.execute("COMMIT")


def _is_on_its_span(event: Log) -> bool:
    """Whether it is a child's exit by a code, of which the child's span says all."""
    attributes = event.attributes
    exit = ExitEvent(attributes)
    has_exited = event.event_name == Event.EXIT and exit.kind == "exited" and not exit.crashed
    is_explained = Attr.FINGERPRINT in attributes or not attributes.get(Attr.EXIT_CODE)
    return has_exited and is_explained and not exit.of_worker


def _output(run: Path) -> Iterator[Lines | Log]:
    for part in parts_of(run):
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
