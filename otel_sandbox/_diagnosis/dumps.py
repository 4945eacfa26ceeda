"""Crash dumps: Python's faulthandler's and Go's. They list the innermost frame first."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

TITLES: Final = ("Fatal Python error:", "panic:", "fatal error:")

_STACK: Final = re.compile(r"(Current thread|Thread 0x|Stack \(|goroutine \d|runtime stack)")
# What a dump from the child of `call` shows beyond the user's own frames.
_CALL_MACHINERY: Final = (
    rb'(?m)^  File ".*function_child\.py", line \d+ in _answer\n(?:  File ".*\n|  \.\.\.\n)*'
    rb"|^\nCurrent thread's C stack trace.*\n(?:  .*\n)*"
    rb"|^\nExtension modules: .*\n"
)


class Dump(NamedTuple):
    """Where its parts are among the lines that were searched."""

    header: range  # from its title up to its first stack
    crashing_stack: int  # Other threads' stacks may come before this one.


def last_dump(lines: Sequence[str]) -> Dump | None:
    title = next((n for n in reversed(range(len(lines))) if lines[n].startswith(TITLES)), None)
    if title is None:
        return None
    stacks = [n for n in range(title, len(lines)) if _STACK.match(lines[n])] or [title + 1]
    crashing = next((n for n in stacks[1:] if lines[n].startswith("Current thread 0x")), stacks[0])
    return Dump(range(title, stacks[0]), crashing)


def without_call_machinery(stderr: bytes) -> bytes:
    return re.sub(_CALL_MACHINERY, b"", stderr)
