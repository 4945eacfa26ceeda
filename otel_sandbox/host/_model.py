"""The host's public types, and records as text that is safe to print. No I/O."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Final

from otel_sandbox._diagnosis.outcome import Outcome
from otel_sandbox._diagnosis.verdicts import Verdict
from otel_sandbox._schema import (
    UNSAFE_CHARACTERS,
    Attr,
    Attributes,
    Stream,
    severity_text,
    with_traceback,
)

# What passes unchanged through a header, a URL and OTEL_EXPORTER_OTLP_HEADERS.
_TOKEN: Final = re.compile(r"[A-Za-z0-9._~+/=-]+")

_CONTROLS: Final = re.compile(f"[{UNSAFE_CHARACTERS}]")


@dataclass(frozen=True, slots=True)
class Call:
    """One tool call, as it stood when it was looked up."""

    trace_id: str
    span_id: str
    worker: str
    tool: str
    outcome: Outcome
    cause: str  # a word or two, such as "SIGSEGV" or "exit 3"; empty unless it failed
    explanation: str  # a sentence, or the whole message that it failed with
    start_ns: int
    end_ns: int | None
    attributes: Attributes = field(repr=False, compare=False)
    # These four are empty unless it failed.
    reason: str = ""
    origin: str = ""
    fingerprint: str = ""
    key_lines: str = field(default="", repr=False)
    rollout: str = ""  # empty if it is in none
    command: str = ""  # empty if none was recorded
    basis: str = ""  # of its reason
    hidden: bool = (
        False  # It has a reason though its outcome is "ok": its output ends in a failure.
    )


@dataclass(frozen=True, slots=True)
class Rollout:
    """One attempt at a task, and whether its result can be trusted."""

    id: str
    task: str | None
    verdict: Verdict
    rerun: bool  # it is invalid or suspect, and no later attempt is valid
    reason: str | None  # of the failure that decided the verdict
    basis: str | None
    why: str
    reward: float | None
    calls: int
    failed: int
    trace_id: str | None  # None for one that has no span
    span_id: str | None


@dataclass(frozen=True, slots=True)
class Worker:
    """One sender. Its outcome is that of its own process, whatever became of its calls."""

    id: str
    service: str
    outcome: Outcome
    explanation: str
    first_ns: int | None
    last_ns: int | None
    calls: int
    failed_calls: int
    running_calls: int
    resource: Attributes = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Record:
    """A line, a grouped traceback, a structured record or an event."""

    number: int  # in order of arrival
    worker: str
    time_ns: int
    severity: int
    body: str
    stream: Stream | None
    scope: str
    event: str | None
    uid: str | None
    trace_id: str | None
    span_id: str | None
    trace_flags: int
    attributes: Attributes = field(compare=False)


@dataclass(frozen=True, slots=True)
class Completeness:
    """How the lines here compare with what the sandbox says it captured."""

    lines: int  # in the store
    missing: int  # dropped by the sandbox, not delivered yet, or removed to make room
    closed: bool  # the sandbox has given a final count for all of the output
    uncounted_gap: bool  # more is missing, and nobody knows how much

    @property
    def complete(self) -> bool:
        return self.closed and not self.missing and not self.uncounted_gap


def _new_token() -> str:
    return secrets.token_urlsafe(24)


@dataclass(frozen=True)
class Tokens:
    """Sandboxes get `send`, which cannot read. People get `read`, which cannot send."""

    send: str = field(default_factory=_new_token, repr=False)
    read: str = field(default_factory=_new_token, repr=False)

    def __post_init__(self) -> None:
        if not (_TOKEN.fullmatch(self.send) and _TOKEN.fullmatch(self.read)):
            raise ValueError("a token must be made of letters, digits and . _ ~ + / = -")
        if self.send == self.read:
            raise ValueError("the two tokens must differ, or every sandbox could read the others")


def values(record: Any, *without: str) -> dict[str, Any]:
    """The fields of a dataclass, which `dataclasses.asdict` would copy slowly and deeply."""
    return {name: getattr(record, name) for name in record.__match_args__ if name not in without}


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
