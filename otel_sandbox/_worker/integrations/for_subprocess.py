"""Children of `subprocess`, and so also those of asyncio and `os.popen`."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from otel_sandbox._schema import STREAMS, Stream
from otel_sandbox._worker import forks, installed, state
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.patches import Patches

# Where `Popen._execute_child` takes these arguments. They have stood there since Python 3.3.
_ARGS: Final = 0
_EXECUTABLE: Final = 1
_PREEXEC_FN: Final = 2
_ENV: Final = 6
_SHELL: Final = 9
_OUTPUTS: Final = {1: 13, 2: 15}  # by the child's fd; -1 there means that it is inherited
_OWN_READ_ENDS: Final = (12, 14)  # -1 unless the caller asked for a pipe
_ENTRIES: Final = 5  # the environment's place among the arguments of `_fork_exec`

_PATH_TYPES: Final = (str, bytes, os.PathLike)


class _Spawn(threading.local):
    """The trace context for this thread's child, if that inherits the environment.

    It is added at the last moment: given an `env`, `subprocess` encodes every variable anew.
    """

    variables: Mapping[bytes, bytes] | None = None


_spawn: Final = _Spawn()
_HAS_FORK_EXEC: Final = hasattr(subprocess, "_fork_exec")  # from Python 3.11


class Unwatched(subprocess.Popen[bytes]):
    """Only starts the process, which the caller then reaps and reports."""

    unwatched = True

    def __del__(self) -> None:
        pass


def install(patches: Patches) -> None:
    hooks = {
        "_execute_child": _execute_child,
        "_posix_spawn": _posix_spawn,
        "communicate": _communicate,
        "wait": _wait,
        "poll": _wait,
    }
    for name, hook in hooks.items():
        patches.set(subprocess.Popen, name, method(getattr(subprocess.Popen, name), hook))
    if _HAS_FORK_EXEC:
        fork_exec = functools.partial(_fork_exec, vars(subprocess)["_fork_exec"])
        patches.set(subprocess, "_fork_exec", fork_exec)


def method(original: Any, hook: Any) -> Any:
    """A method that looks like `original`, and calls `hook` with that as its first argument."""

    @functools.wraps(original)
    def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(original, self, *args, **kwargs)

    return hooked


def _execute_child(original: Any, popen: Any, *given: Any, **keywords: Any) -> None:
    child, variables, arguments = None, None, list(given)
    if isinstance(arguments[_ARGS] if arguments else None, Iterator):
        arguments[_ARGS] = list(arguments[_ARGS])
    if not keywords and not getattr(popen, "unwatched", False):
        with contained:
            if installed.session() is not None:
                child = _open_child(arguments)
                _redirect(child, arguments)
                variables = _hand_down_trace(child, arguments)
    outer_variables = _spawn.variables  # A signal handler may start a child in the middle of this.
    try:
        _spawn.variables = variables
        if len(arguments) > _PREEXEC_FN and arguments[_PREEXEC_FN] is not None:
            with forks.prepared(None):
                original(popen, *arguments, **keywords)
        else:
            original(popen, *arguments, **keywords)
    except BaseException as error:
        if child is not None:
            with contained:
                interrupted = popen._child_created and not isinstance(error, Exception)
                child.started(popen.pid) if interrupted else child.failed_to_start(error)
        raise
    finally:
        _spawn.variables = outer_variables
    if child is not None:
        with contained:
            child.attach_to(popen)
            child.started(popen.pid, attended=_is_started_by_run())


def _open_child(arguments: list[Any]) -> Child:
    args = arguments[_ARGS]
    argv = [args] if isinstance(args, _PATH_TYPES) else args if isinstance(args, Sequence) else []
    if arguments[_SHELL]:
        argv = [arguments[_EXECUTABLE] or "/bin/sh", "-c", *argv]
    path = arguments[_EXECUTABLE] or (argv[0] if argv else "")
    fds = [fd if arguments[place] == -1 else arguments[place] for fd, place in _OUTPUTS.items()]
    executable = os.fsdecode(path) if isinstance(path, _PATH_TYPES) else ""
    child = Child(executable, argv, fds, env=arguments[_ENV])
    has_pipes = any(arguments[place] != -1 for place in _OWN_READ_ENDS)
    child.piped = (
        has_pipes and child.telemetry.call is not None and state.settings().piped != "none"
    )
    return child


def _redirect(child: Child, arguments: list[Any]) -> None:
    # `Popen` closes only the descriptors that it made, so ours stay the channel's.
    for fd, place in _OUTPUTS.items():
        inherited = fd if arguments[place] == -1 else arguments[place]
        arguments[place] = child.telemetry.fds.get(inherited, arguments[place])


def _hand_down_trace(child: Child, arguments: list[Any]) -> Mapping[bytes, bytes] | None:
    """Gives the variables if they are left for the last moment."""
    if arguments[_ENV] is None and callable(preexec_fn := arguments[_PREEXEC_FN]):
        # It may change the environment, which would have no effect if we passed a copy.
        def set_trace_and_go_on() -> None:
            environment.set_own_trace(child.telemetry.trace_variables())
            preexec_fn()

        arguments[_PREEXEC_FN] = set_trace_and_go_on
    elif arguments[_ENV] is None and _HAS_FORK_EXEC:
        return child.telemetry.trace_variables()
    elif arguments[_ENV] is None or isinstance(arguments[_ENV], Mapping):
        arguments[_ENV] = child.environment()
    return None


def _fork_exec(original: Any, *given: Any) -> Any:
    arguments = list(given)
    if _spawn.variables and arguments[_ENTRIES] is None:
        with contained:
            arguments[_ENTRIES] = environment.entries_with_trace(_spawn.variables)
    return original(*arguments)


def _posix_spawn(original: Any, popen: Any, args: Any, path: Any, env: Any, *rest: Any) -> Any:
    if _spawn.variables and env is None:
        with contained:
            # On this path, older versions hand down `os.environ` and not libc's environment.
            own = os.environ if sys.version_info < (3, 13) else None
            env = environment.with_trace(own, _spawn.variables)
    return original(popen, args, path, env, *rest)


def _is_started_by_run() -> bool:
    """`subprocess.run` and `call` wait at once, so their children need no thread to watch them."""
    # Above this frame: the hook, its method, `Popen.__init__`, and its caller.
    try:
        return sys._getframe(4).f_globals is vars(subprocess)
    except ValueError:
        return False


def _wait(original: Any, popen: Any, *args: Any, **kwargs: Any) -> Any:
    child = Child.of(popen)
    if child is None or child.collecting or child.is_reported:
        return original(popen, *args, **kwargs)
    try:
        return original(popen, *args, **kwargs)
    except subprocess.TimeoutExpired as expired:
        child.note_expired_wait(expired.timeout)
        raise
    except BaseException:
        child.unattended()
        raise
    finally:
        if popen.returncode is not None:
            child.waited()


def _communicate(original: Any, popen: Any, *args: Any, **kwargs: Any) -> Any:
    child = Child.of(popen)
    if child is None:
        return original(popen, *args, **kwargs)
    chunks_before = {s: len(_chunks(popen, s) or ()) for s in STREAMS} if child.piped else {}
    result: tuple[Any, Any] = (None, None)
    child.collecting = True
    try:
        result = original(popen, *args, **kwargs)
        return result
    except subprocess.TimeoutExpired as expired:
        limit = kwargs.get("timeout", args[1] if len(args) > 1 else None)
        child.note_expired_wait(expired.timeout if limit is None else limit)
        raise
    except BaseException as error:
        child.unattended()
        if isinstance(error, UnicodeDecodeError):  # With one pipe, only this has what was read.
            result = (
                error.object if popen.stdout else None,
                error.object if popen.stderr else None,
            )
        elif isinstance(error, OSError):
            with contained:
                if stream := _stream_being_read(popen, error):
                    child.telemetry.stream_failed(stream, error)
        raise
    finally:
        child.collecting = False
        if child.piped:
            with contained:
                for stream, returned in zip(STREAMS, result, strict=True):
                    child.collected(stream, _news(popen, stream, chunks_before[stream], returned))
        if popen.returncode is not None:
            child.waited()


def _chunks(popen: Any, stream: Stream) -> list[bytes] | None:
    """What `communicate` has read so far, over all its calls, before any decoding."""
    chunks: list[bytes] | None = getattr(popen, "_fileobj2output", {}).get(getattr(popen, stream))
    return chunks


def _news(
    popen: Any, stream: Stream, chunks_before: int, returned: str | bytes | None
) -> Sequence[str | bytes]:
    if (chunks := _chunks(popen, stream)) is not None:
        return chunks[chunks_before:]
    # With one pipe and no timeout, `communicate` simply reads it to its end.
    return [returned] if returned else []


def _stream_being_read(popen: Any, error: OSError) -> Stream | None:
    """The error names no descriptor, so only the frame that raised it can tell.

    None for an error from anything else, such as a write of the input or a signal handler.
    """
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None or trace.tb_frame.f_globals is not vars(subprocess):
        return None
    if trace.tb_frame.f_code.co_name == "communicate":
        pipe = popen.stdout or popen.stderr
    else:
        pipe = getattr(trace.tb_frame.f_locals.get("key"), "fileobj", None)
    return next((s for s in STREAMS if pipe is not None and getattr(popen, s) is pipe), None)
