"""A job for a `ThreadPoolExecutor` works for the call that submitted it.

Python hands it no context. So a job that outlives its timeout would count as the next call's, and
one of many at once as nobody's. A plain thread is left alone, since it often serves many calls.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any, Final

from opentelemetry import context

from otel_sandbox._worker import installed
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks, require

_CONTEXT: Final = "_otel_sandbox_context"


def _hook_executor(hooks: Hooks, module: ModuleType) -> None:
    job = require(module, "_WorkItem")
    hooks.wrap(job, "__init__", _new_job)
    hooks.wrap(job, "run", _run)


HOOKS: Final = {"concurrent.futures.thread": _hook_executor}


def _new_job(original: Any, job: Any, /, *args: Any, **kwargs: Any) -> None:
    original(job, *args, **kwargs)
    with contained:
        if installed.current_call() is not None:
            setattr(job, _CONTEXT, context.get_current())


def _run(original: Any, job: Any, /, *args: Any) -> Any:
    if (submitted_in := getattr(job, _CONTEXT, None)) is None:
        return original(job, *args)
    token = context.attach(submitted_in)
    try:
        return original(job, *args)
    finally:
        context.detach(token)
