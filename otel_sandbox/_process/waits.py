"""What a thread waits for, from /proc alone. Nothing here stops, traces or signals it.

`syscall` gives the call and its descriptors, but only to a reader that may trace the process.
`wchan` gives the kernel function, whose names vary by version. gVisor has neither.
"""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import select
import stat
import struct
from collections.abc import Collection
from typing import Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis.hangs import Wait
from otel_sandbox._process import proc

# The system calls that block, by what they do: their numbers on x86-64, and in the generic table.
_SYSTEM_CALLS: Final = {
    "read": ((0, 17, 19, 43, 45, 47, 288, 299, 42), (63, 67, 65, 202, 207, 212, 242, 243, 203)),
    "write": ((1, 20, 40, 44, 46), (64, 66, 71, 206, 211)),
    "open": ((257,), (56,)),
    "poll": ((7, 271), (73,)),
    "select": ((23, 270), (72,)),
    "epoll": ((232, 281, 441), (22, 441)),
    "file_lock": ((72, 73), (25, 32)),
    "lock": ((202, 449, 65, 220), (98, 449, 193, 192)),
    "sleep": ((35, 230), (101, 115)),
    "child": ((61, 247), (260, 95)),
    "signal": ((34, 128, 130), (133, 137)),
}
_COLUMN: Final = {"x86_64": 0, "aarch64": 1, "riscv64": 1}.get(os.uname().machine)
_BY_NUMBER: Final = {
    str(number): call
    for call, columns in _SYSTEM_CALLS.items()
    for number in (() if _COLUMN is None else columns[_COLUMN])
}
# The first row with a part of the kernel function's name decides.
_BY_FUNCTION: Final = (
    ("full_pipe", ("pipe_write",)),
    ("pipe", ("pipe_read", "pipe_wait", "wait_for_partner", "fifo_open")),
    ("terminal", ("tty_read",)),
    ("accept", ("_accept",)),
    ("socket", ("sk_wait", "sk_stream", "unix_stream", "wait_for_more_packets")),
    ("file_lock", ("locks_", "flock", "setlk")),
    ("lock", ("futex", "semtimedop")),
    ("sleep", ("nanosleep",)),
    ("child", ("do_wait", "vfork", "kernel_clone")),
    ("signal", ("sigsuspend", "sigtimedwait", "pause")),
    ("events", ("poll", "select")),
)
# Of the things that one `poll` waits for, the first of these is named.
_TELLING: Final = ("connect", "socket", "terminal", "stdin", "full_pipe", "pipe", "child", "accept")
_MAX_FDS: Final = 256
_PATH_BYTES: Final = 512

_TABLES: Final = {b"TCP": "tcp", b"TCPv6": "tcp6", b"UDP": "udp", b"UDPv6": "udp6"}
_CONNECTING: Final = "02"
_LISTENING: Final = "0A"


def wait_by_state(task: proc.Stat) -> Wait:
    """What is known without reading anything more."""
    return Wait({"R": "computing", "T": "stopped", "t": "stopped"}.get(task.state, ""))


