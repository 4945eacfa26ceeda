"""Our own messages and bugs. No fault of ours may reach the program."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would try to make enums of handlers
import contextlib
import errno
import os
import signal
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, Final

from otel_sandbox._diagnosis.exit_report import describe_fault
from otel_sandbox._protocol import Notice

# Set while fd 2 is captured: only the relay can then write to the original stderr.
send_to_relay: Callable[[Notice], bool] | None = None
_warned: Final[set[str]] = set()
_SIGNALS: Final = tuple(map(int, signal.valid_signals()))


def warn(message: str) -> None:
    """One line on the original stderr, once."""
    if message in _warned or len(_warned) >= 20:
        return
    _warned.add(message)
    send = send_to_relay
    if not (send and send(Notice(message))):
        with contextlib.suppress(OSError):
            os.write(2, f"otel-sandbox: {message}\n".encode(errors="backslashreplace"))


def raise_if_the_programs(error: BaseException) -> None:
    """Raises it again if it came from a signal handler of the program, such as for a timeout."""
    if is_the_programs(error):
        raise error


def is_the_programs(error: BaseException) -> bool:
    codes = signal_handler_codes()
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def signal_handler_codes() -> set[object]:
    codes = set()
    for handler in filter(callable, map(_signal.getsignal, _SIGNALS)):
        function: Any = getattr(handler, "func", handler)  # of a `functools.partial`
        codes.add(getattr(function, "__code__", None) or getattr(function.__call__, "__code__", 0))
    return codes


def report_fault(error: Exception) -> None:
    """For a bug of ours, which must not reach the workload."""
    raise_if_the_programs(error)
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        warn("no file descriptor is free, so some records are missing; the workload goes on")
    else:
        warn(f"capture met {describe_fault(error)}; the workload goes on")


class _Contained:
    """`with contained:` reports an exception as ours, and goes on after the block."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        # Raised again from here, it would be in a reference cycle with its frames. A call that it
        # cut short would then stay open until the garbage collector ran.
        if not isinstance(error, Exception) or is_the_programs(error):
            return False
        report_fault(error)
        return True


contained: Final = _Contained()
