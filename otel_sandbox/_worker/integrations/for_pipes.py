"""Reads and writes through bare descriptors, as `communicate`, asyncio, trio and pexpect do them.

File objects are tapped one by one: see `children/endpoints.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker.children import endpoints, wiring
from otel_sandbox._worker.children.endpoints import find, known
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks, require
from otel_sandbox._worker.patches import is_hook


def _hook_os(hooks: Hooks, module: ModuleType) -> None:
    functions: dict[str, Callable[..., Any]] = {
        "read": _read,
        "readv": _readv,
        "write": _write,
        "writev": _write,
        "fdopen": wiring.open_and_tap,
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
        wiring.watch_open()
    return master, slave
