"""The ends of workers and children: noticing them, waiting for their output, and reporting them."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Final

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._process.oom import OomLedger
from otel_sandbox._process.watch import has_ended, status_of_stranger
from otel_sandbox._protocol import ProcessEnded, Shutdown
from otel_sandbox._relay.loop import Flow, Step
from otel_sandbox._relay.workers import exit_records
from otel_sandbox._relay.workers.recent_exits import RecentExits
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import ProcessExit

if TYPE_CHECKING:
    from otel_sandbox._relay.relay import Relay

_POLL_WITHOUT_PIDFD: Final = 0.1
# A parent knows more about a death than we can learn, and reports it within a second.
_REPORT_TIMEOUT: Final = 2.0
_REPORT_POLL: Final = 0.02
# Of DRAIN_TIMEOUT. The rest is for delivery, so that a stalled log cannot keep the exit from it.
_LOG_SHARE: Final = 0.8
_NOTICE_TIMEOUT: Final = 0.25


class Exits:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._loop = relay.loop
        self.ran_out_of_time = (
            False  # The primary worker's shutdown was cut short by DRAIN_TIMEOUT.
        )
        self._oom = OomLedger()
        self._reporters: dict[int, Worker] = {}  # by the pid that each will report on
        self._told_by_us = RecentExits()
        self._told_by_parents = RecentExits()
        self._claimed: set[Worker] = set()
        self._exit_began: dict[Worker, float] = {}

    def watch(self, worker: Worker) -> None:
        """By pid, never by the end of a pipe or socket, which a descendant may hold or not."""
        entry = self._relay.store.entries.get(f"{worker.name}.pidfd")
        if entry is None:
            self._poll(worker)
        else:
            self._loop.watch(entry.fd, lambda: self._noticed(worker, entry.fd))

    def _poll(self, worker: Worker) -> None:
        if worker.gone:
            return
        if has_ended(worker.hello.pid):
            self._noticed(worker, None)
        else:
            self._loop.later(_POLL_WITHOUT_PIDFD, lambda: self._poll(worker))

    def _noticed(self, worker: Worker, pidfd: int | None) -> None:
        if pidfd is not None:
            self._loop.unwatch(pidfd)
        hello = worker.hello
        status = status_of_stranger(hello.pid, pidfd)
        self._loop.start(
            self._died(worker, exit_report.from_wait_status(hello.pid, hello.executable, status))
        )

    def _died(self, worker: Worker, exit: ProcessExit) -> Flow:
        pid, given_up_at = worker.hello.pid, time.monotonic() + _REPORT_TIMEOUT
        self._relay.receive_all()
        while worker not in self._claimed and not worker.gone:
            reporter = self._reporters.get(pid)
            if reporter is None or reporter.gone or time.monotonic() > given_up_at:
                break
            yield self._loop.sleep(_REPORT_POLL)
        if not self._claim(worker):
            return
        self._reporters.pop(pid, None)
        told = self._told_by_parents.take(pid, worker.hello.time_ns)
        if told is None:
            self._told_by_us.add(exit, time.time_ns())
        yield from self._drain(worker)
        exit = told or self._judge(worker, exit)
        if told is None:
            exit_records.worker_exit_event(worker, exit)
        self._finalize(worker, exit)

    def _claim(self, worker: Worker) -> bool:
        """True for the first flow that comes to end this worker."""
        first = not worker.gone and worker not in self._claimed
        if first:
            self._claimed.add(worker)
        return first

    def _judge(self, worker: Worker, exit: ProcessExit) -> ProcessExit:
        if exit.cause == "unknown" and worker.shutting_down:
            return exit._replace(detail=exit_records.ORDERLY)
        return exit_records.with_exception(self._oom.judge(exit), worker.base)

    def expect_report(self, reporter: Worker, pid: int) -> None:
        self._reporters[pid] = reporter

    def reported(
        self, reporter: Worker, message: ProcessEnded, time_ns: int, caught_up: Step
    ) -> None:
        """A worker tells how its child ended. That child may have been a worker too."""
        child, exit = reporter.owner(message.key), ProcessExit._make(message.exit)
        if exit.cause == "oom" or exit.oom_suspected:
            self._oom.forget()

        def flow() -> Flow:
            joined = self._claim_reported(exit, time_ns)
            if self._told_by_us.take(exit.pid, child.opened_ns):
                return
            yield caught_up
            if joined is not None:
                yield from self._drain(joined)
            child.flush()
            known = exit_records.with_exception(exit, child)
            if joined is not None:
                self._finalize(joined, known)
            exit_records.exit_event(reporter, child, known, message.tool)

        self._loop.start(flow())

    def _claim_reported(self, exit: ProcessExit, time_ns: int) -> Worker | None:
        """For a flow to call: the frame itself may be read while that worker is being let in."""
        self._relay.accept_workers()
        self._reporters.pop(exit.pid or 0, None)
        for worker in self._relay.workers:
            if worker.hello.pid == exit.pid and self._claim(worker):
                return worker
        self._told_by_parents.add(exit, time_ns)
        return None

    def replaced(self, worker: Worker) -> None:
        """The process has called `exec`, and its new program has joined."""

        def flow() -> Flow:
            yield from self._drain(worker)
            self._retire(worker)

        if not worker.shutting_down and self._claim(worker):
            self._loop.start(flow())

    def shut_down(self, worker: Worker, message: Shutdown, time_ns: int) -> None:
        worker.shutting_down = True
        if not message.leaving or self._claim(worker):
            self._loop.start(self._shutdown(worker, message, time_ns))

    def _shutdown(self, worker: Worker, message: Shutdown, time_ns: int) -> Flow:
        relay = self._relay
        exit = ProcessExit._make(message.command_exit) if message.command_exit else None
        joined = self._claim_reported(exit, time_ns) if exit else None
        if joined is not None:
            yield from self._drain(joined)
        yield from self._drain(worker)
        deadline = self._deadline(worker, 1.0)
        if exit is not None:
            self._command_ended(worker, exit, joined)
        if message.leaving:
            self._retire(worker, keep_connection=True)
        if worker is relay.primary:
            relay.recorder.commit(losses=True)
            yield from self._deliver(deadline)
        if not message.leaving:
            worker.connection.reply(message.request, True)
        else:
            relay.release(worker, message.request)

    def _command_ended(self, worker: Worker, exit: ProcessExit, joined: Worker | None) -> None:
        exit = exit_records.with_exception(exit, worker.base)
        if joined is not None:
            exit_records.worker_exit_event(joined, exit)
            self._finalize(joined, exit)
        elif self._told_by_us.take(exit.pid, worker.hello.time_ns):
            pass
        elif worker is self._relay.primary:
            exit_records.worker_exit_event(worker, exit)
        else:
            exit_records.exit_event(worker, worker.base, exit, worker.base.tool)
        exit_records.end_command_span(worker, exit, self._relay.inherited_spans)

    def _deliver(self, deadline: float) -> Flow:
        relay = self._relay
        sender, quiet_timeout = relay.recorder.sender, relay.settings.exit_timeout
        left = yield self._loop.in_thread(lambda: sender.finish(deadline, quiet_timeout))
        if left is not None and left.message:
            self.ran_out_of_time = time.monotonic() >= deadline
            relay.logs.warn(left.message, always=True)
        yield from relay.logs.drain_or_give_up(time.monotonic() + _NOTICE_TIMEOUT)

    def _deadline(self, worker: Worker, share: float) -> float:
        began = self._exit_began.setdefault(worker, time.monotonic())
        return began + share * self._relay.settings.drain_timeout

    def _drain(self, worker: Worker) -> Flow:
        """Everything that the worker wrote goes to the journal, and then to the container log."""
        relay, deadline = self._relay, self._deadline(worker, _LOG_SHARE)
        worker.receive()
        yield worker.caught_up(forced=True)
        for owner in (*worker.owners.values(), worker.ambiguous, worker.base):
            # A child that is still running may be in the middle of a line.
            owner.flush() if owner.open_pipes and owner is not worker.base else owner.end_streams()
        if worker is relay.primary:
            relay.recorder.commit()
            yield from relay.logs.drain_or_give_up(deadline)
            relay.on_logs_changed()
            relay.report_skipped()

    def _finalize(self, worker: Worker, exit: ProcessExit) -> None:
        inherited = self._relay.inherited_spans
        if not any(w is not worker and not w.hello.supervises for w in self._relay.workers):
            exit_records.take_inherited_spans(
                worker, inherited, [w.base.ids for w in self._relay.workers]
            )
        exit_records.close_spans(worker, exit)
        if not worker.shutting_down or exit.signal is not None:
            worker.spans.resend()
        self._retire(worker)

    def _retire(self, worker: Worker, *, keep_connection: bool = False) -> None:
        exit_records.close_spans(worker, None)
        self._relay.remove(worker, keep_connection=keep_connection)
        self._claimed.discard(worker)
        self._exit_began.pop(worker, None)
        self._reporters = {pid: w for pid, w in self._reporters.items() if w is not worker}
