"""The relay's event loop. Importing asyncio would double the time that it takes to boot."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

Action = Callable[[], object]
# Starts something, and calls its argument with the result when that is over.
Step = Callable[[Callable[[Any], None]], object]
# A generator that yields steps and is sent their results.
Flow = Generator[Step, Any, None]


class Loop:
    def __init__(self, report_fault: Callable[[Exception], None]) -> None:
        self.flows = 0
        self.report_fault = report_fault
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Action]] = []
        self._order = itertools.count()
        self._soon: deque[Action] = deque()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        self.watch(self._woken, lambda: os.read(self._woken, 4096))

    def watch(self, fd: int, on_readable: Action) -> None:
        with contextlib.suppress(KeyError):  # It is watched already.
            self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def unwatch(self, fd: int) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(fd)

    def later(self, delay: float, action: Action) -> None:
        heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), action))

    def soon(self, action: Action) -> None:
        self._soon.append(action)

    def from_thread(self, action: Action) -> None:
        self._soon.append(action)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake, b"\0")

    def start(self, flow: Flow) -> None:
        def resume(result: Any) -> None:
            self.flows -= 1
            with contextlib.suppress(StopIteration):
                step = flow.send(result)
                step(lambda result: self.soon(lambda: resume(result)))
                self.flows += 1

        self.flows += 1
        self.soon(lambda: resume(None))

    def in_thread(self, blocking: Callable[[], object]) -> Step:
        def step(done: Callable[[Any], None]) -> None:
            def work() -> None:
                result = self.guarded(blocking)
                self.from_thread(lambda: done(result))

            try:
                threading.Thread(target=work, daemon=True).start()
            except RuntimeError:  # The sandbox is at its limit of threads.
                work()

        return step

    def sleep(self, seconds: float) -> Step:
        return lambda done: self.later(seconds, lambda: done(None))

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Reports an exception in the block, and goes on after it. A flow may yield inside."""
        try:
            yield
        except Exception as error:
            self.report_fault(error)

    def guarded(self, action: Action) -> object:
        """Like `guard`, but cheap enough for every read. Gives None after an exception."""
        try:
            return action()
        except Exception as error:
            self.report_fault(error)
            return None

    def wait(self, longest: float | None) -> bool:
        """Waits for one round of events and handles them. True if a descriptor was readable."""
        if self._soon:
            longest = 0.0
        elif self._timers:
            until_timer = max(self._timers[0][0] - time.monotonic(), 0.0)
            longest = until_timer if longest is None else min(longest, until_timer)
        ready = self._selector.select(longest)
        watched = self._selector.get_map()
        for key, _ in ready:
            if watched.get(key.fd) is key:  # An earlier action may have closed it.
                self.guarded(key.data)
        now = time.monotonic()
        while self._timers and self._timers[0][0] <= now:
            self.guarded(heapq.heappop(self._timers)[2])
        return bool(ready)

    def run_soon(self) -> bool:
        """True if there was anything to run."""
        ran = bool(self._soon)
        while self._soon:
            self.guarded(self._soon.popleft())
        return ran
