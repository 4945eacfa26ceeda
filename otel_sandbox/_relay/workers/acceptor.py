"""Accepts the workers that connect to a running relay."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import select
import socket
import time
from collections.abc import Callable
from typing import Final

from otel_sandbox._mailbox import Mailbox
from otel_sandbox._protocol import SO_FAR
from otel_sandbox._relay.output.owner import Owner
from otel_sandbox._relay.output.pipe import Label, Pipes, label
from otel_sandbox._relay.store import Entry
from otel_sandbox._relay.workers.connection import Connection, identify
from otel_sandbox._relay.workers.exits import Exits
from otel_sandbox._relay.workers.registry import Workers
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import NO_SPAN

_FDS_OF_A_WORKER: Final = 8
_RETRY_DELAY: Final = 0.1


class Acceptor:
    def __init__(
        self,
        pipes: Pipes,
        workers: Workers,
        exits: Exits,
        token: str,
        add: Callable[[str, Mailbox, Connection, Owner | None], Worker],
    ) -> None:
        self._loop, self._store, self._pipes = pipes.loop, pipes.store, pipes.open
        self._workers, self._exits, self._token, self._add = workers, exits, token, add
        self._logs = pipes.logs
        self._numbers = itertools.count()
        self._greeted: list[tuple[Connection, Mailbox, list[int]]] = []
        self._awaiting_greeting: list[Connection] = []
        self._busy = False
        self._room = -1  # for so many more workers, as the listener was last told
        entry = self._store.entries.get("listener")
        self._listener = socket.socket(fileno=entry.fd) if entry else None
        self._incoming = select.poll()
        if entry:
            self._incoming.register(entry.fd, select.POLLIN)
        self._watch()

    def _watch(self) -> None:
        if self._listener is not None:
            self._listener.setblocking(False)
            self._loop.watch(self._listener.fileno(), self.admit)

    def limit_backlog(self) -> None:
        """Has `connect` fail for a worker that we have no descriptors for.

        It then leaves its streams alone. Once connected, it would write to pipes that nobody reads.
        """
        room = min(max(self._workers.spare_fds, 0) // _FDS_OF_A_WORKER, socket.SOMAXCONN)
        if self._listener is None or room == self._room:
            return
        self._room = room
        with contextlib.suppress(OSError):
            self._listener.listen(max(room - 1, 0))  # The kernel lets one more wait than this.
            if not room:  # So we take that place ourselves, until there is room to accept.
                with socket.socket(socket.AF_UNIX) as plug:
                    plug.setblocking(False)
                    plug.connect(self._listener.getsockname())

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
            self._awaiting_greeting = [
                each for each in self._awaiting_greeting if not self._read_greeting(each)
            ]
            # One that raises is dropped, or the relay would wait for it for ever.
            self._greeted = [
                each
                for each in self._greeted
                if self._loop.guarded(functools.partial(self._register, *each)) is False
            ]
        finally:
            self._busy = False

    def _accept(self) -> None:
        loop = self._loop
        # This is asked at every read, and an `accept` that fails costs six times as much.
        while self._listener is not None and self._incoming.poll(0):
            if self._workers.spare_fds < _FDS_OF_A_WORKER * (1 + len(self._awaiting_greeting)):
                loop.unwatch(self._listener.fileno())
                loop.later(_RETRY_DELAY, self._watch)
                return
            try:
                connection = Connection(self._listener.accept()[0].detach(), loop)
            except OSError:
                return
            self._awaiting_greeting.append(connection)
            loop.watch(connection.fd, self.admit)

    def _read_greeting(self, connection: Connection) -> bool:
        """False while the greeting is yet to come."""
        fds = connection.take_greeting()
        if not fds and not connection.ended:
            return False
        self._loop.unwatch(connection.fd)
        try:
            mailbox = Mailbox(fds[0])
            if (hello := mailbox.hello).token == self._token:
                if not hello.secrets_for:
                    self._greeted.append((connection, mailbox, fds))
                    return True
                self._workers.add_childs_secrets(hello)
            mailbox.close()
        except (IndexError, OSError, ValueError, TypeError, EOFError):
            pass
        connection.detach()
        for fd in (connection.fd, *fds):
            os.close(fd)
        return True

    def _register(self, connection: Connection, mailbox: Mailbox, fds: list[int]) -> bool:
        """False while its parent's frame about the new worker's pipes may be unread."""
        hello = mailbox.hello
        all_read = self._workers.receive_all()
        if not all_read and any(pipe not in self._pipes for pipe in hello.replaced):
            self._loop.soon(self.admit)
            return False
        outers = dict(zip(hello.streams, map(self._pipes.get, hello.replaced), strict=False))
        parent_owner = next((outer.default_owner for outer in outers.values() if outer), None)
        name = f"worker-{os.getpid()}-{next(self._numbers)}"
        entries = {f"{name}.socket": Entry(connection.fd)}
        logs = {stream: f"{stream}.{name}" for stream in hello.redirected}
        rest = iter(fds)
        entries[f"{name}.memory"] = Entry(next(rest))
        for stream in hello.streams:
            outer = outers.get(stream)
            known = outer and label(outer, outer.default_owner)
            if stream in logs:
                known = tuple(Label(logs[stream], "", tuple(NO_SPAN), "worker", 0))
            entries[f"{name}.{stream}"] = Entry(next(rest), known)
        entries |= {f"log.{log}": Entry(next(rest)) for log in logs.values()}
        entries |= {f"{name}.pidfd": Entry(fd) for fd in rest}
        self._store.keep(entries)
        self._logs.open(logs.values())
        process = identify(hello, connection.fd, primary=False).key(hello.pid)
        for earlier in self._workers.live:
            if earlier.process == process and _may_have_called_exec(earlier):
                self._loop.guarded(earlier.receive)
                self._exits.replaced(earlier)
        worker = self._add(name, mailbox, connection, parent_owner)
        for stream, pipe in worker.pipes.items():
            outer = outers.get(stream)
            outer.nest(pipe, SO_FAR, time.time_ns()) if outer else pipe.start()
        return True

    def close(self) -> None:
        if self._listener is not None:
            self._loop.unwatch(self._listener.detach())
            self._store.close("listener")
            self._listener = None


def _may_have_called_exec(worker: Worker) -> bool:
    """Namespaces cannot always be told apart, but `exec` closes the worker's socket."""
    worker.connection.receive()
    return worker.connection.ended or not worker.identity.namespace
