"""jupyter_client: a cell is a call, from its request until the kernel is done with it.

Every client makes and decodes its messages through its `Session`, so cells are followed there,
whichever way the program reads. The other hooks only tell when it has stopped waiting.
"""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Final

from otel_sandbox._schema import STREAMS, Cause, ProcessExit, Stream
from otel_sandbox._worker import installed, state
from otel_sandbox._worker.children import stops
from otel_sandbox._worker.children.child import unreported
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks, require
from otel_sandbox._worker.integrations.harness import open_or_join
from otel_sandbox._worker.reported import Command, fail_if_abnormal, record_text, reported_child
from otel_sandbox._worker.tool_call import record_raised

_NAME: Final = "jupyter"
_COLOUR: Final = re.compile(r"\x1b\[[0-9;]*m")

_cells: Final[dict[str, _Cell]] = {}  # by the request's id, oldest first
os.register_at_fork(after_in_child=_cells.clear)


@dataclass
class _Request:
    client: Any
    echoes: bool  # the client prints the cell's output itself
    cell: _Cell | None = None


_request: Final = contextvars.ContextVar[_Request | None]("otel_sandbox.jupyter", default=None)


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
    """Not for `wrap`: it blocks, though it wraps an async function."""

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
        if cell := _cells.get(arguments["msg_id"]):
            with contained:
                cell.abandon(error)
        raise


def _make_message(original: Any, *args: Any, **kwargs: Any) -> Any:
    message, request = original(*args, **kwargs), _request.get()
    if request is not None and message["msg_type"] == "execute_request":
        with contained:
            request.cell = _start(request.client, message, echoes=request.echoes)
    return message


def _deserialize(original: Any, *args: Any, **kwargs: Any) -> Any:
    message = original(*args, **kwargs)
    with contained:
        cell = _cells.get(message["parent_header"].get("msg_id"))
        if cell is not None and isinstance(message["content"], dict):
            cell.receive(message["msg_type"], message["content"])
    return message


def _echo(proceed: Any, arguments: dict[str, Any]) -> Any:
    cell = _cells.get(arguments["msg"]["parent_header"].get("msg_id"))
    return proceed() if cell is None else cell.context.copy().run(proceed)


