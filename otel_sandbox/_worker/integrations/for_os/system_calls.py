"""Hooks on the calls that every way of having children comes down to: wait, kill and fork.

They may run in a signal handler or a finalizer, so they only note facts on the `Child`, unless
no later step of the wait would report it.
"""

from __future__ import annotations

import contextlib
import os
import posix
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from otel_sandbox._worker.children.child import Child, unreported
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks
from otel_sandbox._worker.integrations.for_os.spawn import bare, fork, forkpty, posix_spawn
from otel_sandbox._worker.integrations.for_os.system import system


def hook_os(hooks: Hooks, module: ModuleType) -> None:
    functions: dict[str, Callable[..., Any]] = {
        "waitpid": _waitpid,
        "wait": _wait,
        "wait3": _wait,
        "wait4": _wait,
        "kill": _kill,
        "killpg": _killpg,
        "system": system,
        "fork": fork,
        "forkpty": forkpty,
        "posix_spawn": posix_spawn,
        "posix_spawnp": posix_spawn,
    }
    for name, hook in functions.items():
        hooks.wrap(module, name, hook)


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
    if isinstance(pid, int) and options in (0, os.WNOHANG) and (child := _unreported.get(pid)):
        child.evidence.limits.look_before_reaping(pid, options)
    # The same system call, which also tells the child's peak memory and CPU time.
    return _wait(posix.wait4, *args)[:2]


def _wait(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if (child := unreported.get(result[0])) is not None:
        with contained:
            child.note_status(*result[1:])
            if child in bare and child.ending is not None:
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
