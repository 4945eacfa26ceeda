"""The ends of workers and children: noticing them, waiting for their output, and reporting them.

A worker that is never retired keeps the relay running, and with it the caller's pipes open. So each
step of an end has its own guard: a fault costs that step's records, and the later steps still run.
"""

from __future__ import annotations

import functools
import signal
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._process.proc import has_ended, status_of_stranger
from otel_sandbox._protocol import Frame, ProcessEnded, Shutdown
from otel_sandbox._relay.loop import Flow
from otel_sandbox._relay.output.pipe import Pipes
from otel_sandbox._relay.store import Store
from otel_sandbox._relay.workers import exit_records
from otel_sandbox._relay.workers.connection import ProcessKey
from otel_sandbox._relay.workers.destinations import Destinations
from otel_sandbox._relay.workers.limits import WorkerLimits
from otel_sandbox._relay.workers.registry import Workers
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import STREAMS, Attr, Attributes, ProcessExit

_POLL_WITHOUT_PIDFD: Final = 0.1
# A parent knows more about a death than we can learn, and reports it within a second.
_REPORT_TIMEOUT: Final = 2.0
_REPORT_POLL: Final = 0.02
# The container log's share of DRAIN_TIMEOUT, so that a stalled log leaves time for delivery.
_LOG_SHARE: Final = 0.8
LAST_WRITES_TIMEOUT: Final = 0.25
MAX_EXITS: Final = 1024
_REPORTER: Final = "reporter."


