"""Where a Python traceback ends.

Nothing marks the further lines of a message, or an exception's notes, off from whatever the
program prints next. So they join the traceback only on evidence.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Final

# Only a traceback that reaches the bottom of the stack can have ended the program or its thread.
_UNCAUGHT: Final = re.compile(
    rb'\):\n  File ".*", line \d+, in (?:<module>|_run_module_as_main|_bootstrap(?:_inner)?)\n'
)
_RAISE_OF_LITERAL: Final = re.compile(rb"""\n    raise [\w.]+\((["'])[^\\\n]*\1\)\n""")
_OTHER_OUTPUT: Final = re.compile(
    rb"\[?(?:DEBUG|INFO|WARN|ERROR|CRITICAL|FATAL)|\[?\d[\d:/-]{7}|\{\"|[+$] |===|---"
    rb"|(?:g?make|bash|sh|ninja|error|warning)(?:\[\d+\])?: "
)


def continuation(
    traceback: bytes,
    following: list[bytes],
    stream_paused: bool,
    starts_failure: Callable[[bytes], object],
) -> int:
    """How many of the `following` lines belong to the exception on the traceback's last line."""
    if stream_paused and _may_be_last_words(traceback):
        count = _leading(following, lambda x: not (_OTHER_OUTPUT.match(x) or starts_failure(x)))
    elif traceback.endswith((b":\n", b": \n")):
        count = _leading(following, lambda x: x != b"\n" and not _OTHER_OUTPUT.match(x))
    else:
        last_frame = traceback[traceback.rfind(b'  File "') : traceback.rfind(b"\n", 0, -1)]
        count = last_frame.count(b"\\n") if b"raise " in last_frame else 0
        count = min(count, len(following))
        count += _leading(following[count:], lambda x: x[0] in b" \t" and not starts_failure(x))
    while count and following[count - 1].isspace():
        count -= 1
    return count


def _may_be_last_words(traceback: bytes) -> bool:
    last = traceback[max(traceback.rfind(b"Traceback (most"), 0) :]
    # An exception that was made and raised in the only frame has had no chance to get a note.
    is_bare = last.count(b'\n  File "') == 1 and _RAISE_OF_LITERAL.search(last)
    return bool(_UNCAUGHT.search(last)) and not is_bare


def _leading(lines: list[bytes], belongs: Callable[[bytes], bool]) -> int:
    return next((index for index, line in enumerate(lines) if not belongs(line)), len(lines))
