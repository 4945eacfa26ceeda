"""A span is sent only when it ends, so an event tells the host of a call that runs long."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from otel_sandbox._relay.loop import Loop
from otel_sandbox._relay.output.owner import Owner
from otel_sandbox._schema import INFO, Attr, Event

_LONG: Final = 1.0


class LongCalls:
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
