"""Finding all that a child has started, and nothing else, so that it can be listed or stopped.

Parents and sessions lead to most descendants. A daemon leaves both: it starts a session, and its
parent exits. Making the child a subreaper would keep daemons below it, but would also hand it
children that it never started. So an orphan is known by a mark that it has inherited:

- a number in RLIMIT_LOCKS, which Linux ignores, and which survives `env -i` and `setproctitle`.
  It can be set only once the child runs, so the child's very first forks may miss it;
- the same number in its environment;
- the child's own pipe as its stdout or stderr.
"""

from __future__ import annotations

import contextlib
import math
import os
import resource
from collections.abc import Collection, Iterator
from typing import ClassVar, Final, NamedTuple

from otel_sandbox import _clock
from otel_sandbox._process import proc
from otel_sandbox._process.proc import Stat

MARK_VARIABLE: Final = "_OTEL_SANDBOX_CHILD"

_RLIMIT_LOCKS: Final = 10
_PR_GET_CHILD_SUBREAPER: Final = 37
_SHARED_SECONDS: Final = 0.1
_ENVIRONMENT_BYTES: Final = 1024 * 1024
# A child that is a worker may have started these. They must live to deliver what it left.
_OURS: Final = ("otel-keeper", "otel-relay")


class Marks(NamedTuple):
    number: int = 0  # 64 random bits, such as the child's span id
    pipes: Collection[int] = ()  # their inodes

    @property
    def text(self) -> str:
        return f"{self.number:016x}"

    @property
    def _limit(self) -> int:
        return 1 << 62 | self.number >> 2

    def put_on(self, pid: int) -> None:
        """0 stands for this process."""
        with contextlib.suppress(AttributeError, OSError, ValueError):
            resource.prlimit(pid, _RLIMIT_LOCKS, (self._limit, resource.RLIM_INFINITY))

    def are_on(self, pid: int) -> bool:
        outputs = (proc.link(f"/proc/{pid}/fd/{fd}") for fd in (1, 2))
        if self.pipes and not {f"pipe:[{inode}]" for inode in self.pipes}.isdisjoint(outputs):
            return True
        if not self.number:
            return False
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if resource.prlimit(pid, _RLIMIT_LOCKS)[0] == self._limit:
                return True
        return self.text.encode() in proc.read(f"/proc/{pid}/environ", _ENVIRONMENT_BYTES)


class _Reading:
    """The process table, indexed, since hundreds of children may each look for their own in it."""

    def __init__(self, table: list[Stat], began: float, reader: int) -> None:
        self.began = began
        self.reader = reader  # the pid that it was made for
        self.by_identity = {(stat.pid, stat.started): stat for stat in table}
        self.by_parent: dict[int, list[Stat]] = {}
        self.by_session: dict[int, list[Stat]] = {}
        for stat in table:
            self.by_parent.setdefault(stat.parent, []).append(stat)
            self.by_session.setdefault(stat.session, []).append(stat)


