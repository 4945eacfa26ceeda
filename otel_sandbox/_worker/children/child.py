"""One child of the worker, from just before it starts until its end has been reported."""

from __future__ import annotations

import contextlib
import os
import posix
import resource
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._process import limits, proc
from otel_sandbox._schema import ProcessExit, Stream
from otel_sandbox._worker import installed, waiting
from otel_sandbox._worker.calls import Call
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.children.endpoints import NO_BACKLOG, Backlog, Endpoint
from otel_sandbox._worker.children.evidence import Evidence
from otel_sandbox._worker.children.exit_poller import INTERVAL, ExitPoller
from otel_sandbox._worker.children.reads import ChildReads
from otel_sandbox._worker.children.stops import Stopping, chain, stop_for
from otel_sandbox._worker.children.telemetry import ChildTelemetry, working_call
from otel_sandbox._worker.faults import contained

if TYPE_CHECKING:
    from otel_sandbox._worker.children.engines import RemoteCommand

# How long a dead child's owner has to come for it, bringing its resource use and its output.
_OWNER_TIMEOUT: Final = 0.3
# A busy event loop may take seconds to read what is left in the pipes.
_LOOP_TIMEOUT: Final = 10.0
# How long a call waits, as it closes, for a child that is in the middle of dying.
_DYING_TIMEOUT: Final = 0.25
_ATTRIBUTE: Final = "_otel_sandbox_child"

# Those that have started and are not yet reported. Hooks that may run in a signal handler or a
# finalizer only read this and leave notes on a child, so it needs no lock.
unreported: Final[dict[int, Child]] = {}
exit_poller: Final = ExitPoller()
_this_process = object()  # A fork has its parent's `Popen` objects, but not their children.

# What a call keeps of its children that have succeeded, in case it fails after all.
_MAX_CHILDREN: Final = 256
_MAX_BYTES: Final = 4 * 1024 * 1024


def _forget_after_fork() -> None:
    global _this_process
    _this_process = object()
    unreported.clear()
    exit_poller.reset()


os.register_at_fork(after_in_child=_forget_after_fork)


