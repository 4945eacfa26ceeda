"""Takes up what the keeper holds: the primary worker and, after a restart, all else."""

from __future__ import annotations

from otel_sandbox._mailbox import RELAYS, Mailbox
from otel_sandbox._relay.output.owner import Owner, OwnerContext
from otel_sandbox._relay.output.pipe import Label, Pipe
from otel_sandbox._relay.relay import Relay
from otel_sandbox._relay.workers.connection import Connection
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import NO_SPAN, STREAMS, SpanIds


def restore(relay: Relay) -> None:
    entries = dict(relay.store.entries)
    workers = {}
    for name in (name.removesuffix(".memory") for name in entries if name.endswith(".memory")):
        mailbox = Mailbox(entries[f"{name}.memory"].fd)
        connection = Connection(entries[f"{name}.socket"].fd, relay.loop)
        workers[name] = relay.add(
            name, mailbox, connection, None, restarted=bool(mailbox.cells[RELAYS])
        )
    pipes = {pipe.name: pipe for worker in workers.values() for pipe in worker.pipes.values()}
    context = OwnerContext(
        relay.recorder, relay.loop, relay.workers.live[0].context.resource if workers else {}
    )
    for name, entry in entries.items():
        holder, _, stream = name.partition(".")
        if stream not in STREAMS or holder == "log":
            continue
        known = Label(*entry.label) if entry.label else Label(stream, "", NO_SPAN, "worker", 0)
        if name not in pipes:
            parent = workers.get(known.outer.partition(".")[0])
            pipes[name] = Pipe(relay.pipes, name, stream, _owner(known, parent, context))
            pipes[name].merged = known.merged
        outer = pipes.get(known.outer)
        outer.attach(pipes[name]) if outer else pipes[name].start()


def _owner(known: Label, parent: Worker | None, spare_context: OwnerContext) -> Owner:
    ids = SpanIds._make(known.ids)
    if parent is None or not known.key:
        orphan = Owner(spare_context, ids, known.attribution)
        orphan.closed = True
        return orphan
    child = Owner(parent.context, ids, known.attribution, outer=parent.base)
    child.lost_tail = True
    return parent.owners.setdefault(known.key, child)
