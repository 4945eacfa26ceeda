"""Children of `subprocess`, and so also those of asyncio and `os.popen`."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import length_hint
from select import PIPE_BUF
from types import FrameType, ModuleType
from typing import Any, Final

from otel_sandbox._schema import STREAMS, Stream
from otel_sandbox._worker import forks, installed
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks, active, parameters, require_fields
from otel_sandbox._worker.integrations import for_pipes
from otel_sandbox._worker.integrations.for_os import starting
from otel_sandbox._worker.patches import is_ours

# Parameters of `Popen._execute_child`.
_OUTPUTS: Final = {1: "c2pwrite", 2: "errwrite"}  # by the child's fd; -1 means that it is inherited
_CHILD_ENDS: Final = {0: "p2cread", **_OUTPUTS}
_PIPES: Final = {0: "stdin", 1: "stdout", 2: "stderr"}  # attributes of a `Popen`
NEEDED: Final = (
    "self",
    "args",
    "executable",
    "preexec_fn",
    "cwd",
    "env",
    "shell",
    *_CHILD_ENDS.values(),
)


class _ThisThread(threading.local):
    # The trace context for the child that it is starting, if that inherits the environment. It is
    # added at the last moment: given an `env`, `subprocess` encodes every variable anew.
    variables: Mapping[bytes, bytes] | None = None
    collects: Child | None = None  # the one whose `communicate` it is in


_this_thread: Final = _ThisThread()
_HAS_FORK_EXEC: Final = hasattr(subprocess, "_fork_exec")  # from Python 3.11


def _hook_subprocess(hooks: Hooks, module: ModuleType) -> None:
    popen = module.Popen
    if popen.__module__.startswith(("gevent.", "eventlet.")):
        return  # Each has an integration of its own.
    require_fields(popen, "_child_created")
    hooks.wrap(popen, "_execute_child", _execute_child, bind=NEEDED)
    hooks.wrap(popen, "_posix_spawn", _posix_spawn, bind=["env"])
    hooks.wrap(popen, "communicate", communicate)
    hooks.wrap(popen, "wait", wait)
    hooks.wrap(popen, "poll", wait)
    hooks.replace(module, "_PopenSelector", _watchful)
    if _HAS_FORK_EXEC:
        place = 5  # In Python 3.11 the function has no signature to ask.
        if sys.version_info >= (3, 12):
            place = [each.name for each in parameters(module, "_fork_exec", "env")].index("env")
        hooks.replace(module, "_fork_exec", lambda old: functools.partial(_fork_exec, old, place))
    # `poll` keeps its own reference to `os.waitpid`, which would bypass the hook on that.
    waitpid = os.waitpid
    if hasattr(module, "_del_safe"):
        hooks.replace(module._del_safe, "waitpid", lambda _: waitpid)
    else:
        parameters(popen, "_internal_poll", "_waitpid")
        hooks.wrap(
            popen, "_internal_poll", lambda poll, *a, **k: poll(*a, **{"_waitpid": waitpid, **k})
        )


HOOKS: Final = {"subprocess": _hook_subprocess}


def _execute_child(proceed: Callable[[], None], arguments: dict[str, Any]) -> None:
    popen, child, variables = arguments["self"], None, None
    if isinstance(arguments["args"], Iterator):
        arguments["args"] = list(arguments["args"])
    if not getattr(popen, "unwatched", False):
        with contained:
            if installed.watches_children():
                child = open_child(arguments)
                _connect_pipes(child, arguments)
                redirect(child, arguments)
                variables = _hand_down_trace(child, arguments)
    # A signal handler may start a child in the middle of this.
    outer_variables = _this_thread.variables
    try:
        _this_thread.variables = variables
        if arguments["preexec_fn"] is not None:
            with forks.prepared(None):
                proceed()
        else:
            proceed()
    except BaseException as error:
        if child is not None:
            with contained:
                interrupted = popen._child_created and not isinstance(error, Exception)
                if interrupted:
                    child.started(popen.pid)
                else:
                    child.failed_to_start(error)
        raise
    finally:
        _this_thread.variables = outer_variables
    if child is not None:
        with contained:
            child.attach_to(popen)
            child.started(popen.pid, attended=_is_started_by_run())


def open_child(arguments: dict[str, Any]) -> Child:
    args = arguments["args"]
    is_one = isinstance(args, environment.PATH_TYPES)
    argv = [args] if is_one else args if isinstance(args, Sequence) else []
    if arguments["shell"]:
        argv = [arguments["executable"] or "/bin/sh", "-c", *argv]
    path = arguments["executable"] or (argv[0] if argv else "")
    popen = arguments["self"]
    fds = [
        fd if arguments[name] == -1 else arguments[name]
        for fd, name in _OUTPUTS.items()
        if getattr(popen, _PIPES[fd], None) is None  # A new pipe cannot be one that we capture.
    ]
    return Child(path, argv, fds, env=arguments["env"], cwd=arguments.get("cwd"))


def _connect_pipes(child: Child, arguments: dict[str, Any]) -> None:
    pipes = {fd: getattr(arguments["self"], name) for fd, name in _PIPES.items()}
    for fd, pipe in pipes.items():
        if pipe is not None:
            for_pipes.connect_file(child, fd, pipe)
    for_pipes.connect_given(
        child, {fd: arguments[_CHILD_ENDS[fd]] for fd in pipes if not pipes[fd]}
    )


def redirect(child: Child, arguments: dict[str, Any]) -> None:
    # `Popen` closes only the descriptors that it made, so ours stay the channel's.
    for fd, name in _OUTPUTS.items():
        inherited = fd if arguments[name] == -1 else arguments[name]
        arguments[name] = child.telemetry.fds.get(inherited, arguments[name])


def _hand_down_trace(child: Child, arguments: dict[str, Any]) -> Mapping[bytes, bytes] | None:
    """Puts the trace context in `arguments`, or returns it to be added later."""
    if arguments["env"] is None and callable(preexec_fn := arguments["preexec_fn"]):
        # It may change the environment, which would have no effect if we passed a copy.
        def set_trace_and_go_on() -> None:
            environment.set_own_trace(child.telemetry.trace_variables())
            preexec_fn()

        arguments["preexec_fn"] = set_trace_and_go_on
    elif arguments["env"] is None and _HAS_FORK_EXEC:
        return child.telemetry.trace_variables()
    elif arguments["env"] is None or isinstance(arguments["env"], Mapping):
        arguments["env"] = child.environment()
    return None


def _fork_exec(original: Any, place: int, *given: Any) -> Any:
    arguments = list(given)
    if _this_thread.variables and arguments[place] is None:
        with contained:
            arguments[place] = environment.entries_with_trace(_this_thread.variables)
    return original(*arguments)


def _posix_spawn(proceed: Callable[[], Any], arguments: dict[str, Any]) -> Any:
    if _this_thread.variables and arguments["env"] is None:
        with contained:
            # On this path, older versions hand down `os.environ` and not libc's environment.
            own = os.environ if sys.version_info < (3, 13) else None
            arguments["env"] = environment.with_trace(own, _this_thread.variables)
    try:
        starting.is_watched = True
        return proceed()
    finally:
        starting.is_watched = False


def _is_started_by_run() -> bool:
    """`subprocess.run` and `call` wait at once, so their children need no thread to watch them."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_ours(frame):
        frame = frame.f_back
    caller = frame and frame.f_back  # of `Popen.__init__`
    if caller is None or caller.f_globals is not vars(subprocess):
        return False
    return caller.f_code.co_name in ("run", "call")


