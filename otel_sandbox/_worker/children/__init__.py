"""Hooks that give every child of the worker a span, a channel and an exit event."""

from __future__ import annotations


def install(patches: object) -> None:
    """Hook the ways of starting a child."""
