"""The functions of `os` that start, signal and reap children.

Every way of having children comes down to wait, kill and fork. Their hooks may run in a signal
handler or a finalizer, so they only note facts on the `Child`, unless no later step of the wait
would report it.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import posix
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker import installed
from otel_sandbox._worker.children import endpoints, environment
from otel_sandbox._worker.children.child import Child, exit_poller, unreported
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks
from otel_sandbox._worker.integrations import for_pipes

_NAME_BYTES: Final = 256
_SHELL: Final = "/bin/sh"
_KEYBOARD_SIGNALS: Final = (signal.SIGINT, signal.SIGQUIT)
_SIGACTION_SIZE: Final = 256  # more than any system's `struct sigaction`, which we only keep
_NO_SHELL: Final = 127 << 8


class _Starting(threading.local):
    is_watched = False  # this thread is starting a child that `subprocess` has seen to


starting: Final = _Starting()
# Children whose owner has only the pid, so that reaping one is the whole of its wait.
_bare: Final[weakref.WeakSet[Child]] = weakref.WeakSet()


def _hook_os(hooks: Hooks, module: ModuleType) -> None:
    functions: dict[str, Callable[..., Any]] = {
        "waitpid": _waitpid,
        "wait": _wait,
        "wait3": _wait,
        "wait4": _wait,
        "kill": _kill,
        "killpg": _killpg,
        "system": _system,
        "fork": _fork,
        "forkpty": _forkpty,
        "posix_spawn": _posix_spawn,
        "posix_spawnp": _posix_spawn,
    }
    for name, hook in functions.items():
        hooks.wrap(module, name, hook)


HOOKS: Final = {"os": _hook_os}


def _waitpid(
    original: Any,
    *args: Any,
    _unreported: dict[int, Child] = unreported,  # the globals may be gone at shutdown
    _is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> Any:
    if _is_finalizing():  # `wait4` would import a module.
        return original(*args)
    if not _unreported or original is not posix.waitpid or len(args) != 2:
        return _wait(original, *args) if _unreported else original(*args)
    pid, options = args
    is_plain = isinstance(pid, int) and options in (0, os.WNOHANG)
    if is_plain and (child := _unreported.get(pid)) and not child.look_before_reaping(options):
        return 0, 0  # So it is never reaped unseen.
    # The same system call, which also tells the child's peak memory and CPU time.
    return _wait(posix.wait4, *args)[:2]


def _wait(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if (child := unreported.get(result[0])) is not None:
        with contained:
            child.note_status(*result[1:])
            if child in _bare and child.ending is not None:
                child.waited()
    return result


def _kill(original: Any, *args: Any) -> Any:
    if unreported and len(args) == 2:
        _note_signal(*args)
    return original(*args)


def _killpg(original: Any, *args: Any) -> Any:
    if unreported and len(args) == 2 and isinstance(args[0], int):
        _note_signal(-args[0], args[1])
    return original(*args)


def _note_signal(target: object, number: object) -> None:
    """`target` is as kill(2) reads it: a process, our own group, everyone, or minus a group."""
    if not (isinstance(target, int) and isinstance(number, int)):
        return
    with contained:
        if target > 0:
            if (child := unreported.get(target)) is not None:
                child.note_signal(number)
            return
        if (leader := unreported.get(-target)) is not None and leader.is_supervised:
            leader.note_signal(number)  # It has a session of its own, which no other child is in.
            return
        for pid, child in list(unreported.items()):
            with contextlib.suppress(OSError):
                if target == -1 or os.getpgid(pid) == (-target or os.getpgrp()):
                    child.note_signal(number)


def _fork(original: Any) -> Any:
    with exit_poller.paused():
        return original()


def _forkpty(original: Any) -> Any:
    child = None
    with contained:
        if installed.watches_children():
            name = mmap.mmap(-1, _NAME_BYTES)
            child = Child(sys.executable or "python", fds=())
    if child is None:
        return _fork(original)
    with child.starting():
        pid, master = _fork(original)
    with contained:
        if pid:
            child.new_name = lambda: os.fsdecode(name[:].rstrip(b"\0"))
            _bare.add(child)
            child.started(pid)
            terminal = endpoints.new_terminal(master)
            for fd in (0, 1):
                for_pipes.connect(child, fd, terminal)
            for_pipes.watch_open()
        else:
            child.telemetry.become_the_child()
            sys.addaudithook(functools.partial(_tell_name, name, os.getpid()))
    return pid, master


def _tell_name(name: mmap.mmap, pid: int, event: str, args: tuple[Any, ...]) -> None:
    """Tells the parent what the fork becomes. /proc may be asked too late, and cuts names short."""
    if event == "os.exec" and os.getpid() == pid and isinstance(args[0], environment.PATH_TYPES):
        name[:] = os.path.basename(os.fsencode(args[0]))[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")


def _posix_spawn(original: Any, *args: Any, **options: Any) -> Any:
    child = None
    if len(args) == 3 and not starting.is_watched:
        path, argv, env = args
        actions = options.get("file_actions") or ()
        is_valid = isinstance(argv, list | tuple) and isinstance(actions, list | tuple)
        with contained:
            if (
                is_valid
                and isinstance(path, environment.PATH_TYPES)
                and installed.watches_children()
            ):
                child = Child(path, argv, env=env)
                for_pipes.connect_given(child, _duplicated(actions))
                # Ours come first, so that the program's act on them as on what is inherited.
                options["file_actions"] = [*_redirections(child), *actions]
                if isinstance(env, Mapping) or (env is None and sys.version_info >= (3, 13)):
                    variables = child.telemetry.trace_variables()
                    args = path, argv, environment.with_trace(env, variables)
    if child is None:
        return original(*args, **options)
    with child.starting():
        pid = original(*args, **options)
    with contained:
        _bare.add(child)
        child.started(pid)
    return pid


def _redirections(child: Child) -> list[tuple[int, int, int]]:
    return [(os.POSIX_SPAWN_DUP2, own, fd) for fd, own in child.telemetry.fds.items()]


def _duplicated(actions: Sequence[Any]) -> dict[int, int]:
    """For each of the child's fds 0, 1 and 2, the descriptor of ours that `actions` make it."""
    sources: dict[int, int] = {}
    for action in actions:
        match action:
            case (os.POSIX_SPAWN_DUP2, int(source), int(fd)):
                sources[fd] = sources.get(source, source)
            case (os.POSIX_SPAWN_OPEN | os.POSIX_SPAWN_CLOSE, int(fd), *_):
                sources[fd] = -1
    return {fd: source for fd, source in sources.items() if fd in (0, 1, 2)}


