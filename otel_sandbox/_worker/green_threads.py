"""gevent and eventlet replace the functions that block with ones that switch to another greenlet.

Our own short waits must not switch: they happen inside a `print`, or under a lock that all the
greenlets of a thread would share.
"""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any, Final


def unpatched(module: str, name: str) -> Any:
    """The standard library's own function or class."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    if patcher := sys.modules.get("eventlet.patcher"):
        return getattr(patcher.original(module), name)
    return getattr(import_module(module), name)


sleep: Final = unpatched("time", "sleep")
poll: Final = unpatched("select", "poll")
