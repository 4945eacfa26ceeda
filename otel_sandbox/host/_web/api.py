"""The endpoints that the page reads. They are not a public interface."""

from __future__ import annotations

import asyncio
import re
import sqlite3
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Final

from aiohttp import web

from otel_sandbox.host._intake.files import Progress
from otel_sandbox.host._intake.otlp_http import refusal
from otel_sandbox.host._model import transcript
from otel_sandbox.host._store import queries, search
from otel_sandbox.host._store.database import reading
from otel_sandbox.host._store.output import Output, Page, read_all
from otel_sandbox.host._store.queries import Filter, span_row, worker_row
from otel_sandbox.host._web import details, documents, overview
from otel_sandbox.host._web.documents import Document, Window

_Query = Mapping[str, str]
_Reader = Callable[[sqlite3.Connection, _Query], Document]

_DEFAULT_ROWS: Final = 200
_GROUPS: Final = 50
_PROBLEMS: Final = 50
MAX_ROWS: Final = 5000
_LINES_PER_WRITE: Final = 256


class Api:
    def __init__(self, database: Path, needs_token: bool, progress: Progress) -> None:
        self._database = database
        self._needs_token = needs_token
        self._progress = progress
        self._started = str(time.time_ns())

    def routes(self) -> list[web.RouteDef]:
        readers: dict[str, _Reader] = {
            "revision": self._revision,
            "status": lambda db, _: overview.status(db) | {"needs_token": self._needs_token},
            "verdicts": lambda db, _: overview.verdicts(db),
            "causes": lambda db, q: overview.causes(db, _window(q)),
            "rerun": lambda db, _: overview.to_rerun(db),
            "lacking": lambda db, q: overview.lacking(db, _window(q)),
            "reasons": lambda db, q: overview.reasons(db, _filter(db, q)),
            "failures": lambda db, q: overview.groups(db, _filter(db, q), _window(q, _GROUPS)),
            "instances": lambda db, q: overview.instances(db, _filter(db, q), _window(q)),
            "calls": lambda db, q: documents.call_list(
                db, _filter(db, q), _window(q), q.get("order") == "oldest"
            ),
            "call": lambda db, q: details.call(db, q.get("trace", ""), q.get("span", "")),
            "next": _next_failure,
            "workers": lambda db, q: documents.worker_list(db, _filter(db, q), _window(q)),
            "worker": lambda db, q: details.worker(db, q.get("worker", "")),
            "rollouts": lambda db, q: documents.rollout_list(db, _filter(db, q), _window(q)),
            "rollout": lambda db, q: details.rollout(db, _rollout(db, q)),
            "steps": lambda db, q: details.steps(
                db, _rollout(db, q), _limit(q), _number(q, "offset")
            ),
            "found": lambda db, q: documents.found_by_text(db, _filter(db, q), _needle(q)),
            "line": _line,
            "output": _output,
            "search": _search,
        }
        return [
            *(web.get(f"/api/{name}", self._answer(reader)) for name, reader in readers.items()),
            web.get("/api/download", self._download),
        ]

    def _revision(self, db: sqlite3.Connection, _: _Query) -> Document:
        """All that the page polls for. It asks for the rest when this has changed."""
        problems = [each for some in self._progress.problems.values() for each in some]
        return {
            "revision": db.execute("SELECT revision FROM progress").fetchone()[0],
            "started": self._started,
            "loading": self._progress.loading,
            "problems": problems[:_PROBLEMS],
            "problem_count": len(problems),
        }

    def _answer(self, reader: _Reader) -> Callable[[web.Request], Awaitable[web.Response]]:
        def read(query: _Query) -> web.Response:
            with reading(self._database) as db:
                return web.json_response(reader(db, query))

        async def handle(request: web.Request) -> web.Response:
            try:
                return await asyncio.to_thread(read, request.query)
            except (LookupError, ValueError) as error:
                return _complaint(request, error)

        return handle

    async def _download(self, request: web.Request) -> web.StreamResponse:
        query = request.query

        def read(db: sqlite3.Connection, limit: int, beyond: int | None) -> Page:
            if "live" in query:
                return search.lines(db, _filter(db, query), _needle(query), MAX_ROWS, beyond, False)
            return _find(db, query).page(limit, beyond, streams=_streams(query))

        pieces = transcript(read_all(self._database, read), rule="────")
        try:
            chunk = await asyncio.to_thread(_next_chunk, pieces)
        except (LookupError, ValueError) as error:
            return _complaint(request, error)
        name = re.sub(r"[^A-Za-z0-9_-]", "_", query.get("span") or query.get("worker", "all"))[:64]
        response = web.StreamResponse(
            headers={
                "Content-Type": "text/plain; charset=utf-8",
                "Content-Disposition": f'attachment; filename="output-{name}.txt"',
            }
        )
        try:
            await response.prepare(request)
            while chunk:
                await response.write(chunk)
                chunk = await asyncio.to_thread(_next_chunk, pieces)
        except ConnectionError:
            pass  # the download was cancelled
        return response


