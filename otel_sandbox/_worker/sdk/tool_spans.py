"""Notices which of an application's spans are tool calls."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Final

from opentelemetry import context

from otel_sandbox._schema import SCOPE, TOOL_MARKERS
from otel_sandbox._worker import state
from otel_sandbox._worker.patches import Patches
from otel_sandbox._worker.sdk.adoption import adopt, is_adopted

Predicate = Callable[[Any], object]
_MARKERS: Final = tuple(TOOL_MARKERS.items())


class ToolSpanDetector:
    def __init__(self, predicate: Predicate | None, is_watched: Predicate) -> None:
        """`predicate` is the user's. `is_watched` says whether a span is of our provider."""
        self.predicate = predicate
        self._is_watched = is_watched

    def watch_attributes(self, patches: Patches) -> None:
        """Some libraries mark a span after its start, and no processor hears of that."""
        sdk = sys.modules.get("opentelemetry.sdk.trace")
        if sdk is None:
            return
        set_one, set_many = sdk.Span.set_attribute, sdk.Span.set_attributes

        @functools.wraps(set_one)
        def set_attribute(span: Any, key: str, value: Any) -> None:
            set_one(span, key, value)
            if self.predicate or (type(key) is str and key in TOOL_MARKERS):
                self._look_again(span)

        @functools.wraps(set_many)
        def set_attributes(span: Any, attributes: Any) -> None:
            set_many(span, attributes)
            # Any other mapping would run its own code a second time.
            if self.predicate or type(attributes) is not dict or _has_marker(attributes):
                self._look_again(span)

        patches.set(sdk.Span, "set_attribute", set_attribute)
        patches.set(sdk.Span, "set_attributes", set_attributes)

    def _look_again(self, span: Any) -> None:
        try:
            if self._is_watched(span):
                self.look(span, None)
        except Exception as error:
            state.report_fault(error)

    def look(self, span: Any, parent: context.Context | None) -> None:
        """Every span of the application comes here, and most are no tools."""
        attributes = _attributes_of(span)
        marked = _has_marker(attributes)
        if not marked and self.predicate is None:
            return
        scope = span.instrumentation_scope
        if (scope is not None and scope.name == SCOPE) or is_adopted(span):
            return
        if marked or self._is_named(span):
            adopt(span, parent, attributes, marked=marked)

    def _is_named(self, span: Any) -> bool:
        try:
            return self.predicate is not None and bool(self.predicate(span))
        except Exception as error:
            state.warn(f"is_tool_span raised {type(error).__name__}, which counts as False")
            return False


def _attributes_of(span: Any) -> Mapping[str, Any]:
    """The SDK's own dict where it is known: a miss in the public mapping costs an exception."""
    try:
        attributes: Mapping[str, Any] = span._attributes._dict
    except AttributeError:
        return span.attributes or {}
    return attributes


def _has_marker(attributes: Mapping[str, Any]) -> bool:
    for key, mark in _MARKERS:
        if key in attributes and isinstance(value := attributes[key], str) and value == mark:
            return True
    return False