class Exits:
    def __init__(
        self,
        pipes: Pipes,
        workers: Workers,
        destinations: Destinations,
        accept_workers: Callable[[], None],
    ) -> None:
        self._pipes, self._workers = pipes, workers
        self._loop, self._logs, self._recorder = pipes.loop, pipes.logs, pipes.recorder
        self._destinations, self._accept_workers = destinations, accept_workers
        self._guard = pipes.loop.guard
        self.ran_out_of_time = False  # DRAIN_TIMEOUT cut the primary worker's shutdown short
        self.last_to_leave: Callable[[], None] | None = None  # answers that worker's request
        self._limits = WorkerLimits()
        self._reporters = _Reporters(pipes.store)
        self._told_by_us = _RecentExits()
        self._told_by_parents = _RecentExits()
        self._last_death_cut_work = False

    def watch(self, worker: Worker) -> None:
        """By pid, never by the end of a pipe or socket, which a descendant may hold or not."""
        with self._guard():
            self._limits.watch(worker)
        entry = self._pipes.store.entries.get(f"{worker.name}.pidfd")
        if entry is None:
            self._poll(worker)
        else:
            self._loop.watch(entry.fd, lambda: self._noticed(worker, entry.fd))

    def _poll(self, worker: Worker) -> None:
        if worker.gone:
            return
        if self._has_ended(worker):
            self._noticed(worker, None)
        else:
            self._loop.later(_POLL_WITHOUT_PIDFD, lambda: self._poll(worker))

    def _has_ended(self, worker: Worker) -> bool:
        if (pid := worker.identity.local_pid) is not None:
            with self._guard():
                return has_ended(pid)
        worker.connection.receive()
        return worker.connection.ended  # the next best evidence

    def _noticed(self, worker: Worker, pidfd: int | None) -> None:
        if pidfd is not None:
            self._loop.unwatch(pidfd)
        if worker.is_dead:
            return
        worker.is_dead = True
        pid, executable = worker.hello.pid, worker.hello.executable
        exit = ProcessExit(pid, executable, "unknown")
        with self._guard():
            status = status_of_stranger(worker.identity.local_pid or 0, pidfd)
            exit = exit_report.from_wait_status(pid, executable, status)
        with self._guard():
            self._limits.look_at(worker)
        self._loop.start(self._died(worker, exit))

    def _died(self, worker: Worker, exit: ProcessExit) -> Flow:
        process, given_up_at = worker.process, time.monotonic() + _REPORT_TIMEOUT
        self._workers.receive_all()
        while not worker.ending:
            if not self._reporters.is_expected(process) or time.monotonic() > given_up_at:
                break
            yield self._loop.sleep(_REPORT_POLL)
        if not _claim(worker):
            return
        self._reporters.settle(process)
        told = self._told_by_parents.take(process, worker.hello.time_ns)
        if told is None:
            self._told_by_us.add(process, exit, time.time_ns())
        yield from self._drain(worker)
        if told is None:
            with self._guard():
                exit = self._judge(worker, exit)
            with self._guard():
                exit_records.worker_exit_event(worker, exit)
        self._finalize(worker, told or exit)

    def _judge(self, worker: Worker, exit: ProcessExit) -> ProcessExit:
        exit = self._limits.judge(worker, exit)
        # Spans that an earlier relay saw start may be this worker's.
        if not exit_report.has_work(self._recorder.inherited_spans.values()):
            exit = _unless_busy(exit, worker)
        if exit.cause == "unknown" and worker.shutting_down:
            return exit._replace(detail=exit_records.ORDERLY)
        return exit_records.with_exception(exit, worker.last_words)

    def expect_report(self, reporter: Worker, pid: int) -> None:
        self._reporters.expect(reporter.identity.key(pid), reporter)

    def reported(self, reporter: Worker, message: ProcessEnded, frame: Frame) -> None:
        """A worker tells how its child ended. That child may have been a worker too."""
        child = reporter.owner(message.key)
        caught_up = None
        with self._guard():
            caught_up = reporter.caught_up(frame, patient=False)

        def flow(exit: ProcessExit) -> Flow:
            attached = self._claim_reported(reporter, exit, frame.time_ns)
            told = self._told_by_us.take(reporter.identity.key(exit.pid), child.opened_ns)
            if told and attached is None:
                return
            if caught_up is not None:
                yield caught_up
            if attached is not None:
                yield from self._drain(attached)
            self._loop.guarded(child.flush)
            with self._guard():
                exit = exit_records.with_exception(exit, child)
            if attached is not None:
                self._finalize(attached, exit)
            exit_records.exit_event(reporter, child, exit, message.tool, message.failure)

        exit = ProcessExit._make(message.exit)
        self._loop.start(flow(exit))
        self._limits.note_report(exit)

    def _claim_reported(self, reporter: Worker, exit: ProcessExit, time_ns: int) -> Worker | None:
        """The worker whose exit this is, if any.

        Call it from a flow: a message's handler may run while that worker is still being accepted.
        """
        self._loop.guarded(self._accept_workers)
        process = reporter.identity.key(exit.pid)
        self._reporters.settle(process)
        for worker in self._workers.live:
            if worker.process == process and _claim(worker):
                return worker
        self._told_by_parents.add(process, exit, time_ns)
        return None

    def replaced(self, worker: Worker) -> None:
        """The process has called `exec`, and its new program has attached."""

        def flow() -> Flow:
            yield from self._drain(worker)
            self._retire(worker, None)
            self._workers.hang_up(worker)

        if not worker.shutting_down and _claim(worker):
            self._loop.start(flow())

    def renamed(self, worker: Worker, resource: Attributes) -> None:
        exit_records.change_resource(worker, resource, self._workers.live)

    def shut_down(self, worker: Worker, message: Shutdown, frame: Frame) -> None:
        worker.shutting_down = True
        if not message.leaving or _claim(worker):
            self._loop.start(self._shutdown(worker, message, frame))

    def _shutdown(self, worker: Worker, message: Shutdown, frame: Frame) -> Flow:
        exit = ProcessExit._make(message.command_exit) if message.command_exit else None
        attached = self._claim_reported(worker, exit, frame.time_ns) if exit else None
        if exit is not None:
            with self._guard():
                yield from self._await_the_dead(self._deadline(worker, _LOG_SHARE))
        if attached is not None:
            yield from self._drain(attached)
        yield from self._drain(worker)
        if exit is not None:
            # A shell passes on the SIGTERM of a worker below it, whose spans are closed by now.
            was_cut = attached is None and self._last_death_cut_work
            if not (was_cut or exit_report.has_work(self._recorder.inherited_spans.values())):
                exit = _unless_busy(exit, *self._workers.live)
            self._command_ended(worker, exit, attached)
        self._loop.guarded(self._workers.update_cells)  # The worker's last flush looks there.
        log_error = max(worker.log_error(stream) for stream in STREAMS)
        answer = functools.partial(worker.connection.reply, frame.request, log_error)
        if message.leaving:
            # If a fault has left a failed command's span open, it must not be closed as a success.
            self._retire(worker, exit if exit and exit.code != 0 else None)
        is_primary = worker is self._workers.primary
        if is_primary:
            with self._guard():
                yield from self._deliver(self._deadline(worker, 1.0))
        if message.leaving and is_primary and not (self._workers.live or self._pipes.open):
            # It may be PID 1, whose exit kills us. So `main` answers, once the journal is closed.
            self.last_to_leave = answer
            return
        answer()
        if message.leaving:
            self._workers.hang_up(worker)

    def _await_the_dead(self, deadline: float) -> Flow:
        """A supervisor may be PID 1, and must not leave before each death so far is recorded."""
        dead = [each for each in self._workers.live if not each.ending and self._has_ended(each)]
        for worker in dead:
            entry = self._pipes.store.entries.get(f"{worker.name}.pidfd")
            self._noticed(worker, entry.fd if entry else None)
        while any(not worker.gone for worker in dead) and time.monotonic() < deadline:
            yield self._loop.sleep(_REPORT_POLL)

    def _command_ended(self, worker: Worker, exit: ProcessExit, attached: Worker | None) -> None:
        speaker = worker.base
        with self._guard():
            if attached is not None and (words := attached.last_words) is not attached.base:
                speaker = words
        with self._guard():
            exit = exit_records.with_exception(self._limits.without_explained(exit), speaker)
        with self._guard():
            if attached is not None:
                exit_records.worker_exit_event(attached, exit)
            elif self._told_by_us.take(worker.identity.key(exit.pid), worker.hello.time_ns):
                pass
            elif worker is self._workers.primary:
                exit_records.worker_exit_event(worker, exit)
            else:
                exit_records.exit_event(worker, worker.base, exit, worker.base.tool)
        if attached is not None:
            self._finalize(attached, exit)
        with self._guard():
            exit_records.end_command_span(worker, exit, speaker, self._recorder.inherited_spans)

    def _deliver(self, deadline: float) -> Flow:
        self._recorder.commit(losses=True)
        sender, quiet_timeout = self._recorder.sender, self._recorder.settings.exit_timeout
        left = yield self._loop.in_thread(lambda: sender.finish(deadline, quiet_timeout))
        if left is not None and left.message:
            self.ran_out_of_time = time.monotonic() >= deadline
            self._logs.warn(left.message, always=True)
        yield from self._logs.drain(time.monotonic() + LAST_WRITES_TIMEOUT)

    def _deadline(self, worker: Worker, share: float) -> float:
        worker.exit_began = worker.exit_began or time.monotonic()
        return worker.exit_began + share * self._recorder.settings.drain_timeout

    def _drain(self, worker: Worker) -> Flow:
        """Everything that the worker wrote goes to the journal, and then to the container log."""
        deadline = self._deadline(worker, _LOG_SHARE)
        self._loop.guarded(worker.receive)
        with self._guard():
            yield worker.caught_up(forced=True)
        for owner in (*worker.owners.values(), worker.ambiguous, worker.base):
            # A child that is still running may be in the middle of a line.
            running = owner.open_pipes and owner is not worker.base
            self._loop.guarded(owner.flush if running else owner.end_streams)
        if worker is self._workers.primary:
            self._loop.guarded(self._recorder.commit)
            with self._guard():
                yield from self._logs.drain(deadline)
            with self._guard():
                self._logs.write_off(relay_may_end=worker.hello.ends_relay)
                self._logs.report_skipped(self._recorder, self._workers.resource)
        elif worker.hello.redirected:
            with self._guard():
                yield from self._logs.drain(deadline, self._logs.redirections(worker.name))

    def _finalize(self, worker: Worker, exit: ProcessExit) -> None:
        """For a worker that has died."""
        live, inherited = self._workers.live, self._recorder.inherited_spans
        if not any(w is not worker and not w.hello.supervises for w in live):
            with self._guard():
                exit_records.take_inherited_spans(worker, inherited, [w.base.ids for w in live])
        if not worker.shutting_down or exit.signal is not None:
            self._loop.guarded(worker.spans.resend)
        self._last_death_cut_work = exit_report.has_work(worker.spans.open.values())
        self._retire(worker, _unless_busy(exit, worker))
        self._workers.hang_up(worker)

    def _retire(self, worker: Worker, exit: ProcessExit | None) -> None:
        """Closes its spans, as cut short by `exit` if there is one, and forgets the worker."""
        for _ in range(len(worker.spans.open)):  # A fault in one span leaves the rest to close.
            with self._guard():
                exit_records.close_spans(worker, exit)
        with self._guard():
            exit_records.capture_end_event(worker, exit, self._workers.live)
        with self._guard():
            self._destinations.dismiss(worker)
        with self._guard():
            self._workers.remove(worker)
        self._reporters.dismiss(worker)
        self._limits.forget(worker)


