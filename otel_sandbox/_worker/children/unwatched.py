"""Processes that the hooks on `subprocess` leave alone."""

from __future__ import annotations

import functools
import subprocess
from typing import Any


def start_unwatched(*args: Any, **options: Any) -> subprocess.Popen[bytes]:
    """Only starts the process, which the caller then reaps and reports."""
    process: subprocess.Popen[bytes] = _unwatched(subprocess.Popen)(*args, **options)
    return process


@functools.cache
def _unwatched(popen: type) -> type:
    """Of the class that is in use now. gevent's patching breaks the standard one."""
    return type("Unwatched", (popen,), {"unwatched": True, "__del__": lambda _: None})
