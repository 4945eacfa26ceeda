"""The relay's end of a worker's socket: descriptors in, replies out."""

from __future__ import annotations

import array
import os
import socket
import sys
from collections.abc import Callable
from typing import Any, Final

from otel_sandbox._protocol import GREETING, KEY, MAX_FDS, REPLY, encode
from otel_sandbox._relay.loop import Loop

# A packet stays in the socket until its descriptors are safe. Only Linux lets us look at them so.
_PEEK: Final = socket.MSG_PEEK if sys.platform == "linux" else 0
_RETRY_DELAY: Final = 0.005
# A worker never reads replies that it has stopped waiting for, so they could pile up.
MAX_UNSENT: Final = 4 * 1024 * 1024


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
