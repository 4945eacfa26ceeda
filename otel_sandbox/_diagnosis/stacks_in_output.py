"""The frames that belong to an error's line. Each is an index into a stream's rows."""

from __future__ import annotations

import itertools
from typing import Final

from otel_sandbox._diagnosis.reading import Row

_FRAMES_SEEN: Final = 60


def python_frames(rows: list[Row], index: int) -> list[int]:
    """Of the traceback that ends with this row, from the innermost out."""
    above = range(index - 1, max(index - 3 * _FRAMES_SEEN, -1), -1)
    inside = itertools.takewhile(lambda at: rows[at].is_source or 'File "' in rows[at].text, above)
    return [at for at in inside if rows[at].kind == "frame"]


def frames_below(rows: list[Row], index: int) -> list[int]:
    """Of the stack that follows this row, as most runtimes print it: the innermost first."""
    frames: list[int] = []
    for at in range(index + 1, min(index + _FRAMES_SEEN, len(rows))):
        if rows[at].after_gap or at > (frames[-1] + 1 if frames else index + 6):
            break
        if rows[at].text.startswith("Traceback"):
            break
        if rows[at].kind == "frame":
            frames.append(at)
    return frames
