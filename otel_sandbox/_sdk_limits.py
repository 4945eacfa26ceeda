"""The SDK's limits on spans. It raises for a mistyped one, even as it is imported."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Final

COUNT_LIMITS: Final = (
    "OTEL_ATTRIBUTE_COUNT_LIMIT",
    "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT",
    "OTEL_SPAN_EVENT_COUNT_LIMIT",
    "OTEL_SPAN_LINK_COUNT_LIMIT",
    "OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT",
    "OTEL_LINK_ATTRIBUTE_COUNT_LIMIT",
)
_LENGTH_LIMITS: Final = (
    "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT",
    "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT",
)


def parse_limit(value: str) -> int | None:
    """As the SDK reads it. None for what it refuses."""
    try:
        return number if (number := int(value)) >= 0 else None
    except ValueError:
        return None


def is_mistyped(environ: Mapping[str, str], name: str) -> bool:
    value = environ.get(name, "").strip()
    return bool(value) and parse_limit(value) is None


def has_limits(environ: Mapping[str, str]) -> bool:
    """Whether a limit is set, and to something that the SDK takes."""
    names = (*COUNT_LIMITS, *_LENGTH_LIMITS)
    return any(name in environ and not is_mistyped(environ, name) for name in names)


@contextmanager
def mistyped_limits_hidden() -> Iterator[None]:
    """For importing the SDK and making a provider of our own, which then takes the defaults."""
    names = [name for name in (*COUNT_LIMITS, *_LENGTH_LIMITS) if is_mistyped(os.environ, name)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
