"""The original stdout and stderr, and our own messages on the latter.

A log is named for its stream. Where an attached worker had pointed a stream elsewhere, that place
is a log too, named `<stream>.<worker>`.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from typing import Final

from otel_sandbox._protocol import pipe_id
from otel_sandbox._relay.loop import Flow, Loop
from otel_sandbox._relay.output.passthrough import ContainerLog
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._relay.store import Store
from otel_sandbox._schema import CONTAINER_LOG, NO_SPAN, STREAMS, Attributes, gap_event

_BURST: Final = 10
_SECONDS_A_MESSAGE: Final = 30.0
_TURN_OF_A_LOG: Final = 0.1


class Logs:
    def __init__(self, store: Store, loop: Loop, mode: str, on_change: Callable[[], None]) -> None:
        self._store = store
        self._loop = loop
        self._mode, self._on_change = mode, on_change
        self._by_name: dict[str, ContainerLog] = {}
        self._quiet_until = 0.0
        self.has_redirections = False  # whether there ever was one
        self.open(name.removeprefix("log.") for name in store.entries if name.startswith("log."))

    def open(self, names: Iterable[str]) -> None:
        """Their descriptors are in the store."""
        by_file: dict[object, ContainerLog] = {}
        for name in names:
            fd = self._store.entries[f"log.{name}"].fd
            # Two threads writing to one terminal or pipe would cut into each other's lines.
            if (file := pipe_id(fd)) not in by_file:
                by_file[file] = ContainerLog(
                    fd, self._mode, lambda: self._loop.from_thread(self._on_change)
                )
            self._by_name[name] = by_file[file]
            self.has_redirections |= name not in STREAMS

    def of(self, name: str | None) -> ContainerLog | None:
        return self._by_name.get(name) if name else None

    def each(self) -> dict[ContainerLog, list[str]]:
        names: dict[ContainerLog, list[str]] = {}
        for name, log in list(self._by_name.items()):
            names.setdefault(log, []).append(name)
        return names

    def redirections(self, worker: str = "") -> set[ContainerLog]:
        """The logs of one attached worker, or of all."""
        own = {self.of(stream) for stream in STREAMS}
        named = self._by_name.items()
        return {log for name, log in named if log not in own and name.endswith(worker)}

    @property
    def any_full(self) -> bool:
        return any(log.full for log in self._by_name.values())

    def warn(self, message: str, *, always: bool = False) -> None:
        """Any thread may call this. After a burst, messages are let through slowly."""
        now = time.monotonic()
        quiet_until = max(self._quiet_until, now) + _SECONDS_A_MESSAGE
        log = self._by_name.get("stderr")
        if log and (always or quiet_until <= now + _BURST * _SECONDS_A_MESSAGE):
            self._quiet_until = quiet_until
            log.warn(message)

    def drained(self, deadline: float) -> bool:
        """Blocks. A list, so that the second log gets its time even if the first is stalled."""
        return all([log.drain(deadline) for log in self.each()])  # noqa: C419

    def drain(self, deadline: float, logs: Iterable[ContainerLog] | None = None) -> Flow:
        """The deadline ends only the wait. What is left stays queued."""
        for log in self.each() if logs is None else logs:
            if not log.empty:
                yield self._loop.in_thread(functools.partial(log.drain, deadline))

    def write_off(self, *, relay_may_end: bool = False) -> None:
        """Counts what is queued as lost, unless `outlast_readers` will see it written."""
        if relay_may_end or self._mode != "block":
            for log in self.each():
                log.write_off()

    def let_go_of_empty(self) -> None:
        for log in self.each():
            if log.empty:
                self.let_go(log)

    def outlast_readers(self) -> None:
        """Blocks for as long as a reader pauses, as the workload's own writes would have."""
        while self._mode == "block" and self._by_name:
            self.drained(time.monotonic() + _TURN_OF_A_LOG)
            self.let_go_of_empty()

    def let_go(self, log: ContainerLog) -> None:
        """Closes the log, so that its reader gets end of file."""
        log.let_go()
        for name in self.each().get(log, ()):
            del self._by_name[name]
            self._store.close(f"log.{name}")

    def report_skipped(self, recorder: Recorder, resource: Attributes) -> None:
        """What did not reach the container log is in the journal all the same, and is counted."""
        for log, names in self.each().items():
            streams = [s for s in STREAMS if any(name.startswith(s) for name in names)]
            lines, size = log.take_skipped()
            if size:
                stream = streams[0] if len(streams) == 1 else None
                now = time.time_ns()
                gap = gap_event(resource, NO_SPAN, now, CONTAINER_LOG, lines, size, stream)
                body = f"The container log did not take {lines} lines ({size} bytes)"
                recorder.append(gap._replace(body=f"{body}; they were recorded."))
                self.warn(f"{body.lower()} of {' and '.join(streams)}")
