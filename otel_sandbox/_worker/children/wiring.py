"""Connects a new child to the pipes and terminals through which the worker talks to it."""

from __future__ import annotations

import builtins
import io
from collections.abc import Mapping
from typing import Any, Final

from otel_sandbox._schema import STREAM_FD, STREAMS
from otel_sandbox._worker.children import endpoints, reads
from otel_sandbox._worker.children.child import Child
from otel_sandbox._worker.children.endpoints import NO_BACKLOG, Endpoint
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.hooks import active, hooked
from otel_sandbox._worker.patches import Patches, is_hook

_STREAM_OF: Final = {STREAM_FD[stream]: stream for stream in STREAMS}
_patches: Final = Patches()


def enabled() -> bool:
    return "pipes" in active and not reads.are_private()


def connect(child: Child, fd: int, endpoint: Endpoint | None) -> None:
    """`endpoint` leads to the child's `fd`: 0, 1 or 2."""
    if endpoint is None or not enabled():
        return
    child.endpoints.append(endpoint)
    earlier = endpoint.writer
    if fd == 0:
        endpoint.reader = child
    elif earlier is not child:  # As both fd 1 and fd 2, it is stdout.
        if isinstance(earlier, Child) and earlier.telemetry.call is not child.telemetry.call:
            # Children of two calls share it, and nothing tells their bytes apart.
            endpoint.ignored |= not earlier.is_reported and earlier.ending is None
        endpoint.writer, endpoint.stream = child, _STREAM_OF[fd]
        endpoint.at_end, endpoint.backlog = False, NO_BACKLOG


def connect_file(child: Child, fd: int, file: Any) -> None:
    """For a pipe that was made for this child alone."""
    if enabled() and (endpoint := endpoints.tap(file)) is not None:
        endpoint.fd = file.fileno()
        connect(child, fd, endpoint)


def connect_given(child: Child, given: Mapping[int, int]) -> None:
    """`given`: for some of the child's fds, the descriptor that the program chose."""
    for fd, chosen in sorted(given.items()):
        if chosen > 2 and chosen not in child.telemetry.fds:
            endpoint = endpoints.at(chosen, of_child=True)
            # The worker holds neither end of a pipe between two children.
            if endpoint is not None and endpoint.fd == -1:
                connect(child, fd, endpoint)
                watch_open()


def open_and_tap(original: Any, *args: Any, **kwargs: Any) -> Any:
    file = original(*args, **kwargs)
    if args and type(args[0]) is int and args[0] > 2:
        with contained:
            endpoints.tap(file)
    return file


def watch_open() -> None:
    """Only from the first bare descriptor on, so that most workers keep the real `open`."""
    if enabled() and io.open is builtins.open and not is_hook(io.open):
        _patches.set(io, "open", hooked(io.open, open_and_tap))
        _patches.set(builtins, "open", io.open)


def disconnect_all() -> None:
    _patches.undo()
    endpoints.forget_all()
