"""What `install` has set up in this process, for hooks and tool calls to find."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from opentelemetry.context import Context
from opentelemetry.trace import Tracer

from otel_sandbox._worker.calls import Call, call_in_context
from otel_sandbox._worker.sdk.plain_span import PlainTracer
from otel_sandbox._worker.sdk.tracing import Tracing, global_tracer

if TYPE_CHECKING:
    from otel_sandbox._worker.session import Session


class Installation:
    def __init__(self, tracing: Tracing, *, has_predicate: bool) -> None:
        self.tracing = tracing
        self.has_predicate = has_predicate  # whether `is_tool_span` was given
        self.session: Session | None = None
        # Set in a forked child, which joins the relay only when it has something to tell it.
        self.join: Callable[[], Session | None] | None = None


installation: Installation | None = None
lock = threading.RLock()


def live_session() -> Session | None:
    """As `session`, but a forked child does not join the relay for it."""
    current = installation
    return None if current is None else current.session


def session() -> Session | None:
    current = installation
    if current is None:
        return None
    if current.join is not None:
        with lock:
            join, current.join = current.join, _not_yet
            if join is not None and join is not _not_yet:
                try:
                    current.session = join()
                finally:
                    current.join = None
            else:
                current.join = join
    return current.session


def watches_children() -> bool:
    """Not those that a finalizer starts as the interpreter ends, when nothing can be imported."""
    return not sys.is_finalizing() and session() is not None


def _not_yet() -> None:
    """Stands in for `join` while it runs, so that other threads wait for the lock."""


def cannot_capture(error: OSError) -> str:
    """The message of a process that has no session."""
    return (
        f"cannot capture output ({error}); it goes where it did before, "
        "and tool spans go only to the application's own tracer provider"
    )


def tracer() -> Tracer | PlainTracer:
    return global_tracer() if installation is None else installation.tracing.tracer()


def current_call(parent: Context | None = None) -> Call | None:
    """The innermost open call in this thread's or task's context."""
    live = live_session()
    return live.calls.in_context(parent) if live else call_in_context(parent, None)