class Descendants:
    """A process and those below it. One that has been found stays found when its parent dies."""

    _latest: ClassVar[_Reading] = _Reading([], -math.inf, 0)

    def __init__(
        self, pid: int, marks: Marks, *, leader: bool = False, is_reaped: bool = False
    ) -> None:
        """A `leader` leads a session, or did. Once it `is_reaped`, its pid may be a stranger's."""
        self.cpu_time = 0.0  # the most that they have been seen to have used together
        self.are_gone = False  # at the last full look
        self._pid, self._marks, self._is_leader = pid, marks, leader
        self._sessions = {pid} if leader else set()
        self._made_at = _clock.monotonic()
        self._root = root = proc.stat(pid) if proc.is_ours() and not is_reaped else None
        self._known = {(pid, root.started)} if root else set()
        above = list(_ancestors(root.parent if root else os.getpid()))
        # Orphans go to init, or to a subreaper above the child.
        self._above = {1, *(stat.pid for stat in above)}
        self._reapers = self._above if _inherits_orphans() else self._above - {os.getpid()}
        # Sessions that were there before the child. One begun outside our namespace reads as 0.
        self._shared = {0, *(stat.session for stat in above)}
        if root and root.session != pid:
            self._shared.add(root.session)

    def find(self, deadline: float = math.inf) -> list[Stat]:
        """Those that live now. Past the `deadline`, those found until then."""
        if not proc.is_ours():
            return []
        table = self._table(deadline)
        below, in_session = table.by_parent, table.by_session
        if _clock.monotonic() < deadline:  # An empty session's number is free for a stranger.
            self._sessions &= in_session.keys()
        found: dict[int, Stat] = {}
        stack = [table.by_identity[key] for key in self._known if key in table.by_identity]
        stack += [stat for session in self._sessions for stat in in_session.get(session, ())]
        stack += [
            stat
            for reaper in self._reapers
            for stat in below.get(reaper, ())
            if _clock.monotonic() < deadline and self._is_marked_orphan(stat)
        ]
        stack.sort(key=lambda stat: (stat.pid < self._pid, stat.pid), reverse=True)
        while stack:
            stat = stack.pop()
            if stat.pid in found or stat.name in _OURS:
                continue
            found[stat.pid] = stat
            stack += reversed(below.get(stat.pid, ()))
            # Nobody can join a session, so one that a descendant began holds only descendants.
            if stat.session not in self._sessions and stat.session not in self._shared:
                self._sessions.add(stat.session)
                stack += in_session[stat.session]
        self._known = {(stat.pid, stat.started) for stat in found.values()}
        self.cpu_time = max(self.cpu_time, sum(stat.cpu_time for stat in found.values()))
        live = [stat for stat in found.values() if not stat.ended]
        self.are_gone = not live and deadline == math.inf
        return live

    def _table(self, deadline: float) -> _Reading:
        """When many children time out together, one reading of /proc serves them all."""
        latest, began = Descendants._latest, _clock.monotonic()
        is_fresh = latest.reader != self._pid and 0 <= began - latest.began < _SHARED_SECONDS
        # A reading that is older than the child would say that nothing lives.
        if is_fresh and (latest.began > self._made_at or self._root_in(latest)):
            return latest
        reading = _Reading(_process_table(self._pid, deadline), began, self._pid)
        if _clock.monotonic() < deadline:
            Descendants._latest = reading
        return reading

    def _root_in(self, reading: _Reading) -> bool:
        return self._root is not None and (self._pid, self._root.started) in reading.by_identity

    def _is_marked_orphan(self, stat: Stat) -> bool:
        """A mark is not enough: a server may pass a client's environment to what it starts."""
        is_older = self._root is not None and stat.started < self._root.started
        if is_older or stat.pid in self._above:
            return False
        if self._is_leader and stat.session in self._shared:
            return False
        return self._marks.are_on(stat.pid)

    def targets(self) -> set[int]:
        """The living, as kill(2) takes them: by group, which also reaches a fork under way.

        Without /proc, only the leader's group is seen, and its zombies count.
        """
        if proc.is_ours():
            return {-s.group if s.session in self._sessions else s.pid for s in self.find()}
        try:
            os.killpg(self._pid, 0)
        except OSError:
            return set()
        return {-self._pid}


def _inherits_orphans() -> bool:
    """Whether this process does. If not, its other children need no looking into."""
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import ctypes

        is_subreaper = ctypes.c_int()
        ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(is_subreaper), 0, 0, 0)
        return os.getpid() == 1 or bool(is_subreaper.value)
    return True


def _ancestors(pid: int) -> Iterator[Stat]:
    """From `pid` upwards."""
    seen = set()
    while pid not in seen and (stat := proc.stat(pid)) is not None:
        yield stat
        seen.add(pid)
        pid = stat.parent


def _process_table(first: int, deadline: float) -> list[Stat]:
    """From `first` on, as pids are given out: if time runs short, older processes are left out."""
    table: list[Stat] = []
    for pid in sorted(proc.numbers_in("/proc"), key=lambda pid: pid < first):
        if table and _clock.monotonic() > deadline:
            break
        if (stat := proc.stat(pid)) is not None:
            table.append(stat)
    return table


def is_running_on(stat: Stat) -> bool:
    """Whether that same process still lives, with no signal on its way that might end it."""
    if any(int(mask, 16) for mask in proc.status_fields(stat.pid, "SigPnd", "ShdPnd")):
        return False
    now = proc.stat(stat.pid)
    return now is not None and now.started == stat.started and not now.ending
