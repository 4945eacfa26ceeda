"""Calls that run long, and a snapshot of each call or rollout that is silent for long.

It is taken without the worker's help. A sandbox that is later destroyed from outside has then
already said where it hung.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Collection
from typing import Final

from otel_sandbox._diagnosis import exit_report, hangs
from otel_sandbox._diagnosis.hangs import Snapshot
from otel_sandbox._process import proc, snapshots
from otel_sandbox._process.descendants import Descendants, Marks
from otel_sandbox._process.proc import Stat
from otel_sandbox._relay.loop import Flow, Loop
from otel_sandbox._relay.output.owner import Owner
from otel_sandbox._schema import INFO, WARN, Attr, Event, Span

# A timer cannot be cancelled. So that a short call leaves none to wake an idle relay much later,
# the first look comes soon, and only a call that is still open then gets a long one.
_FIRST_LOOK: Final = 1.0
_LONG: Final = 1.0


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
        self._rollouts: dict[tuple[int, str], Owner] = {}
        self._will_look = False

    def see(self, span: Span, worker: Owner) -> None:
        """A rollout owns no output, so it gets an owner here, to stand for it between calls."""
        if self._limit == math.inf:
            return
        name = str(span.attributes[Attr.ROLLOUT])
        rollout = Owner(worker.context, span.ids, "context", worker.pid, rollout=name)
        if earlier := self._rollouts.pop(_rollout_of(rollout), None):
            earlier.closed = True
            self._watched.pop(earlier, None)
        if not span.end_ns:
            self._rollouts[_rollout_of(rollout)], rollout.opened_ns = rollout, span.start_ns
            self.opened(rollout, span.start_ns)

    def opened(self, call: Owner, time_ns: int) -> None:
        if self._limit < math.inf:
            self._watched[call] = time_ns
            self._look_in(min(self._limit, _FIRST_LOOK))

    def closed(self, owner: Owner) -> None:
        self._watched.pop(owner, None)
        if owner.tool:
            owner.note_activity()  # The call around it has moved on.
        if rollout := self._rollouts.get(_rollout_of(owner)):
            rollout.note_activity()
            self.opened(rollout, rollout.opened_ns)  # Each of its silences is another wait.

    def clear(self) -> None:
        self._watched.clear()
        self._rollouts.clear()

    def _look_in(self, seconds: float) -> None:
        if not self._will_look:
            self._will_look = True
            self._loop.later(seconds, self._look)

    def _look(self) -> None:
        self._will_look = False
        if not self._watched:
            return
        now, waits = time.monotonic(), []
        # The innermost call speaks for the calls around it, and for its rollout.
        spoken_for: set[Owner | None] = set()
        for owner in self._owners:
            rollout = self._rollouts.get(_rollout_of(owner))
            if rollout and _is_outside_calls(owner):
                rollout.active_at = max(rollout.active_at, owner.active_at)
            if owner.tool:
                spoken_for.update(itertools.islice(owner.lineage(), 1, None), [rollout])
        in_worker: dict[Owner, int] = {}
        for owner in list(self._watched):
            left = self._limit if owner in spoken_for else owner.active_at + self._limit - now
            if left > 0:
                waits.append(left if owner.tool else max(left, min(self._limit, _FIRST_LOOK)))
            elif owner.tool or self._children(owner)[0]:
                self._loop.start(self._report({owner: self._watched.pop(owner)}, now))
            else:
                in_worker[owner] = self._watched.pop(owner)
        if in_worker:  # When a model's server hangs, all rollouts stall: they share a snapshot.
            self._loop.start(self._report(in_worker, now))
        if waits:
            self._look_in(min(waits))

    def _children(self, stalled: Owner) -> tuple[set[int], set[int]]:
        """The pids of its own children, and of the others'."""
        if self._pid != self._own_pid:  # Their pids are those of another namespace.
            return set(), set()
        children = [o for o in (stalled, *self._owners) if o.pid not in (0, self._own_pid)]
        if stalled.tool:
            own = {child.pid for child in children if stalled in child.lineage()}
        else:
            direct = filter(_is_outside_calls, children)
            own = {child.pid for child in direct if _rollout_of(child) == _rollout_of(stalled)}
        return own, {child.pid for child in children} - own

    def _report(self, stalled: dict[Owner, int], now: float) -> Flow:
        own, others = self._children(next(iter(stalled)))
        silences = {owner: round(now - owner.active_at, 3) for owner in stalled}

        def find(deadline: float) -> list[Stat]:
            below = self._below(own, deadline)
            return below or self._in_worker(others, min(stalled.values()), deadline)

        def take() -> Snapshot:
            pending = snapshots.PendingSnapshot("stall", find, None)
            pending.wait()
            return pending.finish()

        snapshot = yield self._loop.in_thread(take)
        if snapshot is None:
            return
        snapshot = snapshots.redacted(snapshot, next(iter(stalled)).context.recorder.redactor.text)
        for owner, silent_for in silences.items():
            if not owner.closed:
                _record(owner, snapshot._replace(silent_for=silent_for))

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


def _rollout_of(owner: Owner) -> tuple[int, str]:
    return owner.ids.trace_id, owner.rollout


def _is_outside_calls(child: Owner) -> bool:
    """One that has outlived a call, such as a server, is not what a rollout waits for."""
    return not any(owner.tool for owner in child.lineage())


def _record(stalled: Owner, snapshot: Snapshot) -> None:
    attributes = hangs.event_attributes(snapshot)
    what = f"Rollout '{stalled.rollout}' has stalled outside any call."
    if stalled.tool:
        what = f"{exit_report.tool_label(stalled.tool)} has stalled."
        attributes[Attr.TOOL_NAME] = stalled.tool
    stalled.event(Event.SNAPSHOT, WARN, f"{what} {hangs.sentence(snapshot)}", attributes)


class LongCalls:
    """A span is sent only when it ends, so an event tells the host of a call that runs long."""

    def __init__(self, loop: Loop, known_until_ns: Callable[[], int]) -> None:
        """`known_until_ns` is the time up to which the worker's frames have been read."""
        self._loop = loop
        self._known_until_ns = known_until_ns
        self._young: dict[Owner, int] = {}  # with the time that each opened
        self._will_look = False

    def opened(self, call: Owner, time_ns: int) -> None:
        self._young[call] = time_ns
        if not self._will_look:
            self._will_look = True
            self._loop.later(_LONG, self._look)

    def closed(self, owner: Owner) -> None:
        self._young.pop(owner, None)

    def clear(self) -> None:
        self._young.clear()

    def _look(self) -> None:
        calls, self._young, self._will_look = self._young, {}, False
        for call, opened_ns in calls.items():
            if self._known_until_ns() - opened_ns < _LONG * 1e9:
                self.opened(call, opened_ns)
                continue
            body, attributes = f"Tool '{call.tool}' is running.", {Attr.TOOL_NAME: call.tool}
            call.event(Event.CALL_RUNNING, INFO, body, attributes, opened_ns)
