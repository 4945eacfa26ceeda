"""A thread that notices the deaths that nobody waits for, and exists only while one is possible.

It polls. Waiting on pidfds would cost the program a descriptor for each child.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would make an enum of each number
import _thread
import contextlib
import os
import queue
import signal
from collections.abc import Callable, Iterator
from typing import Final

from otel_sandbox import _clock
from otel_sandbox._worker import waiting
from otel_sandbox._worker.faults import contained

_ALL_SIGNALS: Final = _signal.valid_signals()
INTERVAL: Final = 0.1
# The longest that anyone waits for the thread, which may be waiting for a child's last lines.
_PAUSE_TIMEOUT: Final = 1.0


class ExitPoller:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Also for a forked child, which has neither the thread nor its parent's children."""
        self._checks: set[Callable[[], None]] = set()
        self._lock = _thread.RLock()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._running = False
        self._pauses = 0
        self._thread_id = 0
        self._next_poll = 0.0

    def add(self, check: Callable[[], None]) -> None:
        self._checks.add(check)
        self._start()

    def discard(self, check: Callable[[], None]) -> None:
        self._checks.discard(check)
        if self._running and not self._checks and not waiting.are_threads_green():
            self._wake.put(None)

    def join_if_idle(self) -> None:
        """With its last child gone, the program may call `unshare`, which refuses threads."""
        if (self._running or self._thread_id) and not (self._checks or waiting.is_on_a_loop()):
            self._wait_while(lambda: not self._checks)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the thread for a fork: forking with threads is unsafe, and Python warns of it."""
        pid = os.getpid()
        with self._lock:
            self._pauses += 1
        try:
            self._wait_while(lambda: True)
            yield
        finally:
            if os.getpid() == pid:
                with self._lock:
                    self._pauses -= 1
                self._start()

    def _wait_while(self, is_leaving: Callable[[], bool]) -> None:
        """Until the kernel no longer lists the thread."""
        if self._thread_id == _thread.get_native_id() or waiting.are_threads_green():
            return
        if self._running:
            self._wake.put(None)
        deadline = _clock.monotonic() + _PAUSE_TIMEOUT
        while self._running or os.path.exists(f"/proc/self/task/{self._thread_id}"):
            if not is_leaving() or _clock.monotonic() > deadline:
                return
            _clock.sleep(0.00005)
        self._thread_id = 0

    def _start(self) -> None:
        with self._lock:
            if self._running or self._pauses or not self._checks:
                return
            self._running = True
            # The thread inherits this mask, and so never takes a signal that is the program's.
            mask = _signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
            try:
                # Not a `threading.Thread`, which programs that join every thread would wait for.
                _thread.start_new_thread(self._run, ())
            except RuntimeError:
                self._running = False  # Deaths are still reported to those who wait for them.
            finally:
                _signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        self._thread_id = _thread.get_native_id()
        while True:
            if _clock.monotonic() >= self._next_poll:
                for check in list(self._checks):
                    with contained:
                        check()
                self._next_poll = _clock.monotonic() + INTERVAL
            with self._lock:
                if self._pauses or not self._checks:
                    self._running = False
                    return
            pause = max(self._next_poll - _clock.monotonic(), 0)
            if waiting.are_threads_green():  # In a greenlet, the queue would block all others.
                waiting.pause(pause)
                continue
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=pause)
