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
        if not isinstance(error, Exception):
            return False
        state.report_fault(error)
        return True


contained: Final = _Contained()
