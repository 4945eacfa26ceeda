"""Puts the relay's parts together, and runs one turn of their work."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from typing import Final

from otel_sandbox._diagnosis.own_faults import describe_fault
from otel_sandbox._mailbox import Mailbox
from otel_sandbox._protocol import Address
from otel_sandbox._relay.loop import Loop
from otel_sandbox._relay.output.container_logs import Logs
from otel_sandbox._relay.output.owner import Owner
from otel_sandbox._relay.output.passthrough import ContainerLog
from otel_sandbox._relay.output.pipe import Pipes
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._relay.store import Store
from otel_sandbox._relay.workers.acceptor import Acceptor
from otel_sandbox._relay.workers.connection import Connection
from otel_sandbox._relay.workers.destinations import Destinations
from otel_sandbox._relay.workers.exits import Exits
from otel_sandbox._relay.workers.inbox import Inbox
from otel_sandbox._relay.workers.registry import Workers
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import ERROR, Attributes, Event, SpanEvent
from otel_sandbox._settings import Settings

# A frame takes ten times its size once it has become marks and records.
_FRAMES_A_TURN: Final = 500
# After a read of less than _TRICKLE we pause this long, since a turn costs the same however
# little it reads.
_GATHER: Final = 0.001
_TRICKLE: Final = 16 * 1024
# At a container log that nobody writes to any more, and whose reader has paused.
_LOOK_AGAIN: Final = 1.0


class Relay:
    def __init__(
        self, store: Store, settings: Settings, address: Address, *, passthrough_only: bool
    ) -> None:
        self.store = store
        self.settings = settings
        self.loop = Loop(self.report_fault)
        self.logs = Logs(
            store, self.loop, settings.passthrough, lambda: self.pipes.on_logs_changed()
        )
        self.recorder = Recorder(
            settings, address.run_id, self.loop, self.logs.warn, passthrough_only=passthrough_only
        )
        self.pipes = Pipes(
            store, self.loop, self.logs, self.recorder, self._accept, self._read_failed
        )
        self.workers = Workers(store, self.loop, self.pipes)
        self._destinations = Destinations(self.loop, self.recorder, self.logs)
        self.exits = Exits(self.pipes, self.workers, self._destinations, self._accept)
        self.acceptor = Acceptor(self.pipes, self.workers, self.exits, address.token, self.add)
        self._faults: set[str] = set()
        self._read_at = 0.0

    def add(
        self,
        name: str,
        mailbox: Mailbox,
        connection: Connection,
        parent_owner: Owner | None,
        *,
        restarted: bool = False,
    ) -> Worker:
        worker = Worker(name, mailbox, connection, parent_owner, self.pipes)
        worker.receive = Inbox(
            worker, self.pipes, self.exits, self._destinations, self._accept
        ).receive
        if restarted:
            worker.take_over()
        self._destinations.admit(worker)
        self.workers.add(worker)
        self.exits.watch(worker)
        return worker

    def _accept(self) -> None:
        self.acceptor.admit()

    @property
    def finished(self) -> bool:
        if self.workers.live or self.pipes.open or self.pipes.due or self.loop.flows:
            return False
        self._accept()
        return not (self.workers.live or self.acceptor.has_waiting)

    def turn(self) -> None:
        self.loop.wait(
            0.0
            if self.pipes.due or self.workers.has_backlog(_TRICKLE)
            else self.workers.mailbox_wait()
        )
        self.pipes.bytes_read = 0
        for worker in list(self.workers.live):
            self.loop.guarded(functools.partial(worker.receive, _FRAMES_A_TURN))
        # Twice, so that a flow which has only waited for marks ends in this turn.
        for _ in range(2):
            self.loop.run_soon()
            self.pipes.serve_due()
        self.loop.run_soon()
        self.store.flush()
        self.recorder.commit()
        self.workers.update_cells()
        self.acceptor.limit_backlog()
        if self.workers.primary is None or self.workers.primary.gone:
            self._let_go_of_unused(self.logs.each())
        elif self.logs.has_redirections:
            self._let_go_of_unused(self.logs.redirections())
        self._let_trickle_gather()

    def _let_trickle_gather(self) -> None:
        if 0 < self.pipes.bytes_read < _TRICKLE and not (
            self.loop.flows or self.pipes.due or self.workers.has_backlog(_TRICKLE)
        ):
            if time.monotonic() < self._read_at + 2 * _GATHER:
                time.sleep(_GATHER)
            self._read_at = time.monotonic()

    def _let_go_of_unused(self, logs: Iterable[ContainerLog]) -> None:
        """A background process holds only the streams that it has open, as it would without us."""
        if not self.loop.flows and (self.pipes.open or self.workers.live):
            used = {self.logs.of(pipe.log) for pipe in self.pipes.open.values()}
            for log in logs:
                if log not in used and log.empty:
                    self.logs.let_go(log)
                elif log not in used:
                    self.loop.start(self.logs.drain(time.monotonic() + _LOOK_AGAIN, [log]))

    def _read_failed(self, owner: Owner, body: str, attributes: Attributes) -> None:
        owner.event(Event.STREAM_ERROR, ERROR, body, attributes)
        for worker in self.workers.live:
            event = SpanEvent(Event.STREAM_ERROR, time.time_ns(), attributes)
            worker.spans.add_event(owner.ids.span_id, event)

    def report_fault(self, error: Exception) -> None:
        message = f"the relay met {describe_fault(error)} and goes on; some output may be missing"
        if message not in self._faults:
            self._faults.add(message)
            self.logs.warn(message)
