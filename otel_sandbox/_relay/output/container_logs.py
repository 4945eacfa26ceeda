"""The original stdout and stderr, and our own messages on the latter."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Final

from otel_sandbox._protocol import pipe_id
from otel_sandbox._relay.loop import Flow, Loop
from otel_sandbox._relay.output.passthrough import ContainerLog
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._relay.store import Store
from otel_sandbox._schema import CONTAINER_LOG, NO_SPAN, STREAMS, Attributes, Stream, gap_event

_BURST: Final = 10
_SECONDS_A_MESSAGE: Final = 30.0


class Logs:
    def __init__(self, store: Store, loop: Loop, mode: str, on_change: Callable[[], None]) -> None:
        self._store = store
        self._loop = loop
        self._by_stream: dict[Stream, ContainerLog] = {}
        self._quiet_until = 0.0
        by_file: dict[object, ContainerLog] = {}
        for stream in STREAMS:
            if entry := store.entries.get(f"log.{stream}"):
                # Two threads writing to one terminal or pipe would cut into each other's lines.
                file = pipe_id(entry.fd)
                if file not in by_file:
                    by_file[file] = ContainerLog(
                        entry.fd, mode, lambda: loop.from_thread(on_change)
                    )
                self._by_stream[stream] = by_file[file]

    def of(self, stream: Stream | None) -> ContainerLog | None:
        return self._by_stream.get(stream) if stream else None

    def each(self) -> dict[ContainerLog, list[Stream]]:
        streams: dict[ContainerLog, list[Stream]] = {}
        for stream, log in self._by_stream.items():
            streams.setdefault(log, []).append(stream)
        return streams

    @property
    def any_full(self) -> bool:
        return any(log.full for log in self._by_stream.values())

    def warn(self, message: str, *, always: bool = False) -> None:
        """Any thread may call this. After a burst, messages are let through slowly."""
        now = time.monotonic()
        quiet_until = max(self._quiet_until, now) + _SECONDS_A_MESSAGE
        log = self._by_stream.get("stderr")
        if log and (always or quiet_until <= now + _BURST * _SECONDS_A_MESSAGE):
            self._quiet_until = quiet_until
            log.warn(message)

    def drained(self, deadline: float) -> bool:
        """Blocks. A list, so that the second log gets its time even if the first is stalled."""
        return all([log.drain(deadline) for log in self.each()])  # noqa: C419

    def drain_or_give_up(self, deadline: float) -> Flow:
        for log in self.each():
            if not log.empty and not (yield self._loop.in_thread(lambda: log.drain(deadline))):  # noqa: B023
                log.give_up()

    def let_go(self, log: ContainerLog) -> None:
        """Closes the log, so that its reader gets end of file."""
        log.let_go()
        for stream in self.each().get(log, ()):
            del self._by_stream[stream]
            self._store.close(f"log.{stream}")

    def report_skipped(self, recorder: Recorder, resource: Attributes) -> None:
        """What did not reach the container log is in the journal all the same, and is counted."""
        for log, streams in self.each().items():
            lines, size = log.take_skipped()
            if size:
                stream = streams[0] if len(streams) == 1 else None
                now = time.time_ns()
                gap = gap_event(resource, NO_SPAN, now, CONTAINER_LOG, lines, size, stream)
                body = f"The container log did not take {lines} lines ({size} bytes)"
                recorder.append(gap._replace(body=f"{body}; they were recorded."))
                self.warn(f"{body.lower()} of {' and '.join(streams)}")