class Child:
    def __init__(
        self,
        path: object,
        argv: Sequence[Any] = (),
        fds: Sequence[int] = (1, 2),
        *,
        env: Mapping[Any, Any] | None = None,
        cwd: object = None,
        pooled: bool = False,
    ) -> None:
        """`fds` are those that it would inherit, and `env` is the caller's, if it gave one.

        A `pooled` child serves more than one call.
        """
        executable = os.fsdecode(path) if isinstance(path, environment.PATH_TYPES) else ""
        self.env, self.cwd = env, cwd
        self.pid = 0
        self.collecting = False  # its owner is in `communicate`
        self.endpoints: list[Endpoint] = []  # the worker's ends of its pipes or its terminal
        self.new_name: Callable[[], str] | None = None  # for a fork: the program that it became
        self.returncode: Callable[[], int | None] | None = None  # where native code reaps it
        self.on_report: Callable[[ChildTelemetry, ProcessExit], None] | None = None
        self.read_by_loop: Sequence[int] = ()  # fds, whether or not the program asks for that
        self._pooled = pooled
        self.is_supervised = False  # by `run` or `call`, which decide how it has ended
        self._is_session = False
        self._serves = ""  # the rollout of the last call that wrote to it
        self._last_user: Call | None = None  # see `end_belongs_to`
        self._was_waited_for = False
        self._told_of_holder = False
        self._parent, self._starter = _this_process, threading.get_ident()
        self.ending: ProcessExit | None = None
        self._status_seen: int | None = None  # before it was reaped
        self._reported: ProcessExit | None = None
        self.is_reported = False  # and wholly so: no thread is still marking the spans
        self._noticed_at: float | None = None
        self._due_at = 0.0  # when its end is reported, if its owner has not come
        self._watch_at: float | None = None
        self._ask_owner: Callable[[], object] | None = None
        self._stopping = Stopping()
        self._lock = threading.RLock()
        self.telemetry = ChildTelemetry(executable, argv, env, fds, pooled)
        self.executable = self.telemetry.executable
        self.reads = ChildReads(self.telemetry)
        self.evidence = Evidence(self.telemetry, executable, env)
        self._remote: RemoteCommand | None = None
        if (client := self.telemetry.client) is not None and client.runs_command:
            from otel_sandbox._worker.children import engines

            self._remote = engines.RemoteCommand(client, env, cwd)
            if (observing := self.telemetry.observer) is not None and observing.is_open:
                observing.clients.append(self)
        elif client is not None:
            for other in list(unreported.values()):
                if other._remote is not None and client.stops(other._remote.client):
                    other._remote.is_dismissed = True

    def attach_to(self, owner: object) -> None:
        setattr(owner, _ATTRIBUTE, self)

    @staticmethod
    def of(owner: object) -> Child | None:
        child: Child | None = getattr(owner, _ATTRIBUTE, None)
        return child if child is not None and child._parent is _this_process else None

    def environment(self) -> Any:
        return environment.with_trace(self.env, self.telemetry.trace_variables())

    def started(
        self, pid: int, *, attended: bool = False, ask: Callable[[], object] | None = None
    ) -> None:
        """`attended`: its owner waits from now on. `ask`: for a child that a server has forked for
        us, which only the server can reap; it calls `note_returncode` if the child has ended.
        """
        self.pid = pid
        self._ask_owner = ask
        for other in list(unreported.values())[:1]:  # Any others know it already.
            other.evidence.is_alone = self.evidence.is_alone = False
        unreported[pid] = self
        self.telemetry.started(pid)
        if (call := self.telemetry.call) is not None and call.open_in is not None:
            call.watchers[self] = None
        if attended:
            self._watch_at = _clock.monotonic() + INTERVAL
        else:
            self.unattended()

    def time_unwatched(self) -> float | None:
        """How long its owner may wait for its pipes before it asks again. None for any time.

        A descendant may hold them after its death. So it is watched after all, but only once the
        poller would first have looked, and a brief child costs no thread.
        """
        if self._watch_at is not None and (left := self._watch_at - _clock.monotonic()) > 0:
            return left
        if self._watch_at is not None:
            with contained:
                self.unattended()
        return None

    def unattended(self) -> None:
        self._watch_at = None
        if self._reported is None:
            exit_poller.add(self._check)

    def failed_to_start(self, error: BaseException) -> ProcessExit:
        return self.report(self.evidence.failed_start(error, self.cwd))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """An exception that leaves the block is its failure to start."""
        try:
            yield
        except BaseException as error:
            with contained:
                self.failed_to_start(error)
            raise

    def describe(
        self, status: int | None, usage: resource.struct_rusage | None = None
    ) -> ProcessExit:
        self._update_name()
        inherited = 0 if usage is None else limits.inherited_peak(usage)
        return exit_report.from_wait_status(self.pid, self.executable, status, usage, inherited)

    def look_before_reaping(self, options: int) -> bool:
        """Waits as `waitpid` would, since its limits go with it when it is reaped.

        False if it is known to be running.
        """
        with contextlib.suppress(AttributeError, ChildProcessError):
            found = posix.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT | options)
            with contained:
                self._saw(proc.wait_status(found))
            return found is not None
        return True

    def _saw(self, status: int | None) -> None:
        """Whoever reaps it may lose the CPU before it can tell, while another thread looks."""
        if status is not None:
            self._status_seen = status
        if status:
            self.evidence.limits.look_at(self.pid)

    def note_status(self, status: int, usage: resource.struct_rusage | None = None) -> None:
        if os.WIFEXITED(status) or os.WIFSIGNALED(status):
            self._note_ending(self.describe(status, usage))

    def note_returncode(self, returncode: int) -> None:
        self._note_ending(exit_report.from_returncode(self.pid, self.executable, returncode))

    def _note_ending(self, exit: ProcessExit) -> None:
        self.telemetry.ended_ns = self.telemetry.ended_ns or _clock.time_ns()
        if self._was_hung_up_on(exit):
            self._stopping.note_hang_up()
        self.ending = exit

    def _was_hung_up_on(self, exit: ProcessExit) -> bool:
        return exit.signal == signal.SIGHUP and any(end.is_hung_up() for end in self.endpoints)

    def _update_name(self) -> None:
        if self.new_name is not None and (name := self.new_name()) and name != self.executable:
            self.telemetry.rename(name)
            self.executable = self.telemetry.executable

    def note_signal(self, number: int) -> None:
        """To be called before the worker sends it."""
        if not number or self.ending is not None or proc.is_ending(self.pid):
            return
        if not (self._pooled or self.is_supervised) and (
            stop := self._stopping.begins_with(number)
        ):
            is_read = any(end.writer is self for end in self.endpoints)
            self.evidence.take_snapshot(stop.cause, self.pid, is_read=is_read)
        self._stopping.signals.add(number)

    def note_expired_wait(self, limit: float | None) -> None:
        self._stopping.note_expired_wait(limit)
        with contained:
            self._look_for_holder(self.telemetry.call)

    def _look_for_holder(self, call: Call | None) -> None:
        """After a timeout. If the child has ended, what was waited for is a descendant's pipe."""
        if self._told_of_holder or not self.endpoints or self._stopping.signals:
            return
        if (exit := self._reported or self._look()) is None:
            return
        if streams := self._held_streams():
            self._told_of_holder = True
            self.reads.failed()
            self.telemetry.held_open(exit, streams, call)

    def _held_streams(self) -> list[Stream]:
        return [end.stream for end in self.endpoints if end.writer is self and end.is_held_open()]

    def note_read(self, stream: Stream, data: bytes) -> Backlog:
        if data:
            self.evidence.note_output()
            if self._remote is not None:
                self._remote.note_output(data)
            return self.reads.add(stream, data)
        self.reads.flush()
        if self._was_waited_for and self._reported is None:
            self.waited()
        return NO_BACKLOG

    def note_write(self) -> None:
        self._is_session = True
        if (call := working_call()) is None or call is self.telemetry.call:
            return
        # Without a context, the call is only a guess. A thread may be setting up a session that it
        # has started, or closing that of another rollout.
        is_others = threading.get_ident() == self._starter or self._serves not in ("", call.rollout)
        if not is_others or installed.current_call() or call.may_own_this_thread():
            self._serves = call.rollout
            self.use(call)

    def end_belongs_to(self, call: Call) -> None:
        """As `use`, for a child whose output reaches the call in another way."""
        if self.report_if_ended(patient=False) is None:
            self._stopping = Stopping()
            self._last_user, call.watchers[self] = call, None

    def use(self, call: Call) -> None:
        """From now on the child is a session, whose output and end are `call`'s."""
        self._is_session = True
        if call is self.telemetry.call or call.open_in is None:
            return
        if self.report_if_ended(patient=False) is not None:
            return  # It died before this call came to it.
        with self._lock:
            if self._reported is None:
                # It has survived what earlier calls did to it, such as an interrupt.
                self._stopping = Stopping()
                call.watchers[self] = None
                self.reads.serve(call)

    def catch_up(self, call: Call, error: BaseException | None, *, failing: bool) -> None:
        if call not in (self.telemetry.call, self._last_user) or self.is_supervised:
            return
        if any(stop.cause == "timeout" for stop in filter(None, map(stop_for, chain(error)))):
            self._look_for_holder(call)
        self.report_if_ended()

    def leave(self, call: Call, *, failed: bool) -> None:
        with self._lock:
            exit, last = self._reported, call.last_exit
            if failed and exit and last and exit_report.is_abnormal(last) and last.pid != exit.pid:
                self.telemetry.keep_out_of_calls_tail()  # It would come after the failed child's.
            holds_stdin = any(end.reader is self for end in self.endpoints)
            if (self._is_session or holds_stdin) and call is self.telemetry.call and exit is None:
                self.reads.serve(None)
            self.reads.settle(call, failed=failed, may_yet_fail=not (exit or self._is_session))
            if failed and call is self.telemetry.started_in:
                self.telemetry.finish_lines()
            if exit is not None:
                self.endpoints = []

    def waited(self) -> None:
        """Its owner is about to learn that it has ended."""
        if self.collecting:
            return
        with contained:
            self._was_waited_for = True
            exit = self.ending
            # Another thread may have reaped it and be about to say how, or its owner may be about
            # to read its last words.
            has_last_words = exit and exit_report.is_abnormal(exit) and self._has_unread_output()
            if exit is None or has_last_words or self._awaits_loop(exit):
                self.unattended() if self._reported is None else self._await_report()
            else:
                is_put_off = self._waits_for_engine(exit) and waiting.is_on_a_loop()
                self.unattended() if is_put_off else self.report(exit)

    def _await_report(self) -> None:
        """Not for ever: a signal handler may have interrupted a read that the report waits for."""
        with waiting.loop_budget(waiting.PATIENCE) as seconds:
            if self._lock.acquire(timeout=seconds):
                self._lock.release()
        exit_poller.join_if_idle()

    def _waits_for_engine(self, exit: ProcessExit) -> bool:
        if self._remote is None or self._stopping.signals:
            return False
        inquiry = self._remote.ask_engine(exit)
        return inquiry is not None and inquiry.is_pending

    async def engine_answered(self) -> None:
        """Reports a client's end, if that only waits for what its engine says."""
        if self._remote is not None and self._remote.inquiry and self._reported is None:
            await self._remote.inquiry.answered()
            self.waited()

    def _has_unread_output(self) -> bool:
        return any(end.writer is self and end.may_have_unread() for end in self.endpoints)

    def _awaits_loop(self, exit: ProcessExit) -> bool:
        """Only its output tells why it has failed, or whether it has behind a pipe."""
        pipes = (end for end in self.endpoints if end.fd in self.read_by_loop)
        return exit.signal is None and any(end.may_have_unread() for end in pipes)

    def report_if_ended(self, *, patient: bool = True) -> ProcessExit | None:
        """`patient`: a process closes its pipes a moment before it has ended, so wait for that."""
        if self._reported is not None:
            return self.report(self._reported)  # which waits for a thread that is reporting it
        with waiting.loop_budget(_DYING_TIMEOUT if patient else 0) as seconds:
            exit = self._await_end(_clock.monotonic() + seconds)
        return exit and self.report(exit)

    def _await_end(self, deadline: float) -> ProcessExit | None:
        while self._reported is None:
            if (exit := self._look()) is not None and exit.cause != "unknown":
                return exit
            if _clock.monotonic() >= deadline:
                return None
            if exit is not None:  # Whoever has reaped it needs only a moment to say how it ended.
                deadline = min(deadline, _clock.monotonic() + 0.005)
            elif not (signal.SIGKILL in self._stopping.signals or proc.is_ending(self.pid)):
                return None
            waiting.pause(0.0005)
        return self._reported

    def report(self, exit: ProcessExit) -> ProcessExit:
        """Once. Whoever comes second waits until the first has finished."""
        if self._remote is not None and self._reported is None:
            self._with_evidence(exit)  # An interrupt of this wait for its engine loses no report.
        with self._lock:
            if self._reported is None:
                self._reported = exit  # a signal handler that comes in here must find it taken
                self._reported = exit = self._with_evidence(exit)
                self._forget()
                with contained:
                    self._flush_reads(exit)
                    if self.telemetry.observer is not None:
                        # By the time that a harness tells of a timeout, it has closed the pipes.
                        self.telemetry.held_at_end = self._held_streams()
                with contained:
                    self._reported = self.telemetry.ended(exit)
                    self._tell_watchers(self._reported)
                self.is_reported = True
            exit = self._reported
        exit_poller.join_if_idle()  # outside the lock, which its thread may be waiting for
        return exit

    def _flush_reads(self, exit: ProcessExit) -> None:
        if self._last_user is not None and self._last_user.open_in is not None:
            self.reads.serve(self._last_user)
        in_use = self.telemetry.call is not None and self.telemetry.call.open_in is not None
        # Stopping a server that no call is using is routine.
        is_routine = not in_use and exit.killed_by_worker and self._stopping.stop is None
        self.reads.ended(exit.code, failed=exit_report.is_abnormal(exit) and not is_routine)

    def _tell_watchers(self, exit: ProcessExit) -> None:
        if self.on_report is not None:
            self.on_report(self.telemetry, exit)
        call = self.telemetry.call
        if call is None or self not in call.watchers:
            self.endpoints = []
        elif not self.endpoints and not self._is_session:
            call.watchers.pop(self, None)
        # This spares adding up all the sizes for each small child.
        elif len(call.watchers) > _MAX_CHILDREN or self.reads.size > _MAX_BYTES // _MAX_CHILDREN:
            _drop_oldest(call)

    def release(self) -> None:
        """Capture ends, whether the child has or not."""
        if (exit := self._look()) is not None:
            self.report(exit)
            return
        with self._lock:
            if self._reported is None:
                self._reported = ProcessExit(self.pid, self.executable, "unknown")
                self._forget()
                self.reads.flush()
                self.telemetry.close()
                self.is_reported = True

    def _forget(self) -> None:
        if unreported.get(self.pid) is self:
            del unreported[self.pid]
        exit_poller.discard(self._check)

    def _with_evidence(self, exit: ProcessExit) -> ProcessExit:
        exit = self._stopping.added_to(exit, hung_up=self._was_hung_up_on(exit))
        if self._remote is not None:
            was_signalled, call = bool(self._stopping.signals), self.telemetry.call
            is_in_use = self.telemetry.is_observed or bool(call and call.open_in is not None)
            return self._remote.end(exit, was_signalled=was_signalled, is_in_use=is_in_use)
        rivals = 0
        if exit.signal == signal.SIGKILL and not exit.killed_by_worker:
            others = [other for other in list(unreported.values()) if other is not self]
            rivals = sum(other._was_killed_from_outside() for other in others)
        return self.evidence.added_to(exit, rivals)

    def _was_killed_from_outside(self) -> bool:
        exit = self._look() if self._ask_owner is None else self.ending
        killed = exit is not None and exit.signal == signal.SIGKILL
        return killed and signal.SIGKILL not in self._stopping.signals

    def _look(self) -> ProcessExit | None:
        """How it has ended, if it has. The status stays for its owner to collect."""
        if self.ending is not None:
            return self.ending
        if self._ask_owner is not None:
            self._ask_owner()
            return self.ending
        try:
            self._saw(proc.status_of_child(self.pid))
        except ChildProcessError:
            if self.returncode is not None and (returncode := self.returncode()) is not None:
                self.note_returncode(returncode)
            if self.ending is not None or self._status_seen is None:
                return self.ending or ProcessExit(self.pid, self.executable, "unknown")
        return None if self._status_seen is None else self.describe(self._status_seen)

    def _check(self) -> None:
        if self._reported is not None:
            exit_poller.discard(self._check)
        elif (exit := self._look()) is None:
            self._update_name()
        else:
            self.telemetry.ended_ns = self.telemetry.ended_ns or _clock.time_ns()
            now = _clock.monotonic()
            if self._noticed_at is None:
                self._noticed_at, self._due_at = now, now + _OWNER_TIMEOUT
            if now < self._noticed_at + _LOOP_TIMEOUT and self._awaits_loop(exit):
                self._due_at = now + _OWNER_TIMEOUT
            if now >= self._due_at and not self._waits_for_engine(exit):
                self.report(exit)


def release_all() -> None:
    for child in list(unreported.values()):
        with contained:
            child.release()
    exit_poller.join_if_idle()  # It may be in the middle of a report.


def _drop_oldest(call: Call) -> None:
    """Of its children that have ended, until the rest are within the limits. The last one stays."""
    ended = [w for w in list(call.watchers) if isinstance(w, Child) and w.telemetry.closed]
    size = 0
    for count, child in enumerate(reversed(ended)):
        size += child.reads.size
        if count >= _MAX_CHILDREN or (count and size > _MAX_BYTES):
            call.watchers.pop(child, None)
            child.reads.settle(call, failed=False, may_yet_fail=False)
            child.endpoints = []


def attach(call: Call, pid: int) -> None:
    """`call` uses that child from now on. A process that is not watched is left alone."""
    if (child := unreported.get(pid)) is not None:
        child.use(call)