def _watchful(selector: Any) -> type:
    """`communicate` waits for the end of the pipes first: see `Child.time_unwatched`."""

    class Selector(selector):  # type: ignore[misc]
        def select(self, timeout: float | None = None) -> Any:
            if (child := _this_thread.collects) and (left := child.time_unwatched()) is not None:
                timeout = left if timeout is None else min(timeout, left)
            return super().select(timeout)

    return Selector


def waited(child: Child, returncode: int) -> None:
    """The `os` integration has seen the wait status. Where it cannot, the return code must do."""
    if child.ending is None and ("os" not in active or child.returncode is not None):
        child.note_returncode(returncode)
    child.waited()


def wait(original: Any, popen: Any, *args: Any, **kwargs: Any) -> Any:
    child = Child.of(popen)
    if child is None or child.collecting or child.is_reported:
        return original(popen, *args, **kwargs)
    try:
        return original(popen, *args, **kwargs)
    except subprocess.TimeoutExpired as expired:
        with contained:
            child.note_expired_wait(expired.timeout)
        raise
    except BaseException:
        child.unattended()
        raise
    finally:
        if popen.returncode is not None:
            with contained:
                waited(child, popen.returncode)


def communicate(original: Any, popen: Any, *args: Any, **kwargs: Any) -> Any:
    child = Child.of(popen)
    if child is None:
        return original(popen, *args, **kwargs)
    data = kwargs.get("input", args[0] if args else None)
    limit = kwargs.get("timeout", args[1] if len(args) > 1 else None)
    outer = _this_thread.collects  # A signal handler may run a child in the middle of this.
    try:
        child.collecting, _this_thread.collects = True, child
        if not (popen.stdout or popen.stderr) and length_hint(data) > PIPE_BUF:
            with contained:
                child.unattended()  # A lone pipe is written with no selector, and may fill.
        return original(popen, *args, **kwargs)
    except subprocess.TimeoutExpired as expired:
        with contained:
            child.note_expired_wait(expired.timeout if limit is None else limit)
        raise
    except BaseException as error:
        child.unattended()
        if isinstance(error, OSError):
            with contained:
                if stream := _stream_being_read(popen, error):
                    child.telemetry.stream_failed(stream, error)
        raise
    finally:
        child.collecting, _this_thread.collects = False, outer
        if popen.returncode is not None:
            with contained:
                waited(child, popen.returncode)


def _stream_being_read(popen: Any, error: OSError) -> Stream | None:
    """The error names no descriptor, so only the frame that raised it can tell.

    None for an error from anything else, such as a write of the input or a signal handler.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if not is_ours(frame)]
    if not frames or frames[-1].f_globals is not vars(subprocess):
        return None
    if frames[-1].f_code.co_name == "communicate":
        pipe = popen.stdout or popen.stderr
    else:
        pipe = getattr(frames[-1].f_locals.get("key"), "fileobj", None)
    return next((s for s in STREAMS if pipe is not None and getattr(popen, s) is pipe), None)
