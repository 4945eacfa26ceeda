"""One small budget for all that we wait for on an event loop's thread.

While we wait, no other task runs, and the program's own deadlines do not stand still.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Final

from otel_sandbox import _clock
from otel_sandbox._worker import green_threads

# The variable is for tests: on a loaded machine, a tail may rightly be given up on.
PATIENCE: Final = float(os.environ.get("_OTEL_SANDBOX_TAIL_WAIT") or 0.25)
_CAPACITY: Final = PATIENCE + 0.05
_REFILL: Final = 0.2  # for each second in which we do not wait

_of_thread: Final = green_threads.unpatched("_thread", "_local")()


def applies() -> bool:
    """Whether this thread runs asyncio's loop, trio's, or greenlets."""
    events = sys.modules.get("asyncio.events")
    trio = sys.modules.get("trio._core._run")
    return (
        getattr(events, "_get_running_loop", lambda: None)() is not None
        or hasattr(getattr(trio, "GLOBAL_RUN_CONTEXT", None), "runner")
        or green_threads.are_in_use()
    )


@contextlib.contextmanager
def spending(wanted: float, *, spare: float = 0.0) -> Iterator[float]:
    """Gives the seconds that the block may take, which leave `spare` for more useful waits."""
    if not applies():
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
