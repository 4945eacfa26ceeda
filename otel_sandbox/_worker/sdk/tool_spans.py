"""Notices which of an application's spans are tool calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Final

from opentelemetry import context

from otel_sandbox._schema import EXECUTE_TOOL, SCOPE, TOOL_MARKERS
from otel_sandbox._worker import faults, installed
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.sdk import conversations, private
from otel_sandbox._worker.sdk.adoption import adopt, is_adopted

Predicate = Callable[[Any], object]
_MARKERS: Final = tuple(TOOL_MARKERS.items())
_NAME_START: Final = f"{EXECUTE_TOOL} "
_MERGED: Final = "execute_tool (merged)"  # Google ADK's summary of calls that have ended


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
        if (scope is not None and scope.name == SCOPE) or is_adopted(span):
            return
        if marked or by_name or self._is_named(span):
            adopt(span, parent, attributes, marked=marked)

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
