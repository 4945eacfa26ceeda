"""`run --install`: the command's side of `bootstrap/sitecustomize.py`."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Final

from otel_sandbox._diagnosis.exit_report import on_one_line
from otel_sandbox._protocol import Address

_BOOTSTRAP: Final = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")
_ENDED: Final = b"\0"


class AutoInstall:
    """Hears from each Python whether it has installed, and warns of the first that has not."""

    def __init__(self, relay: Address, warn: Callable[[str], object]) -> None:
        self._address = relay._replace(socket_name=f"{relay.socket_name}-{os.getpid()}")
        self._warn = warn
        self._reports: set[bool] = set()  # whether each had a problem
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self._address.path)
        self._thread = threading.Thread(target=self._listen, daemon=True)

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        paths = filter(None, [_BOOTSTRAP, environ.get("PYTHONPATH")])
        ours = {"_OTEL_SANDBOX_INSTALL": self._address.socket_name}
        return {**environ, **ours, "PYTHONPATH": os.pathsep.join(paths)}

    def start(self) -> None:
        """Only once the command has been forked."""
        with contextlib.suppress(RuntimeError):  # At the limit of threads, we read at the end.
            self._thread.start()

    def _listen(self, flags: int = 0) -> None:
        with contextlib.suppress(OSError):
            while (problem := self._socket.recv(1024, flags)) != _ENDED:
                if problem and True not in self._reports:
                    text = on_one_line(os.fsdecode(problem))
                    self._warn(f"--install: {text}; its output and its exit are still captured")
                self._reports.add(bool(problem))

    def finish(self, *, has_run: bool) -> None:
        if self._thread.is_alive():
            self._socket.sendto(_ENDED, self._address.path)
            self._thread.join()
        self._listen(socket.MSG_DONTWAIT)
        self._socket.close()
        if not self._address.path.startswith("\0"):
            os.unlink(self._address.path)
        if has_run and not self._reports:
            self._warn(
                "--install found no Python: the command started none, replaced PYTHONPATH, "
                "or used -I, -S or -E"
            )
