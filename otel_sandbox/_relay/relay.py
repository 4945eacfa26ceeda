"""The relay's state, and one turn of its work."""

from __future__ import annotations

import functools
import itertools
import os
import resource
import time
from typing import Final

from otel_sandbox._mailbox import (
    ASLEEP,
    OUT_OF_FDS,
    PIPE_CREDIT,
    PIPES_SENT,
    READY,
    RELAYS,
    SHUT,
    STALLED,
)
from otel_sandbox._protocol import Address, PipeId, describe_fault
from otel_sandbox._relay.loop import Loop
from otel_sandbox._relay.output.container_logs import Logs
from otel_sandbox._relay.output.owner import Owner
from otel_sandbox._relay.output.pipe import Pipe
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._relay.store import Store
from otel_sandbox._relay.workers.acceptor import Acceptor
from otel_sandbox._relay.workers.destinations import Destinations
from otel_sandbox._relay.workers.exits import Exits
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import (
    CONTAINER_LOG,
    ERROR,
    NO_SPAN,
    Attributes,
    Event,
    SpanEvent,
    gap_event,
)
from otel_sandbox._settings import Settings

# A busy worker's mailbox is looked at this often, which spares the worker a wake-up call a frame.
_MAILBOX_POLL: Final = 0.004
# After so long without a frame we ask for wake-ups, and after twice that we rely on them.
_QUIET: Final = 0.02
_DEAF_POLL: Final = 0.1
# A frame takes ten times its size once it has become marks and records.
_FRAMES_A_TURN: Final = 500
# A trickle is left to gather for this long: each turn costs the same, however little it reads.
_GATHER: Final = 0.001
_TRICKLE: Final = 16 * 1024
# For the journal, the sender and the loop.
_OWN_FDS: Final = 48
MAX_PIPES_IN_FLIGHT: Final = 256


