"""`install`, `uninstall` and `flush`."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import io
import os
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, Final

from otel_sandbox import _clock, _settings
from otel_sandbox._process.programs import absolute_paths
from otel_sandbox._protocol import RELAY_VARIABLE
from otel_sandbox._schema import STREAM_FD
from otel_sandbox._settings import Settings
from otel_sandbox._text.redact import secret_variables
from otel_sandbox._worker import faults, installed, state
from otel_sandbox._worker.adopted.tool_spans import Predicate, ToolSpanDetector
from otel_sandbox._worker.hooks import hooked
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.sdk.tracing import Tracing

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.trace import TracerProvider

    from otel_sandbox._worker.log_pump import LogPump
    from otel_sandbox._worker.session import Session

_patches = Patches()
_pump: LogPump | None = None
_LOSING_ACCESS: Final = ("setuid", "seteuid", "setreuid", "setresuid", "chroot")
_OUR_PACKAGES: Final = ("_worker", "_text", "_diagnosis", "_process")
# These are imported at start-up if at all.
_WITH_THE_SDK: Final = ("instrumentor", "journal_spans", "log_pump", "supplied")
_OTHERS: Final = (
    *("ast", "ctypes", "json", "tempfile", "unicodedata", "urllib.parse"),
    *("encodings.unicode_escape", "opentelemetry.trace.propagation.tracecontext"),
    *(f"multiprocessing.{name}" for name in ("popen_fork", "reduction", "connection")),
)


def install(
    *,
    tracer_provider: TracerProvider | None = None,
    logger_provider: Any = None,
    is_tool_span: Callable[[ReadableSpan], object] | None = None,
    **settings: Any,
) -> None:
    """Starts capturing this process's output, its children and its death.

    With `logger_provider`, log records go through it and not through the relay's sender.
    `is_tool_span` names spans that are tool calls though they bear no standard marker.
    Each other keyword is a setting, and overrides its `OTEL_SANDBOX_*` variable. A second call
    changes nothing. Only a bad keyword raises: if capture cannot start, a line on stderr says why.
    """
    if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
        raise TypeError(f"tracer_provider cannot be {tracer_provider!r}: use a TracerProvider")
    if logger_provider is not None and not (
        hasattr(logger_provider, "get_logger") and hasattr(logger_provider, "force_flush")
    ):
        raise TypeError(
            f"logger_provider cannot be {logger_provider!r}: use the SDK's LoggerProvider"
        )
    if is_tool_span is not None and not callable(is_tool_span):
        raise TypeError(f"is_tool_span cannot be {is_tool_span!r}: use a function of a span")
    _install(tracer_provider, logger_provider, is_tool_span, settings, automatic=False)


def install_automatically(logger_provider: Any) -> None:
    _install(None, logger_provider, None, {}, automatic=True)


def install_for_run() -> None:
    """Under `run --install`, where nobody may have thought of a tracer provider."""
    install()
    with installed.lock, faults.contained:
        current = installed.installation
        if current and current.session and not current.tracing.supplies:
            current.tracing.supply(_patches)


def _install(
    tracer_provider: TracerProvider | None,
    logger_provider: Any,
    is_tool_span: Predicate | None,
    settings: Mapping[str, Any],
    *,
    automatic: bool,
) -> None:
    warnings: list[str] = []
    chosen = _settings.load(os.environ, settings, warnings.append)
    if _settings.is_sdk_disabled(os.environ):
        return
    keywords = [name for name, value in settings.items() if value is not None]
    with installed.lock:
        if (first := installed.installation) is not None:
            unused = [k for k in keywords if getattr(chosen, k) != getattr(state.settings(), k)]
            if tracer_provider is not None and not first.tracing.uses(tracer_provider):
                unused.append("tracer_provider")
            if logger_provider is not None and _pump is None and not automatic:
                unused.append("logger_provider")
            if is_tool_span is not None and not first.has_predicate:
                unused.append("is_tool_span")
            _warn_of_second_call(unused)
            return
        tracing = Tracing(tracer_provider)
        state.installed_settings = chosen
        state.add_secrets(secret_variables(os.environ, chosen.redact_env))
        installation = installed.Installation(tracing, has_predicate=is_tool_span is not None)
        installed.installation = installation
        try:
            tracing.install(_patches, ToolSpanDetector(is_tool_span, tracing.is_open, _patches))
            _start_capture(installation, keywords, logger_provider is not None, automatic)
            if logger_provider is not None and installation.session is not None:
                _start_pump(installation.session, logger_provider, asked_for=not automatic)
        except OSError as error:
            warnings.append(installed.cannot_capture(error))
            _buffer_by_line()
        except Exception as error:
            faults.report_fault(error)
    for warning in warnings:
        faults.warn(warning)


def _buffer_by_line() -> None:
    """As under capture, so that a limit of the sandbox does not change the order of the output."""
    stdout = sys.stdout
    if isinstance(stdout, io.TextIOWrapper) and not stdout.line_buffering:

        def set_to(by_line: bool) -> None:
            with contextlib.suppress(OSError, ValueError):
                stdout.reconfigure(line_buffering=by_line)

        set_to(True)
        _patches.on_undo(lambda: set_to(False))


def _warn_of_second_call(unused: list[str]) -> None:
    """Under `opentelemetry-instrument`, the application's only call is a second one."""
    if unused:
        faults.warn(
            f"install() ignores {', '.join(unused)}, since capture is installed already; "
            "call uninstall() first"
        )


