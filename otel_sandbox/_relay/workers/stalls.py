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
from otel_sandbox._process import proc, snapshots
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
        self._watched: dict[Owner, int] = {}  # with the time that each opened
        self._will_look = False

    def opened(self, call: Owner, time_ns: int) -> None:
        if self._limit < math.inf:
            self._watched[call] = time_ns
            self._look_in(min(self._limit, _FIRST_LOOK))

    def closed(self, owner: Owner) -> None:
        self._watched.pop(owner, None)
        if owner.tool:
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
                self._loop.start(self._report(call, self._watched.pop(call), now - call.active_at))
        if waits:
            self._look_in(min(waits))

    def _report(self, call: Owner, opened_ns: int, silent_for: float) -> Flow:
        children = [o for o in (call, *self._owners) if o.pid not in (0, self._own_pid)]
        if self._pid != self._own_pid:  # Their pids are those of another namespace.
            children = []
        own = {child.pid for child in children if call in child.lineage()}
        others = {child.pid for child in children} - own

        def find(deadline: float) -> list[Stat]:
            return self._below(own, deadline) or self._in_worker(others, opened_ns, deadline)

        def take() -> Snapshot:
            pending = snapshots.PendingSnapshot("stall", find, silent_for)
            pending.wait()
            return pending.finish()

        snapshot = yield self._loop.in_thread(take)
        if snapshot is None or call.closed:
            return
        snapshot = snapshots.redacted(snapshot, call.context.recorder.redactor.text)
        body = f"{exit_report.tool_label(call.tool)} has stalled. {hangs.sentence(snapshot)}"
        attributes = {Attr.TOOL_NAME: call.tool, **hangs.event_attributes(snapshot)}
        call.event(Event.SNAPSHOT, WARN, body, attributes)

    def _below(self, children: set[int], deadline: float) -> list[Stat]:
        found = {
            stat.pid: stat
            for pid in sorted(children)
            if time.monotonic() < deadline
            for stat in Descendants(pid, Marks()).find(deadline)
        }
        return list(found.values())

    def _in_worker(self, others: set[int], opened_ns: int, deadline: float) -> list[Stat]:
        """For a call with no child: the worker, and what it has started unwatched since then."""
        live = Descendants(self._pid, Marks()).find(deadline) if self._pid else []
        opened = proc.ticks_at(opened_ns) if live else 0
        new = [stat for stat in live if stat.started >= opened and stat.pid not in others]
        found = [stat for stat in live if stat.pid == self._pid]
        for parent in found:
            found += [stat for stat in new if stat.parent == parent.pid]
        return found
