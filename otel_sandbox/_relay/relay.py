"""The relay from start to end: take up the workers, serve them, close the journal, deliver."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from otel_sandbox import _settings
from otel_sandbox._diagnosis.exit_report import describe_fault
from otel_sandbox._journal.retention import prune
from otel_sandbox._mailbox import RELAYS, Mailbox
from otel_sandbox._protocol import RELAY_VARIABLE, Address
from otel_sandbox._relay.loop import Loop
from otel_sandbox._relay.output.container_logs import ContainerLog, Logs
from otel_sandbox._relay.output.owner import Owner, OwnerContext
from otel_sandbox._relay.output.pipe import Label, Pipe, Pipes
from otel_sandbox._relay.output.recorder import Recorder
from otel_sandbox._relay.store import Store
from otel_sandbox._relay.workers.acceptor import Acceptor
from otel_sandbox._relay.workers.connection import Connection
from otel_sandbox._relay.workers.destinations import Destinations
from otel_sandbox._relay.workers.exits import LAST_WRITES_TIMEOUT, Exits
from otel_sandbox._relay.workers.inbox import Inbox
from otel_sandbox._relay.workers.registry import Workers
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import ERROR, NO_SPAN, STREAMS, Attributes, Event, SpanEvent, SpanIds
from otel_sandbox._settings import Settings

# A frame takes ten times its size once it has become marks and records.
_FRAMES_A_TURN: Final = 500
# After a read of less than _TRICKLE we pause this long, since a turn costs the same however
# little it reads.
_GATHER: Final = 0.001
_TRICKLE: Final = 16 * 1024
# At a container log that nobody writes to any more, and whose reader has paused.
_LOOK_AGAIN: Final = 1.0


def serve(store: Store, passthrough_reason: str | None) -> None:
    """With a `passthrough_reason`, earlier relays kept failing, and this one records nothing."""
    address = Address.decode(os.environ[RELAY_VARIABLE])
    assert address is not None
    # The loop gives up the GIL at each system call, and must get it back soon from the sender.
    sys.setswitchinterval(0.0005)
    threading.stack_size(2 * _settings.MIB)  # The usual 8 MiB each would count against RLIMIT_AS.
    relay = Relay(
        store, _settings.load(os.environ), address, passthrough_only=passthrough_reason is not None
    )
    if passthrough_reason is not None:
        relay.logs.warn(
            f"the relay cannot run ({passthrough_reason}); output is passed on and not recorded"
        )
    gc.freeze()
    gc.enable()
    _restore(relay)
    relay.turn()
    relay.recorder.sender.start()
    pruning = _prune_in_background(relay)

    while not relay.finished:
        relay.turn()
    _finish(relay, address, pruning)


def _finish(relay: Relay, address: Address, pruning: threading.Thread) -> None:
    """Each step is guarded: after an exception the keeper would start a relay that has no work."""
    guard, logs, sender = relay.loop.guard, relay.logs, relay.recorder.sender
    deadline = time.monotonic() + relay.settings.drain_timeout
    exit_timeout = relay.settings.exit_timeout
    with guard():
        relay.acceptor.close()
        if not address.path.startswith("\0"):
            Path(address.path).unlink(missing_ok=True)
    with guard():  # Background processes may have written after the primary worker had gone.
        logs.drained(time.monotonic() + LAST_WRITES_TIMEOUT)
        logs.write_off()
        logs.report_skipped(relay.recorder, relay.workers.resource)
    with guard():
        relay.recorder.journal.close()
    with guard():
        logs.let_go_of_empty()
    if pruning.is_alive():
        pruning.join(max(deadline - time.monotonic(), 0))
    with guard():
        if relay.exits.last_to_leave is None:
            sender.finish(deadline, exit_timeout)
        elif not relay.exits.ran_out_of_time:
            sender.stop()  # before the reply, so that `replay` can take the journal at once
    with guard():
        if relay.exits.last_to_leave is not None:
            relay.exits.last_to_leave()
            if relay.exits.ran_out_of_time:  # Nobody waits now, so the exit event gets a last try.
                sender.flush(exit_timeout)
    with guard():
        sender.stop()
    with guard():
        logs.outlast_readers()


def _prune_in_background(relay: Relay) -> threading.Thread:
    root = relay.recorder.journal.directory.parent
    thread = threading.Thread(
        target=relay.loop.guarded,
        args=[lambda: prune(root, relay.settings.retain, relay.logs.warn)],
        daemon=True,
    )
    with contextlib.suppress(RuntimeError):  # The sandbox is at its limit of threads.
        thread.start()
    return thread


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


def _restore(relay: Relay) -> None:
    """Takes up what the keeper holds: the primary worker and, after a restart, all else."""
    entries = dict(relay.store.entries)
    workers = {}
    for name in (name.removesuffix(".memory") for name in entries if name.endswith(".memory")):
        mailbox = Mailbox(entries[f"{name}.memory"].fd)
        connection = Connection(entries[f"{name}.socket"].fd, relay.loop)
        workers[name] = relay.add(
            name, mailbox, connection, None, restarted=bool(mailbox.cells[RELAYS])
        )
    pipes = {pipe.name: pipe for worker in workers.values() for pipe in worker.pipes.values()}
    context = OwnerContext(
        relay.recorder, relay.loop, relay.workers.live[0].context.resource if workers else {}
    )
    for name, entry in entries.items():
        holder, _, stream = name.partition(".")
        if stream not in STREAMS or holder == "log":
            continue
        known = Label(*entry.label) if entry.label else Label(stream, "", NO_SPAN, "worker", 0)
        if name not in pipes:
            parent = workers.get(known.outer.partition(".")[0])
            pipes[name] = Pipe(relay.pipes, name, stream, _owner(known, parent, context))
            pipes[name].merged = known.merged
        outer = pipes.get(known.outer)
        outer.attach(pipes[name]) if outer else pipes[name].start()


def _owner(known: Label, parent: Worker | None, spare_context: OwnerContext) -> Owner:
    ids = SpanIds._make(known.ids)
    if parent is None or not known.key:
        orphan = Owner(spare_context, ids, known.attribution)
        orphan.closed = True
        return orphan
    child = Owner(parent.context, ids, known.attribution, outer=parent.base)
    child.lost_tail = True
    return parent.owners.setdefault(known.key, child)
