"""Other libraries' tool spans, treated as tool calls."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry import context, trace
from opentelemetry.trace import StatusCode

from otel_sandbox._decode import printable
from otel_sandbox._schema import EXECUTE_TOOL, Attr, called_tool
from otel_sandbox._worker import faults, installed
from otel_sandbox._worker.calls import Call, has_error_status
from otel_sandbox._worker.sdk import conversations
from otel_sandbox._worker.sdk.span_events import add_output

if TYPE_CHECKING:
    from otel_sandbox._worker.session import Session

_counting = threading.RLock()


def _new_lock() -> None:
    global _counting
    _counting = threading.RLock()


if os.name == "posix":
    os.register_at_fork(after_in_child=_new_lock)


def is_adopted(span: Any) -> bool:
    return isinstance(span.end, _EndHook)


def adopt(
    span: Any, parent: context.Context | None, attributes: Mapping[str, Any], *, marked: bool
) -> None:
    """Opens a call on an SDK span, and closes it as the span ends."""
    if not span.is_recording() or (session := installed.session()) is None:
        return
    from otel_sandbox._worker.sdk import told_commands

    call = Call(span, printable(called_tool(span.name, attributes) or "tool"))
    _EndHook(call, session)
    if not marked:  # The journal's readers and trace UIs know a tool call by these.
        span.set_attributes({Attr.TOOL_NAME: call.tool, Attr.OPERATION: EXECUTE_TOOL})
    if parent is None and (above := session.tracing.open_parent(span)) is not None:
        parent = trace.set_span_in_context(above)
    session.tracing.remember_current(parent or context.get_current())
    if rollout := conversations.rollout_of(span, parent, session.tracing.open_parent):
        call.rollout = rollout
        span.set_attribute(Attr.ROLLOUT, rollout)
    with faults.contained:
        told_commands.show_command(call)
    session.refresh(span)
    if span.status.status_code is StatusCode.UNSET:
        session.open_call(call, installed.current_call(parent))
    else:  # Some libraries mark a span as a tool's only after setting its status. That one is done.
        session.announce(span)


class _EndHook:
    """Stands in for one span's `end`. Before SDK 1.46, a processor hears of the end too late."""

    def __init__(self, call: Call, session: Session) -> None:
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
        from otel_sandbox._worker.sdk import told_commands

        call, tracing = self._call, self._session.tracing
        if not call.rollout and (rollout := conversations.named_on(self._span)):
            call.rollout = rollout
            self._span.set_attribute(Attr.ROLLOUT, rollout)
        call.catch_up()
        is_supplied = not tracing.exported_by_application(self._span)
        told_commands.read_result(call, told_commands.show_command(call, may_be_childs=is_supplied))
