"""`rollout`: one attempt at a task, as a span whose id marks all that happens inside it."""

from __future__ import annotations

import os
from types import TracebackType
from typing import Any, Final

from opentelemetry import context, trace
from opentelemetry.trace import Link, Span

from otel_sandbox import _settings
from otel_sandbox._schema import ROLLOUT_PREFIX, Attr
from otel_sandbox._text.decode import printable, shortened
from otel_sandbox._worker import installed, state
from otel_sandbox._worker.calls import ROLLOUT_IN_CONTEXT, Call
from otel_sandbox._worker.faults import contained
from otel_sandbox._worker.sdk.tracing import inherited_span
from otel_sandbox._worker.tool_call import record_exception

# With these, the span stays far below what the mailbox and a receiver take.
_MAX_KEYWORDS: Final = 64
_MAX_ITEMS: Final = 16
_VALUE_BYTES: Final = 512
_SCALARS: Final = (str, bool, int, float)


class Rollout:
    """One rollout, as a context manager for `with` or `async with`."""

    def __init__(self, id: str | int, keywords: dict[str, Any]) -> None:
        if not isinstance(id, str | int) or isinstance(id, bool):
            raise TypeError(f"a rollout's id cannot be {id!r}: use a string or an integer")
        self._id: str = _settings.parse("rollout", id, "a rollout's id")
        if len(keywords) > _MAX_KEYWORDS:
            raise ValueError(f"a rollout takes {_MAX_KEYWORDS} keywords at most")
        for name, value in keywords.items():
            items = value if isinstance(value, list | tuple) else [value]
            if value is not None and not all(isinstance(item, _SCALARS) for item in items):
                raise TypeError(
                    f"{name} cannot be a {type(value).__name__}: "
                    "use a string, a number, a bool or a list of those"
                )
        self._given = {name: value for name, value in keywords.items() if value is not None}
        self._span: Span | None = None

    @property
    def span(self) -> Span:
        """The rollout's span, for a score or another result."""
        if self._span is None:
            raise RuntimeError("the rollout has not started: use it in a `with` statement")
        return self._span

    def __enter__(self) -> Rollout:
        if self._span is not None:
            raise RuntimeError("a rollout can be entered once: call `rollout` again")
        self._span, self._pid = trace.INVALID_SPAN, 0
        with contained:
            self._start()
        return self

    def _start(self) -> None:
        redactor = state.redactor()
        self._id = redactor.text(self._id)
        attributes = {
            ROLLOUT_PREFIX + _bounded(name): _bounded(value)
            for name, value in redactor.attributes(self._given).items()
        }
        session, self._around, self._pid = installed.session(), context.get_current(), os.getpid()
        # Under TRACEPARENT, all of a worker's rollouts would be one trace. So that is only a link.
        is_root = not trace.get_current_span().get_span_context().is_valid
        inherited = inherited_span() if is_root else None
        self._span = span = installed.tracer().start_span(
            "rollout",
            attributes={**attributes, Attr.ROLLOUT: self._id},
            links=[Link(inherited.get_span_context())] if inherited else None,
        )
        if session is not None:
            with contained:
                session.describe_provider()
                session.tracing.remember_current(self._around)
                session.announce(span)
        context.attach(
            context.set_value(ROLLOUT_IN_CONTEXT, self._id, trace.set_span_in_context(span))
        )

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with contained:
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        # A generator may be collected or resumed in another context, not ours to reset.
        if context.get_value(ROLLOUT_IN_CONTEXT) is self._id:
            context.attach(self._around)
        if os.getpid() != self._pid:
            return  # A forked child is leaving its parent's rollout.
        if error is not None and not isinstance(error, GeneratorExit):
            with contained:
                record_exception(Call(self.span, "rollout"), error)
        self.span.end()

    async def __aenter__(self) -> Rollout:
        return self.__enter__()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.__exit__(kind, error, traceback)


def _bounded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_bounded(item) for item in value[:_MAX_ITEMS]]
        return items if len(set(map(type, items))) < 2 else [*map(str, items)]
    if isinstance(value, str) or (isinstance(value, int) and value.bit_length() > 63):
        return shortened(printable(str(value)), _VALUE_BYTES)
    return value


def rollout(id: str | int, **attributes: Any) -> Rollout:
    """A span for one attempt at a task. Its calls, children and events carry `id`.

    Each keyword becomes an attribute of the span, under `sandbox.rollout.`.
    """
    return Rollout(id, attributes)
