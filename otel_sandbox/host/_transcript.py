"""Records as text that is safe to print. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Final

from otel_sandbox._schema import UNSAFE_CHARACTERS, Attr, severity_text, with_traceback
from otel_sandbox.host._model import Record

_CONTROLS: Final = re.compile(f"[{UNSAFE_CHARACTERS}]")
_LONGEST_CHARACTER: Final = 4  # bytes


def visible(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def full_text(record: Record) -> str:
    """The body, and the traceback that a structured record keeps beside it."""
    return record.body if record.stream else with_traceback(record.body, record.attributes)


def transcript(records: Iterable[Record]) -> Iterator[str]:
    """Pieces to be joined as they are. The fragments of a long line become one line again."""
    unfinished, previous_size = None, 0
    for record in records:
        fragment = record.stream and record.attributes.get(Attr.PARTIAL)
        writer = (record.stream, record.span_id) if fragment else None
        goes_on = writer is not None and writer == unfinished
        before = "\n" if unfinished and not goes_on else ""
        # Nothing marks a line's last fragment, except that the others were cut to one size.
        size = len(record.body.encode()) if fragment else 0
        is_last = goes_on and size < previous_size - _LONGEST_CHARACTER
        unfinished, previous_size = None if is_last else writer, size
        yield before + visible(_line(record)) + ("" if unfinished else "\n")
    if unfinished:
        yield "\n"


def _line(record: Record) -> str:
    if record.stream:
        return record.body
    if record.event:
        return f"[{record.event}] {record.body}".rstrip()
    level = severity_text(record.severity) if record.severity else ""
    return f"[{f'{level} {record.scope}'.strip() or 'log'}] {full_text(record)}"
