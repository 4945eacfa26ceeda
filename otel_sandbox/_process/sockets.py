"""Where a process's socket leads, from the kernel's tables in /proc."""

from __future__ import annotations

import ipaddress
import os
import struct
from typing import Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis.snapshot import Wait
from otel_sandbox._process import proc

_TABLES: Final = {b"TCP": "tcp", b"TCPv6": "tcp6", b"UDP": "udp", b"UDPv6": "udp6"}
_CONNECTING: Final = "02"
_LISTENING: Final = "0A"


class Sockets:
    """Reads each table once, since the kernel walks all its connections to make one."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._tables: dict[tuple[str, str], dict[str, list[str]]] = {}

    def wait_on(self, pid: int, fd: int, link: str) -> Wait:
        """Without a target unless it is an internet socket."""
        try:
            protocol = os.getxattr(f"/proc/{pid}/fd/{fd}", "system.sockprotoname").rstrip(b"\0")
        except OSError:
            return Wait("socket")
        row = self._table(pid, _TABLES[protocol]).get(link) if protocol in _TABLES else None
        if row is None:
            return Wait("socket")
        local, remote, state = row
        if state == _LISTENING:
            return Wait("accept", _address(local))
        peer = "" if remote.endswith(":0000") else _address(remote)
        return Wait("connect" if state == _CONNECTING else "socket", peer)

    def _table(self, pid: int, name: str) -> dict[str, list[str]]:
        key = proc.link(f"/proc/{pid}/ns/net") or str(pid), name
        if key not in self._tables and _clock.monotonic() < self._deadline:
            table = self._tables[key] = {}
            for row in map(str.split, proc.lines(f"/proc/{pid}/net/{name}")):
                table[f"socket:[{row[9]}]"] = row[1:4]
                if _clock.monotonic() > self._deadline:
                    break
        return self._tables.get(key, {})


def _address(text: str) -> str:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    digits, _, port = text.partition(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    address = getattr(address, "ipv4_mapped", None) or address
    host = f"[{address}]" if address.version == 6 else str(address)
    return f"{host}:{int(port, 16)}"
