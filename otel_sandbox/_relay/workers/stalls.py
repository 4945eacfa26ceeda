"""A snapshot of each call that has been silent for long, taken without the worker's help.

A sandbox that is later destroyed from outside has then already said where it hung.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection
from typing import Final

from otel_sandbox._diagnosis import exit_report, hangs
from otel_sandbox._diagnosis.snapshot import Snapshot
from otel_sandbox._process import snapshots
from otel_sandbox._process.descendants import Descendants, Marks
from otel_sandbox._process.proc import Stat
from otel_sandbox._relay.loop import Flow, Loop
from otel_sandbox._relay.output.owner import Owner
from otel_sandbox._schema import WARN, Attr, Event

# A timer cannot be cancelled. So that a short call leaves none to wake an idle relay much later,
# the first look comes soon, and only a call that is still open then gets a long one.
_FIRST_LOOK: Final = 1.0


class Stalls:
    """Of one worker."""

    def __init__(
        self,
        loop: Loop,
        limit: float,
        owners: Collection[Owner],
        pid: int | None,
        own_pid: int,
    ) -> None:
        """`owners` is a live view. The worker has `pid` here, and `own_pid` in its namespace."""
        self._loop, self._limit, self._owners = loop, limit, owners
        self._pid, self._own_pid = pid, own_pid
        self._watched: set[Owner] = set()
        self._will_look = False

    def opened(self, call: Owner) -> None:
        if self._limit < math.inf:
            self._watched.add(call)
            self._look_in(min(self._limit, _FIRST_LOOK))

    def closed(self, owner: Owner) -> None:
        if owner in self._watched:
            self._watched.remove(owner)
            owner.note_activity()  # The call around it has moved on.

    def clear(self) -> None:
        self._watched.clear()

    def _look_in(self, seconds: float) -> None:
        if not self._will_look:
            self._will_look = True
            self._loop.later(seconds, self._look)

    def _look(self) -> None:
        self._will_look = False
        if not self._watched:
            return
        now, waits = time.monotonic(), []
        calls = (owner for owner in self._owners if owner.tool)
        outer = {above for call in calls for above in call.lineage() if above is not call}
        for call in list(self._watched):
            # The innermost call speaks for those around it.
            left = self._limit if call in outer else call.active_at + self._limit - now
            if left > 0:
                waits.append(left)
            else:
                self._watched.remove(call)
                self._loop.start(self._report(call, now - call.active_at))
        if waits:
            self._look_in(min(waits))

    def _report(self, call: Owner, silent_for: float) -> Flow:
        children = [o for o in (call, *self._owners) if o.pid not in (0, self._own_pid)]
        if self._pid != self._own_pid:  # Their pids are those of another namespace.
            children = []
        own = {child.pid for child in children if call in child.lineage()}
        others = {child.pid for child in children} - own

        def take() -> Snapshot:
            pending = snapshots.PendingSnapshot(
                "stall", lambda deadline: self._find(own, others, deadline), silent_for
            )
            pending.wait()
            return pending.finish()

        snapshot = yield self._loop.in_thread(take)
        if snapshot is None or call.closed:
            return
        snapshot = snapshots.redacted(snapshot, call.context.recorder.redactor.text)
        body = f"{exit_report.tool_label(call.tool)} has stalled. {hangs.sentence(snapshot)}"
        attributes = {Attr.TOOL_NAME: call.tool, **hangs.event_attributes(snapshot)}
        call.event(Event.SNAPSHOT, WARN, body, attributes)

    def _find(self, children: set[int], others: set[int], deadline: float) -> list[Stat]:
        """Below the call's children. With none, it is stuck in the worker itself."""
        found = {
            stat.pid: stat
            for pid in sorted(children)
            if time.monotonic() < deadline
            for stat in Descendants(pid, Marks()).find(deadline)
        }
        if found or not self._pid:
            return list(found.values())
        return _below_only(Descendants(self._pid, Marks()).find(deadline), self._pid, others)


def _below_only(stats: list[Stat], root: int, without: set[int]) -> list[Stat]:
    """`root` and those that parents lead to from it, but not through a pid of `without`."""
    kept = [stat for stat in stats if stat.pid == root]
    for parent in kept:
        kept += [stat for stat in stats if stat.parent == parent.pid and stat.pid not in without]
    return kept