def _unless_busy(exit: ProcessExit, *workers: Worker) -> ProcessExit:
    """The exit as an orderly one, if it can be that and none of these workers has work."""
    open_spans = [span for worker in workers for span in worker.spans.open.values()]
    if exit.signal == signal.SIGPIPE:  # Under `run --tool` the command is a call, which it spares.
        open_spans = [span for span in open_spans if Attr.EXECUTABLE not in span.attributes]
    return exit if exit_report.has_work(open_spans) else exit_report.as_orderly(exit)


def _claim(worker: Worker) -> bool:
    """True for the first flow that comes to end this worker."""
    first, worker.ending = not worker.ending, True
    return first


class _RecentExits:
    """A worker's death is learned from the system and from its parent, and is told only once.

    These are the exits that one source has reported, kept until the other comes to them.
    """

    def __init__(self) -> None:
        self._by_process: OrderedDict[ProcessKey, tuple[int, ProcessExit]] = OrderedDict()

    def add(self, process: ProcessKey, exit: ProcessExit, time_ns: int) -> None:
        self._by_process.pop(process, None)
        self._by_process[process] = (time_ns, exit)
        if len(self._by_process) > MAX_EXITS:
            self._by_process.popitem(last=False)

    def take(self, process: ProcessKey, since_ns: int) -> ProcessExit | None:
        """An exit from before `since_ns` was that of an earlier process with the same pid."""
        time_ns, exit = self._by_process.pop(process, (0, None))
        return exit if time_ns >= since_ns else None


class _Reporters:
    """Which worker will report how a process ends. The keeper has a copy, for the next relay."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # Workers' names, by the entry's name.
        self._names: dict[str, str] = {
            name: store.entries.pop(name).label
            for name in list(store.entries)
            if name.startswith(_REPORTER)
        }

    def expect(self, process: ProcessKey, reporter: Worker) -> None:
        self._names[_entry(process)] = reporter.name
        self._store.relabel({_entry(process): reporter.name})

    def is_expected(self, process: ProcessKey) -> bool:
        return _entry(process) in self._names

    def settle(self, process: ProcessKey) -> None:
        self._drop(_entry(process))

    def dismiss(self, reporter: Worker) -> None:
        for entry in [entry for entry, name in self._names.items() if name == reporter.name]:
            self._drop(entry)

    def _drop(self, entry: str) -> None:
        if self._names.pop(entry, None):
            self._store.relabel({entry: None})


def _entry(process: ProcessKey) -> str:
    return f"{_REPORTER}{process[1]}@{process[0]}"
