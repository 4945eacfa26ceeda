"""Taking a snapshot, within a deadline, since a signal may be waiting for it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from typing import Final

from otel_sandbox import _clock
from otel_sandbox._diagnosis import clients, hangs
from otel_sandbox._diagnosis.exit_report import on_one_line
from otel_sandbox._diagnosis.snapshot import Process, Snapshot, Trigger, Wait
from otel_sandbox._process import proc
from otel_sandbox._process.proc import Stat
from otel_sandbox._process.sockets import Sockets
from otel_sandbox._process.stacks import StackReader
from otel_sandbox._process.waits import Waits, wait_by_state

# In seconds from the start. They leave room within the 100 ms and the 1 s that are promised.
_FIND_TIME: Final = 0.04
_WAITS_TIME: Final = 0.06
_STACKS_TIME: Final = 0.8
_READER_START: Final = 0.1  # It is seldom ready sooner.
POLL: Final = 0.005

_MAX_PROCESSES: Final = 32
_MAX_THREADS: Final = 32
_TEXT_CHARS: Final = 200
_STATES: Final = {"R": "running", "D": "disk", "T": "stopped", "t": "stopped"}
_NAME_CHARS: Final = 15  # what the kernel keeps of a name


class PendingSnapshot:
    """The processes are read at once. Their stacks take longer, and are read in the background."""

    def __init__(
        self,
        trigger: Trigger,
        find: Callable[[float], Sequence[Stat]],
        silent_for: float | None,
        limit: float = math.inf,
    ) -> None:
        """`find` gets a deadline, and gives the live processes. `limit` is in seconds."""
        began = _clock.monotonic()
        self.live = live = find(began + min(_FIND_TIME, limit))
        waits_until = began + min(_WAITS_TIME, limit)
        listed = live[:_MAX_PROCESSES]
        outputs = {proc.link(f"/proc/{stat.pid}/fd/1") for stat in listed}
        sockets = Sockets(waits_until)
        processes = tuple(
            _process(stat, Waits(stat.pid, sockets, outputs), waits_until) for stat in listed
        )
        silent_for = None if silent_for is None else round(silent_for, 3)
        self._snapshot = Snapshot(trigger, processes, silent_for, len(live) - len(listed))
        by_interest = dict.fromkeys(p.pid for p in (*hangs.culprits(self._snapshot), *processes))
        pids = [*by_interest] if limit > _READER_START else []
        self._stacks = StackReader(pids, began + min(_STACKS_TIME, limit))

    def is_ready(self) -> bool:
        return self._stacks.is_done()

    def wait(self) -> None:
        while not self.is_ready():
            _clock.sleep(POLL)

    def finish(self) -> Snapshot:
        """Not yet redacted. It lacks the stacks that have not come."""
        stacks = self._stacks.finish()
        processes = (p._replace(stacks=stacks.get(p.pid, ())) for p in self._snapshot.processes)
        return self._snapshot._replace(processes=tuple(processes))


def redacted(snapshot: Snapshot, redact: Callable[[str], str]) -> Snapshot:
    return snapshot.with_text(lambda text: fit(text, redact))


def fit(text: str, redact: Callable[[str], str]) -> str:
    """To be stored. It is cut last, so that no secret is cut in two."""
    return on_one_line(redact(text))[-_TEXT_CHARS:]


def _process(stat: Stat, waits: Waits, deadline: float) -> Process:
    main, others = wait_by_state(stat), {}
    if _is_client(stat):
        main = Wait("elsewhere")
    elif _clock.monotonic() < deadline:
        main = waits.of(stat.pid)
        for thread in proc.numbers_in(f"/proc/{stat.pid}/task")[:_MAX_THREADS]:
            if thread != stat.pid and _clock.monotonic() < deadline:
                others[waits.of(thread)] = True
    state = _STATES.get(stat.state, "sleeping")
    other_waits = tuple(wait for wait in others if wait.kind)
    return Process(
        stat.pid, stat.parent, name_of(stat), state, stat.cpu_time, stat.memory, main, other_waits
    )


def _is_client(stat: Stat) -> bool:
    if stat.name not in clients.PROGRAMS or stat.state != "S":
        return False
    words = [*map(os.fsdecode, proc.read(f"/proc/{stat.pid}/cmdline").split(b"\0")[:-1])]
    # Before a script's own name stand its interpreter, and that one's option.
    found = (clients.parse(words[start:]) for start in range(3))
    return any(client and client.runs_command for client in found)


def name_of(stat: Stat) -> str:
    """A name that the kernel has cut short may be the start of a secret, which no rule would
    know. So it is completed from the command line, or else given up for the executable's.
    """
    if len(os.fsencode(stat.name)) < _NAME_CHARS:
        return stat.name
    # Reading the command line waits for a lock that a process in disk sleep may hold.
    words = [] if stat.state == "D" else proc.read(f"/proc/{stat.pid}/cmdline").split(b"\0")[:-1]
    names = (os.fsdecode(os.path.basename(word)) for word in words[:3])
    whole = next((name for name in names if name.startswith(stat.name)), "")
    return whole or os.path.basename(proc.link(f"/proc/{stat.pid}/exe")) or "process"