def _start_pump(session: Session, provider: Any, *, asked_for: bool) -> None:
    global _pump
    from otel_sandbox._worker.log_pump import LogPump

    pump = LogPump(provider, session.link, session.settings, asked_for=asked_for)
    pump.start()
    _pump = pump


def _start_capture(
    installation: installed.Installation, keywords: list[str], takes_logs: bool, automatic: bool
) -> None:
    if os.name != "posix":
        raise OSError(f"{sys.platform} is not a POSIX system")
    from otel_sandbox._worker import forks
    from otel_sandbox._worker.children.child import release_all
    from otel_sandbox._worker.integrations import registry
    from otel_sandbox._worker.integrations.for_pipes import disconnect_all
    from otel_sandbox._worker.session import Session
    from otel_sandbox._worker.taps import keep_terminals

    _import_public_names()
    settings = state.settings()
    keep_terminals([STREAM_FD[stream] for stream in settings.streams], _patches)
    signals = ("TRACES", "LOGS", "METRICS")
    console = any("console" in os.environ.get(f"OTEL_{s}_EXPORTER", "").lower() for s in signals)
    environ = os.environ | absolute_paths(os.environ) if automatic else {}
    installation.session = session = Session(
        settings,
        installation.tracing,
        hides_exports=takes_logs or console,
        takes_logs=takes_logs,
        exporter_variables=_settings.exporter_variables(environ),
    )
    atexit.register(_at_exit)
    if not session.attachment.primary:
        _warn_of_relays_settings(settings, keywords)
    _export(
        {
            **_settings.as_environment(settings, keywords),
            RELAY_VARIABLE: session.attachment.address._replace(parent="worker").encode(),
        }
    )
    forks.register()
    _preload_before_access_is_lost()
    _watch_for_secrets(session.attachment.address.encode(), session.settings)
    _pass_on_before_abrupt_ends()
    _enable_faulthandler()
    registry.install(_patches, settings)
    atexit.register(release_all)
    _patches.on_undo(disconnect_all)
    _patches.on_undo(release_all)
    _patches.on_undo(lambda: atexit.unregister(release_all))


def _warn_of_relays_settings(chosen: Settings, keywords: list[str]) -> None:
    inherited = _settings.load(os.environ, warn=lambda _: None)
    names = [name for name in keywords if name in _settings.OF_THE_RELAY]
    if ignored := [name for name in names if getattr(chosen, name) != getattr(inherited, name)]:
        faults.warn(
            f"the relay that this worker joined keeps its own {', '.join(ignored)}; "
            "give that to `otel-sandbox run`, or to the parent's install()"
        )


def _export(variables: Mapping[str, str]) -> None:
    """Python children find the relay, and the same settings, in their environment."""
    before = {name: os.environ[name] for name in variables if name in os.environ}

    def restore() -> None:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)

    _patches.on_undo(restore)
    os.environ.update(variables)


