"""Our own messages and bugs. No fault of ours may reach the program."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from types import TracebackType
from typing import Final

from otel_sandbox._protocol import Notice, describe_fault

# Set while fd 2 is captured: only the relay can then write to the original stderr.
send_to_relay: Callable[[Notice], bool] | None = None
_warned: Final[set[str]] = set()


def warn(message: str) -> None:
    """One line on the original stderr, once."""
    if message in _warned or len(_warned) >= 20:
        return
    _warned.add(message)
    send = send_to_relay
    if not (send and send(Notice(message))):
        with contextlib.suppress(OSError):
            os.write(2, f"otel-sandbox: {message}\n".encode(errors="backslashreplace"))


def raise_if_the_programs(error: Exception) -> None:
    """Raises it again if it came from a signal handler of the program, such as for a timeout."""
    import signal

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code in codes:
            raise error
        trace = trace.tb_next


def report_fault(error: Exception) -> None:
    """For a bug of ours, which must not reach the workload."""
    raise_if_the_programs(error)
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
        if not isinstance(error, Exception):
            return False
        report_fault(error)
        return True


contained: Final = _Contained()
