"""Connects a new child to the pipes and terminals through which the worker talks to it.

It also sees reads and writes through bare descriptors, as `communicate`, asyncio, trio and pexpect
do them. File objects are tapped one by one: see `children/endpoints.py`.
"""

from __future__ import annotations

import builtins
import io
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker.children import endpoints, reads
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.endpoints import NO_BACKLOG, Endpoint, find, known
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks, active, hooked, require
from otel_sandbox._worker.patches import Patches, is_hook


def _hook_os(hooks: Hooks, module: ModuleType) -> None:
    functions: dict[str, Callable[..., Any]] = {
        "read": _read,
        "readv": _readv,
        "write": _write,
        "writev": _write,
        "fdopen": _open_and_tap,
        "openpty": _openpty,
    }
    for name, hook in functions.items():
        hooks.wrap(module, name, hook)


HOOKS: Final = {"os": _hook_os}


def hook_copies(hooks: Hooks, owner: object, *, read: str, write: str) -> None:
    """For a library that keeps `os.read` and `os.write` under these names. It may have ours."""
    for name, hook in ((read, _read), (write, _write)):
        if not is_hook(require(owner, name)):
            hooks.wrap(owner, name, hook)


# `_known` is a default, since the globals may be gone at shutdown.
def _read(original: Any, *args: Any, _known: object = known) -> Any:
    endpoint = find(args[0]) if _known and args else None
    data = original(*args)
    if endpoint is not None and args[1]:
        endpoint.was_read(data)
    return data


def _readv(original: Any, *args: Any, _known: object = known) -> Any:
    endpoint = find(args[0]) if _known and args else None
    left = size = original(*args)
    if endpoint is not None and size:
        for buffer in args[1]:
            if data := memoryview(buffer).cast("B")[:left].tobytes():
                endpoint.was_read(data)
                left -= len(data)
    return size


def _write(original: Any, *args: Any, _known: object = known) -> Any:
    if _known and args and (endpoint := find(args[0])) is not None:
        endpoint.will_be_written()
    return original(*args)


def _openpty(original: Any) -> Any:
    master, slave = original()
    with contained:
        endpoints.new_terminal(master)
        watch_open()
    return master, slave


_patches: Final = Patches()


def _is_enabled() -> bool:
    return "pipes" in active and not reads.are_private()


def connect(child: Child, fd: int, endpoint: Endpoint | None) -> None:
    """`endpoint` leads to the child's `fd`: 0, 1 or 2."""
    if endpoint is None or not _is_enabled():
        return
    child.endpoints.append(endpoint)
    earlier = endpoint.writer
    if fd == 0:
        endpoint.reader = child
    elif earlier is not child:  # As both fd 1 and fd 2, it is stdout.
        if isinstance(earlier, Child) and earlier.telemetry.call is not child.telemetry.call:
            # Children of two calls share it, and nothing tells their bytes apart.
            endpoint.ignored |= not earlier.is_reported and earlier.ending is None
        endpoint.writer, endpoint.stream = child, endpoints.STREAM_OF[fd]
        endpoint.at_end, endpoint.backlog = False, NO_BACKLOG


def connect_file(child: Child, fd: int, file: Any) -> None:
    """For a pipe that was made for this child alone."""
    if _is_enabled() and (endpoint := endpoints.tap(file)) is not None:
        endpoint.fd = file.fileno()
        connect(child, fd, endpoint)


def connect_given(child: Child, given: Mapping[int, int]) -> None:
    """`given`: for some of the child's fds, the descriptor that the program chose."""
    for fd, chosen in sorted(given.items()):
        if chosen > 2 and chosen not in child.telemetry.fds:
            endpoint = endpoints.at(chosen, of_child=True)
            # The worker holds neither end of a pipe between two children.
            if endpoint is not None and endpoint.fd == -1:
                connect(child, fd, endpoint)
                watch_open()


def _open_and_tap(original: Any, *args: Any, **kwargs: Any) -> Any:
    file = original(*args, **kwargs)
    if args and type(args[0]) is int and args[0] > 2:
        with contained:
            endpoints.tap(file)
    return file


def watch_open() -> None:
    """Only from the first bare descriptor on, so that most workers keep the real `open`."""
    if _is_enabled() and io.open is builtins.open and not is_hook(io.open):
        _patches.set(io, "open", hooked(io.open, _open_and_tap))
        _patches.set(builtins, "open", io.open)


def disconnect_all() -> None:
    _patches.undo()
    endpoints.forget_all()
