"""jupyter_client: a cell is a call, from its request until the kernel is done with it.

Every client makes and decodes its messages through its `Session`, so cells are followed there,
whichever way the program reads. The other hooks only tell when it has stopped waiting.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations.for_jupyter import cells
from otel_sandbox._worker.integrations.hooks import Hooks, require


@dataclass
class _Request:
    client: Any
    echoes: bool  # the client prints the cell's output itself
    cell: cells.Cell | None = None


_request: Final = contextvars.ContextVar[_Request | None]("otel_sandbox.jupyter", default=None)
atexit.register(cells.abandon_all)


def _hook_session(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(require(module, "Session"), "msg", _make_message)
    hooks.wrap(module.Session, "deserialize", _deserialize)


def _hook_channels(hooks: Hooks, module: ModuleType) -> None:
    hooks.wrap(require(module, "ZMQSocketChannel"), "get_msg", _get_msg)
    hooks.wrap(require(module, "AsyncZMQSocketChannel"), "get_msg", _get_msg_async)


def _hook_client(hooks: Hooks, module: ModuleType) -> None:
    client = require(module, "KernelClient")
    hooks.wrap(client, "execute", _execute)
    hooks.wrap(client, "stop_channels", _stop_channels)
    hooks.wrap(client, "_output_hook_default", _echo, bind=["msg"])


# These two classes have taken their own references to the methods of `KernelClient`.
def _hook_blocking(hooks: Hooks, module: ModuleType) -> None:
    client = require(module, "BlockingKernelClient")
    hooks.wrap(client, "execute", _execute)
    hooks.replace(client, "execute_interactive", _interactive)


def _hook_async(hooks: Hooks, module: ModuleType) -> None:
    client = require(module, "AsyncKernelClient")
    hooks.wrap(client, "execute", _execute)
    hooks.wrap(client, "execute_interactive", _interactive_async)
    hooks.wrap(client, "_recv_reply", _recv_reply, bind=["msg_id"])


HOOKS: Final = {
    "jupyter_client.session": _hook_session,
    "jupyter_client.channels": _hook_channels,
    "jupyter_client.client": _hook_client,
    "jupyter_client.blocking.client": _hook_blocking,
    "jupyter_client.asynchronous.client": _hook_async,
}


@contextlib.contextmanager
def _requesting(client: Any, *, echoes: bool = False) -> Iterator[None]:
    """An exception that leaves the block ends the cell: the program waits for it no longer."""
    request = _request.get()
    if request is None or request.client is not client or request.cell is not None:
        request = _Request(client, echoes)
    token = _request.set(request)
    try:
        yield
    except BaseException as error:
        if request.cell is not None:
            with contained:
                request.cell.abandon(error)
        raise
    finally:
        _request.reset(token)


def _execute(original: Any, client: Any, *args: Any, **kwargs: Any) -> Any:
    with _requesting(client):
        return original(client, *args, **kwargs)


def _interactive(original: Any) -> Any:
    @functools.wraps(original)
    def execute_interactive(client: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _requesting(client, echoes=kwargs.get("output_hook") is None):
            return original(client, *args, **kwargs)

    return execute_interactive


async def _interactive_async(original: Any, client: Any, *args: Any, **kwargs: Any) -> Any:
    with _requesting(client, echoes=kwargs.get("output_hook") is None):
        return await original(client, *args, **kwargs)


async def _recv_reply(proceed: Any, arguments: dict[str, Any]) -> Any:
    try:
        return await proceed()
    except BaseException as error:
        if cell := cells.find(arguments["msg_id"]):
            with contained:
                cell.abandon(error)
        raise


def _make_message(original: Any, *args: Any, **kwargs: Any) -> Any:
    message, request = original(*args, **kwargs), _request.get()
    if request is not None and message["msg_type"] == "execute_request":
        with contained:
            request.cell = cells.start(request.client, message, echoes=request.echoes)
    return message


def _deserialize(original: Any, *args: Any, **kwargs: Any) -> Any:
    message = original(*args, **kwargs)
    with contained:
        cell = cells.find(message["parent_header"].get("msg_id"))
        if cell is not None and isinstance(message["content"], dict):
            cell.receive(message["msg_type"], message["content"])
    return message


def _echo(proceed: Any, arguments: dict[str, Any]) -> Any:
    cell = cells.find(arguments["msg"]["parent_header"].get("msg_id"))
    return proceed() if cell is None else cell.context.copy().run(proceed)


@contextlib.contextmanager
def _waiting(channel: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:  # `queue.Empty`, or the cancellation of `asyncio.wait_for`
        cells.note_expired_wait(channel.session)
        raise


def _get_msg(original: Any, channel: Any, *args: Any, **kwargs: Any) -> Any:
    with _waiting(channel):
        return original(channel, *args, **kwargs)


async def _get_msg_async(original: Any, channel: Any, *args: Any, **kwargs: Any) -> Any:
    with _waiting(channel):
        return await original(channel, *args, **kwargs)


def _stop_channels(original: Any, client: Any) -> Any:
    with contained:
        cells.abandon_all(client.session)
    return original(client)
