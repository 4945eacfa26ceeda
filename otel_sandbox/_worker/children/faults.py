"""A fault in a hook must not reach the program that only wanted to start a child."""

from __future__ import annotations

from types import TracebackType
from typing import Final

from otel_sandbox._worker import state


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
        if not isinstance(error, Exception) or not _raised_by_our_code(error):
            return False
        state.report_fault(error)
        return True


def _raised_by_our_code(error: Exception) -> bool:
    """False for what the program's signal handler raised meanwhile, such as an alarm's timeout."""
    import signal

    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code not in codes:
        trace = trace.tb_next
    return trace is None


contained: Final = _Contained()
