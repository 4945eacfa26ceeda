"""The real time, for code that runs in the user's process, whose tests may mock `time`.

A mock would count our calls, run out of answers, or keep a deadline of ours from ever coming.
"""

from __future__ import annotations

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any

# An instance of the module that nobody else has. `mock`, freezegun and gevent change the other.
_spec: Any = time.__spec__
_time: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_time)


class _Realtime:
    """time-machine replaces the C functions, but only for a clock that equals CLOCK_REALTIME."""

    # No Python code, in which a signal handler's exception would be turned into a TypeError.
    __index__ = (0).__index__


sleep: Callable[[float], None] = _time.sleep  # Under gevent, no other greenlet runs meanwhile.
thread_time: Callable[[], float] = _time.thread_time
monotonic: Callable[[], float] = _time.monotonic
time_ns: Callable[[], int] = _time.time_ns
if hasattr(_time, "clock_gettime"):
    clock_gettime: Callable[[int], float] = _time.clock_gettime
    monotonic = functools.partial(clock_gettime, _time.CLOCK_MONOTONIC)
    time_ns = functools.partial(_time.clock_gettime_ns, _Realtime())
