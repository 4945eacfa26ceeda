"""asyncio starts its children through `subprocess`, but waits and reads in its own way."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Final

from otel_sandbox._schema import STREAM_FD, STREAMS
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations.for_subprocess import waited
from otel_sandbox._worker.integrations.hooks import Hooks, require_fields

# Set on the protocol by the first `communicate`. What arrives from then on is recorded as it
# comes, because a `communicate` that is cancelled on a timeout drops what it has read.
_RECORDING: Final = "_otel_sandbox_recording"
_STREAM_OF: Final = {STREAM_FD[stream]: stream for stream in STREAMS}


def _hook_transport(hooks: Hooks, module: ModuleType) -> None:
    transport = module.BaseSubprocessTransport
    hooks.wrap(transport, "_process_exited", _process_exited, bind=["self", "returncode"])
    hooks.wrap(transport, "_pipe_connection_lost", _pipe_lost, bind=["self", "fd", "exc"])


def _hook_process(hooks: Hooks, module: ModuleType) -> None:
    require_fields(module.Process, "_transport", "_protocol")
    require_fields(module.streams.StreamReader, "_buffer")
    hooks.wrap(module.SubprocessStreamProtocol, "pipe_data_received", _received)
    hooks.wrap(module.Process, "wait", _wait)
    hooks.wrap(module.Process, "communicate", _communicate)


HOOKS: Final = {"asyncio.base_subprocess": _hook_transport, "asyncio.subprocess": _hook_process}


def _child_of(transport: Any) -> Child | None:
    return Child.of(transport.get_extra_info("subprocess"))


async def _wait(original: Any, process: Any) -> Any:
    returncode = await original(process)
    if child := _child_of(process._transport):
        waited(child, returncode)
    return returncode


async def _communicate(original: Any, process: Any, *args: Any, **kwargs: Any) -> Any:
    child = _child_of(process._transport)
    if child is None or not child.piped:
        return await original(process, *args, **kwargs)
    with contained:
        _start_recording(process, child)
    child.collecting = True
    try:
        return await original(process, *args, **kwargs)
    finally:
        child.collecting = False
        if process.returncode is not None:
            waited(child, process.returncode)


def _process_exited(proceed: Any, arguments: dict[str, Any]) -> Any:
    # A child with pipes is reported by `wait` or `communicate`, which may bring its last lines.
    if (child := _child_of(arguments["self"])) and not child.piped:
        waited(child, arguments["returncode"])
    return proceed()


def _pipe_lost(proceed: Any, arguments: dict[str, Any]) -> Any:
    stream, error = _STREAM_OF.get(arguments["fd"]), arguments["exc"]
    if isinstance(error, OSError) and stream and (child := _child_of(arguments["self"])):
        with contained:
            child.telemetry.stream_failed(stream, error)
    return proceed()


def _start_recording(process: Any, child: Child) -> None:
    if not hasattr(process._protocol, _RECORDING):
        setattr(process._protocol, _RECORDING, child)
        for stream in STREAMS:
            if (reader := getattr(process, stream)) is not None:
                child.collected(stream, [bytes(reader._buffer)])


def _received(original: Any, protocol: Any, fd: int, data: bytes) -> None:
    if (child := getattr(protocol, _RECORDING, None)) is not None:
        with contained:
            child.collected(_STREAM_OF[fd], [data])
    original(protocol, fd, data)
