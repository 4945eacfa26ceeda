"""The relay's parent. It holds a copy of every descriptor, and restarts a relay that dies.

It imports almost nothing, so that it works where the relay's libraries do not.
"""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import select
import signal
import socket
import sys
import time
from typing import Final

from otel_sandbox._process.protection import be_last_for_oom_killer, rename
from otel_sandbox._relay.store import Entry, Store, apply_update

# A relay that fails this often, each time soon after it starts, will go on failing. The next ones
# only pass output through and record nothing.
MAX_FAILURES: Final = 3
_SOON: Final = 2.0
# A signal to every process in the sandbox must leave us to record what it does to the workload.
_IGNORED: Final = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGPIPE")
# Their soft limits are meant for the workload. Not RLIMIT_FSIZE, which must hold for its stdout.
_RAISED: Final = ("RLIMIT_NOFILE", "RLIMIT_AS", "RLIMIT_DATA", "RLIMIT_CPU")


def main() -> None:
    _protect_self()
    pairs = (argument.split("=") for argument in sys.argv[1:])
    entries = {name: Entry(int(fd)) for name, fd in pairs}
    failures = 0
    while failures < 2 * MAX_FAILURES:
        started = time.monotonic()
        why = entries.pop("note", Entry(-1, "it crashes")).label
        status = _run_relay(entries, why if failures >= MAX_FAILURES else None)
        if status == 0:
            os._exit(0)
        # SIGKILL comes from outside, and is no sign that the next relay will fail.
        if status != -signal.SIGKILL:
            failures = failures + 1 if time.monotonic() < started + _SOON else 1
    os._exit(1)


def _protect_self() -> None:
    for name in _IGNORED:
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for limit in (getattr(resource, name) for name in _RAISED):
        with contextlib.suppress(OSError, ValueError):
            _, hard = resource.getrlimit(limit)
            resource.setrlimit(limit, (hard, hard))
    rename("otel-keeper")
    be_last_for_oom_killer()


def _run_relay(entries: dict[str, Entry], passthrough_reason: str | None) -> int:
    """Applies the relay's updates to `entries` until it ends. Gives its return code."""
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    ended, alive = os.pipe()
    try:
        pid = os.fork()
    except OSError:
        pid = 0  # The sandbox is at its limit of processes, so we relay, with nobody to restart us.
    if pid == 0:
        ours.close()
        os.close(ended)
        _become_relay(Store(entries, theirs), passthrough_reason)
    theirs.close()
    os.close(alive)
    poller = select.poll()
    poller.register(ours, select.POLLIN)
    poller.register(ended, select.POLLIN)
    while any(fd == ours.fileno() for fd, _ in poller.poll()) and apply_update(entries, ours):
        pass
    ours.close()
    os.close(ended)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _become_relay(store: Store, passthrough_reason: str | None) -> None:
    rename("otel-relay")
    gc.disable()  # until it serves: what the imports make is kept for good
    try:
        from otel_sandbox._relay.relay import serve

        serve(store, passthrough_reason)
    except BaseException as error:
        store.keep_note(f"{type(error).__name__}: {error}"[:200])
        os._exit(1)
    os._exit(0)
