"""Children of `os.posix_spawn` and of `os.forkpty`. Their owners reap them with `os.waitpid`."""

from __future__ import annotations

import functools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Final

from otel_sandbox._worker import installed
from otel_sandbox._worker.children import endpoints, environment, wiring
from otel_sandbox._worker.children.child import Child, exit_poller
from otel_sandbox._worker.faults import contained

_PATH_TYPES: Final = (str, bytes, os.PathLike)
_NAME_BYTES: Final = 256


class _Starting(threading.local):
    is_watched = False  # this thread is starting a child that `subprocess` has seen to


starting: Final = _Starting()
# Children whose owner has only the pid, so that reaping one is the whole of its wait.
bare: Final[weakref.WeakSet[Child]] = weakref.WeakSet()


def fork(original: Any) -> Any:
    with exit_poller.paused():
        return original()


def forkpty(original: Any) -> Any:
    child = None
    with contained:
        if installed.watches_children():
            name = mmap.mmap(-1, _NAME_BYTES)
            child = Child(sys.executable or "python", fds=())
    if child is None:
        return fork(original)
    try:
        pid, master = fork(original)
    except OSError as error:
        child.failed_to_start(error)
        raise
    with contained:
        if pid:
            child.new_name = lambda: os.fsdecode(name[:].rstrip(b"\0"))
            bare.add(child)
            child.started(pid)
            terminal = endpoints.new_terminal(master)
            for fd in (0, 1):
                wiring.connect(child, fd, terminal)
            wiring.watch_open()
        else:
            child.telemetry.become_the_child()
            sys.addaudithook(functools.partial(_tell_name, name, os.getpid()))
    return pid, master


def _tell_name(name: mmap.mmap, pid: int, event: str, args: tuple[Any, ...]) -> None:
    """Tells the parent what the fork becomes. /proc may be asked too late, and cuts names short."""
    if event == "os.exec" and os.getpid() == pid and isinstance(args[0], _PATH_TYPES):
        name[:] = os.path.basename(os.fsencode(args[0]))[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")


def posix_spawn(original: Any, *args: Any, **options: Any) -> Any:
    child = None
    if len(args) == 3 and not starting.is_watched:
        path, argv, env = args
        actions = options.get("file_actions") or ()
        is_valid = isinstance(argv, list | tuple) and isinstance(actions, list | tuple)
        with contained:
            if is_valid and isinstance(path, _PATH_TYPES) and installed.watches_children():
                child = Child(os.fsdecode(path), argv, env=env)
                wiring.connect_given(child, _duplicated(actions))
                # Ours come first, so that the program's act on them as on what is inherited.
                own = [(os.POSIX_SPAWN_DUP2, w, fd) for fd, w in child.telemetry.fds.items()]
                options["file_actions"] = [*own, *actions]
                if isinstance(env, Mapping) or (env is None and sys.version_info >= (3, 13)):
                    variables = child.telemetry.trace_variables()
                    args = path, argv, environment.with_trace(env, variables)
    try:
        pid = original(*args, **options)
    except BaseException as error:
        if child is not None:
            with contained:
                child.failed_to_start(error)
        raise
    if child is not None:
        with contained:
            bare.add(child)
            child.started(pid)
    return pid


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
