"""How workers come to the relay: by joining it, or from the keeper's store when it starts."""

from __future__ import annotations

import os
import select
import socket
import time
from typing import TYPE_CHECKING, Final

from otel_sandbox._mailbox import RELAYS, Mailbox
from otel_sandbox._protocol import SO_FAR
from otel_sandbox._relay.output.owner import Owner, OwnerContext
from otel_sandbox._relay.output.pipe import Label, Pipe, label
from otel_sandbox._relay.store import Entry
from otel_sandbox._relay.workers.connection import Connection
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import NO_SPAN, STREAMS, SpanIds

if TYPE_CHECKING:
    from otel_sandbox._relay.relay import Relay

_FDS_OF_A_WORKER: Final = 6
_RETRY_DELAY: Final = 0.1


def restore(relay: Relay) -> None:
    """Takes up the primary worker and, after a restart, all else that the keeper held."""
    entries = dict(relay.store.entries)
    workers = {}
    for name in (name.removesuffix(".memory") for name in entries if name.endswith(".memory")):
        mailbox = Mailbox(entries[f"{name}.memory"].fd)
        connection = Connection(entries[f"{name}.socket"].fd, relay.loop)
        worker = workers[name] = Worker(relay, name, mailbox, connection, None)
        if mailbox.cells[RELAYS]:
            worker.take_over()
        relay.add(worker)
    pipes = {pipe.name: pipe for worker in workers.values() for pipe in worker.pipes.values()}
    context = OwnerContext(
        relay.recorder, relay.loop, relay.workers[0].context.resource if workers else {}
    )
    for name, entry in entries.items():
        holder, _, stream = name.partition(".")
        if stream not in STREAMS or holder == "log":
            continue
        known = Label(*entry.label) if entry.label else Label(stream, "", NO_SPAN, "worker", 0)
        if name not in pipes:
            parent = workers.get(known.outer.partition(".")[0])
            pipes[name] = Pipe(relay, name, stream, _owner(known, parent, context))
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


class Acceptor:
    def __init__(self, relay: Relay, token: str) -> None:
        self._relay = relay
        self._token = token
        self._greeted: list[tuple[Connection, Mailbox, list[int]]] = []
        self._silent: list[Connection] = []
        self._busy = False
        entry = relay.store.entries.get("listener")
        self._listener = socket.socket(fileno=entry.fd) if entry else None
        self._knocks = select.poll()
        if entry:
            self._knocks.register(entry.fd, select.POLLIN)
        self._watch()

    def _watch(self) -> None:
        if self._listener is not None:
            self._listener.setblocking(False)
            self._relay.loop.watch(self._listener.fileno(), self.admit)

    @property
    def has_waiting(self) -> bool:
        return bool(self._greeted)

    def admit(self) -> None:
        """Called wherever a new worker's output could otherwise fall behind later output."""
        if self._busy:
            return
        self._busy = True
        try:
            self._accept()
            self._silent = [each for each in self._silent if not self._hear(each)]
            self._greeted = [greeted for greeted in self._greeted if not self._let_in(*greeted)]
        finally:
            self._busy = False

    def _accept(self) -> None:
        loop = self._relay.loop
        # This is asked at every read, and an `accept` that fails costs six times as much.
        while self._listener is not None and self._knocks.poll(0):
            if self._relay.spare_fds < _FDS_OF_A_WORKER * (1 + len(self._silent)):
                loop.unwatch(self._listener.fileno())
                loop.later(_RETRY_DELAY, self._watch)
                return
            try:
                connection = Connection(self._listener.accept()[0].detach(), loop)
            except OSError:
                return
            self._silent.append(connection)
            loop.watch(connection.fd, self.admit)

    def _hear(self, connection: Connection) -> bool:
        """False while the greeting is yet to come."""
        fds = connection.take_greeting()
        if not fds and not connection.ended:
            return False
        self._relay.loop.unwatch(connection.fd)
        try:
            mailbox = Mailbox(fds[0])
            if mailbox.hello.token == self._token:
                self._greeted.append((connection, mailbox, fds))
                return True
        except (IndexError, OSError, ValueError, TypeError, EOFError):
            pass
        connection.detach()
        for fd in (connection.fd, *fds):
            os.close(fd)
        return True

    def _let_in(self, connection: Connection, mailbox: Mailbox, fds: list[int]) -> bool:
        """False while its parent's frame about the new worker's pipes may be unread."""
        relay, hello = self._relay, mailbox.hello
        all_read = relay.receive_all()
        if not all_read and any(pipe not in relay.pipes for pipe in hello.replaced):
            relay.loop.soon(self.admit)
            return False
        outers = dict(zip(hello.streams, map(relay.pipes.get, hello.replaced), strict=False))
        parent_owner = next((outer.home for outer in outers.values() if outer), None)
        name = relay.new_name("worker")
        entries = {f"{name}.socket": Entry(connection.fd)}
        for part, fd in zip(("memory", *hello.streams, "pidfd"), fds, strict=False):
            outer = outers.get(part) if part in STREAMS else None
            entries[f"{name}.{part}"] = Entry(fd, outer and label(outer, outer.home))
        relay.store.keep(entries)
        for earlier in relay.workers:
            if earlier.hello.pid == hello.pid:
                earlier.receive()
                relay.exits.replaced(earlier)
        worker = Worker(relay, name, mailbox, connection, parent_owner)
        relay.add(worker)
        for stream, pipe in worker.pipes.items():
            outer = outers.get(stream)
            outer.nest(pipe, SO_FAR, time.time_ns()) if outer else pipe.start()
        return True

    def close(self) -> None:
        if self._listener is not None:
            self._relay.loop.unwatch(self._listener.detach())
            self._relay.store.close("listener")
            self._listener = None