def _complaint(request: web.Request, error: Exception) -> web.Response:
    return refusal(request, 404 if isinstance(error, LookupError) else 400, str(error))


def _next_chunk(pieces: Iterator[str]) -> bytes:
    return "".join(islice(pieces, _LINES_PER_WRITE)).encode()


def _line(db: sqlite3.Connection, query: _Query) -> Document:
    """Where a link to a line leads: by its key, by its text, or by its number as of old."""
    output = _find(db, query)
    if "key" in query:
        number = search.by_key(db, query["key"])
    elif "text" in query:
        number = search.by_key_line(output, query["text"], _key_lines_after(db, query))
    else:
        number = search.shown_at(db, _number(query, "number") or 0)
    call = search.calls_of(db, [number]).get(number) if number else None
    # A number means another line in another store, so it is not followed elsewhere.
    is_here = bool(number and output.holds(number))
    return {"number": number if is_here else None, "call": call if "key" in query else None}


def _key_lines_after(db: sqlite3.Connection, query: _Query) -> list[str]:
    if (index := _number(query, "index")) is None:
        return []
    if query.get("span"):
        lines = span_row(db, query.get("trace", ""), query["span"])["key_lines"].split("\n")
    else:
        lines = [line["text"] for line in details.worker(db, query["worker"])["key_lines"]]
    return list(lines[index + 1 :])


def _next_failure(db: sqlite3.Connection, query: _Query) -> Document:
    call = span_row(db, query.get("trace", ""), query["span"]) if "span" in query else None
    found = queries.failure_beside(db, _filter(db, query), call, "later" in query)
    return {"call": found and {**found}}


def _rollout(db: sqlite3.Connection, query: _Query) -> sqlite3.Row:
    return details.rollout_row(db, query.get("rollout", ""), query.get("span", ""))


def _output(db: sqlite3.Connection, query: _Query) -> Document:
    page = _find(db, query).page(
        _limit(query),
        _number(query, "beyond"),
        backwards="backwards" in query,
        streams=_streams(query),
        needle=_needle(query),
    )
    return _records(db, query, page)


def _search(db: sqlite3.Connection, query: _Query) -> Document:
    beyond, backwards = _number(query, "beyond"), "backwards" in query
    page = search.lines(db, _filter(db, query), _needle(query), _limit(query), beyond, backwards)
    return _records(db, query, page)


def _records(db: sqlite3.Connection, query: _Query, page: Page) -> Document:
    """`hit` is kept in a line that is shortened. `unfinished` are lines that the reader has."""
    unfinished = map(int, re.findall(r"[0-9]{1,18}", query.get("unfinished", "")))
    return {
        "records": documents.record_list(db, page.records, _needle(query) or query.get("hit", "")),
        "more": page.more,
        "joined": search.since_joined(db, unfinished),
    }


def _find(db: sqlite3.Connection, query: _Query) -> Output:
    if query.get("span"):
        return Output.of_span(db, span_row(db, query.get("trace", ""), query["span"])["id"])
    return Output.of_worker(db, worker_row(db, query.get("worker", ""))["id"])


def _filter(db: sqlite3.Connection, query: _Query) -> Filter:
    only = Filter(*(query.get(name) or None for name in Filter._fields)).checked()
    # What was typed is an id if there is one like it, and else a part of one in any letter case.
    for name, table, column in (
        ("worker", "workers", "instance"),
        ("rollout", "rollouts", "name"),
    ):
        if (typed := getattr(only, name)) is not None:
            query_for_id = f"SELECT {column} FROM {table} WHERE {column} IN (?, ?) ORDER BY 1 DESC"
            found = db.execute(query_for_id, (typed, typed.strip())).fetchone()
            changes = {name: found[0]} if found else {name: None, f"{name}_part": typed.strip()}
            only = only._replace(**changes)
    return only


def _streams(query: _Query) -> list[str]:
    stream = Filter(stream=query.get("stream") or None).checked().stream
    return [stream] if stream else []


def _needle(query: _Query) -> str:
    # The store holds a NUL as these four characters.
    return query.get("q", "").strip().replace("\0", "\\x00")


def _window(query: _Query, default: int = _DEFAULT_ROWS) -> Window:
    return Window(_limit(query, default), _number(query, "offset") or 0)


def _limit(query: _Query, default: int = _DEFAULT_ROWS) -> int:
    return min(_number(query, "limit") or default, MAX_ROWS)


def _number(query: _Query, name: str) -> int | None:
    if name not in query:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", query[name]):
        raise ValueError(f"{name} must be a whole number")
    return int(query[name])
