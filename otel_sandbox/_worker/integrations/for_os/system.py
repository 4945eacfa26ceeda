"""`os.system`, rebuilt on `posix_spawn`: system(3) gives no pid, and cannot redirect output."""

from __future__ import annotations

import contextlib
import functools
import os
import posix
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, Final

from otel_sandbox._worker import installed
from otel_sandbox._worker.children import environment
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.faults import contained

_SHELL: Final = "/bin/sh"
_KEYBOARD_SIGNALS: Final = (signal.SIGINT, signal.SIGQUIT)
_SIGACTION_SIZE: Final = 256  # more than any system's `struct sigaction`, which we only keep
_NO_SHELL: Final = 127 << 8


def system(original: Any, *args: Any, **kwargs: Any) -> Any:
    command = args[0] if args else kwargs.get("command")
    child = None
    is_real = original is posix.system  # and not a guard or a mock of the program's
    if is_real and len(args) + len(kwargs) == 1 and isinstance(command, str | bytes | os.PathLike):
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
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, w, fd) for fd, w in child.telemetry.fds.items()
                ],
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
            return _wait(pid)
        finally:
            child.waited()


def _wait(pid: int) -> int:
    try:
        return os.waitpid(pid, 0)[1]
    except ChildProcessError:
        return -1
    except BaseException:
        # A signal handler has raised. Under system(3) that happens only once the child has ended.
        _wait(pid)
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
