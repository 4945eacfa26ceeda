"""gevent and eventlet each put a `Popen` of their own in the place of the standard one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from otel_sandbox._schema import STREAMS
from otel_sandbox._worker import forks, installed
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations.for_subprocess import (
    NEEDED,
    communicate,
    open_child,
    redirect,
    wait,
)
from otel_sandbox._worker.integrations.hooks import Hooks


def hook_popen(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(module.Popen, "_execute_child", _execute_child, bind=NEEDED)
    hooks.wrap(module.Popen, "communicate", _communicate)
    hooks.wrap(module.Popen, "wait", wait)
    hooks.wrap(module.Popen, "poll", wait)


def _communicate(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Their pipes are not the files and descriptors that we tap, so we take what this returns."""

    def and_note(popen: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(popen, *args, **kwargs)
        with contained:
            if (child := Child.of(popen)) is not None:
                for stream, data in zip(STREAMS, output, strict=True):
                    is_text = isinstance(data, str)
                    child.note_read(
                        stream, data.encode(errors="backslashreplace") if is_text else data
                    )
        return output

    return communicate(and_note, *args, **kwargs)


def _execute_child(proceed: Callable[[], None], arguments: dict[str, Any]) -> None:
    popen, child = arguments["self"], None
    if isinstance(arguments["args"], Iterator):
        arguments["args"] = list(arguments["args"])
    if not getattr(popen, "unwatched", False):
        popen.unwatched = True  # for the hooks on its base class
        with contained:
            if installed.session() is not None:
                child = open_child(arguments)
                redirect(child, arguments)
                arguments["env"] = child.environment()
    try:
        with forks.prepared(None):  # gevent forks in Python, and then calls `exec`.
            proceed()
    except BaseException as error:
        if child is not None:
            with contained:
                child.failed_to_start(error, arguments["cwd"])
        raise
    if child is not None:
        with contained:
            child.attach_to(popen)
            child.returncode = lambda: popen.returncode  # Their own code reaps it.
            child.started(popen.pid)
