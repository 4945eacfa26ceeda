"""Which process a worker is. Its own pid means something only in its own pid namespace."""

from __future__ import annotations

import os
import socket
import struct
from typing import Final, NamedTuple

from otel_sandbox._process.namespaces import pid_namespace
from otel_sandbox._protocol import Hello

_CREDENTIALS: Final = struct.Struct("3i")  # pid, uid, gid

ProcessKey = tuple[str, int]


class Identity(NamedTuple):
    namespace: str  # empty for the relay's own
    local_pid: int | None  # as the relay sees it, if it can

    def key(self, pid: int | None) -> ProcessKey:
        """For a pid that this worker has named."""
        return self.namespace, pid or 0


def identify(hello: Hello, connection_fd: int, *, primary: bool) -> Identity:
    if primary:  # It started us.
        return Identity("", hello.pid)
    peer, ours = _peer_pid(connection_fd), pid_namespace()
    is_apart = bool(ours and hello.pid_namespace) and hello.pid_namespace != ours
    if not is_apart and peer in (None, hello.pid):
        return Identity("", hello.pid)
    return Identity(hello.pid_namespace or f"of {peer}", peer or None)


def _peer_pid(fd: int) -> int | None:
    """0 if it lies outside our namespace, and None if the system does not tell."""
    connection = socket.socket(fileno=fd)
    try:
        answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    except (AttributeError, OSError):
        return None
    finally:
        connection.detach()
    pid: int = _CREDENTIALS.unpack(answer)[0]
    return None if pid == os.getpid() else pid  # gVisor answers with the pid of whoever asks.