class Relay:
    def __init__(
        self, store: Store, settings: Settings, address: Address, *, passthrough_only: bool
    ) -> None:
        self.store = store
        self.settings = settings
        self.loop = Loop(self.report_fault)
        self.logs = Logs(store, self.loop, settings.passthrough, self.on_logs_changed)
        self.recorder = Recorder(
            settings, address.run_id, self.loop, self.logs.warn, passthrough_only=passthrough_only
        )
        self.inherited_spans = {s.ids.span_id: s for s in self.recorder.journal.open_spans()}
        self.workers: list[Worker] = []
        self.primary: Worker | None = None
        self.pipes: dict[PipeId | None, Pipe] = {}
        self.due: dict[Pipe, None] = {}
        self.bytes_read = 0
        self.last_to_leave: tuple[Worker, int] | None = None
        self.exits = Exits(self)
        self.destinations = Destinations(self)
        self.acceptor = Acceptor(self, address.token)
        self._held_back: set[Pipe] = set()
        self._names = (f"{os.getpid()}-{number}" for number in itertools.count())
        self._fd_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._faults: set[str] = set()
        self._supervised = False
        self._resource: Attributes = {}
        self._read_at = 0.0

    def new_name(self, kind: str) -> str:
        return f"{kind}-{next(self._names)}"

    @property
    def spare_fds(self) -> int:
        return self._fd_limit - _OWN_FDS - len(self.store.entries) - len(self.workers)

    def add(self, worker: Worker) -> None:
        self.workers.append(worker)
        self.destinations.admit(worker)
        if worker.name == "primary":
            self.primary, self._supervised = worker, worker.hello.supervises
            self._resource = worker.context.resource
        worker.mailbox.cells[RELAYS] += 1
        worker.mailbox.cells[READY] = 1
        self.loop.watch(worker.connection.fd, lambda: self._woken_by(worker))
        self.exits.watch(worker)

    def _woken_by(self, worker: Worker) -> None:
        worker.active_at = time.monotonic()
        self._grant_pipes(worker)

    def _grant_pipes(self, worker: Worker) -> None:
        cells = worker.mailbox.cells
        sent = cells[PIPES_SENT]
        worker.connection.receive()
        cells[PIPE_CREDIT] = sent - len(worker.arrivals) + self._pipe_share()

    def _pipe_share(self) -> int:
        return min(max(self.spare_fds, 0) // len(self.workers), MAX_PIPES_IN_FLIGHT)

    def remove(self, worker: Worker, *, keep_connection: bool) -> None:
        self.destinations.dismiss(worker)
        worker.leave()
        worker.mailbox.close()
        self.workers.remove(worker)
        self.loop.unwatch(worker.connection.fd)
        if pidfd := self.store.entries.get(f"{worker.name}.pidfd"):
            self.loop.unwatch(pidfd.fd)
        self.store.close(f"{worker.name}.memory", f"{worker.name}.pidfd")
        if not keep_connection:
            self.hang_up(worker)

    def hang_up(self, worker: Worker) -> None:
        worker.connection.detach()
        self.store.close(f"{worker.name}.socket")

    def release(self, worker: Worker, request: int) -> None:
        """Answers a shutdown. The last waits until the journal is closed: it may be PID 1's."""
        if worker is self.primary and not (self.workers or self.pipes):
            self.last_to_leave = (worker, request)
        else:
            worker.connection.reply(request, True)
            self.hang_up(worker)

    def accept_workers(self) -> None:
        self.acceptor.admit()

    def receive_all(self) -> bool:
        """False if some worker's frames are being handled further up the stack."""
        for worker in list(self.workers):
            worker.receive()
        return not any(worker.receiving for worker in self.workers)

    @property
    def finished(self) -> bool:
        if self.workers or self.pipes or self.due or self.loop.flows:
            return False
        self.accept_workers()
        return not (self.workers or self.acceptor.has_waiting)

    def turn(self) -> None:
        self.loop.wait(0.0 if self.due or self._is_behind() else self._mailbox_wait())
        self.bytes_read = 0
        for worker in list(self.workers):
            self.loop.guarded(functools.partial(worker.receive, _FRAMES_A_TURN))
        # Twice, so that a flow which has only waited for marks ends in this turn.
        for _ in range(2):
            self.loop.run_soon()
            # Where order is in doubt, a running child is more often answering than being answered.
            for pipe in sorted(self.due, key=lambda pipe: pipe.awaited):
                if self.due.pop(pipe, False) is None:
                    self.loop.guarded(pipe.serve)
        self.loop.run_soon()
        self.store.flush()
        self.recorder.commit()
        self._tell_workers()
        if self.primary is None or self.primary.gone:
            self._let_go_of_unused_logs()
        self._let_trickle_gather()

    def _mailbox_wait(self) -> float | None:
        now, wait = time.monotonic(), None
        for worker in self.workers:
            cells = worker.mailbox.cells
            if not cells[ASLEEP] and now > worker.active_at + _QUIET:
                cells[ASLEEP] = 1
                worker.active_at = now - _QUIET
            if now < worker.active_at + 2 * _QUIET or worker.mailbox.has_frames:
                wait = _MAILBOX_POLL
            elif worker.connection.ended:  # It has closed our descriptors, and cannot wake us.
                wait = wait or _DEAF_POLL
        return wait

    def _is_behind(self) -> bool:
        return any(worker.mailbox.backlog > _TRICKLE for worker in self.workers)

    def _let_trickle_gather(self) -> None:
        if 0 < self.bytes_read < _TRICKLE and not (
            self.loop.flows or self.due or self._is_behind()
        ):
            if time.monotonic() < self._read_at + 2 * _GATHER:
                time.sleep(_GATHER)
            self._read_at = time.monotonic()

    def _tell_workers(self) -> None:
        for worker in self.workers:
            cells = worker.mailbox.cells
            for stream, pipe in worker.pipes.items():
                log = self.logs.of(pipe.log)
                cells[STALLED[stream]] = log is not None and log.full
                cells[SHUT[stream]] = pipe.fd < 0
            if cells[PIPE_CREDIT] < cells[PIPES_SENT] + len(STALLED):
                self._grant_pipes(worker)
            cells[OUT_OF_FDS] = not self.due and self._pipe_share() < len(STALLED)

    def hold_back(self, pipe: Pipe) -> None:
        self.loop.unwatch(pipe.fd)
        self._held_back.add(pipe)

    def on_logs_changed(self) -> None:
        while self._held_back:
            self._held_back.pop().resume()
        # As without us, a command whose reader has gone gets SIGPIPE, or `yes | head` never ends.
        for pipe in list(self.pipes.values()) if self._supervised else ():
            if (log := self.logs.of(pipe.log)) and log.broken:
                pipe.pump()
                pipe.close()

    def _let_go_of_unused_logs(self) -> None:
        """A background process holds only the streams that it has open, as it would without us."""
        if not self.loop.flows and (self.pipes or self.workers):
            used = {self.logs.of(pipe.log) for pipe in self.pipes.values()}
            for log in self.logs.each():
                if log not in used and log.empty:
                    self.logs.let_go(log)
                elif log not in used:
                    self.loop.start(self.logs.drain_or_give_up(self.drain_deadline()))

    def drain_deadline(self) -> float:
        return time.monotonic() + self.settings.drain_timeout

    def report_skipped(self) -> None:
        """What did not reach the container log is in the journal all the same, and is counted."""
        for log, streams in self.logs.each().items():
            lines, size = log.take_skipped()
            if size:
                stream = streams[0] if len(streams) == 1 else None
                now = time.time_ns()
                gap = gap_event(self._resource, NO_SPAN, now, CONTAINER_LOG, lines, size, stream)
                body = f"The container log did not take {lines} lines ({size} bytes)"
                self.recorder.append(gap._replace(body=f"{body}; they were recorded."))
                self.logs.warn(f"{body.lower()} of {' and '.join(streams)}")

    def stream_failed(self, owner: Owner, body: str, attributes: Attributes) -> None:
        self.recorder.event(
            owner.context.resource, owner.ids, Event.STREAM_ERROR, ERROR, body, attributes
        )
        for worker in self.workers:
            event = SpanEvent(Event.STREAM_ERROR, time.time_ns(), attributes)
            worker.spans.add_event(owner.ids.span_id, event)

    def report_fault(self, error: Exception) -> None:
        message = f"the relay met {describe_fault(error)} and goes on; some output may be missing"
        if message not in self._faults:
            self._faults.add(message)
            self.logs.warn(message)
