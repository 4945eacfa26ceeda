"""The relay's end of a worker's socket: descriptors in, replies out, and who is there."""

from __future__ import annotations

import array
import os
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from otel_sandbox._process.proc import pid_namespace
from otel_sandbox._protocol import GREETING, KEY, MAX_FDS, REPLY, Hello, encode
from otel_sandbox._relay.loop import Loop

# A packet stays in the socket until its descriptors are safe. Only Linux lets us look at them so.
_PEEK: Final = socket.MSG_PEEK if sys.platform == "linux" else 0
_RETRY_DELAY: Final = 0.005
# A worker never reads replies that it has stopped waiting for, so they could pile up.
MAX_UNSENT: Final = 4 * 1024 * 1024
_CREDENTIALS: Final = struct.Struct("3i")  # pid, uid, gid
ProcessKey = tuple[str, int]


class Connection:
    def __init__(self, fd: int, loop: Loop) -> None:
        """The relay's store owns `fd`."""
        self.fd = fd
        self.ended = False
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(False)
        self._loop = loop
        self.greeting: list[int] = []
        self.on_pipes: Callable[[int, int, list[int]], None] | None = None
        self._unsent = b""
        self._retries = 0

    def receive(self) -> None:
        """Stops after a greeting, since what follows it is for `on_pipes`."""
        while not (self.ended or self.greeting):
            try:
                packet, fds = self._peek()
            except BlockingIOError:
                return
            except OSError:
                packet, fds = b"", []
            if len(packet) < KEY.size:
                self.ended = True
                self._loop.unwatch(self.fd)
                return
            key, bits = KEY.unpack(packet)
            if bits == GREETING:
                self.greeting = fds
            elif bits and self.on_pipes is not None:
                self.on_pipes(key, bits, fds)
            else:
                for fd in fds:  # A peek at a wake-up also copies those of the next packet.
                    os.close(fd)
            if _PEEK:
                self._socket.recv(KEY.size)

    def _peek(self) -> tuple[bytes, list[int]]:
        fds = array.array("i")
        room = socket.CMSG_SPACE(MAX_FDS * fds.itemsize)
        packet, rights, _, _ = self._socket.recvmsg(KEY.size, room, _PEEK)
        for _, _, data in rights:
            fds.frombytes(data)
        return packet, list(fds)

    def take_greeting(self) -> list[int]:
        self.receive()
        fds, self.greeting = self.greeting, []
        return fds

    def reply(self, request: int, value: Any) -> None:
        payload = encode(value)
        if len(self._unsent) < MAX_UNSENT:
            waiting = bool(self._unsent)
            self._unsent += REPLY.pack(request, len(payload)) + payload
            self._retries = 0
            self._send(retry=not waiting)

    def _send(self, retry: bool = True) -> None:
        try:
            sent = self._socket.send(self._unsent) if self._unsent else 0
        except BlockingIOError:
            sent = 0
        except OSError:
            sent = len(self._unsent)
        self._unsent = self._unsent[sent:]
        if self._unsent and retry:
            self._retries = 0 if sent else self._retries + 1
            self._loop.later(min(_RETRY_DELAY * 2 ** min(self._retries, 10), 1.0), self._send)

    def detach(self) -> None:
        self.ended = True
        self._loop.unwatch(self.fd)
        self._socket.detach()


class Identity(NamedTuple):
    """Which process a worker is. Its own pid means something only in its own pid namespace."""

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
