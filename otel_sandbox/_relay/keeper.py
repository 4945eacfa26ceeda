"""The relay's parent. It holds a copy of every descriptor, and restarts a relay that dies.

It imports almost nothing, so that it works where the relay's libraries do not.
"""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
import socket
import sys
import time
from typing import Final

from otel_sandbox._protocol import NO_RELAY, REPLY
from otel_sandbox._relay.store import Entry, Store, apply_update
from otel_sandbox._schema import STREAMS

# A relay that fails this often, each time soon after it starts, will go on failing.
_MOST_FAILURES: Final = 5
_SOON: Final = 2.0
# A signal to every process in the sandbox must leave us to record what it does to the workload.
_IGNORED: Final = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGPIPE")


def main() -> None:
    _protect_self()
    pairs = (argument.split("=") for argument in sys.argv[1:])
    entries = {name: Entry(int(fd)) for name, fd in pairs}
    failures = 0
    while failures < _MOST_FAILURES:
        started = time.monotonic()
        status = _run_relay(entries)
        if status == 0:
            os._exit(0)
        # Someone who kills relays does not make them unfit to run.
        if status != -signal.SIGKILL:
            failures = failures + 1 if time.monotonic() < started + _SOON else 1
    _copy_only(entries)
    os._exit(1)


def _protect_self() -> None:
    for name in _IGNORED:
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with contextlib.suppress(OSError, ValueError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    _rename("otel-keeper")


def _rename(name: str) -> None:
    """So that `ps` tells us apart, and a tool's `pkill python` misses us."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(name)


def _run_relay(entries: dict[str, Entry]) -> int:
    """Keeps `entries` as the relay says, until it ends. Gives its return code."""
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    ended, alive = os.pipe()
    try:
        pid = os.fork()
    except OSError:
        pid = -1
    if pid == 0:
        ours.close()
        os.close(ended)
        _become_relay(Store(entries, theirs))
    theirs.close()
    os.close(alive)
    poller = select.poll()
    poller.register(ours, select.POLLIN)
    poller.register(ended, select.POLLIN)
    while any(fd == ours.fileno() for fd, _ in poller.poll()):
        apply_update(entries, ours)
    ours.close()
    os.close(ended)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if pid > 0 else 1


def _become_relay(store: Store) -> None:
    _rename("otel-relay")
    try:
        from otel_sandbox._relay.main import serve

        serve(store)
    except BaseException as error:
        store.keep_note(f"{type(error).__name__}: {error}"[:200])
        os._exit(1)
    os._exit(0)


def _copy_only(entries: dict[str, Entry]) -> None:
    """The last resort: the workload's output still reaches the container log."""
    logs = {s: entries[f"log.{s}"].fd for s in STREAMS if f"log.{s}" in entries}
    cause = entries.pop("note", Entry(-1)).label or "it crashes"
    with contextlib.suppress(OSError, KeyError):
        line = f"otel-sandbox: the relay cannot run ({cause}); output is not recorded\n"
        os.write(logs["stderr"], line.encode(errors="backslashreplace"))
    targets = {}
    for name, entry in entries.items():
        owner, _, part = name.partition(".")
        with contextlib.suppress(OSError):
            if name == "listener":
                os.close(entry.fd)
            elif part == "socket":
                os.write(entry.fd, REPLY.pack(NO_RELAY, 0))
            elif part in STREAMS and owner != "log":
                targets[entry.fd] = logs.get(entry.label[0] if entry.label else part)
    poller = select.poll()
    for fd in targets:
        poller.register(fd, select.POLLIN)
    while targets:
        for fd, _ in poller.poll():
            data = os.read(fd, 1 << 16)
            if not data:
                poller.unregister(fd)
                del targets[fd]
            with contextlib.suppress(OSError):
                while data and (target := targets[fd]) is not None:
                    data = data[os.write(target, data) :]
