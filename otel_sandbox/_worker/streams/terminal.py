"""On a terminal, `sys.stdout.isatty()` stays true, so what a program does next must work too.

Fds 1 and 2 are pipes by then. The calls that ask or set something of a terminal get the original.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import sys
import termios
from collections.abc import Callable, Iterable
from typing import Any, Final

from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.streams.descriptor import Descriptor, is_relay_pipe

_FUNCTIONS: Final = {
    os: ("get_terminal_size", "ttyname", "tcgetpgrp", "tcsetpgrp"),
    fcntl: ("ioctl",),
    termios: tuple(name for name in dir(termios) if name.startswith("tc")),
}


def keep_terminals(fds: Iterable[int], patches: Patches) -> None:
    """To be called before `fds` become pipes."""
    terminals = {fd: Descriptor.copy_of(fd) for fd in fds if os.isatty(fd)}
    if not terminals:
        return

    def on_terminal(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            # Only `os.get_terminal_size` has a default, which is stdout.
            file: Any = args[0] if args else 1 if function.__name__ == "get_terminal_size" else None
            fd = file.fileno() if hasattr(file, "fileno") else file
            if isinstance(fd, int) and (terminal := terminals.get(fd)):
                with contained, contextlib.suppress(OSError):
                    if terminal.intact and is_relay_pipe(fd):
                        args = (terminal.fd, *args[1:])
            return function(*args, **kwargs)

        return call

    for terminal in terminals.values():
        patches.on_undo(terminal.close)
    for module, names in _FUNCTIONS.items():
        for name in names:
            patches.set(module, name, on_terminal(getattr(module, name)))
    if tty := sys.modules.get("tty"):  # It copies the functions of `termios` as it is imported.
        for name in _FUNCTIONS[termios]:
            patches.set(tty, name, getattr(termios, name))
