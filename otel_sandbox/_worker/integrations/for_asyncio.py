"""asyncio starts its children through `subprocess`, but waits and times out in its own way."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Final

from otel_sandbox import _clock
from otel_sandbox._worker.children import endpoints, stops
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks, require, require_fields
from otel_sandbox._worker.integrations import for_pipes
from otel_sandbox._worker.integrations.for_subprocess import waited


def _hook_transport(hooks: Hooks, module: ModuleType) -> None:
    transport = module.BaseSubprocessTransport
    hooks.wrap(transport, "_process_exited", _process_exited, bind=["self", "returncode"])
    hooks.wrap(transport, "_pipe_connection_lost", _pipe_lost, bind=["self", "fd", "exc"])
    hooks.wrap(transport, "__init__", _init_transport)
    if sys.version_info < (3, 13, 1):
        hooks.wrap(transport, "terminate", functools.partial(_send, signal.SIGTERM))
        hooks.wrap(transport, "kill", functools.partial(_send, signal.SIGKILL))


def _hook_process(hooks: Hooks, module: ModuleType) -> None:
    require_fields(module.Process, "_transport")
    hooks.wrap(module.Process, "wait", _wait)
    hooks.wrap(module.Process, "communicate", _wait)


def _hook_tasks(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(module, "_wait", _wait_for_any)
    if sys.version_info < (3, 12):  # Later, `wait_for` uses `asyncio.timeout`.
        hooks.wrap(module, "_cancel_and_wait", _give_up)


def _hook_timeouts(hooks: Hooks, module: ModuleType) -> None:
    require_fields(module.Timeout, "_task", "_state")
    require(module._State, "EXPIRING")
    hooks.wrap(module.Timeout, "_on_timeout", _on_timeout)


def _hook_groups(hooks: Hooks, module: ModuleType) -> None:
    require_fields(module.TaskGroup, "_parent_task", "_tasks")
    hooks.wrap(module.TaskGroup, "_abort", _abort_group)


HOOKS: Final[dict[str, Callable[[Hooks, ModuleType], None]]] = {
    "asyncio.base_subprocess": _hook_transport,
    "asyncio.subprocess": _hook_process,
    "asyncio.tasks": _hook_tasks,
}
if sys.version_info >= (3, 11):
    HOOKS.update({"asyncio.timeouts": _hook_timeouts, "asyncio.taskgroups": _hook_groups})


def _child_of(transport: Any) -> Child | None:
    """uvloop's transport has no `Popen`, and carries the child itself."""
    return Child.of(transport.get_extra_info("subprocess") or transport)


def _init_transport(original: Any, transport: Any, *args: Any, **kwargs: Any) -> None:
    original(transport, *args, **kwargs)
    with contained:
        if (child := _child_of(transport)) is None:
            return
        pipes = transport._proc.stdout, transport._proc.stderr
        child.read_by_loop = [pipe.fileno() for pipe in pipes if pipe is not None]
        # Before Python 3.11.1, stdin is a socket that asyncio adds to the `Popen` afterwards.
        if sys.version_info < (3, 12) and (stdin := transport._proc.stdin) is not None:
            for_pipes.connect(child, 0, endpoints.at(stdin.fileno()))


def _send(number: int, original: Any, transport: Any) -> None:
    """As later Pythons do. `Popen` would first reap a child that has just died, and asyncio would
    then say 255. After a `killpg`, the time that our hooks take makes that race a likely one.
    """
    process = transport._proc
    if process is None or process.returncode is not None or _child_of(transport) is None:
        original(transport)
        return
    with contextlib.suppress(ProcessLookupError):
        os.kill(process.pid, number)


async def _wait(original: Any, process: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        result = await original(process, *args, **kwargs)
    except asyncio.CancelledError as error:
        with contained:
            child, stop = _child_of(process._transport), stops.stop_for(error)
            if child and stop and stop.cause == "timeout":
                child.note_expired_wait(stop.limit)
        raise
    # A harness may be timing this wait, so its integration waits for the engine afterwards.
    if (child := _child_of(process._transport)) and not child.telemetry.is_harness_command:
        await child.engine_answered()
    return result


def _process_exited(proceed: Any, arguments: dict[str, Any]) -> Any:
    if child := _child_of(arguments["self"]):
        waited(child, arguments["returncode"])
    return proceed()


def _pipe_lost(proceed: Any, arguments: dict[str, Any]) -> Any:
    stream, error = endpoints.STREAM_OF.get(arguments["fd"]), arguments["exc"]
    if isinstance(error, OSError) and stream and (child := _child_of(arguments["self"])):
        with contained:
            child.telemetry.stream_failed(stream, error)
    return proceed()


def _on_timeout(original: Any, timeout: Any) -> None:
    with contained:
        expiry = stops.Expiry(_clock.monotonic(), None, lambda: timeout._state.name == "EXPIRING")
        stops.note_expiry(timeout._task, expiry, cancels=True)
    original(timeout)


def _abort_group(original: Any, group: Any) -> None:
    with contained:
        for expiry in stops.expiries_of(group._parent_task):
            for task in group._tasks if expiry.is_unwinding() else ():
                stops.note_expiry(task, expiry, cancels=True)
    original(group)


async def _give_up(original: Any, future: Any, *args: Any, **kwargs: Any) -> Any:
    """`wait_for` cancels what it waits for: its time is up, or it has been cancelled itself."""
    with contained:
        task, now = stops.current_task(), _clock.monotonic()
        if not isinstance(sys.exc_info()[1], asyncio.CancelledError):
            stops.note_expiry(task, stops.Expiry(now))
            stops.note_expiry(future, stops.Expiry(now, None, lambda: True), cancels=True)
        for expiry in stops.expiries_of(task):
            if expiry.is_unwinding():
                stops.note_expiry(future, expiry, cancels=True)
    return await original(future, *args, **kwargs)


async def _wait_for_any(original: Any, futures: Any, timeout: Any, *args: Any) -> Any:
    """The inside of `asyncio.wait`, which raises nothing when its time is up."""
    began = _clock.monotonic()
    done, pending = await original(futures, timeout, *args)
    # uvloop's timers are rounded to a millisecond.
    if timeout and pending and _clock.monotonic() - began >= timeout - 0.002:
        with contained:
            stops.note_expiry(stops.current_task(), stops.Expiry(_clock.monotonic(), timeout))
    return done, pending
