"""The relay's end of a worker's socket: descriptors in, replies out."""

from __future__ import annotations

import os
import socket
from typing import Any, Final

from otel_sandbox._protocol import KEY, MOST_FDS, REPLY, WORKER, encode
from otel_sandbox._relay.loop import Loop

_RETRY_DELAY: Final = 0.005
# Replies that a worker no longer waits for are never read.
_MOST_UNSENT: Final = 4 * 1024 * 1024


class Connection:
    def __init__(self, fd: int, loop: Loop) -> None:
        """The relay's store owns `fd`."""
        self.fd = fd
        self.ended = False
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(False)
        self._loop = loop
        self._fds: dict[int, list[int]] = {}
        self._unsent = b""
        self._retries = 0

    def receive(self) -> None:
        while not self.ended:
            try:
                packet, fds, _, _ = socket.recv_fds(self._socket, KEY.size, MOST_FDS)
            except BlockingIOError:
                return
            except OSError:
                packet = b""
            if len(packet) < KEY.size:
                self.ended = True
                self._loop.unwatch(self.fd)
            elif fds:
                self._fds.setdefault(KEY.unpack(packet)[0], []).extend(fds)

    @property
    def waiting_fds(self) -> int:
        """How many have come ahead of the frames that say what they are."""
        return sum(map(len, self._fds.values()))

    def take_fds(self, key: int = WORKER, most: int = MOST_FDS) -> list[int]:
        if len(self._fds.get(key, ())) < most:
            self.receive()
        fds = self._fds.pop(key, [])
        if fds[most:]:
            self._fds[key] = fds[most:]
        return fds[:most]

    def reply(self, request: int, value: Any) -> None:
        payload = encode(value)
        if len(self._unsent) < _MOST_UNSENT:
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
        for fd in (fd for fds in self._fds.values() for fd in fds):
            os.close(fd)
        self._fds.clear()
