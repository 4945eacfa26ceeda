"""The relay's life."""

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
from otel_sandbox._relay.store import Store
from otel_sandbox._relay.workers import acceptor


def serve(store: Store, passthrough_reason: str | None) -> None:
    """With a `passthrough_reason`, earlier relays kept failing, and this one records nothing."""
    address = Address.decode(os.environ[RELAY_VARIABLE])
    assert address is not None
    # The loop gives up the GIL at each system call, and must get it back soon from the sender.
    sys.setswitchinterval(0.0005)
    relay = Relay(
        store, _settings.load(os.environ), address, passthrough_only=passthrough_reason is not None
    )
    if passthrough_reason is not None:
        relay.logs.warn(
            f"the relay cannot run ({passthrough_reason}); output is passed on and not recorded"
        )
    gc.freeze()
    acceptor.restore(relay)
    relay.turn()
    relay.recorder.sender.start()
    pruning = _prune_in_background(relay)

    while not relay.finished:
        relay.turn()

    relay.acceptor.close()
    if not address.path.startswith("\0"):
        Path(address.path).unlink(missing_ok=True)
    deadline = relay.drain_deadline()
    _drain_logs(relay, deadline)
    relay.recorder.journal.close()
    for log in relay.logs.each():
        relay.logs.let_go(log)
    if pruning.is_alive():
        pruning.join(max(deadline - time.monotonic(), 0))
    sender = relay.recorder.sender
    if relay.last_to_leave is None:
        sender.finish(deadline, relay.settings.exit_timeout)
    else:
        worker, request = relay.last_to_leave
        if not relay.exits.ran_out_of_time:
            sender.stop()  # first, so that `replay` can follow at once
        worker.connection.reply(request, True)
        if relay.exits.ran_out_of_time:  # Nobody waits for this, and the exit may yet arrive.
            sender.flush(relay.settings.exit_timeout)
    sender.stop()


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


def _drain_logs(relay: Relay, deadline: float) -> None:
    """For what background processes wrote after the primary worker had gone."""
    if not relay.logs.drained(deadline):
        for log in relay.logs.each():
            log.give_up()
    relay.report_skipped()