def _watch_for_secrets(relay: str, settings: Settings) -> None:
    """Programs load their keys after start-up, and every change to `os.environ` passes here."""
    from otel_sandbox._worker.transport import child_secrets

    putenv, worker_pid = os.putenv, os.getpid()

    def putenv_and_tell(name: Any, value: Any, /) -> None:
        putenv(name, value)
        with faults.contained:
            name, value = os.fsdecode(name), os.fsdecode(value)
            if session := installed.live_session():
                session.learn_secrets({name: value})
            if os.getpid() != worker_pid and settings.redact:
                state.add_secrets(secret_variables({name: value}, settings.redact_env))
                child_secrets.tell(relay, worker_pid, settings.redact_env, name, value)

    _patches.set(os, "putenv", putenv_and_tell)


def _pass_on_before_abrupt_ends() -> None:
    """These run no exit handler, and whoever started the process may read its output at once."""

    def wait_first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with faults.contained:
            if session := installed.live_session():
                session.attachment.await_container_log()
        return original(*args, **kwargs)

    for name in ("_exit", "execv", "execve"):  # The other forms of `exec` call these.
        _patches.set(os, name, hooked(getattr(os, name), wait_first))


def _enable_faulthandler() -> None:
    from otel_sandbox._worker.descriptor import is_standard_stream

    if not faulthandler.is_enabled() and is_standard_stream(2):
        faulthandler.enable(2)
        _patches.on_undo(faulthandler.disable)


def _at_exit() -> None:
    # The fds stay ours, since native code may yet crash while the interpreter shuts down.
    if session := installed.live_session():
        try:
            _finish_exports(session)
            session.shut_down(leaving=False)
        except KeyboardInterrupt:
            pass  # The user will not wait, and the relay finishes alone.
        except Exception as error:
            faults.report_fault(error)
        with faults.contained:
            session.attachment.disown_reused_fds()


def _finish_exports(session: Session) -> None:
    global _pump
    pump, _pump = _pump, None
    if pump is not None:
        pump.finish()
    if session.hides_exports and "console" in os.environ.get("OTEL_TRACES_EXPORTER", ""):
        session.tracing.flush_application()  # while what it prints can still be told apart


def uninstall() -> None:
    """Restores fds 1 and 2 and every patch, after waiting for delivery as an exit would."""
    with installed.lock:
        installation = installed.installation
        if installation is None:
            return
        atexit.unregister(_at_exit)
        _patches.undo()
        try:
            if installation.session is not None:
                _finish_exports(installation.session)
                installation.session.shut_down(leaving=True)
        finally:
            installed.installation = state.installed_settings = None
            installation.tracing.uninstall()
            if installation.session is not None:
                installation.session.close()


def flush(timeout: float = 5.0) -> bool:
    """True once all that was written so far has been acknowledged; False if time runs out.

    It is also False, from then on, once a record has been dropped other than by `CALL_LIMIT`.
    Without `install` there is nothing to wait for, and the answer is True.
    """
    if installed.installation is None:
        return True
    session, pump, deadline = installed.session(), _pump, _clock.monotonic() + timeout
    if session is None:
        return False
    delivered = session.flush(timeout)
    return (pump is None or pump.flush(deadline - _clock.monotonic())) and delivered


def _import_public_names() -> None:
    """With no descriptor to spare, importing one of them would raise in the program's own line."""
    for name in ("tool_call", "rollout", "tools.command", "tools.function"):
        import_module(f"otel_sandbox._worker.{name}")


def _preload_before_access_is_lost() -> None:
    """Imports what is otherwise imported on first use, while the program can still read our files.

    Not at once, since it would add half a second to every `install`.
    """

    def preloading(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with faults.contained:
                if installed.live_session() is not None:  # not in a fork that is about to exec
                    _preload()
            return function(*args, **kwargs)

        return call

    for name in _LOSING_ACCESS:
        if hasattr(os, name):
            _patches.set(os, name, preloading(getattr(os, name)))


@functools.cache
def _preload() -> None:
    import pkgutil

    installed.tracer()
    state.redactor().text("password = x")  # which loads the scanning libraries
    if installed.installation and installed.installation.tracing.supplies:
        import_module("otel_sandbox._worker.adopted.supplied")
    for name in _OTHERS:
        import_module(name)
    for name in _OUR_PACKAGES:
        package = import_module(f"otel_sandbox.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.name.rpartition(".")[2] not in _WITH_THE_SDK:
                import_module(module.name)
