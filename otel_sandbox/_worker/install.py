"""`install`, `uninstall` and `flush`."""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from otel_sandbox import _settings
from otel_sandbox._protocol import RELAY_VARIABLE
from otel_sandbox._worker import state
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.tracing import Tracing

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

_patches = Patches()
_variables_before: dict[str, str | None] = {}
_enabled_faulthandler = False


def install(*, tracer_provider: TracerProvider | None = None, **settings: Any) -> None:
    """Starts capturing this process's output, its children and its death.

    Each keyword is a setting, and overrides its `OTEL_SANDBOX_*` variable. A second call changes
    nothing. Only a bad keyword raises: if capture cannot start, one line on stderr says why.
    """
    warnings: list[str] = []
    chosen = _settings.load(os.environ, settings, warnings.append)
    if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
        raise TypeError(f"tracer_provider cannot be {tracer_provider!r}: use a TracerProvider")
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return
    with state.lock:
        if state.installation is not None:
            return
        state.installation = installation = state.Installation(chosen, Tracing(tracer_provider))
        try:
            installation.tracing.install(_patches)
            _start_capture(installation, [name for name, v in settings.items() if v is not None])
        except OSError as error:
            warnings.append(f"cannot capture output ({error}); tool spans still work")
        except Exception as error:
            state.report_fault(error)
    for warning in warnings:
        state.say(warning)


def _start_capture(installation: state.Installation, keywords: list[str]) -> None:
    if os.name != "posix":
        raise OSError(f"{sys.platform} is not a POSIX system")
    from otel_sandbox._worker import children, forks
    from otel_sandbox._worker.session import Session

    installation.session = session = Session(installation.settings, installation.tracing)
    atexit.register(_at_exit)
    _export(
        {
            **_settings.as_environment(installation.settings, keywords),
            RELAY_VARIABLE: session.attachment.address.encode(),
        }
    )
    forks.register()
    _watch_for_secrets()
    _enable_faulthandler()
    children.install(_patches)
    if os.getpid() == 1:
        state.say(
            "this worker is PID 1, so its crash would end the relay too and lose the last lines; "
            "make `otel-sandbox run --` the entry point"
        )


def _export(variables: Mapping[str, str]) -> None:
    """Python children find the relay, and the same settings, in their environment."""
    _variables_before.update({name: os.environ.get(name) for name in variables})
    os.environ.update(variables)


def _watch_for_secrets() -> None:
    """Programs load their keys after start-up, and every change to `os.environ` passes here."""
    putenv = os.putenv

    def putenv_and_tell(name: Any, value: Any, /) -> None:
        putenv(name, value)
        if session := state.live_session():
            session.learn_secrets({os.fsdecode(name): os.fsdecode(value)})

    _patches.set(os, "putenv", putenv_and_tell)


def _enable_faulthandler() -> None:
    global _enabled_faulthandler
    from otel_sandbox._worker.descriptor import is_standard_stream

    if not faulthandler.is_enabled() and is_standard_stream(2):
        faulthandler.enable(2)
        _enabled_faulthandler = True


def _at_exit() -> None:
    # The fds stay ours, since native code may yet crash while the interpreter shuts down.
    if session := state.live_session():
        try:
            session.say_goodbye(leaving=False)
        except KeyboardInterrupt:
            pass  # The user will not wait, and the relay finishes alone.
        except Exception as error:
            state.report_fault(error)


def uninstall() -> None:
    """Restores fds 1 and 2 and every patch, after waiting for delivery as an exit would."""
    global _enabled_faulthandler
    with state.lock:
        installation = state.installation
        if installation is None:
            return
        atexit.unregister(_at_exit)
        _patches.undo()
        if _enabled_faulthandler:
            faulthandler.disable()
            _enabled_faulthandler = False
        while _variables_before:
            name, value = _variables_before.popitem()
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        try:
            if installation.session is not None:
                installation.session.say_goodbye(leaving=True)
        finally:
            state.installation = None
            if installation.session is not None:
                installation.session.close()


def flush(timeout: float = 5.0) -> bool:
    """True once all that was written so far has been acknowledged; False if time runs out.

    Without `install` there is nothing to wait for, and the answer is True.
    """
    if state.installation is None:
        return True
    session = state.session()
    return session is not None and session.flush(timeout)
