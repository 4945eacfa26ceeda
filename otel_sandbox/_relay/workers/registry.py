"""The workers that the relay serves now, and what it tells each through its mailbox's cells."""

from __future__ import annotations

import resource
import time
from typing import Final

from otel_sandbox._mailbox import (
    ASLEEP,
    LOG_ERROR,
    OUT_OF_FDS,
    PIPE_CREDIT,
    PIPES_SENT,
    READY,
    RELAYS,
    SHUT,
    STALLED,
)
from otel_sandbox._protocol import Hello
from otel_sandbox._relay.loop import Loop
from otel_sandbox._relay.output.pipe import Pipes
from otel_sandbox._relay.store import Store
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import Attributes

# A busy worker's mailbox is looked at this often, which spares the worker a wake-up call a frame.
_MAILBOX_POLL: Final = 0.004
# After this long without a frame we ask for wake-ups, and after twice as long we stop polling.
_QUIET: Final = 0.02
_DISCONNECTED_POLL: Final = 0.1
# For the journal, the sender and the loop.
_OWN_FDS: Final = 32
MAX_PIPES_IN_FLIGHT: Final = 256


class Workers:
    def __init__(self, store: Store, loop: Loop, pipes: Pipes) -> None:
        self.live: list[Worker] = []
        self.primary: Worker | None = None  # the one that started the relay, even once it is gone
        self.resource: Attributes = {}  # for records of the run as a whole
        self._store, self._loop, self._pipes = store, loop, pipes
        self._fd_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    @property
    def spare_fds(self) -> int:
        return self._fd_limit - _OWN_FDS - len(self._store.entries) - len(self.live)

    def add(self, worker: Worker) -> None:
        self.live.append(worker)
        if worker.name == "primary":
            self.primary = worker
            self.resource = worker.context.resource
        worker.mailbox.cells[RELAYS] += 1
        worker.mailbox.cells[READY] = 1
        self._loop.watch(worker.connection.fd, lambda: self._woken_by(worker))

    def _woken_by(self, worker: Worker) -> None:
        worker.active_at = time.monotonic()
        self._grant_pipes(worker)

    def _grant_pipes(self, worker: Worker) -> None:
        cells = worker.mailbox.cells
        sent = cells[PIPES_SENT]
        worker.connection.receive()
        cells[PIPE_CREDIT] = sent - len(worker.arrivals) + self._pipe_share()

    def _pipe_share(self) -> int:
        # A child without pipes of its own is still captured, and a worker that cannot join is not.
        for_workers = max(self._fd_limit - 64, 0) // 4
        return min(max(self.spare_fds - for_workers, 0) // len(self.live), MAX_PIPES_IN_FLIGHT)

    def remove(self, worker: Worker) -> None:
        """Its socket stays open for a last reply, until `hang_up`."""
        worker.gone = True
        self.live.remove(worker)
        self._loop.unwatch(worker.connection.fd)
        if pidfd := self._store.entries.get(f"{worker.name}.pidfd"):
            self._loop.unwatch(pidfd.fd)
        self._store.close(f"{worker.name}.memory", f"{worker.name}.pidfd")
        worker.leave()
        worker.mailbox.close()  # last, since its pipes count their reads there until it has left

    def hang_up(self, worker: Worker) -> None:
        worker.connection.detach()
        self._store.close(f"{worker.name}.socket")

    def add_childs_secrets(self, hello: Hello) -> None:
        parents = [worker for worker in self.live if worker.hello.pid in hello.secrets_for]
        for worker in parents:
            worker.add_childs_secrets(hello.secrets)
        if not parents:  # The child has outlived its worker.
            self._pipes.recorder.redactor.learn_values(hello.secrets.items())

    def receive_all(self) -> bool:
        """False if some worker's frames are being handled further up the stack."""
        for worker in list(self.live):
            self._loop.guarded(worker.receive)
        return not any(worker.receiving for worker in self.live)

    def mailbox_wait(self) -> float | None:
        """How long the relay may sleep before it looks at the mailboxes. None is until woken."""
        now, wait = time.monotonic(), None
        for worker in self.live:
            cells = worker.mailbox.cells
            if not cells[ASLEEP] and now > worker.active_at + _QUIET:
                cells[ASLEEP] = 1
                worker.active_at = now - _QUIET
            if now < worker.active_at + 2 * _QUIET or worker.mailbox.has_frames:
                wait = _MAILBOX_POLL
            elif worker.connection.ended:  # It has closed our descriptors, and cannot wake us.
                wait = wait or _DISCONNECTED_POLL
        return wait

    def has_backlog(self, size: int) -> bool:
        return any(worker.mailbox.backlog > size for worker in self.live)

    def update_cells(self) -> None:
        for worker in self.live:
            cells = worker.mailbox.cells
            for stream, pipe in worker.pipe_of.items():
                log = self._pipes.logs.of(pipe.log)
                cells[STALLED[stream]] = log is not None and log.full
                cells[SHUT[stream]] = pipe.fd < 0
                cells[LOG_ERROR[stream]] = worker.log_error(stream)
            if cells[PIPE_CREDIT] < cells[PIPES_SENT] + len(STALLED):
                self._grant_pipes(worker)
            cells[OUT_OF_FDS] = not self._pipes.due and self._pipe_share() < len(STALLED)
