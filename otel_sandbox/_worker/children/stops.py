"""Why the program stops a child: a deadline of its own has passed, or it is being cancelled.

A signal carries no reason, so the evidence is what its sender has just been through.
"""

from __future__ import annotations

import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Final, Literal, NamedTuple

from otel_sandbox import _clock
from otel_sandbox._schema import ProcessExit

# A kill that follows an expired wait more slowly than this has some other reason.
_REACTION: Final = 1.0
_MAX_CHAIN: Final = 8
# By name, since each library has its own: asyncio's, concurrent.futures', trio's.
_CANCELLATIONS: Final = frozenset(("CancelledError", "Cancelled", "KeyboardInterrupt"))
_STOPPING_SIGNALS: Final = frozenset((signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP))


class Stop(NamedTuple):
    cause: Literal["timeout", "cancelled"]
    limit: float | None = None  # seconds


class Expiry(NamedTuple):
    """A deadline that has passed."""

    when: float
    limit: float | None = None
    # Whether the cancellation that it caused is still on its way up to the deadline's owner.
    is_unwinding: Callable[[], bool] = bool


_expiries_of_tasks: Final[weakref.WeakKeyDictionary[Any, list[Expiry]]] = (
    weakref.WeakKeyDictionary()
)


def current_task() -> Any:
    """The asyncio task that is running, if any."""
    asyncio = sys.modules.get("asyncio")
    try:
        return asyncio and asyncio.current_task()
    except (RuntimeError, AttributeError):  # no loop, or asyncio is still being imported
        return None


def expiries_of(task: Any) -> list[Expiry]:
    """The last two, which are enough to tell a deadline from a loop of short waits."""
    return [] if task is None else _expiries_of_tasks.get(task, [])


def note_expiry(task: Any, expiry: Expiry, *, cancels: bool = False) -> None:
    """If it `cancels` the task, it is also noted for the tasks that this one awaits."""
    pending = [task]
    while pending:
        if (future := pending.pop()) is not None and expiry not in expiries_of(future):
            _expiries_of_tasks[future] = [*expiries_of(future)[-1:], expiry]
            if cancels:
                pending += [getattr(future, "_fut_waiter", None), *getattr(future, "_children", ())]


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """It, and those in whose handling it was raised."""
    for _ in range(_MAX_CHAIN):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def stop_for(error: BaseException) -> Stop | None:
    """What it means that the current task or thread is handling `error`."""
    # By name: `TimeoutExpired`, pexpect's `TIMEOUT` and the others have no common base.
    names = [kind.__name__.lower() for kind in type(error).__mro__]
    if any("timeout" in name or name == "tooslowerror" for name in names):
        limit = vars(error).get("timeout")
        return Stop("timeout", limit if isinstance(limit, int | float) else None)
    if type(error).__name__ not in _CANCELLATIONS:
        return None
    expiry = next((e for e in expiries_of(current_task()) if e.is_unwinding()), None)
    return Stop("cancelled") if expiry is None else Stop("timeout", expiry.limit)


class Stopping:
    """What the worker has done to stop a child, and why, since it started or changed calls."""

    def __init__(self) -> None:
        self.signals: set[int] = set()  # that the worker has sent
        self.stop: Stop | None = None
        self._since = _clock.monotonic()
        # A child that starts in an `except` block is not stopped for that block's exception.
        self._earlier_error = _fingerprint(sys.exc_info()[1])
        self._waits: list[Expiry] = []

    def note_expired_wait(self, limit: float | None) -> None:
        self._waits = [*self._waits[-1:], Expiry(_clock.monotonic(), limit)]

    def begins_with(self, number: int) -> Stop | None:
        """The reason, if this signal will be the first of a timeout or a cancellation."""
        if self.signals or number not in _STOPPING_SIGNALS:
            return None
        if stop := self._reason_to_stop():
            self.stop = stop
        return stop

    def note_hang_up(self) -> None:
        """Closing its terminal is how pexpect, for one, stops a child."""
        if not self.signals:
            self.stop = self._reason_to_stop()

    def added_to(self, exit: ProcessExit, *, hung_up: bool) -> ProcessExit:
        if exit.signal in self.signals or hung_up:
            exit = exit._replace(killed_by_worker=True)
        if (stop := self.stop) is not None and (exit.killed_by_worker or exit.cause == "exited"):
            exit = exit._replace(cause=stop.cause, detail=f"{stop.limit:g}s" if stop.limit else "")
        return exit

    def _reason_to_stop(self) -> Stop | None:
        """To be called by the thread or task that is stopping the child."""
        of_task = [e for e in expiries_of(current_task()) if e.when >= self._since]
        # A loop of short waits is polling, and its limit is not the child's.
        expired = self._waits or of_task
        is_polling = len(expired) > 1
        if len(self._waits) == 1 and _is_fresh(expired[0]):
            return Stop("timeout", expired[0].limit)
        for error in self._errors_being_handled():
            if stop := stop_for(error):
                return Stop(stop.cause) if is_polling else stop
        if len(expired) == 1 and _is_fresh(expired[0]):
            return Stop("timeout", expired[0].limit)
        thread = threading.current_thread() if threading.active_count() > 1 else None
        return Stop("timeout", thread.interval) if isinstance(thread, threading.Timer) else None

    def _errors_being_handled(self) -> Iterator[BaseException]:
        for error in chain(sys.exc_info()[1]):
            if _fingerprint(error) == self._earlier_error:
                return
            yield error


def _is_fresh(expiry: Expiry) -> bool:
    return _clock.monotonic() - expiry.when < _REACTION


def _fingerprint(error: BaseException | None) -> tuple[int, type]:
    """Not a reference, which would keep every frame of its traceback alive."""
    return id(error), type(error)
