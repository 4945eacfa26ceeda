"""uvloop starts, reads, signals and reaps its children in C, and its transports take no patches.

So the program's protocol and the loop's transport each get a stand-in for the other.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import subprocess
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Final

from otel_sandbox._worker import installed
from otel_sandbox._worker.children import endpoints
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.endpoints import Endpoint
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import Hooks, hooked
from otel_sandbox._worker.integrations import for_pipes

_OPTIONS: Final = {0: "stdin", 1: "stdout", 2: "stderr"}


def _hook_loop(hooks: Hooks, module: ModuleType) -> None:
    functions: dict[str, Callable[..., Any]] = {
        "subprocess_exec": _exec,
        "subprocess_shell": _shell,
        "connect_read_pipe": functools.partial(_connect, _ReadProtocol),
        "connect_write_pipe": functools.partial(_connect, _WriteProtocol),
    }
    for name, hook in functions.items():
        # Not `wrap`, which cannot always tell that a function in C is async.
        hooks.replace(module.Loop, name, functools.partial(hooked, hook=hook, is_async=True))


HOOKS: Final = {"uvloop": _hook_loop}


class _StandIn:
    def __init__(self, real: Any, **own: Any) -> None:
        vars(self).update(own, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __repr__(self) -> str:
        return repr(self._real)


async def _exec(original: Any, loop: Any, protocol_factory: Any, *args: Any, **given: Any) -> Any:
    return await _spawn(original, loop, protocol_factory, args, args, given)


async def _shell(original: Any, loop: Any, protocol_factory: Any, cmd: Any, **given: Any) -> Any:
    return await _spawn(original, loop, protocol_factory, [cmd], ("/bin/sh", "-c", cmd), given)


async def _spawn(
    original: Any,
    loop: Any,
    factory: Any,
    args: Sequence[Any],
    argv: Sequence[Any],
    options: dict[str, Any],
) -> Any:
    child = None
    with contained:
        if installed.session() is not None and argv:
            child = _open_child(argv, options)
    if child is None:
        return await original(loop, factory, *args, **options)
    try:
        _, protocol = await original(
            loop, lambda: _ProcessProtocol(factory(), _child=child), *args, **options
        )
    except BaseException as error:
        if not child.pid:
            with contained:
                child.failed_to_start(error)
        raise
    return protocol._transport, protocol._real


def _open_child(argv: Sequence[Any], options: dict[str, Any]) -> Child:
    """Also changes `options`, to give the child its own pipes and its trace context."""
    chosen = {}
    for fd, name in _OPTIONS.items():
        value = options.get(name, subprocess.PIPE)
        with contextlib.suppress(AttributeError, ValueError, OSError):  # uvloop will refuse it
            chosen[fd] = fd if value is None else value if type(value) is int else value.fileno()
    path = options.get("executable") or argv[0]
    outputs = [chosen[fd] for fd in (1, 2) if chosen.get(fd, -1) >= 0]
    child = Child(path, argv, outputs, env=options.get("env"), cwd=options.get("cwd"))
    for_pipes.connect_given(child, chosen)
    for fd in (1, 2):
        if (own := child.telemetry.fds.get(chosen.get(fd, -1))) is not None:
            options[_OPTIONS[fd]] = own
    if child.env is None or type(child.env) is dict:
        options["env"] = child.environment()
    return child


class _ProcessProtocol(_StandIn):
    _child: Child

    def connection_made(self, transport: Any) -> None:
        child = self._child
        self._transport = _ProcessTransport(transport, _child=child)
        self._endpoints: dict[int, Endpoint] = {}
        child.attach_to(self._transport)
        child.returncode = transport.get_returncode  # `wait` may return before `process_exited`
        with contained:
            child.started(transport.get_pid())
            for fd in _OPTIONS:
                if (pipe := transport.get_pipe_transport(fd)) is not None:
                    self._connect(fd, pipe)
        self._real.connection_made(self._transport)

    def _connect(self, fd: int, pipe: Any) -> None:
        socket = None if pipe.is_closing() else pipe.get_extra_info("socket")
        number = -1 if socket is None else socket.fileno()
        # A pipe may have ended already, with its bytes still to be delivered.
        self._endpoints[fd] = endpoint = endpoints.at(number) or Endpoint((0, 0))
        endpoint.fd = number
        for_pipes.connect(self._child, fd, endpoint)
        if fd == 0:
            self._transport._stdin = _WriteTransport(pipe, _endpoint=endpoint)
        elif number != -1:
            self._child.read_by_loop = [*self._child.read_by_loop, number]

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if (endpoint := self._endpoints.get(fd)) is not None:
            endpoint.was_read(data)
        self._real.pipe_data_received(fd, data)

    def pipe_connection_lost(self, fd: int, exc: BaseException | None) -> None:
        if (endpoint := self._endpoints.pop(fd, None)) is not None:
            endpoint.was_read(b"")
        with contained:
            if isinstance(exc, OSError) and (stream := endpoints.STREAM_OF.get(fd)):
                self._child.telemetry.stream_failed(stream, exc)
            self._report_if_done()
        self._real.pipe_connection_lost(fd, exc)

    def process_exited(self) -> None:
        with contained:
            self._child.note_returncode(self._transport.get_returncode())
            self._child.returncode = None  # Or the child would keep its transport alive.
            self._report_if_done()
        self._real.process_exited()

    def _report_if_done(self) -> None:
        """Its last words may follow the news of its exit."""
        if self._child.ending is not None and not self._endpoints.keys() - {0}:
            self._child.waited()


class _ProcessTransport(_StandIn):
    _child: Child
    _stdin: _WriteTransport | None = None

    def get_pipe_transport(self, fd: int) -> Any:
        return self._stdin if fd == 0 and self._stdin else self._real.get_pipe_transport(fd)

    def _note_signal(self, number: int) -> None:
        with contained:
            if self._real.get_returncode() is None and isinstance(number, int):
                self._child.note_signal(number)

    def send_signal(self, signal: int) -> None:
        self._note_signal(signal)
        self._real.send_signal(signal)

    def terminate(self) -> None:
        self._note_signal(signal.SIGTERM)
        self._real.terminate()

    def kill(self) -> None:
        self._note_signal(signal.SIGKILL)
        self._real.kill()

    def close(self) -> None:
        self._note_signal(signal.SIGKILL)
        self._real.close()


class _WriteTransport(_StandIn):
    _endpoint: Endpoint

    def write(self, data: Any) -> None:
        self._endpoint.will_be_written()
        self._real.write(data)

    def writelines(self, lines: Any) -> None:
        self._endpoint.will_be_written()
        self._real.writelines(lines)


async def _connect(stand_in: Any, original: Any, loop: Any, proto_factory: Any, pipe: Any) -> Any:
    """For a pipe of `subprocess`, or a terminal, that the program hands to the loop."""
    endpoint = None
    with contextlib.suppress(AttributeError, ValueError, OSError):
        endpoint = endpoints.find(pipe.fileno())
    if endpoint is None or not (endpoint.reader or endpoint.writer or endpoint.is_terminal):
        return await original(loop, proto_factory, pipe)
    transport, protocol = await original(
        loop, lambda: stand_in(proto_factory(), _endpoint=endpoint), pipe
    )
    return vars(protocol).get("_transport", transport), protocol._real


class _ReadProtocol(_StandIn):
    def data_received(self, data: bytes) -> None:
        self._endpoint.was_read(data)
        self._real.data_received(data)


class _WriteProtocol(_StandIn):
    def connection_made(self, transport: Any) -> None:
        self._transport = _WriteTransport(transport, _endpoint=self._endpoint)
        self._real.connection_made(self._transport)
