"""Notices which of an application's spans are tool calls, and opens a call on each."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Final

from opentelemetry import context, trace
from opentelemetry.trace import StatusCode

from otel_sandbox._decode import printable
from otel_sandbox._schema import EXECUTE_TOOL, SCOPE, TOOL_MARKERS, Attr, called_tool
from otel_sandbox._worker import faults, installed
from otel_sandbox._worker.adopted import conversations
from otel_sandbox._worker.calls import Call, add_output, has_error_status
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.sdk import private

if TYPE_CHECKING:
    from otel_sandbox._worker.session import Session

Predicate = Callable[[Any], object]
_MARKERS: Final = tuple(TOOL_MARKERS.items())
_NAME_START: Final = f"{EXECUTE_TOOL} "
_MERGED: Final = "execute_tool (merged)"  # Google ADK's summary of calls that have ended

_counting = threading.RLock()


def _new_lock() -> None:
    global _counting
    _counting = threading.RLock()


if os.name == "posix":
    os.register_at_fork(after_in_child=_new_lock)


class ToolSpanDetector:
    """Listens to `Tracing`: adopts tool spans, and passes the rest of the news to the session."""

    def __init__(
        self, predicate: Predicate | None, is_watched: Predicate, patches: Patches
    ) -> None:
        """`predicate` is the user's. `is_watched` says whether a span is of our provider."""
        self._patches = patches
        self._predicate = predicate
        self._is_watched = is_watched

    def provider_found(self) -> None:
        if session := installed.live_session():
            session.describe_provider()

    def span_ending(self, span: Any) -> None:
        session = installed.live_session()
        if session and conversations.is_ending(span, session.tracing.open_parent):
            session.announce(span)

    def span_ended(self, span: Any) -> None:
        if session := installed.live_session():
            session.span_ended(span)

    def without_content(self, span: Any) -> Any:
        from otel_sandbox._worker.adopted import supplied  # with the SDK, which is loaded by now

        return supplied.without_content(span)

    def sdk_found(self, sdk: Any) -> None:
        """Some libraries mark a span after its start, and no processor hears of that."""
        set_one, set_many = sdk.Span.set_attribute, sdk.Span.set_attributes

        @functools.wraps(set_one)
        def set_attribute(span: Any, key: str, value: Any) -> None:
            set_one(span, key, value)
            if self._predicate or (type(key) is str and key in TOOL_MARKERS):
                self._look_again(span)

        @functools.wraps(set_many)
        def set_attributes(span: Any, attributes: Any) -> None:
            set_many(span, attributes)
            # Any other mapping would run its own code a second time.
            if self._predicate or type(attributes) is not dict or _has_marker(attributes):
                self._look_again(span)

        self._patches.set(sdk.Span, "set_attribute", set_attribute)
        self._patches.set(sdk.Span, "set_attributes", set_attributes)

    def _look_again(self, span: Any) -> None:
        try:
            if self._is_watched(span):
                self.span_started(span, None)
        except Exception as error:
            faults.report_fault(error)

    def span_started(self, span: Any, parent: context.Context | None) -> None:
        """Every span of the application comes here, and most are no tools."""
        attributes = private.span_attributes(span)
        marked = _has_marker(attributes)
        by_name = str(span.name).startswith(_NAME_START)
        if not (marked or by_name or self._predicate) or span.name == _MERGED:
            return
        scope = span.instrumentation_scope
        if (scope is not None and scope.name == SCOPE) or isinstance(span.end, _EndHook):
            return
        if marked or by_name or self._is_named(span):
            _adopt(span, parent, attributes, marked=marked)

    def _is_named(self, span: Any) -> bool:
        try:
            return self._predicate is not None and bool(self._predicate(span))
        except Exception as error:
            faults.warn(f"is_tool_span raised {type(error).__name__}, which counts as False")
            return False


