"""Children of `multiprocessing`, and so of `ProcessPoolExecutor`, under each start method."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Final

from otel_sandbox._schema import NO_SPAN
from otel_sandbox._worker import forks, installed
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.observer import start_unwatched
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks, parameters, require
from otel_sandbox._worker.integrations.for_subprocess import waited

# A process that runs a function of one of these is a pool's worker, and belongs to no one call.
_POOL_MODULES: Final = frozenset(
    ("concurrent.futures.process", "multiprocessing.managers", "multiprocessing.pool")
)

# An attribute of a `Process`: what to call with its telemetry and its exit.
ON_REPORT: Final = "_otel_sandbox_on_report"

# Runs in a child that is not a fork of ours, as its first instructions are unpickled. That is
# before its `sys.path` is set, when this package may not be importable.
_CHILD_SETUP: Final = """
import faulthandler, os, sys
for fd, handle in handles.items():
    write_end = handle.detach()
    os.dup2(write_end, fd)
    os.close(write_end)
if variables:
    os.environb.pop(b"TRACESTATE", None)
    os.environb.update(variables)
if stdout_is_captured and hasattr(sys.stdout, "reconfigure"):
    sys.stdout.reconfigure(line_buffering=True)
if secrets_go_to:
    def putenv_and_tell(name, value, /, putenv=os.putenv):
        putenv(name, value)
        try:
            from otel_sandbox._worker.transport.child_secrets import tell
        except (ImportError, OSError):
            return
        tell(*secrets_go_to, os.fsdecode(name), os.fsdecode(value))
    os.putenv = putenv_and_tell
if dumps_on_crash and not faulthandler.is_enabled():
    faulthandler.enable(2)
if installs:
    try:
        from otel_sandbox._worker.install import install_for_run
    except ImportError:  # `set_executable` has named another Python.
        pass
    else:
        install_for_run()
