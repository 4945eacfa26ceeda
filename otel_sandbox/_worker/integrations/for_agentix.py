"""Agentix: each remote call is a call, in the worker process that its runtime server starts."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import socket
import sys
import threading
from types import ModuleType
from typing import Any, Final

from otel_sandbox._protocol import RELAY_VARIABLE, Address
from otel_sandbox._worker import faults, installed
from otel_sandbox._worker.calls import Call
from otel_sandbox._worker.children import reads
from otel_sandbox._worker.hooks import Hooks, require
from otel_sandbox._worker.integrations.harness import open_or_join
from otel_sandbox._worker.tool_call import record_raised

_NAME: Final = "agentix"
# The worker's first remote call. By then it has moved its RPC frames off fds 0 and 1, which a
# `sitecustomize` would have captured. The server does not hand down its PYTHONPATH.
_INSTALL: Final = """
import importlib.util, os, sys
if importlib.util.find_spec("otel_sandbox") is None:
    sys.path.append(root)
os.environ.update(variables)
import otel_sandbox
otel_sandbox.install()
from otel_sandbox._worker.integrations import for_agentix
for_agentix.listen_for_cancellations(address)
"""
_ADDRESS: Final = "_otel_sandbox_address"  # on the server's object for a worker
_open_calls: Final[dict[str, Call]] = {}  # in the worker, by Agentix's id


def _hook_server(hooks: Hooks, module: ModuleType) -> None:
    worker = require(module, "_SubprocessWorker")
    hooks.wrap(worker, "call", _send_call, bind=["self", "request"])
    hooks.wrap(worker, "start", _start, bind=["self"])


def _hook_invoker(hooks: Hooks, module: ModuleType) -> None:
    require(module, "display_name_for")
    hooks.wrap(require(module, "CallableInvoker"), "call", _call, bind=["fn", "request"])


HOOKS: Final = {
    "agentix.runtime.shared.callables": lambda _, module: require(
        require(module, "RemoteCallable"), "_resolve"
    ),
    "agentix.runtime.shared.models": lambda _, module: require(module, "RemoteRequest"),
    "agentix.runtime.server.worker.client": _hook_server,
    "agentix.runtime.server.worker.invoker": _hook_invoker,
}


async def _start(proceed: Any, arguments: dict[str, Any]) -> Any:
    with reads.recorded("private"):
        result = await proceed()
    with faults.contained:
        if session := installed.live_session():
            await _install_in(arguments["self"], session.attachment.address)
    return result


async def _install_in(worker: Any, relay: Address) -> None:
    from agentix.runtime.shared import callables, models  # type: ignore[import-not-found]

    setattr(worker, _ADDRESS, f"\0otel-sandbox-agentix-{os.urandom(16).hex()}")
    names = {
        "address": getattr(worker, _ADDRESS),
        "root": os.path.dirname(sys.modules["otel_sandbox"].__path__[0]),
        # As under `run`, it then captures fds 1 and 2 wherever it has pointed them.
        "variables": {RELAY_VARIABLE: relay._replace(parent="run").encode()},
    }
    request = models.RemoteRequest(
        callable=callables.RemoteCallable._resolve(exec),
        arguments=pickle.dumps(((_INSTALL, names), {})),
    )
    if not (response := await worker.call(request)).ok:
        why = f"{response.error.type}: {response.error.message}"
        faults.warn(f"cannot install in Agentix's worker ({why}). Not seen: its calls")


async def _send_call(proceed: Any, arguments: dict[str, Any]) -> Any:
    """In the server. When the host gives up, a function may run on, and would end as a success.

    The news takes a socket of its own, since a busy worker reads no frames.
    """
    try:
        return await proceed()
    except asyncio.CancelledError:
        address, call_id = getattr(arguments["self"], _ADDRESS, None), arguments["request"].call_id
        if address and call_id:
            with contextlib.suppress(OSError), _datagram_socket() as sender:
                sender.sendto(call_id.encode(errors="replace"), socket.MSG_DONTWAIT, address)
        raise


def _datagram_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


def listen_for_cancellations(address: str) -> None:
    listener = _datagram_socket()
    listener.bind(address)

    def listen() -> None:
        with contextlib.suppress(OSError):
            while True:
                if call := _open_calls.get(listener.recv(1024).decode(errors="replace")):
                    _cancelled(call)

    threading.Thread(target=listen, name="otel-sandbox-agentix", daemon=True).start()


def _cancelled(call: Call) -> None:
    """The host's timeout arrives so too. Its reason does not cross the wire."""
    with faults.contained:
        call.fail(f"Tool '{call.tool}' was cancelled by its caller.", "cancelled")
        if (session := installed.live_session()) and call.span.is_recording():
            session.refresh(call.span)  # so that it stands if the worker dies later


async def _call(proceed: Any, arguments: dict[str, Any]) -> Any:
    from agentix.runtime.shared.callables import display_name_for  # type: ignore[import-not-found]

    call_id = arguments["request"].call_id
    with open_or_join(_NAME, display_name_for(arguments["fn"]), call_id) as call:
        if call.harness != _NAME:
            return await proceed()
        _open_calls[call_id] = call
        try:
            response = await proceed()
        except asyncio.CancelledError:
            _cancelled(call)
            raise
        finally:
            _open_calls.pop(call_id, None)
        if not response.ok:
            with faults.contained:
                error = response.error
                record_raised(call, error.type, error.message, error.traceback or "")
        return response
