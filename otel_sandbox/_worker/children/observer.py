"""What a caller has to say about the children that it starts.

A harness observes those of one command, and sets its helpers aside. Our own go unwatched.
"""

from __future__ import annotations

import contextvars
import functools
import subprocess
from typing import Any, Final

from otel_sandbox._schema import ProcessExit, Stream

_RECENT_BYTES: Final = 4096


class Observer:
    def __init__(self, command_line: str, outer: Observer | None, *, is_local: bool = True) -> None:
        """`outer` is there when one harness runs its command through another.

        `is_local`: a child may be the command, or its client.
        """
        self.command_line = command_line
        self.is_local = is_local
        self.clients: list[Any] = []  # each a `Child` whose end may have to wait for its engine
        self.is_open = True
        self.recent: dict[Stream, bytes] = {}  # the end of what has been recorded
        self.last: tuple[Any, ProcessExit] | None = None  # a `ChildTelemetry`, and its end
        self.explained: ProcessExit | None = None  # the last end that an engine has explained
        self._outer = outer

    def recorded(self, stream: Stream, data: bytes) -> None:
        both = self.recent.get(stream, b"") + data[-_RECENT_BYTES:]
        self.recent[stream] = both[-_RECENT_BYTES:]
        if self._outer is not None:
            self._outer.recorded(stream, data)

    def ended(self, child: Any, exit: ProcessExit) -> None:
        if self.is_open:
            self.last = child, exit
            if exit.reported and (exit.oom_suspected or exit.container_gone):
                self.explained = exit
        if self._outer is not None:
            self._outer.ended(child, exit)


class Aside:
    """A block in which a harness runs its helpers. A task that began there may outlive it."""

    def __enter__(self) -> None:
        self.is_open, self._token = True, _aside.set(self)

    def __exit__(self, *_: object) -> None:
        self.is_open = False
        _aside.reset(self._token)


def is_aside() -> bool:
    return (block := _aside.get()) is not None and block.is_open


_aside: Final = contextvars.ContextVar[Aside | None]("otel_sandbox.aside", default=None)
current: Final = contextvars.ContextVar[Observer | None]("otel_sandbox.observer", default=None)


def start_unwatched(*args: Any, **options: Any) -> subprocess.Popen[bytes]:
    """Only starts the process, which the caller then reaps and reports."""
    process: subprocess.Popen[bytes] = _unwatched(subprocess.Popen)(*args, **options)
    return process


@functools.cache
def _unwatched(popen: type) -> type:
    """Of the class that is in use now. gevent's patching breaks the standard one."""
    return type("Unwatched", (popen,), {"unwatched": True, "__del__": lambda _: None})
