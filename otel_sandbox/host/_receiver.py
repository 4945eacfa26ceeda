"""The receiver's life, and what a rollout driver asks of it."""

from __future__ import annotations

import os
import socket
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from urllib.parse import quote

from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_sandbox._diagnosis.groups import FailureGroup, grouped
from otel_sandbox._diagnosis.outcome import Outcome
from otel_sandbox._diagnosis.reasons import check_reason
from otel_sandbox._schema import Attr, Stream
from otel_sandbox.host._follow import Follower, forward_all
from otel_sandbox.host._intake.files import Inputs
from otel_sandbox.host._model import Call, Completeness, Record, Rollout, Tokens, Worker, transcript
from otel_sandbox.host._store import queries
from otel_sandbox.host._store.database import reading
from otel_sandbox.host._store.outcomes import counted_failures
from otel_sandbox.host._store.output import Output, Page, read_all
from otel_sandbox.host._store.queries import Filter
from otel_sandbox.host._store.rollouts import rollouts_in
from otel_sandbox.host._store.writer import Writer, checked_limit
from otel_sandbox.host._web.server import Server, listen, tokens_for


class Receiver:
    """An OTLP/HTTP receiver with its store and its web page, running on background threads.

    It listens from the moment it is made until `close`, or the end of its `with` block.
    Without `db` the store is temporary. An address other than loopback always has tokens:
    new ones, unless they are given.
    """

    def __init__(
        self,
        *,
        address: str = "127.0.0.1",
        port: int = 0,
        db: str | os.PathLike[str] | None = None,
        size_limit: int | str = "1GiB",
        tokens: Tokens | None = None,
    ) -> None:
        limit = checked_limit(size_limit)
        self.tokens = tokens_for(address, tokens)
        self._closing = threading.Event()
        self._followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self._forwarder: threading.Thread | None = None
        with ExitStack() as stack:
            listener = stack.enter_context(listen(address, port))
            self.port: int = listener.getsockname()[1]
            self._name = socket.gethostname() if address in ("", "0.0.0.0", "::") else address
            if db is None:
                folder = stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="otel-sandbox-view-")
                )
                db = Path(folder, "view.db")
            self._database = Path(db).expanduser().absolute()
            writer = Writer(self._database, limit)
            stack.callback(writer.close)
            stack.callback(self._end_followers)
            self._inputs = Inputs(self._database, writer, self._closing)
            server = Server(listener, self._database, writer, self.tokens, self._inputs.progress)
            stack.callback(server.close)
            self._stack = stack.pop_all()

    def __enter__(self) -> Receiver:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops listening, and waits until all that was received has been forwarded."""
        self._stack.close()

    @property
    def endpoint(self) -> str:
        """Where to send OTLP/HTTP."""
        return self._origin(self._name)

    def environment(
        self, worker: str | None = None, *, address: str | None = None
    ) -> dict[str, str]:
        """The variables that point a sandbox here, and at the current span if there is one.

        `worker` becomes its id. `address` is this machine as the sandbox sees it.
        """
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self._origin(address or self._name),
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        }
        if self.tokens:
            header = quote(f"Bearer {self.tokens.send}", safe="")
            variables["OTEL_EXPORTER_OTLP_HEADERS"] = f"authorization={header}"
        if worker is not None:
            variables["OTEL_RESOURCE_ATTRIBUTES"] = f"{Attr.INSTANCE_ID}={quote(worker, safe='')}"
        carrier: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(carrier)
        return variables | {name.upper(): value for name, value in carrier.items()}

    def url(self, of: Call | Worker | None = None) -> str:
        """The address of the page, or of one call or worker on it. It holds the read token."""
        route = "/"
        if isinstance(of, Call):
            route = f"/call/{of.trace_id}/{of.span_id}"
        elif of is not None:
            route = f"/worker/{quote(of.id, safe='')}"
        if self.tokens:
            route += f"?token={quote(self.tokens.read, safe='')}"
        return f"{self.endpoint}/" + ("" if route == "/" else f"#{route}")

    def calls(
        self,
        *,
        worker: str | None = None,
        tool: str | None = None,
        outcome: Outcome | None = None,
        rollout: str | None = None,
        reason: str | None = None,
        fingerprint: str | None = None,
    ) -> list[Call]:
        """Tool calls, oldest first. For a call in no rollout, `rollout` takes its worker's id."""
        check_reason(reason)
        only = Filter(
            worker, tool, outcome, rollout=rollout, reason=reason, fingerprint=fingerprint
        )
        with self._reading() as db:
            rows = queries.call_rows(db, only.checked())
        return [queries.call_from(row) for row in reversed(rows)]

    def rollouts(self) -> list[Rollout]:
        """Rollouts with their verdicts, oldest first."""
        with self._reading() as db:
            return list(rollouts_in(db))

    def failures(self) -> list[FailureGroup]:
        """Failures by fingerprint, the largest group first. Each failure counts once."""
        with self._reading() as db:
            return grouped(counted_failures(db))

    def workers(self, *, outcome: Outcome | None = None) -> list[Worker]:
        """Workers, oldest first."""
        with self._reading() as db:
            rows = queries.worker_rows(db, Filter(outcome=outcome).checked())
        return sorted(map(queries.worker_from, rows), key=lambda worker: worker.first_ns or 0)

    def output(self, of: Call | Worker, *, stream: Stream | None = None) -> Iterator[Record]:
        """The records of a call and its children, or of a worker outside its calls, in order."""
        return self._read_all(of, stream, joined=False)

    def text(self, of: Call | Worker, *, stream: Stream | None = None) -> str:
        """The same as `output`, as text, with each line whole as it was printed."""
        return "".join(transcript(self._read_all(of, stream, joined=True)))

    def completeness(self, of: Call | Worker) -> Completeness:
        """Whether all of that output is here."""
        with self._reading() as db:
            return _output(db, of).completeness()

    def follow(self, *, history: bool = True, timeout: float | None = None) -> Follower:
        """Every record, for `for` or `async for`: those stored (with `history`), then new ones.

        It ends when the receiver closes, or after `timeout` seconds without a record.
        """
        self._check_open()
        follower = Follower(self._database, history, timeout)
        self._followers.add(follower)
        return follower

    def forward_to_logging(self, prefix: str = "sandbox", *, history: bool = False) -> None:
        """From now on, hands every record to this program's `logging` handlers."""
        if self._forwarder is not None:
            raise RuntimeError("this receiver already forwards to logging")
        self._forwarder = threading.Thread(
            target=forward_all,
            args=(self.follow(history=history), prefix),
            name="otel-sandbox-logging",
            daemon=True,
        )
        self._forwarder.start()

    def load(self, path: str | os.PathLike[str]) -> list[str]:
        """Stores what is new in a journal folder, an exported file, or any of those in a folder.

        Returns a sentence for each thing that could not be read.
        """
        self._check_open()
        return self._inputs.read(Path(path))

    def _read_all(self, of: Call | Worker, stream: Stream | None, joined: bool) -> Iterator[Record]:
        Filter(stream=stream).checked()
        self._check_open()
        streams = [stream] if stream else []

        def read(db: sqlite3.Connection, limit: int, beyond: int | None) -> Page:
            return _output(db, of).page(limit, beyond, streams=streams, joined=joined)

        return read_all(self._database, read)

    def _origin(self, name: str) -> str:
        return f"http://[{name}]:{self.port}" if ":" in name else f"http://{name}:{self.port}"

    def _check_open(self) -> None:
        if self._closing.is_set():
            raise RuntimeError("the receiver is closed: query it inside its `with` block")

    def _reading(self) -> AbstractContextManager[sqlite3.Connection]:
        self._check_open()
        return reading(self._database)

    def _end_followers(self) -> None:
        self._closing.set()
        for follower in list(self._followers):
            follower.close()
        if self._forwarder is not None:
            self._forwarder.join()


def _output(db: sqlite3.Connection, of: Call | Worker) -> Output:
    if isinstance(of, Call):
        return Output.of_span(db, queries.span_row(db, of.trace_id, of.span_id)["id"])
    return Output.of_worker(db, queries.worker_row(db, of.id)["id"])