class Waits:
    """Of one process. `outputs` are the stdouts of those in the snapshot with it."""

    def __init__(self, pid: int, sockets: Sockets, outputs: Collection[str]) -> None:
        self._pid = pid
        self._sockets = sockets
        self._outputs = outputs

    def of(self, thread: int) -> Wait:
        task = proc.stat(self._pid, thread)
        if task is None or task.state in "ZX":
            return Wait()
        if (wait := wait_by_state(task)).kind:
            return wait
        folder = f"/proc/{self._pid}/task/{thread}"
        function = proc.read(f"{folder}/wchan").decode(errors="replace")
        kind = next((k for k, parts in _BY_FUNCTION if any(p in function for p in parts)), "")
        if task.state == "D":
            return Wait("child" if kind == "child" else "disk")
        number, *words = proc.read(f"{folder}/syscall").decode().split() or [""]
        if call := _BY_NUMBER.get(number):
            return self._in_call(call, [int(word, 16) for word in words], kind)
        return self._in_function(kind, function)

    def _in_call(self, call: str, arguments: list[int], kind: str) -> Wait:
        """`kind` is what the kernel function suggests."""
        fd = arguments[0] & 0xFFFFFFFF
        match call:
            case "read" | "write":
                wait = self._on(fd, writing=call == "write")
                is_fifo = not wait.kind and "pipe" in kind
                return Wait(kind, self._link(fd)) if is_fifo else wait
            case "open":
                path, whole, _ = self._memory(arguments[1], _PATH_BYTES).partition(b"\0")
                return Wait(kind, os.fsdecode(path) if whole else "")
            case "file_lock":
                return Wait(call, self._link(fd))
            case "poll":
                count = arguments[1] & 0xFFFFFFFF
                return self._on_any(self._polled(arguments[0], count)) if count else Wait("sleep")
            case "select":
                return self._on_any(self._selected(fd, *arguments[1:3])) if fd else Wait("sleep")
            case "epoll":
                return self._on_any(self._epolled(fd))
        return Wait(call)

    def _in_function(self, kind: str, function: str) -> Wait:
        """The descriptor is not known, unless the process has only one that fits."""
        fds = []
        if kind in ("socket", "accept") or function == "wait_woken":  # TCP's, and a terminal's
            fits = ("socket:",) if kind else ("socket:", "/dev/pts/", "/dev/tty")
            fds = [fd for fd, link in self._links.items() if link.startswith(fits)]
        elif "pipe_read" in function:
            others = ("socket:", "anon_inode:", "/dev/")  # What is left may be a named pipe.
            fds = [fd for fd, link in self._links.items() if not link.startswith(others)]
            fds = [fd for fd in fds if fd not in (1, 2) and self._is_readable(fd)]
        only = self._on(fds[0]) if len({self._links[fd] for fd in fds}) == 1 else Wait()
        return only if only.kind else Wait(kind)

    def _on(self, fd: int, *, writing: bool = False) -> Wait:
        link = self._link(fd)
        if link.startswith("socket:"):
            wait = self._sockets.wait_on(self._pid, fd, link)
            return Wait("stdin") if fd == 0 and not wait.target else wait
        if writing:
            return Wait("full_pipe" if link.startswith("pipe:") else "")
        if link.startswith(("/dev/pts/", "/dev/tty", "/dev/console")):
            return Wait("terminal")
        # In the middle of a pipeline, the process that writes is the one to look at.
        if link and link == self._link(0) and link not in self._outputs:
            return Wait("stdin")
        return Wait("pipe" if link.startswith("pipe:") else "child" if "pidfd" in link else "")

    def _on_any(self, fds: dict[int, bool]) -> Wait:
        """`fds` says of each whether it is to be written."""
        links = list(self._links.values())
        waits = []
        for fd, writing in fds.items():
            wait = self._on(fd, writing=writing)
            # An event loop wakes itself through a pair of sockets, or a pipe whose ends it holds.
            is_own_pipe = wait.kind == "pipe" and links.count(self._link(fd)) > 1
            is_local_socket = wait == Wait("socket") and self._is_loop(fds)
            if wait.kind in _TELLING and not (is_own_pipe or is_local_socket):
                waits.append(wait)
        return min(waits, key=lambda wait: _TELLING.index(wait.kind), default=Wait("events"))

    def _is_loop(self, fds: Collection[int]) -> bool:
        return len(fds) > 1 or "anon_inode:[eventpoll]" in self._links.values()

    def _polled(self, address: int, count: int) -> dict[int, bool]:
        data = self._memory(address, 8 * min(count, _MAX_FDS))
        entries = struct.iter_unpack("ihh", data[: len(data) // 8 * 8])
        return {fd: _only_writes(events) for fd, events, _ in entries if fd >= 0}

    def _selected(self, count: int, reading: int, writing: int) -> dict[int, bool]:
        count = min(count, _MAX_FDS)
        fds: dict[int, bool] = {}
        for address, writes in ((writing, True), (reading, False)):
            bits = int.from_bytes(self._memory(address, (count + 7) // 8), "little")
            fds |= {fd: writes for fd in range(count) if bits >> fd & 1}
        return fds

    def _epolled(self, fd: int) -> dict[int, bool]:
        rows = map(bytes.split, proc.read(f"/proc/{self._pid}/fdinfo/{fd}").split(b"\n")[:-1])
        return {int(r[1]): _only_writes(int(r[3], 16)) for r in rows if r[:1] == [b"tfd:"]}

    def _memory(self, address: int, size: int) -> bytes:
        with (
            contextlib.suppress(OSError, OverflowError),
            open(f"/proc/{self._pid}/mem", "rb", buffering=0) as file,
        ):
            return os.pread(file.fileno(), size, address)
        return b""

    def _link(self, fd: int) -> str:
        return proc.link(f"/proc/{self._pid}/fd/{fd}")

    @functools.cached_property
    def _links(self) -> dict[int, str]:
        return {fd: self._link(fd) for fd in proc.numbers_in(f"/proc/{self._pid}/fd")[:_MAX_FDS]}

    def _is_readable(self, fd: int) -> bool:
        # The link's own mode tells. Following it could hang on a dead network file system.
        with contextlib.suppress(OSError):
            return bool(os.lstat(f"/proc/{self._pid}/fd/{fd}").st_mode & stat.S_IRUSR)
        return False


def _only_writes(events: int) -> bool:
    return not events & select.POLLIN and bool(events & select.POLLOUT)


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
