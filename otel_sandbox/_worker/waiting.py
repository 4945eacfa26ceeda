"""How we wait in the program's threads: under gevent or eventlet, and on an event loop.

Those two libraries replace the functions that block with ones that switch to another greenlet. Our
own short waits must not switch: they happen inside a `print`, or under a lock that all the
greenlets of a thread would share. And while we wait on a loop's thread no other task runs, though
the program's deadlines do, so all such waits share one small budget.
"""

from __future__ import annotations

import contextlib
import os
import select
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, Final

from otel_sandbox import _clock

_EVENTS: Final = (select.POLLIN, select.POLLOUT)
_abandoned_hubs: Final[list[object]] = []  # Collecting one would resume its greenlets.
# The variable is for tests: on a loaded machine, a tail may rightly be given up on.
PATIENCE: Final = float(os.environ.get("_OTEL_SANDBOX_TAIL_WAIT") or 0.25)
_CAPACITY: Final = PATIENCE + 0.05
_REFILL: Final = 0.2  # for each second in which we do not wait


def unpatched(module: str, name: str) -> Any:
    """The standard library's own function or class."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    if patcher := sys.modules.get("eventlet.patcher"):
        return getattr(patcher.original(module), name)
    return getattr(import_module(module), name)


poll: Final = unpatched("select", "poll")


def are_threads_green() -> bool:
    return _library() is not None


def _library() -> Any:
    """The one that has patched `time`. A `time.sleep` that is no builtin may be a test's mock."""
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("time"):
        return sys.modules["gevent"]
    if (patcher := sys.modules.get("eventlet.patcher")) and patcher.is_monkey_patched("time"):
        return sys.modules["eventlet"]
    return None


def pause(seconds: float) -> None:
    """A sleep in which other greenlets do run."""
    (_library() or _clock).sleep(seconds)


def leave_greenlets_behind() -> None:
    """In a fork, the other greenlets would do the parent's work a second time."""
    if hubs := sys.modules.get("eventlet.hubs"):
        hubs.use_hub()
    local = sys.modules.get("gevent._hub_local")
    if local and (hub := local.get_hub_if_exists()) is not None:
        # Not `hub.destroy()`, which resumes the main greenlet. The next wait makes a new hub.
        _abandoned_hubs.append(hub)
        hub.loop.destroy()
        local.set_loop(None)
        local.set_hub(None)


def wait_ready(awaited: Mapping[int, int], seconds: float) -> set[int]:
    """A long wait, in which other greenlets do run. `awaited` has POLLIN or POLLOUT for each fd."""
    if not hasattr(select, "poll"):  # eventlet removes it
        reads, writes = ([fd for fd in awaited if awaited[fd] == event] for event in _EVENTS)
        found = {fd for ready in select.select(reads, writes, [], seconds) for fd in ready}
        # eventlet returns one descriptor, and wakes this greenlet again for each other one that
        # was ready. That would cut the program's next sleep or wait short.
        for _ in range(len(awaited) - 1 if found else 0):
            pause(0)
        return found
    poller = select.poll()
    for fd, event in awaited.items():
        poller.register(fd, event)
    return {fd for fd, _ in poller.poll(seconds * 1000)}


_of_thread: Final = unpatched("_thread", "_local")()


def is_on_a_loop() -> bool:
    """Whether this thread runs asyncio's loop, trio's, or greenlets."""
    events = sys.modules.get("asyncio.events")
    trio = sys.modules.get("trio._core._run")
    return (
        getattr(events, "_get_running_loop", lambda: None)() is not None
        or hasattr(getattr(trio, "GLOBAL_RUN_CONTEXT", None), "runner")
        or are_threads_green()
    )


@contextlib.contextmanager
def loop_budget(wanted: float, *, spare: float = 0.0) -> Iterator[float]:
    """Gives the seconds that the block may take, which leave `spare` for more useful waits."""
    if not is_on_a_loop():
        yield wanted
        return
    began = _clock.monotonic()
    left, counted_at = getattr(_of_thread, "budget", (_CAPACITY, began))
    left = min(left + (began - counted_at) * _REFILL, _CAPACITY)
    try:
        yield max(min(wanted, left - spare), 0)
    finally:
        now = _clock.monotonic()
        # A debt is forgiven: one pause of the whole process must not cost the tails of minutes.
        _of_thread.budget = max(left - (now - began), -PATIENCE), now