def _system(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Rebuilt on `posix_spawn`: system(3) gives no pid, and cannot redirect output."""
    command = args[0] if args else kwargs.get("command")
    child = None
    is_real = original is posix.system  # and not a guard or a mock of the program's
    if is_real and len(args) + len(kwargs) == 1 and isinstance(command, environment.PATH_TYPES):
        argv = [b"sh", b"-c", os.fsencode(command)]
        with contained:
            if b"\0" not in argv[-1] and installed.watches_children() and _keyboard() is not None:
                child = Child(_SHELL, argv)
    if child is None:
        return original(*args, **kwargs)
    with _keyboard().ignored() as to_restore, _sigchld_blocked() as mask:
        try:
            sys.audit("os.system", argv[-1])
            pid = posix.posix_spawn(
                _SHELL,
                argv,
                child.environment() or environment.inherited(),
                file_actions=_redirections(child),
                setsigmask=mask,
                setsigdef=to_restore,
            )
        except BaseException as error:
            child.failed_to_start(error)
            if isinstance(error, OSError):
                return _NO_SHELL
            raise
        with contained:
            child.started(pid, attended=True)
        try:
            return _wait_for_shell(pid)
        finally:
            child.waited()


def _wait_for_shell(pid: int) -> int:
    try:
        return os.waitpid(pid, 0)[1]
    except ChildProcessError:
        return -1
    except BaseException:
        # A signal handler has raised. Under system(3) that happens only once the child has ended.
        _wait_for_shell(pid)
        raise


@contextlib.contextmanager
def _sigchld_blocked() -> Iterator[set[int]]:
    mask: set[int] = set(signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD]))
    try:
        yield mask
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Keyboard:
    """Ignores Ctrl-C and Ctrl-\\ while any thread waits. `signal` works in the main one only."""

    def __init__(self) -> None:
        import ctypes

        self._libc = ctypes.CDLL(None)
        self._libc.signal.argtypes = (ctypes.c_int, ctypes.c_void_p)
        self._libc.signal.restype = ctypes.c_void_p
        self._saved = {n: ctypes.create_string_buffer(_SIGACTION_SIZE) for n in _KEYBOARD_SIGNALS}
        self._to_restore: list[int] = []
        self._lock = threading.RLock()
        self._waiting = 0

    @contextlib.contextmanager
    def ignored(self) -> Iterator[list[int]]:
        """Gives those of the signals that the program itself does not ignore."""
        with self._lock:
            if not self._waiting:
                self._to_restore = []
                for number, action in self._saved.items():
                    self._libc.sigaction(number, None, action)
                    if self._libc.signal(number, int(signal.SIG_IGN)) != signal.SIG_IGN:
                        self._to_restore.append(number)
            self._waiting += 1
        try:
            yield self._to_restore
        finally:
            with self._lock:
                self._waiting -= 1
                if not self._waiting:
                    for number, action in self._saved.items():
                        self._libc.sigaction(number, action, None)


@functools.cache
def _keyboard() -> Any:
    try:
        return _Keyboard()
    except (ImportError, OSError, AttributeError):
        return None
