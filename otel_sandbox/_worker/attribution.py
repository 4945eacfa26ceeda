"""Whose the worker's own output is.

An edge is the moment at which a call opens or closes. The relay is then told whose output follows
on the pipes. Where that cannot be one call, each of Python's writes goes by its context.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, Final

from opentelemetry import context, trace
from opentelemetry.trace import Span

from otel_sandbox._protocol import (
    NO_CALL,
    UNRECORDED,
    WORKER,
    Closed,
    Ids,
    Message,
    Opened,
    Switch,
)
from otel_sandbox._worker import faults
from otel_sandbox._worker.calls import (
    CALL_IN_CONTEXT,
    ROLLOUT_IN_CONTEXT,
    Call,
    call_in_context,
    current_rollout,
    new_key,
)
from otel_sandbox._worker.sdk.private import is_exporting
from otel_sandbox._worker.taps import Taps
from otel_sandbox._worker.transport.attachment import Attachment

_NO_CALL: Final = Switch(WORKER, "worker")
_AMBIGUOUS: Final = Switch(WORKER, "ambiguous")


class OpenCalls:
    """The open calls of one worker, as a forest."""

    def __init__(
        self,
        attachment: Attachment,
        open_parent: Callable[[Span], Span | None],
        *,
        hides_exports: bool,
    ) -> None:
        self._link = attachment.link
        self._open_parent = open_parent
        self._hides_exports = hides_exports
        self.taps = Taps(attachment, self._key_of_write)
        self.taps.ask_context(hides_exports)
        self.by_key: dict[int, Call] = {}
        self.adopted = 0  # how many are other libraries' spans, which no context names
        self._all: set[Call] = set()
        self._innermost: set[Call] = set()
        self._strays = 0
        self._is_switching = False
        self._overlapping = False
        self._needs_context = False  # a call is open, or code may still run for one that has ended
        self._edges = 0
        self._last_lookup: tuple[object, int, int | None] = (None, 0, None)
        self._ended: dict[int, _Ended] = {}
        self._late_owners: dict[int, object] = {}
        self._to_close: dict[int, object] = {}

    def open(self, call: Call, outer: Call | None, *first: Message) -> None:
        parent = outer.key if outer else WORKER
        opened = Opened(call.key, call.ids, parent, "context", 0, call.tool, call.rollout)
        # The link's lock: a signal handler that opens a call could take two in the wrong order.
        with self._link.lock:
            if self._is_switching:
                # A signal handler opens this call while another is opening or closing. The set of
                # open calls is half changed, so this one stays out, and its output is the other's.
                self._link.send(*first, placed=False)
                return
            try:
                self._is_switching = True
                call.open_in = self
                self.by_key[call.key] = call
                self._all.add(call)
                self._innermost.add(call)
                if outer is not None and outer.open_in is self:
                    call.outer = outer
                    outer.inner.add(call)
                    self._innermost.discard(outer)
                self._switch(*first, opened)
            finally:
                self._is_switching = False

    def close(self, call: Call, *messages: Message, now: int = 0) -> None:
        with self._link.lock:
            was_switching = self._is_switching
            try:
                self._is_switching = True
                self._remove(call)
                self._last_lookup = (None, 0, None)  # which may be the last copy of its context
                self._remember_if_in_use(call)
                self._switch(*messages, now=now)
            finally:
                self._is_switching = was_switching

    def _remove(self, call: Call) -> None:
        if self.by_key.get(call.key) is call:
            del self.by_key[call.key]
        self._all.discard(call)
        self._innermost.discard(call)
        outer = call.outer
        for inner in call.inner:
            inner.outer = outer
        if outer is not None:
            outer.inner.discard(call)
            outer.inner |= call.inner
            if not outer.inner:
                self._innermost.add(outer)
        call.inner.clear()
        call.open_in = None

    def count_strays(self, change: int) -> None:
        """A stray is a child that got no pipes of its own, and writes to the worker's."""
        with self._link.lock:
            self._strays += change
            self._switch()

    def _switch(self, *messages: Message, now: int = 0) -> None:
        taps, was_overlapping = self.taps, self._overlapping
        overlapping = len(self._all) > (0 if self._strays else 1)
        needs_context = bool(self._all or self._ended)
        self._overlapping |= overlapping
        self._edges += 1
        # Other threads write meanwhile: diverting starts before the switch, and ends after it.
        if needs_context and not self._needs_context:
            self._needs_context = True
            taps.ask_context(True)
        if overlapping and not was_overlapping:
            taps.await_direct_writes()
            taps.flush()  # what the call that was alone until now has buffered
        if self._needs_context:
            taps.send_pending()
        while self._to_close:  # the late owners that nobody can write for any more
            del self._late_owners[key := self._to_close.popitem()[0]]
            messages += (Closed(key),)
        self._link.send(*messages, self.owner_of_pipes(), now=now)
        self._overlapping = len(self._all) > (0 if self._strays else 1)
        self._edges += 1
        if self._needs_context and not needs_context:
            self._needs_context = False
            taps.ask_context(self._hides_exports)

    def owner_of_pipes(self) -> Switch:
        if not self._all:
            return _NO_CALL
        if len(self._innermost) != 1 or self._strays:
            return _AMBIGUOUS
        (call,) = self._innermost
        return Switch(call.key, "sole_call")

    def in_context(self, parent: context.Context | None = None) -> Call | None:
        """The innermost of these calls that the context names."""
        span: Span | None = trace.get_current_span(parent) if self.adopted else None
        while span is not None:
            if call := self.by_key.get(span.get_span_context().span_id):
                return call
            span = self._open_parent(span)
        return call_in_context(parent, self) if self._all else None

    def _key_of_write(self) -> int | None:
        try:  # Cheaper than `contained`, and every `print` passes here.
            if self._hides_exports and is_exporting():
                return UNRECORDED
            if not self._needs_context:
                return None
            # A context never changes, so its call can change only at an edge.
            current, edges = context.get_current(), self._edges
            known, known_edges, key = self._last_lookup
            if current is not known or edges != known_edges:
                self._last_lookup = (current, edges, key := self._look_up_key())
            return key
        except Exception as error:
            faults.report_fault(error)
            return None

    def _look_up_key(self) -> int | None:
        key = self.late_key()
        if key is None and self._overlapping and (call := self.in_context()):
            return call.key
        return NO_CALL if key is None and self.is_in_another_rollout() else key

    def is_in_another_rollout(self) -> bool:
        """Whether the context names a rollout, and not that of the call which owns the pipes."""
        if not context.get_value(ROLLOUT_IN_CONTEXT) or self.in_context():
            return False
        if (owner := self.by_key.get(self.owner_of_pipes().key)) is None:
            return False
        # Attempts at one task may share an id, but each has its own trace.
        trace_id = trace.get_current_span().get_span_context().trace_id
        return (current_rollout(), trace_id) != (owner.rollout, owner.ids[0])

    def _remember_if_in_use(self, call: Call) -> None:
        """A task or thread may still run in a copy of the call's context.

        What that prints stays this call's, and never goes to the one that is open.
        """
        if (witness := call.in_context()) is not None:
            # The callbacks are no Python code, in which a signal handler's exception would be lost.
            forget = functools.partial(self._ended.pop, call.key)
            outer = call.outer.key if call.outer else WORKER
            self._ended[call.key] = _Ended(call.ids, outer, weakref.ref(witness, forget))

    def late_key(self) -> int | None:
        """That of the late output of the innermost call in the context, if it has ended."""
        if not self._ended:
            return None
        span = trace.get_current_span()
        above = getattr(span, "parent", None)
        for key in (span.get_span_context().span_id, above and above.span_id):
            if key in self.by_key:
                return None
            if (ended := self._ended.get(key or 0)) is not None:
                return self._late_owner(ended)
        call = context.get_value(CALL_IN_CONTEXT)
        if not isinstance(call, Call) or (ended := self._ended.get(call.key)) is None:
            return None
        # Another library's call may have opened inside it since.
        still_open, outer = self.in_context(), call.outer
        while outer is not None and outer is not still_open:
            outer = outer.outer
        return self._late_owner(ended) if outer is still_open else None

    def _late_owner(self, ended: _Ended) -> int:
        with self._link.lock:
            if not ended.key:
                ended.key = new_key()
                close = functools.partial(self._to_close.__setitem__, ended.key)
                # A callback runs only while its reference is kept.
                self._late_owners[ended.key] = weakref.ref(ended.witness() or self, close)
                opened = Opened(ended.key, ended.ids, ended.outer, "context", os.getpid())
                self._link.send(opened, placed=False)
        return ended.key


class _Ended:
    def __init__(self, ids: Ids, outer: int, witness: weakref.ref[Any]) -> None:
        self.ids, self.outer = ids, outer
        self.witness = witness  # kept for its callback
        self.key = 0  # from its first late write
