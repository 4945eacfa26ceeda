"""asyncio starts its children through `subprocess`, but waits and reads in its own way."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Final

from otel_sandbox._schema import STREAM_FD, STREAMS
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.integrations.for_subprocess import method
from otel_sandbox._worker.patches import Patches

# Set on the protocol by the first `communicate`. What arrives from then on is recorded as it
# comes, because a `communicate` that is cancelled on a timeout drops what it has read.
_RECORDING: Final = "_otel_sandbox_recording"
_STREAM_OF: Final = {STREAM_FD[stream]: stream for stream in STREAMS}


def _hook_transport(patches: Patches, module: ModuleType) -> None:
    transport = module.BaseSubprocessTransport
    for name, hook in (("_process_exited", _process_exited), ("_pipe_connection_lost", _pipe_lost)):
        patches.set(transport, name, method(getattr(transport, name), hook))


def _hook_process(patches: Patches, module: ModuleType) -> None:
    protocol, process = module.SubprocessStreamProtocol, module.Process
    patches.set(protocol, "pipe_data_received", method(protocol.pipe_data_received, _received))
    original_wait, original_communicate = process.wait, process.communicate

    @functools.wraps(original_wait)
    async def wait(self: Any) -> Any:
        returncode = await original_wait(self)
        if child := _child_of(self._transport):
            child.waited()
        return returncode

    @functools.wraps(original_communicate)
    async def communicate(self: Any, *args: Any, **kwargs: Any) -> Any:
        child = _child_of(self._transport)
        if child is None or not child.piped:
            return await original_communicate(self, *args, **kwargs)
        with contained:
            _start_recording(self, child)
        child.collecting = True
        try:
            return await original_communicate(self, *args, **kwargs)
        finally:
            child.collecting = False
            if self.returncode is not None:
                child.waited()

    patches.set(process, "wait", wait)
    patches.set(process, "communicate", communicate)


HOOKS: Final = {"asyncio.base_subprocess": _hook_transport, "asyncio.subprocess": _hook_process}


def _child_of(transport: Any) -> Child | None:
    return Child.of(transport.get_extra_info("subprocess"))


def _process_exited(original: Any, transport: Any, returncode: int) -> None:
    # A child with pipes is reported by `wait` or `communicate`, which may bring its last lines.
    if (child := _child_of(transport)) and not child.piped:
        child.waited()
    original(transport, returncode)


def _pipe_lost(original: Any, transport: Any, fd: int, error: Exception | None) -> None:
    if isinstance(error, OSError) and fd in _STREAM_OF and (child := _child_of(transport)):
        with contained:
            child.telemetry.stream_failed(_STREAM_OF[fd], error)
    original(transport, fd, error)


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