def _has_marker(attributes: Mapping[str, Any]) -> bool:
    for key, mark in _MARKERS:
        if key in attributes and isinstance(value := attributes[key], str) and value == mark:
            return True
    return False


def _adopt(
    span: Any, parent: context.Context | None, attributes: Mapping[str, Any], *, marked: bool
) -> None:
    """Opens a call on an SDK span, and closes it as the span ends."""
    if not span.is_recording() or (session := installed.session()) is None:
        return
    call = Call(span, printable(called_tool(span.name, attributes) or "tool"))
    hook = _EndHook(call, session)
    if not marked:  # The journal's readers and trace UIs know a tool call by these.
        span.set_attributes({Attr.TOOL_NAME: call.tool, Attr.OPERATION: EXECUTE_TOOL})
    if parent is None and (above := session.tracing.open_parent(span)) is not None:
        parent = trace.set_span_in_context(above)
    session.tracing.remember_current(parent or context.get_current())
    if rollout := conversations.rollout_of(span, parent, session.tracing.open_parent):
        call.rollout = rollout
        span.set_attribute(Attr.ROLLOUT, rollout)
    with faults.contained:
        hook.told.show_command()
    session.refresh(span)
    if span.status.status_code is StatusCode.UNSET:
        session.open_call(call, installed.current_call(parent))
    else:  # Some libraries mark a span as a tool's only after setting its status. That one is done.
        session.announce(span)


class _EndHook:
    """Stands in for one span's `end`. Before SDK 1.46, a processor hears of the end too late."""

    def __init__(self, call: Call, session: Session) -> None:
        from otel_sandbox._worker.adopted.commands import Told  # which few workers need

        self.told = Told(call)
        self._call = call
        self._session = session
        self._span: Any = call.span
        self._end = self._span.end
        self._set_status = self._span.set_status
        self._error_type: object = None
        self._closed = False
        vars(self._span).update(end=self, set_status=self._keep_failure)
        with _counting:
            session.calls.adopted += 1

    def _keep_failure(self, *args: Any, **kwargs: Any) -> None:
        """A library that saw the tool return says OK, which would erase a child's crash."""
        with faults.contained:
            if self._call.failed and has_error_status(self._span):
                return
        self._set_status(*args, **kwargs)
        if self._call.failed:
            with faults.contained:
                self._error_type = self._span.attributes.get(Attr.ERROR_TYPE)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        try:
            self._close()
        except Exception as error:
            faults.report_fault(error)
        finally:
            try:
                self._end(*args, **kwargs)
            finally:
                # Without these the span is in no cycle, and is freed at once.
                vars(self._span).pop("end", None)
                vars(self._span).pop("set_status", None)

    def _close(self) -> None:
        # The SDK allows a second `end`, from another thread or through a saved method.
        with _counting:
            closed, self._closed = self._closed, True
        # After a fork or `uninstall`, the call is no longer this process's to close.
        if closed or self._session is not installed.live_session():
            return
        try:
            if self._error_type is not None:
                self._span.set_attribute(Attr.ERROR_TYPE, self._error_type)
            with faults.contained:
                self._read_span()
            if self._call.open_in is not None:
                self._session.close_call(self._call)
            else:
                self._call.diagnose()
                if self._call.told_output is not None:
                    tails, output = self._call.told_output
                    wanted = self._session.settings.span_output != "none"
                    add_output(self._span, tails if wanted else None, output)
            self._call.finish()
        finally:
            with _counting:
                self._session.calls.adopted -= 1

    def _read_span(self) -> None:
        """Most libraries set the arguments, and some the conversation, after the span's start."""
        call, tracing = self._call, self._session.tracing
        if not call.rollout and (rollout := conversations.named_on(self._span)):
            call.rollout = rollout
            self._span.set_attribute(Attr.ROLLOUT, rollout)
        call.catch_up()
        self.told.show_command(may_be_childs=not tracing.exported_by_application(self._span))
        self.told.read_result()