@contextlib.contextmanager
def _waiting(channel: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:  # `queue.Empty`, or the cancellation of `asyncio.wait_for`
        _note_expired_wait(channel.session)
        raise


def _get_msg(original: Any, channel: Any, *args: Any, **kwargs: Any) -> Any:
    with _waiting(channel):
        return original(channel, *args, **kwargs)


async def _get_msg_async(original: Any, channel: Any, *args: Any, **kwargs: Any) -> Any:
    with _waiting(channel):
        return await original(channel, *args, **kwargs)


def _stop_channels(original: Any, client: Any) -> Any:
    with contained:
        _abandon_all(client.session)
    return original(client)


class _Cell:
    """Its call outlasts the function that sent it, so it is open in a context of its own."""

    def __init__(self, client: Any, message: dict[str, Any], *, echoes: bool) -> None:
        self.id, self.session, self.kernel = message["msg_id"], client.session, _kernel_pid(client)
        self.wait_has_expired = False  # since its last message
        self.wait_ever_expired = False
        self._echoes = echoes
        self._has_run = bool(message["content"].get("silent"))  # which announces no start
        self._error: dict[str, Any] | None = None
        self._ended = threading.Lock()  # The first to take it ends the cell.
        self._stack = contextlib.ExitStack()
        self.context = contextvars.copy_context()
        self._call = self.context.run(
            self._stack.enter_context, open_or_join(_NAME, "cell", self.id)
        )
        command = Command.of(message["content"]["code"])._replace(executable="cell")
        command.show_on(self._call)
        self._child = reported_child(self._call, command)

    @property
    def is_open(self) -> bool:
        return not self._ended.locked()

    def watch_kernel(self) -> None:
        """Only for its end: what a kernel writes to its fds, it also sends as messages."""
        if kernel := unreported.get(self.kernel):
            kernel.on_report = lambda _, exit: _kernel_ended(exit.pid)
            kernel.end_belongs_to(self._call)

    def receive(self, kind: str, content: dict[str, Any]) -> None:
        self.wait_has_expired = False
        if kind == "execute_input":
            self._has_run = True
        elif kind == "stream":
            self._print("stderr" if content["name"] == "stderr" else "stdout", content["text"])
        elif kind in ("execute_result", "display_data") and "text/plain" in content["data"]:
            self._print("stdout", f"{content['data']['text/plain']}\n")
        elif kind == "error":
            self._raised(content, is_echoed=True)
        elif kind == "execute_reply":
            # A program may read only the reply. If it reads the output later, that still counts.
            if content["status"] == "error":
                self._raised(content, is_echoed=False)
            self._has_run = content["status"] != "aborted"
            self._finish()
        elif kind == "status" and content["execution_state"] == "idle":
            self._finish()
            self.forget()

    def _print(self, stream: Stream, text: str, *, is_echoed: bool = True) -> None:
        if state.settings().piped != "none" and not (
            is_echoed and self._echoes and _is_captured(stream)
        ):
            record_text(self._child, stream, text)

    def _raised(self, error: dict[str, Any], *, is_echoed: bool) -> None:
        if self._error is None:
            self._error = error
            self._print("stderr", _traceback(error) + "\n", is_echoed=is_echoed)

    def _finish(self) -> None:
        if self._error is None:
            self._end("exited" if self._has_run else "cancelled")
        elif self._error.get("ename") == "KeyboardInterrupt":
            self._end("timeout" if self.wait_ever_expired else "cancelled")
        else:
            self._end("exited", self._error)

    def abandon(self, error: BaseException | None = None) -> None:
        """The program will not wait for the cell any longer."""
        stop = None if error is None else stops.stop_for(error)
        self._end(stop.cause if stop else "timeout" if self.wait_has_expired else "cancelled")
        self.forget()

    def _end(self, cause: Cause, error: dict[str, Any] | None = None) -> None:
        if self.is_open and cause != "exited":
            self._call.catch_up(failing=True)  # The kernel may have died.
        if not self._ended.acquire(blocking=False):
            return
        call, is_own = self._call, self._call.harness == _NAME
        with self._stack:
            if error is not None and is_own:
                record_raised(call, str(error["ename"]), str(error["evalue"]), _traceback(error))
            # An exception counts as it would in a script.
            code = int(error is not None) if cause == "exited" else None
            exit = self._child.ended(ProcessExit(None, "cell", cause, code, reported=True))
            if is_own:
                fail_if_abnormal(call, exit)
        _watch_kernel_for_oldest(self.session)

    def end_with_kernel(self) -> None:
        if self._ended.acquire(blocking=False):
            with self._stack:
                self._child.close()
                if self._call.harness == _NAME:  # A crash has failed it already, and stands.
                    cause = "timeout" if self.wait_has_expired else "cancelled"
                    self._call.fail("The kernel ended before the cell did.", cause)

    def forget(self) -> None:
        _cells.pop(self.id, None)
        self._child.end_of_late_output(*STREAMS)


def _start(client: Any, message: dict[str, Any], *, echoes: bool) -> _Cell:
    for earlier in _of_session(client.session):
        # To wait in vain and then send the next cell is to give up.
        if earlier.wait_has_expired or not earlier.is_open:
            earlier.abandon()
    cell = _cells[message["msg_id"]] = _Cell(client, message, echoes=echoes)
    _watch_kernel_for_oldest(client.session)
    return cell


def _note_expired_wait(session: object) -> None:
    for cell in _of_session(session):
        cell.wait_has_expired = cell.wait_ever_expired = True


@atexit.register
def _abandon_all(session: object = None) -> None:
    for cell in list(_cells.values()) if session is None else _of_session(session):
        with contained:
            cell.abandon()


def _of_session(session: object) -> list[_Cell]:
    return [cell for cell in list(_cells.values()) if cell.session is session]


def _watch_kernel_for_oldest(session: object) -> None:
    """A kernel runs its cells in order."""
    if oldest := next((cell for cell in _of_session(session) if cell.is_open), None):
        oldest.watch_kernel()


def _kernel_ended(pid: int | None) -> None:
    for cell in list(_cells.values()):
        if cell.kernel == pid:
            cell.end_with_kernel()


def _kernel_pid(client: Any) -> int:
    """0 for a kernel that this process has not started."""
    provisioner = getattr(client.parent, "provisioner", None)
    return getattr(provisioner, "pid", None) or 0


def _traceback(error: dict[str, Any]) -> str:
    return _COLOUR.sub("", "\n".join(error.get("traceback", ())))


def _is_captured(stream: Stream) -> bool:
    session = installed.live_session()
    try:
        return bool(session and session.attachment.stream_of(getattr(sys, stream).fileno()))
    except (AttributeError, OSError, ValueError):
        return False
