"""What delivery tells the user: each cause once, and at exit what is left."""

from __future__ import annotations

import contextlib
import shlex
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from otel_sandbox._journal.reader import Backlog, Damage
from otel_sandbox._otlp.answers import ExportResult
from otel_sandbox._otlp.endpoint import SIGNALS, Endpoint, Signal


class Notices:
    """Shared by the lanes' threads."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._lock = threading.Lock()
        self._warned: set[object] = set()
        self._rejected: Counter[Signal] = Counter()
        self.damaged_bytes = 0
        self._rejections_told = 0

    @property
    def rejected(self) -> int:
        return self._rejected.total()

    def once(self, cause: object, message: str) -> None:
        with self._lock:
            if cause in self._warned:
                return
            self._warned.add(cause)
            with contextlib.suppress(Exception):  # A closed stderr must not stop delivery.
                self._warn(message)

    def failure(self, endpoint: Endpoint, result: ExportResult) -> None:
        message = f"{explain(endpoint, result)}; the records stay in the journal"
        self.once(_cause(endpoint, result), message)

    def has_told(self, endpoint: Endpoint, result: ExportResult) -> bool:
        return _cause(endpoint, result) in self._warned

    def rejection(self, endpoint: Endpoint, count: int, reason: str) -> None:
        with self._lock:
            if not self._rejected[endpoint.signal]:
                self._rejections_told += count
            self._rejected[endpoint.signal] += count
        self.once(
            ("rejected", endpoint.signal),
            f"{endpoint.address} rejected {amounts(**{endpoint.signal: count})}, "
            f"which will not be sent again: {reason or 'it gave no reason'}",
        )

    def damage(self, run: object, damage: Damage) -> None:
        with self._lock:
            self.damaged_bytes += damage.size
        # A killed relay may leave its last write cut short. A gap record says so.
        if damage.reason != "journal_torn":
            message = f"the journal in {run} is damaged; all that is intact is sent"
            self.once(("damage", run), message)

    def totals(self) -> None:
        """At exit, gives the total of rejected records, if it grew after the first warning."""
        if self._rejected.total() > self._rejections_told:
            rejected = amounts(*(self._rejected[signal] for signal in SIGNALS))
            self.once("totals", f"the collector rejected {rejected} in all")


def _cause(endpoint: Endpoint, result: ExportResult) -> object:
    # What follows a colon may be the server's own words, which can differ in every answer.
    return endpoint.address, result.reason.partition(":")[0]


def explain(endpoint: Endpoint, result: ExportResult) -> str:
    if endpoint.problem:
        return endpoint.problem
    default = " (no OTEL_EXPORTER_OTLP_ENDPOINT is set)" if endpoint.is_default else ""
    return f"cannot send to {endpoint.address}{default}: {result.reason}"


def amounts(logs: int = 0, traces: int = 0) -> str:
    counts = {"log record": logs, "span": traces}
    parts = [f"{n} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n]
    return " and ".join(parts) or "nothing"


def replay_advice(backlog: Backlog, why: str, run: Path) -> str:
    amount = "at least " * backlog.is_cut_short + amounts(backlog.logs, backlog.spans)
    left = f"{amount} not delivered{f' ({why})' if why else ''}"
    return f"{left}; to send later, run: otel-sandbox replay {shlex.quote(str(run.absolute()))}"
