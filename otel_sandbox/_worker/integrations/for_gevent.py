"""Children of gevent's `subprocess`, and what passes through their pipes.

gevent puts a `Popen` of its own in the place of the standard one. So does eventlet, in one shape.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker import forks, installed
from otel_sandbox._worker.children import endpoints
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.endpoints import Endpoint
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks
from otel_sandbox._worker.integrations import for_pipes
from otel_sandbox._worker.integrations.for_pipes import hook_copies
from otel_sandbox._worker.integrations.for_subprocess import (
    NEEDED,
    communicate,
    open_child,
    redirect,
    wait,
)


def _hook_files(hooks: Hooks, module: ModuleType) -> None:
    hook_copies(hooks, module, read="_read", write="_write")


def hook_popen(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(module.Popen, "_execute_child", _execute_child, bind=NEEDED)
    hooks.wrap(module.Popen, "__init__", _init)
    hooks.wrap(module.Popen, "communicate", communicate)
    hooks.wrap(module.Popen, "wait", wait)
    hooks.wrap(module.Popen, "poll", wait)


HOOKS: Final = {"gevent.subprocess": hook_popen, "gevent._fileobjectposix": _hook_files}


def _init(original: Any, popen: Any, *args: Any, **kwargs: Any) -> None:
    original(popen, *args, **kwargs)
    with contained:
        if Child.of(popen) is not None:
            _endpoints(popen)  # eventlet has moved each pipe to another descriptor.


def _endpoints(popen: Any) -> dict[int, Endpoint]:
    """By the child's fd. Their files cannot be tapped, so the functions below them are."""
    found = {}
    for fd, pipe in enumerate((popen.stdin, popen.stdout, popen.stderr)):
        if pipe is not None and (endpoint := endpoints.at(pipe.fileno())) is not None:
            endpoint.fd, found[fd] = pipe.fileno(), endpoint
    return found


def _execute_child(proceed: Callable[[], None], arguments: dict[str, Any]) -> None:
    popen, child = arguments["self"], None
    if isinstance(arguments["args"], Iterator):
        arguments["args"] = list(arguments["args"])
    if not getattr(popen, "unwatched", False):
        popen.unwatched = True  # for the hooks on its base class
        with contained:
            if installed.watches_children():
                child = open_child(arguments)
                for fd, endpoint in _endpoints(popen).items():
                    for_pipes.connect(child, fd, endpoint)
                redirect(child, arguments)
                arguments["env"] = child.environment()
    # gevent forks in Python, and then calls `exec`.
    with child.starting() if child else contextlib.nullcontext(), forks.prepared(None):
        proceed()
    if child is not None:
        with contained:
            child.attach_to(popen)
            child.returncode = lambda: popen.returncode  # Their own code reaps it.
            child.started(popen.pid)
