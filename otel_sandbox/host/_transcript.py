"""Records as text that is safe to print. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Final

from otel_sandbox._schema import UNSAFE_CHARACTERS, Attr, severity_text, with_traceback
from otel_sandbox.host._model import Record

_CONTROLS: Final = re.compile(f"[{UNSAFE_CHARACTERS}]")


def visible(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def full_text(record: Record) -> str:
    """The body, and the traceback that a structured record keeps beside it."""
    return record.body if record.stream else with_traceback(record.body, record.attributes)


def transcript(lines: Iterable[Record], rule: str = "") -> Iterator[str]:
    """Pieces to be joined as they are, from records that were read with `joined`.

    A `rule` on both sides of each event sets it apart from what the workload printed.
    """
    unfinished = None
    for record in lines:
        writer = (record.stream, record.span_id)
        before = "\n" if unfinished not in (None, writer) else ""
        goes_on = record.stream and record.attributes.get(Attr.LINE_END) is False
        unfinished = writer if goes_on else None
        yield before + visible(_line(record, rule)) + ("" if unfinished else "\n")
    if unfinished:
        yield "\n"


def _line(record: Record, rule: str) -> str:
    if record.stream:
        return record.body
    if record.event:
        event = f"[{record.event}] {record.body}".rstrip()
        return f"{rule} {event} {rule}" if rule else event
    level = severity_text(record.severity) if record.severity else ""
    return f"[{f'{level} {record.scope}'.strip() or 'log'}] {full_text(record)}"
