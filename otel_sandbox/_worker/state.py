"""What `install` has set up in this process, for the rest of the worker to find."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from otel_sandbox import _settings
from otel_sandbox._protocol import Notice, describe_fault
from otel_sandbox._settings import Settings
from otel_sandbox._text.redact import Redactor, redactor_for, secret_variables

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

    from otel_sandbox._worker.sdk.tracing import Tracing
    from otel_sandbox._worker.session import Session


class Installation:
    def __init__(self, settings: Settings, tracing: Tracing) -> None:
        self.settings = settings
        self.tracing = tracing
        self.session: Session | None = None
        # Secret variables for the redactor, which may be gone from `os.environ` before it looks.
        self.secrets = set(secret_variables(os.environ, settings.redact_env).items())
        # Set in a forked child, which joins the relay only when it has something to tell it.
        self.join: Callable[[], Session | None] | None = None


installation: Installation | None = None
lock = threading.RLock()
_redactor: tuple[Settings, Redactor] | None = None
_said: set[str] = set()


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


def _not_yet() -> None:
    """Stands in for `join` while it runs, so that other threads wait for the lock."""


def settings() -> Settings:
    if installation is not None:
        return installation.settings
    return _settings.load(os.environ, warn=warn)


def redactor() -> Redactor:
    global _redactor
    current = settings()
    if _redactor is None or _redactor[0] != current:
        _redactor = (current, redactor_for(current, os.environ))
    else:
        _redactor[1].learn(os.environ)
    unseen = set() if installation is None else installation.secrets
    for name, value in unseen.copy():
        _redactor[1].learn({name: value})
        unseen.discard((name, value))
    return _redactor[1]


def tracer() -> Tracer:
    if installation is not None:
        return installation.tracing.tracer()
    from otel_sandbox._worker.sdk.tracing import global_tracer

    return global_tracer()


def warn(message: str) -> None:
    """One line on the original stderr, once."""
    if message in _said or len(_said) >= 20:
        return
    _said.add(message)
    current = live_session()
    if not (current and current.link.send(Notice(message))):
        with contextlib.suppress(OSError):
            os.write(2, f"otel-sandbox: {message}\n".encode(errors="backslashreplace"))


def raise_if_the_programs(error: Exception) -> None:
    """What the program's signal handler raises in our code, such as a timeout, is not ours."""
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
