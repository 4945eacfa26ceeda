"""Notices which of an application's spans are tool calls."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from opentelemetry import context

from otel_sandbox._schema import SCOPE, TOOL_MARKERS
from otel_sandbox._worker import state
from otel_sandbox._worker.patches import Patches

Predicate = Callable[[Any], object]


class Spotter:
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
        scope = span.instrumentation_scope
        if scope is not None and scope.name == SCOPE:
            return
        attributes = span.attributes
        # Not `get`: a miss in the SDK's mapping costs an exception, and most spans are no tools.
        marked = any(attributes[k] == TOOL_MARKERS[k] for k in TOOL_MARKERS.keys() & attributes)
        if (marked or self._is_named(span)) and state.session() is not None:
            from otel_sandbox._worker.adoption import adopt

            adopt(span, parent, marked=marked)

    def _is_named(self, span: Any) -> bool:
        try:
            return self.predicate is not None and bool(self.predicate(span))
        except Exception as error:
            state.say(f"is_tool_span raised {type(error).__name__}, which counts as False")
            return False
