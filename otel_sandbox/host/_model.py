"""What queries return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from otel_sandbox._diagnosis.outcome import Outcome
from otel_sandbox._diagnosis.verdicts import Verdict
from otel_sandbox._schema import Attributes, Stream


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


def values(record: Any, *without: str) -> dict[str, Any]:
    """The fields of a dataclass, which `dataclasses.asdict` would copy slowly and deeply."""
    return {name: getattr(record, name) for name in record.__match_args__ if name not in without}