"""


class _Launch(threading.local):
    """The child that this thread is starting."""

    child: Child | None = None
    method = ""


_launch = _Launch()


@contextlib.contextmanager
def launching(child: Child, start_method: str) -> Iterator[None]:
    """The process that `multiprocessing` starts in this block is `child`."""
    _launch.child, _launch.method = child, start_method
    try:
        with forks.prepared(child.telemetry.channel):
            yield
    finally:
        _launch.child, _launch.method = None, ""


def _hook_popen(hooks: Hooks, module: ModuleType) -> None:
    require(module.Popen, "method")
    hooks.wrap(module.Popen, "__init__", _start, bind=["self", "process_obj"])
    hooks.wrap(module.Popen, "poll", _poll)
    hooks.wrap(module.Popen, "wait", _wait)


def _hook_util(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(module, "spawnv_passfds", _spawn, bind=["path", "args", "passfds"])


def _hook_forkserver(hooks: Hooks, module: ModuleType) -> None:
    parameters(module.Popen, "poll", "flag")
    hooks.wrap(module.Popen, "poll", _poll_forkserver)


def _hook_spawn(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(module, "get_preparation_data", _preparation)


HOOKS: Final = {
    "multiprocessing.util": _hook_util,
    "multiprocessing.spawn": _hook_spawn,
    "multiprocessing.popen_fork": _hook_popen,
    "multiprocessing.popen_forkserver": _hook_forkserver,
}


def _start(proceed: Any, arguments: dict[str, Any]) -> None:
    popen, process, child = arguments["self"], arguments["process_obj"], None
    if _launch.child is None:
        with contained:
            if installed.session() is not None:
                target = getattr(process, "_target", None)
                pooled = getattr(target, "__module__", None) in _POOL_MODULES
                child = Child(sys.executable or "python", pooled=pooled)
                child.on_report = vars(process).pop(ON_REPORT, None)  # It is not to be pickled.
    if child is None:
        proceed()
        return
    with child.starting(), launching(child, popen.method):
        proceed()
    with contained:
        child.attach_to(popen)
        ask = None
        if popen.method == "forkserver":
            popen._otel_sandbox_lock = threading.RLock()
            ask = functools.partial(popen.poll, report=False)
        child.started(popen.pid, ask=ask)


def _poll(original: Any, popen: Any, *args: Any, **kwargs: Any) -> Any:
    returncode = original(popen, *args, **kwargs)
    if returncode is not None and (child := Child.of(popen)):
        waited(child, returncode)
    return returncode


def _wait(original: Any, popen: Any, timeout: float | None = None) -> Any:
    returncode = _poll(original, popen, timeout)
    if returncode is None and (child := Child.of(popen)):
        with contained:  # `Process.start` in another thread may have reaped it, and not yet told.
            if child.report_if_ended(patient=False) is None and timeout:
                child.note_expired_wait(timeout)
    return returncode


def _poll_forkserver(original: Any, popen: Any, flag: int = os.WNOHANG, report: bool = True) -> Any:
    """Under a lock: the server sends a return code once, and a second reader would get 255."""
    child = Child.of(popen)
    if child is None:
        return original(popen, flag=flag)
    if flag != os.WNOHANG and popen.returncode is None:
        from multiprocessing.connection import wait

        wait([popen.sentinel])
    with popen._otel_sandbox_lock:
        returncode = original(popen, flag=os.WNOHANG)
    if returncode is not None:
        child.note_returncode(returncode)
        if report:
            child.waited()
    return returncode


def _in_forked_child() -> None:
    child, start_method = _launch.child, _launch.method
    _launch.child, _launch.method = None, ""
    if child is not None and start_method == "fork":
        with contained:
            child.telemetry.become_the_child()


os.register_at_fork(after_in_child=_in_forked_child)


def _spawn(proceed: Any, arguments: dict[str, Any]) -> Any:
    """Starts a child of the spawn method, or a helper: the resource tracker or the forkserver."""
    path, args, passfds = arguments["path"], arguments["args"], arguments["passfds"]
    child = _launch.child if "--multiprocessing-fork" in args else None
    with contextlib.ExitStack() as cleanup, contained, contextlib.suppress(OSError):
        if child is not None:
            fds, env = child.telemetry.fds, child.environment()
        elif (session := installed.session()) is not None:
            channel = cleanup.enter_context(contextlib.closing(session.open_channel(NO_SPAN, None)))
            fds, env = channel.fds, None
        else:
            fds, env = {}, None
        if fds or env:
            return start_unwatched(
                args,
                executable=path,
                stdout=fds.get(1),
                stderr=fds.get(2),
                env=env,
                pass_fds=[int(fd) for fd in passfds],
                restore_signals=False,
            ).pid
    return proceed()


class _ChildSetup:
    def __init__(self, child: Child, start_method: str) -> None:
        self._telemetry = child.telemetry
        # A forkserver's child starts with the server's descriptors; a spawned one has its own.
        self._fds = child.telemetry.fds if start_method == "forkserver" else {}

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        names = {
            "handles": {fd: DupFd(write_end) for fd, write_end in self._fds.items()},
            "variables": self._telemetry.trace_variables(),
            "secrets_go_to": _secrets_go_to(),
            "stdout_is_captured": 1 in self._telemetry.fds,
            "installs": bool(installed.installation and installed.installation.tracing.supplies),
            "dumps_on_crash": 2 in self._telemetry.fds,
        }
        return exec, (_CHILD_SETUP, names)


def _secrets_go_to() -> tuple[str, int, tuple[str, ...]] | None:
    session = installed.live_session()
    if session is None or not session.settings.redact:
        return None
    return session.attachment.address.encode(), os.getpid(), session.settings.redact_env


def _preparation(original: Any, *args: Any, **kwargs: Any) -> Any:
    data = original(*args, **kwargs)
    if _launch.child is not None:
        data["otel_sandbox"] = _ChildSetup(_launch.child, _launch.method)
    return data
