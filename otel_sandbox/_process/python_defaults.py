"""What makes a Python child keep its last words: no buffer to lose, and a dump if it crashes."""

from __future__ import annotations

from typing import Final

from otel_sandbox._settings import Settings

_VARIABLES: Final = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}


def python_defaults(settings: Settings) -> dict[str, str]:
    """Variables for a command, unless its environment has them already."""
    return dict(_VARIABLES) if settings.python_defaults else {}
