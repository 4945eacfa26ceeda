"""The descriptors that outlive a relay, because its keeper holds a copy of each.

A name is `listener`, `log.<stream>`, or `<worker or child>.<part>`, where the part is `socket`,
`memory`, `pidfd`, a stream, or `<stream>.spare`.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from otel_sandbox._protocol import MAX_FDS, decode, encode, send_packet, take_spare

_KEEPER_TIMEOUT: Final = 1.0
# This many labels fit the 2 KiB to which macOS limits a datagram.
MAX_UNSENT: Final = 8


class Entry(NamedTuple):
    fd: int
    label: Any = None


class Store:
    """The relay's side. It owns the descriptors in `entries`."""

    def __init__(self, entries: dict[str, Entry], keeper: socket.socket) -> None:
        self.entries = entries
        self._keeper: socket.socket | None = keeper
        self._unsent: dict[str, Any] = {}
        keeper.settimeout(_KEEPER_TIMEOUT)

    def keep(self, entries: Mapping[str, Entry]) -> None:
        self.flush()  # or the keeper could run out of descriptors before we do
        self.entries.update(entries)
        labels = [(name, entry.label) for name, entry in entries.items()]
        self._tell(labels, [entry.fd for entry in entries.values()])

    def relabel(self, labels: Mapping[str, Any]) -> None:
        """The keeper hears of it at the next `flush`, since each message wakes it."""
        self._unsent.update(labels)
        if len(self._unsent) >= MAX_UNSENT:
            self.flush()

    def flush(self) -> None:
        if self._unsent:
            labels, self._unsent = self._unsent, {}
            self._tell(list(labels.items()), [])

    def keep_note(self, text: str) -> None:
        """Why this relay fails, for the warning if the keeper falls back to passthrough only."""
        self._tell([("note", text)], [])

    def close(self, *names: str) -> None:
        for name in names:
            self.close_soon(name)
        self.flush()

    def close_soon(self, name: str) -> None:
        """The keeper's copy stays open until the next `flush`."""
        if entry := self.entries.pop(name, None):
            os.close(entry.fd)
            self.relabel({name: None})

    def empty_spare(self, name: str) -> None:
        """Closes the copy of a pipe's read end that its worker keeps waiting in a socket."""
        if entry := self.entries.get(f"{name}.spare"):
            for fd in take_spare(entry.fd):
                os.close(fd)

    def _tell(self, labels: list[tuple[str, Any]], fds: list[int]) -> None:
        try:
            if self._keeper is not None:
                send_packet(self._keeper, encode(labels), fds)
        except OSError:
            self._keeper = None  # Capture goes on, with nobody to restart it.


def apply_update(entries: dict[str, Entry], relay: socket.socket) -> bool:
    """The keeper's side. A name that comes with neither a descriptor nor a label is dropped.

    False at the end of the updates, which on gVisor reads as an empty datagram.
    """
    payload, fds, _, _ = socket.recv_fds(relay, 1 << 16, MAX_FDS + 1)
    if not payload:
        return False
    for index, (name, label) in enumerate(decode(payload)):
        fd = fds[index] if index < len(fds) else entries.get(name, Entry(-1)).fd
        if fds or label is not None:
            entries[name] = Entry(fd, label)
        elif entries.pop(name, None) and fd >= 0:
            os.close(fd)
    return True
