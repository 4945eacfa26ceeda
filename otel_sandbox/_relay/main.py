"""The relay from start to end: take up the workers, serve them, close the journal, deliver."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import time
from pathlib import Path

from otel_sandbox import _settings
from otel_sandbox._journal.retention import prune
from otel_sandbox._protocol import RELAY_VARIABLE, Address
from otel_sandbox._relay.relay import Relay
from otel_sandbox._relay.restore import restore
from otel_sandbox._relay.store import Store
from otel_sandbox._relay.workers.exits import LAST_WRITES_TIMEOUT


def serve(store: Store, passthrough_reason: str | None) -> None:
    """With a `passthrough_reason`, earlier relays kept failing, and this one records nothing."""
    address = Address.decode(os.environ[RELAY_VARIABLE])
    assert address is not None
    # The loop gives up the GIL at each system call, and must get it back soon from the sender.
    sys.setswitchinterval(0.0005)
    threading.stack_size(2 * _settings.MIB)  # The usual 8 MiB each would count against RLIMIT_AS.
    relay = Relay(
        store, _settings.load(os.environ), address, passthrough_only=passthrough_reason is not None
    )
    if passthrough_reason is not None:
        relay.logs.warn(
            f"the relay cannot run ({passthrough_reason}); output is passed on and not recorded"
        )
    gc.freeze()
    gc.enable()
    restore(relay)
    relay.turn()
    relay.recorder.sender.start()
    pruning = _prune_in_background(relay)

    while not relay.finished:
        relay.turn()
    _finish(relay, address, pruning)


def _finish(relay: Relay, address: Address, pruning: threading.Thread) -> None:
    """Each step is guarded: after an exception the keeper would start a relay that has no work."""
    guard, logs, sender = relay.loop.guard, relay.logs, relay.recorder.sender
    deadline = time.monotonic() + relay.settings.drain_timeout
    exit_timeout = relay.settings.exit_timeout
    with guard():
        relay.acceptor.close()
        if not address.path.startswith("\0"):
            Path(address.path).unlink(missing_ok=True)
    with guard():  # Background processes may have written after the primary worker had gone.
        logs.drained(time.monotonic() + LAST_WRITES_TIMEOUT)
        logs.write_off()
        logs.report_skipped(relay.recorder, relay.workers.resource)
    with guard():
        relay.recorder.journal.close()
    with guard():
        logs.let_go_of_empty()
    if pruning.is_alive():
        pruning.join(max(deadline - time.monotonic(), 0))
    with guard():
        if relay.exits.last_to_leave is None:
            sender.finish(deadline, exit_timeout)
        elif not relay.exits.ran_out_of_time:
            sender.stop()  # before the reply, so that `replay` can take the journal at once
    with guard():
        if relay.exits.last_to_leave is not None:
            relay.exits.last_to_leave()
            if relay.exits.ran_out_of_time:  # Nobody waits now, so the exit event gets a last try.
                sender.flush(exit_timeout)
    with guard():
        sender.stop()
    with guard():
        logs.outlast_readers()


def _prune_in_background(relay: Relay) -> threading.Thread:
    root = relay.recorder.journal.directory.parent
    thread = threading.Thread(
        target=relay.loop.guarded,
        args=[lambda: prune(root, relay.settings.retain, relay.logs.warn)],
        daemon=True,
    )
    with contextlib.suppress(RuntimeError):  # The sandbox is at its limit of threads.
        thread.start()
    return thread
