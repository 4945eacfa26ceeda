"""anyio's children are asyncio's or trio's. Only its deadlines are its own."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Final

from otel_sandbox import _clock
from otel_sandbox._worker.children import stops
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks, require_fields


def _hook_backend(hooks: Hooks, module: ModuleType) -> None:
    require_fields(module.CancelScope, "_tasks", "_child_scopes", "_active", "_cancel_called")
    hooks.wrap(module.CancelScope, "_timeout", _timeout)


HOOKS: Final = {"anyio._backends._asyncio": _hook_backend}


def _timeout(original: Any, scope: Any) -> None:
    was_cancelled = scope._cancel_called
    original(scope)
    if was_cancelled or not scope._cancel_called:
        return
    with contained:
        is_unwinding = functools.partial(getattr, scope, "_active")
        expiry = stops.Expiry(_clock.monotonic(), None, is_unwinding)
        pending = [scope]
        while pending:
            inner = pending.pop()
            pending += [each for each in inner._child_scopes if not each.shield]
            for task in inner._tasks:
                stops.note_expiry(task, expiry, cancels=True)
