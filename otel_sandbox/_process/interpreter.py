"""What this Python needs in order to start again, as one of our small helpers."""

from __future__ import annotations

import os


def bare_environment() -> dict[str, str]:
    return {
        name: os.environ[name] for name in ("PYTHONHOME", "LD_LIBRARY_PATH") if name in os.environ
    }
