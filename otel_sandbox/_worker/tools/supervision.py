"""Seeing one child through: feed it, read it, stop it when its time is up, and reap it.

One state machine that never blocks does the work, and either a thread or an event loop waits
between its steps. So there are no reader threads to wake and no second place that closes.
"""

from __future__ import annotations

import contextlib
import io
import math
import os
import posix  # eventlet makes `os.read` and `os.write` wait, even on a non-blocking pipe
import select
import signal
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from otel_sandbox import _clock
from otel_sandbox._diagnosis import exit_report
from otel_sandbox._diagnosis.hangs import Trigger
from otel_sandbox._process import proc, snapshots
from otel_sandbox._process.descendants import Descendants, Marks
from otel_sandbox._schema import Cause, ProcessExit
from otel_sandbox._worker import waiting
from otel_sandbox._worker.children.child import Child

GRACE: Final = 2.0
READ_SIZE: Final = 256 * 1024
# After the child has ended, how long a helper of its own, such as `tee`, may take to finish.
_LINGER: Final = 0.1
# A process stuck in the kernel outlives SIGKILL, and must not hold the call for ever.
_KILL_TIMEOUT: Final = 5.0
# Where nothing wakes us for what we wait for, looks start this often and slow down to this.
_FIRST_PAUSE: Final = 0.001
_LONGEST_PAUSE: Final = 0.05
# poll() takes a C int of milliseconds.
_LONGEST_WAIT: Final = 3600.0


class Source(NamedTuple):
    name: str
    pipe: io.FileIO
    receive: Callable[[bytes], None]


class Limits(NamedTuple):
    timeout: float | None
    grace: float

    def check(self) -> None:
        for name, seconds in self._asdict().items():
            if seconds is None and name == "timeout":
                continue
            if isinstance(seconds, bool) or not isinstance(seconds, int | float):
                raise TypeError(f"{name} must be a number of seconds, not {seconds!r}")
            if not seconds >= 0:
                raise ValueError(f"{name} must be 0 seconds or more, not {seconds!r}")


def close(end: io.FileIO | None) -> None:
    with contextlib.suppress(OSError):
        if end is not None:
            end.close()


