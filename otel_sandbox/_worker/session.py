"""Capture in one process, from attaching to the relay to the shutdown."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Final

from opentelemetry.trace import Span

from otel_sandbox import _clock
from otel_sandbox._diagnosis import spans
from otel_sandbox._diagnosis.failure import digest
from otel_sandbox._protocol import (
    Closed,
    Drain,
    Ids,
    Logged,
    Message,
    SecretsFound,
    Shutdown,
    SpanSeen,
)
from otel_sandbox._schema import SCOPE, Attributes
from otel_sandbox._settings import Settings
from otel_sandbox._text.redact import secret_variables
from otel_sandbox._worker import faults, state
from otel_sandbox._worker.attribution import OpenCalls
from otel_sandbox._worker.calls import Call, add_output, current_rollout
from otel_sandbox._worker.sdk.plain_span import PlainSpan
from otel_sandbox._worker.sdk.tracing import Tracing
from otel_sandbox._worker.transport.attachment import Attachment
from otel_sandbox._worker.transport.channel import Channel, ask_tail

MAX_ANCESTORS: Final = 64
_MAX_SECRET_NAMES: Final = 256


@functools.lru_cache(maxsize=1)
def _secrets_among(
    variables: tuple[tuple[str, str], ...], names: tuple[str, ...]
) -> Mapping[str, str]:
    """A harness hands each of its children the same environment."""
    return secret_variables(dict(variables), names)


class Session:
    def __init__(
        self,
        settings: Settings,
        tracing: Tracing,
        *,
        join_only: bool = False,
        hides_exports: bool = False,
        **hello: Any,
    ) -> None:
        """With `hides_exports`, what exporters print is not recorded, to be exported again."""
        self.settings = settings
        self.tracing = tracing
        self.attachment = Attachment(settings, join_only=join_only, **hello)
        self.link = self.attachment.link
        self.hides_exports = hides_exports
        self.calls = OpenCalls(self.attachment, tracing.open_parent, hides_exports=hides_exports)
        self.taps = self.calls.taps
        self._announced: dict[int, bool] = {}  # by span id: whether the application exports it
        self._provider: tuple[object, object] = (None, None)
        self._sent_secrets: dict[str, str] = {}  # the last value of each variable
        state.secrets_of_children = self.link.secrets_of_children
        self.describe_provider()
        self.taps.prepare()
        self.attachment.take_fds()
        self.taps.find_streams()
        faults.send_to_relay = self.link.send

    def describe_provider(self) -> None:
        resource, processors = identity = self.tracing.provider_identity()
        if resource is not self._provider[0] or processors is not self._provider[1]:
            self._provider = identity
            if found := self.tracing.describe(self.attachment.resource):
                self.link.send(found)

    def learn_secrets(self, environ: Mapping[str, str]) -> None:
        if not self.settings.redact:
            return
        found = _secrets_among(tuple(environ.items()), self.settings.redact_env)
        new = {k: value for k, value in found.items() if self._sent_secrets.get(k) != value}
        state.add_secrets(new)
        if new and self.link.send(SecretsFound(new)):
            if len(self._sent_secrets) > _MAX_SECRET_NAMES:
                self._sent_secrets.clear()
            self._sent_secrets.update(new)

    def open_call(self, call: Call, outer: Call | None) -> None:
        if type(call.span) is not PlainSpan:
            self.describe_provider()
        if len(self.settings.streams) == 1:
            self.taps.find_streams()  # An MCP server points fd 1 at stderr once it serves.
        # What this thread has buffered is flushed outside the lock, since a flush may block.
        self.taps.flush()
        with self.link.lock:
            self.calls.open(call, outer, *self._announcements(call.span))

    def close_call(self, call: Call) -> None:
        """Closes and finishes it. The caller then ends its span, unless that has ended here."""
        self.taps.flush()
        if call.watchers:
            call.catch_up()
        call.look_for_oom()
        failed = call.shows_failure
        if call.watchers:
            call.dismiss_watchers(failed=failed)
        wanted = spans.wants_tail(self.settings.span_output, failed=failed)
        closed = Closed(call.key)
        if not ((wanted or failed) and call.span.is_recording()):
            call.finish()
            self._close_and_end(call, closed)
            return
        self.calls.close(call)
        try:
            tail = ask_tail(self.link, call.key, last=True, failed=failed)
        finally:
            self.link.send(closed)
        tails, output = call.told_output or (tail.attributes, digest(tail.kept))
        add_output(call.span, tails if wanted else None, output)
        call.diagnose(output)
        call.finish()

    def _close_and_end(self, call: Call, closed: Closed) -> None:
        """No processor of the program's waits for a plain span, so its end rides in the edge."""
        span = call.span
        if type(span) is not PlainSpan or self._announced.pop(call.key, None) is None:
            self.calls.close(call, closed)
            return
        with self.link.lock:
            span.end(now := _clock.time_ns())  # No line of the call is later than its edge.
            self.calls.close(call, closed, SpanSeen(self.tracing.pack(span, False)), now=now)

    def announce(self, span: Span, *first: Message) -> None:
        """Sends the relay a span and its open ancestors, to end them if the worker dies."""
        if messages := (*first, *self._announcements(span)):
            self.link.send(*messages, placed=False)

    def open_rollout(self, span: Span) -> None:
        """As `announce`, after all that was written so far, which cannot explain a death in it."""
        self.taps.flush()
        if messages := self._announcements(span):
            self.link.send(*messages)

    def _announcements(self, span: Any) -> list[Message]:
        messages: list[Message] = []
        for _ in range(MAX_ANCESTORS):
            if span is None or not span.is_recording() or not hasattr(span, "resource"):
                break
            span_id = span.get_span_context().span_id
            if span_id in self._announced:
                break
            exported = self._announced[span_id] = self.tracing.exported_by_application(span)
            messages.insert(0, SpanSeen(self.tracing.pack(span, exported)))
            span = span.parent and self.tracing.open_parent(span)
        return messages

    def refresh(self, span: Any) -> None:
        """For a span that has become a tool call since the relay was told of it."""
        if (exported := self._announced.get(span.context.span_id)) is not None:
            self.link.send(SpanSeen(self.tracing.pack(span, exported)), placed=False)

    def span_ended(self, span: Any) -> None:
        exported = self._announced.pop(span.context.span_id, None)
        if exported is not None:
            self.link.send(SpanSeen(self.tracing.pack(span, exported)), placed=False)

    def deliver_span(self, span: Any) -> None:
        """Has the relay deliver a span of the application's, which is open or has ended."""
        self.describe_provider()
        known = span.context.span_id in self._announced
        if not span.end_time:
            self._announced[span.context.span_id] = False
        if span.end_time or not known:
            self.link.send(SpanSeen(self.tracing.pack(span, False)), placed=False)

    def open_channel(
        self, ids: Ids, call: Call | None, fds: Sequence[int] = (1, 2), *, pooled: bool = False
    ) -> Channel:
        """For a child on the span `ids` that inherits `fds`. With no span, it is the worker's."""
        self.taps.flush()
        rollout = "" if pooled else call.rollout if call else current_rollout()
        return Channel(
            self.attachment,
            self.calls.count_strays,
            self.announce,
            ids,
            call,
            fds,
            pooled=pooled,
            rollout=rollout,
        )

    def log(
        self, ids: Ids, event_name: str, severity: int, body: str, attributes: Attributes
    ) -> None:
        self.link.send(Logged(ids, SCOPE, _clock.time_ns(), severity, body, attributes, event_name))

    def flush(self, timeout: float) -> bool:
        self.taps.flush()
        return bool(self.link.ask(Drain(timeout), timeout))

    def shut_down(self, *, leaving: bool) -> None:
        """Waits for the container log and the collector. `leaving`: the process goes on."""
        with self.link.lock:
            self.taps.stop_diverting()
        self.taps.flush()
        if leaving:
            self.attachment.restore_fds()
        self.link.ask(Shutdown(leaving), self.attachment.exit_wait)

    def close(self, *, forked: bool = False) -> None:
        faults.send_to_relay = None
        self.taps.remove(forked=forked)
        with contextlib.nullcontext() if forked else self.link.lock:
            self.attachment.close()
