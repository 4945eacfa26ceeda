"""Calls that have ended while some task or thread still runs in a copy of their context."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

from opentelemetry import context, trace

from otel_sandbox._protocol import WORKER, Ids, OwnerClosed, OwnerOpened
from otel_sandbox._worker.calls import CALL_IN_CONTEXT, Call, OpenCalls, call_in_context, new_key
from otel_sandbox._worker.transport.link import Link


class _Ended:
    def __init__(self, ids: Ids, outer: int, witness: weakref.ref[Any]) -> None:
        self.ids, self.outer = ids, outer
        self.witness = witness  # kept for its callback
        self.key = 0  # from its first late write


class EndedCalls:
    """What such a thread prints stays its call's, and never goes to the one that is open."""

    def __init__(self, link: Link, calls: OpenCalls) -> None:
        self._link, self._calls = link, calls
        self._by_key: dict[int, _Ended] = {}
        self._opened: dict[int, object] = {}
        self._to_close: dict[int, object] = {}

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def add(self, call: Call) -> None:
        if (witness := call.in_context()) is None:
            return
        key = call.key
        # The callbacks are no Python code, in which a signal handler's exception would be lost.
        forget = functools.partial(self._by_key.pop, key)
        outer = call.outer.key if call.outer else WORKER
        self._by_key[key] = _Ended(call.ids, outer, weakref.ref(witness, forget))

    def to_close(self) -> list[OwnerClosed]:
        """For the owners that nobody can write for any more."""
        if not self._to_close:
            return []
        keys = [self._to_close.popitem()[0] for _ in range(len(self._to_close))]
        for key in keys:
            del self._opened[key]
        return [OwnerClosed(key) for key in keys]

    def key_in_context(self) -> int | None:
        """That of the late output of the innermost call in the context, if it has ended."""
        span = trace.get_current_span()
        above = getattr(span, "parent", None)
        for key in (span.get_span_context().span_id, above and above.span_id):
            if key in self._calls.by_key:
                return None
            if (ended := self._by_key.get(key or 0)) is not None:
                return self._key_of(ended)
        call = context.get_value(CALL_IN_CONTEXT)
        if not isinstance(call, Call) or (ended := self._by_key.get(call.key)) is None:
            return None
        # Another library's call may have opened inside it since.
        still_open, outer = call_in_context(self._calls), call.outer
        while outer is not None and outer is not still_open:
            outer = outer.outer
        return self._key_of(ended) if outer is still_open else None

    def _key_of(self, ended: _Ended) -> int:
        with self._link.lock:
            if not ended.key:
                ended.key = new_key()
                close = functools.partial(self._to_close.__setitem__, ended.key)
                # A callback runs only while its reference is kept.
                self._opened[ended.key] = weakref.ref(ended.witness() or self, close)
                opened = OwnerOpened(ended.key, ended.ids, ended.outer, "context", os.getpid())
                self._link.send(opened, placed=False)
        return ended.key