class Supervision:
    """Owns the pipes and the pidfd of a child that leads its own session."""

    def __init__(
        self,
        child: Child,
        sources: list[Source],
        feed: io.FileIO | None,
        data: bytes,
        limits: Limits,
        popen: Any,
    ) -> None:
        """`popen` is given where something else reaps the child: a forkserver, or gevent's loop."""
        self.read_error: tuple[str, OSError] | None = None
        self._child, self._pid, self._popen = child, child.pid, popen
        self._sources = {source.pipe.fileno(): source for source in sources}
        self._input, self._unsent = feed, memoryview(data)
        self._limits = limits
        self._pidfd = proc.open_pidfd(child.pid)
        self._pidfd_is_quiet = self._pidfd is not None
        self._pause = _FIRST_PAUSE
        self._exit: ProcessExit | None = None
        self._failure: tuple[Cause, str] | None = None
        self._stopping = False
        self._was_killed = False
        self._evidence = child.evidence
        self._descendants: Descendants | None = None
        self._done = False
        # The one next thing that time alone brings about.
        self._deadline, self._at_deadline = math.inf, self._finish
        if limits.timeout is not None:
            self._after(limits.timeout, self._time_out)
        for fd in self._awaited():
            if fd != self._pidfd:
                os.set_blocking(fd, False)

    @property
    def exit(self) -> ProcessExit:
        exit = self._exit or ProcessExit(self._pid, self._child.executable, "unknown")
        if self._failure is not None:
            exit = exit._replace(cause=self._failure[0], detail=self._failure[1])
        if self._stopping and exit.signal in (signal.SIGTERM, signal.SIGKILL):
            exit = exit._replace(killed_by_worker=True)
        return exit

    @property
    def time_to_stop(self) -> float:
        """How long a receiver may block. Once the child has ended, there is nothing to stop."""
        if self._at_deadline == self._terminate:  # The snapshot's stacks are being read.
            return _LINGER
        return self._time_left if self._exit is None or self._stopping else _KILL_TIMEOUT

    @property
    def _time_left(self) -> float:
        return min(max(self._deadline - _clock.monotonic(), 0), _LONGEST_WAIT)

    def wait(self) -> None:
        """Until it is over. An exception, such as Ctrl-C, stops the child first."""
        try:
            while not self._done:
                self._step(self._wait_time())
        except BaseException:
            self._cancel()
            while not self._done:
                self._step(self._wait_time())
            raise

    async def wait_async(self) -> None:
        import asyncio

        first: BaseException | None = None
        while not self._done:
            try:
                await self._until_ready()
            except asyncio.CancelledError as error:
                # Some libraries cancel again at every await; the child still gets its grace.
                first = first or error
                self._cancel()
            try:
                self._step(0)
            except BaseException as error:
                if first is not None:
                    raise
                first = error
                self._cancel()
        if first is not None:
            raise first

    def expect_end(self) -> None:
        """The child's work is done: it has the grace time to leave by itself."""
        if not self._stopping and self._exit is None:
            self._after(self._limits.grace, self._stop)

    def close(self) -> list[Source]:
        """Let go of the child. The caller now owns the sources that others still write to."""
        if not self._done:
            self._fail("cancelled")
            self._evidence.snapshot_is_taken(at_once=True)
            self._kill()
            while (self._exit is None or not self._is_over()) and self._time_left:
                _clock.sleep(_FIRST_PAUSE)
                self._exit = self._exit or self._reap()
            self._done = True
        self._evidence.snapshot_is_taken(at_once=True)
        close(self._input)
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
        sources, self._sources = list(self._sources.values()), {}
        return sources

    def _awaited(self) -> dict[int, int]:
        awaited = dict.fromkeys(self._sources, select.POLLIN)
        if self._input is not None and not self._input.closed:
            awaited[self._input.fileno()] = select.POLLOUT
        if self._pidfd is not None and self._pidfd_is_quiet:
            awaited[self._pidfd] = select.POLLIN
        return awaited

    def _wait_time(self) -> float:
        if self._pidfd_is_quiet and self._exit is None:
            return self._time_left
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        return min(self._pause, self._time_left)

    async def _until_ready(self) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        ready = asyncio.Event()
        with contextlib.ExitStack() as undo:
            undo.callback(loop.call_later(self._wait_time(), ready.set).cancel)
            try:
                for fd, event in self._awaited().items():
                    if event == select.POLLIN:
                        loop.add_reader(fd, ready.set)
                        undo.callback(loop.remove_reader, fd)
                    else:
                        loop.add_writer(fd, ready.set)
                        undo.callback(loop.remove_writer, fd)
            except (OSError, ValueError):
                loop.call_soon(ready.set)  # a broken descriptor: the next read says what is wrong
            await ready.wait()

    def _step(self, wait: float) -> None:
        ready = waiting.wait_ready(self._awaited(), wait)
        for fd in [fd for fd in self._sources if fd in ready]:
            self._read(fd)
        if self._input is not None and not self._input.closed and self._input.fileno() in ready:
            self._write(self._input.fileno())
        if self._pidfd in ready:
            self._pidfd_is_quiet = False
        if self._exit is None and not self._pidfd_is_quiet:
            self._look_for_exit()
        if self._exit is not None and self._is_over():
            self._finish()
        elif not self._time_left:
            self._at_deadline()

    def _look_for_exit(self) -> None:
        self._exit = self._reap()
        if self._exit is not None and not self._stopping:
            self._after(_LINGER, self._finish)

    def _reap(self) -> ProcessExit | None:
        """Returns at once: None while the child runs."""
        child, pid = self._child, self._pid
        if self._popen is not None:
            if (code := self._popen.poll()) is None:
                return None
            return exit_report.from_returncode(pid, child.executable, code)
        child.look_before_reaping(os.WNOHANG)
        try:
            found, status, usage = os.wait4(pid, os.WNOHANG)
        except ChildProcessError:  # The program ignores SIGCHLD, or reaps every child itself.
            return child.ending or child.describe(proc.status_of_stranger(pid, self._pidfd))
        return child.describe(status, usage) if found else None

    def _is_over(self) -> bool:
        if not self._stopping:
            return not self._sources
        # Once is not enough for SIGKILL: a descendant may just have forked into a new group.
        return not (self._signal(signal.SIGKILL) if self._was_killed else self._find().targets())

    def _read(self, fd: int) -> bool:
        source = self._sources[fd]
        try:
            data = posix.read(fd, READ_SIZE)
        except BlockingIOError:
            return False
        except OSError as error:
            data = b""
            self.read_error = self.read_error or (source.name, error)
            self._fail("stream_error", f"{source.name}, {exit_report.describe_error(error)}")
            self._stop()
        if data:
            self._evidence.note_output()
            source.receive(data)
            return True
        del self._sources[fd]
        self._pause = _FIRST_PAUSE  # the end of its output usually means that the child is ending
        close(source.pipe)
        return False

    def _write(self, fd: int) -> None:
        try:
            self._unsent = self._unsent[posix.write(fd, self._unsent) :]
        except BlockingIOError:
            return
        except OSError:
            self._unsent = memoryview(b"")  # a child need not read all of its input
        if not self._unsent:
            close(self._input)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._deadline, self._at_deadline = _clock.monotonic() + seconds, action

    def _fail(self, cause: Cause, detail: str = "") -> None:
        # Only lost output spoils a run whose child has already ended by itself.
        if self._failure is None and (self._exit is None or cause == "stream_error"):
            self._failure = cause, detail

    def _time_out(self) -> None:
        self._fail("timeout", f"{self._limits.timeout:g}s")
        self._stop("timeout")

    def _cancel(self) -> None:
        self._fail("cancelled")
        self._stop("cancelled")

    def _stop(self, trigger: Trigger | None = None) -> None:
        if self._stopping:
            return
        self._stopping = True
        self._after(0, self._terminate)
        if trigger is not None and self._exit is None:
            self._evidence.begin_snapshot(trigger, self._find())
        self._terminate()

    def _terminate(self) -> None:
        if not self._evidence.snapshot_is_taken():
            self._after(snapshots.POLL, self._terminate)
            return
        self._pause = _FIRST_PAUSE
        # A stopped process acts on SIGTERM only once it runs again.
        self._signal(signal.SIGTERM, signal.SIGCONT)
        self._after(self._limits.grace, self._kill)

    def _kill(self) -> None:
        self._stopping = self._was_killed = True
        self._pause = _FIRST_PAUSE
        self._signal(signal.SIGKILL)
        self._after(_KILL_TIMEOUT, self._finish)

    def _signal(self, *numbers: int) -> set[int]:
        """Returns those whom it was sent to."""
        targets = self._find().targets()
        if self._exit is None and -self._pid not in targets:
            targets.add(self._pid)  # a function's child that has yet to make its session
        for target in targets:
            with contextlib.suppress(OSError):
                for number in numbers:
                    os.kill(target, number)
        return targets

    def _find(self) -> Descendants:
        if self._descendants is None:
            # A function that has returned its result may have meant to leave a daemon.
            marks = self._evidence.marks if self._failure else Marks()
            is_reaped = self._exit is not None
            self._descendants = Descendants(self._pid, marks, leader=True, is_reaped=is_reaped)
        return self._descendants

    def _finish(self) -> None:
        self._done = True
        for fd in list(self._sources):
            # Enough to empty the largest pipe, and bounded, since a straggler may still write.
            for _ in range(5):
                if not self._read(fd):
                    break
