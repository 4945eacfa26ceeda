"""Telemetry names, and the records that the journal stores and OTLP carries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple, TypedDict

Stream = Literal["stdout", "stderr"]
Attribution = Literal["child", "context", "sole_call", "ambiguous", "worker"]
Cause = Literal[
    "exited", "signaled", "oom", "timeout", "cancelled", "spawn_failed", "stream_error", "unknown"
]
Attributes = Mapping[str, Any]

STREAMS: Final[tuple[Stream, Stream]] = ("stdout", "stderr")
STREAM_FD: Final[Mapping[Stream, int]] = {"stdout": 1, "stderr": 2}

SCOPE: Final = "otel_sandbox"
STREAM_SCOPE: Final[Mapping[Stream, str]] = {stream: f"{SCOPE}.{stream}" for stream in STREAMS}

COUNTER_DIGITS: Final = 12  # of a record's uid
# As a class of a pattern: what would steer a terminal, or reorder or break the text around it.
# Tab and newline are not among them.
UNSAFE_CHARACTERS: Final = (
    r"\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
)
SAMPLED: Final = 1  # the trace flag
# The one reason for a gap whose lines were recorded all the same.
CONTAINER_LOG: Final = "container_log"

DEBUG: Final = 5
INFO: Final = 9
WARN: Final = 13
ERROR: Final = 17
FATAL: Final = 21
_SEVERITY_TEXTS: Final = ("TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL")

# Span kinds and status codes, numbered as the Python API numbers them.
KIND_INTERNAL: Final = 0
KIND_CLIENT: Final = 2
STATUS_UNSET: Final = 0
STATUS_ERROR: Final = 2


class Event:
    """Names of log events and span events."""

    CALL_RUNNING: Final = "sandbox.call.running"
    CAPTURE_END: Final = "sandbox.capture.end"
    CGROUP: Final = "sandbox.cgroup"
    CLOSED: Final = "sandbox.output.closed"
    EXCEPTION: Final = "exception"
    EXIT: Final = "sandbox.process.exit"
    GAP: Final = "sandbox.output.gap"
    HELD_OPEN: Final = "sandbox.stream.held_open"
    OUTPUT: Final = "sandbox.output"
    SNAPSHOT: Final = "sandbox.process.snapshot"
    STREAM_ERROR: Final = "sandbox.stream.error"


class Attr:
    """Attribute names."""

    ATTRIBUTION: Final = "sandbox.attribution"
    BASIS: Final = "sandbox.failure.basis"
    CALL_ID: Final = "gen_ai.tool.call.id"
    CAUSE: Final = "sandbox.failure.cause"
    CLIENT: Final = "sandbox.client"
    CODE_FILE: Final = "code.file.path"
    CODE_FUNCTION: Final = "code.function.name"
    CODE_LINE: Final = "code.line.number"
    CODE_STACKTRACE: Final = "code.stacktrace"
    COMMAND_ARGS: Final = "process.command_args"
    COMMAND_LINE: Final = "process.command_line"
    CONTAINER_GONE: Final = "sandbox.exit.container_gone"
    CORE_DUMPED: Final = "sandbox.exit.core_dumped"
    CPU_TIME: Final = "sandbox.exit.cpu_time"
    ERRNO: Final = "sandbox.stream.errno"
    ERROR_TYPE: Final = "error.type"
    EXCEPTION_MESSAGE: Final = "exception.message"
    EXCEPTION_STACKTRACE: Final = "exception.stacktrace"
    EXCEPTION_TYPE: Final = "exception.type"
    EXECUTABLE: Final = "process.executable.name"
    EXIT_ABANDONED: Final = "sandbox.exit.abandoned"
    EXIT_CAUSE: Final = "sandbox.exit.cause"
    EXIT_CODE: Final = "process.exit.code"
    EXIT_REPORTED: Final = "sandbox.exit.reported"
    EXIT_SIGNAL: Final = "sandbox.exit.signal"
    EXIT_ORDERLY: Final = "sandbox.exit.orderly"
    EXIT_OF_WORKER: Final = "sandbox.exit.worker"
    FINGERPRINT: Final = "sandbox.failure.fingerprint"
    GAP_BYTES: Final = "sandbox.gap.bytes"
    GAP_FAILED: Final = "sandbox.gap.failed"
    GAP_LINES: Final = "sandbox.gap.lines"
    GAP_REASON: Final = "sandbox.gap.reason"
    GAP_SPANS: Final = "sandbox.gap.spans"
    HEADLINE: Final = "sandbox.output.headline"
    HELPER: Final = "sandbox.helper"
    HIDDEN: Final = "sandbox.failure.hidden"
    INPUT: Final = "input.value"
    INSTANCE_ID: Final = "service.instance.id"
    IOSTREAM: Final = "log.iostream"
    KEY_LINES: Final = "sandbox.output.key_lines"
    KILLED_BY_WORKER: Final = "sandbox.exit.killed_by_worker"
    LIKELY_SIGNAL: Final = "sandbox.exit.likely_signal"
    LINE_END: Final = "sandbox.line_end"
    LIMIT: Final = "sandbox.exit.limit"
    MERGED: Final = "sandbox.streams_merged"
    MEMORY_LIMIT: Final = "sandbox.cgroup.memory_limit"
    OOM_GROUP: Final = "sandbox.cgroup.oom_group"
    OOM_SUSPECTED: Final = "sandbox.exit.oom_suspected"
    OPERATION: Final = "gen_ai.operation.name"
    ORIGIN: Final = "sandbox.failure.origin"
    OUTPUT: Final = "output.value"
    PARTIAL: Final = "sandbox.partial"
    PEAK_MEMORY: Final = "sandbox.exit.peak_memory"
    PID: Final = "process.pid"
    REASON: Final = "sandbox.failure.reason"
    RECONSTRUCTED: Final = "sandbox.reconstructed"
    RESENT: Final = "sandbox.resent"
    REWARD: Final = "reward"
    ROLLOUT: Final = "sandbox.rollout.id"
    TURN_OF: Final = "sandbox.turn_of"  # on another library's span of an agent's run: the rollout
    SERVICE_NAME: Final = "service.name"
    SNAPSHOT_OMITTED: Final = "sandbox.snapshot.omitted"
    SNAPSHOT_PROCESSES: Final = "sandbox.snapshot.processes"
    SNAPSHOT_SILENT_FOR: Final = "sandbox.snapshot.silent_for"
    SNAPSHOT_STACKS: Final = "sandbox.snapshot.stacks"
    SNAPSHOT_SUMMARY: Final = "sandbox.snapshot.summary"
    SNAPSHOT_TRIGGER: Final = "sandbox.snapshot.trigger"
    SURVIVORS: Final = "sandbox.exit.survivors"
    TAIL_MISSING: Final = "sandbox.tail.missing"
    THREAD_NAME: Final = "thread.name"
    TOOL_NAME: Final = "gen_ai.tool.name"
    TRUNCATED: Final = "sandbox.truncated"
    UID: Final = "log.record.uid"
    VERDICT: Final = "sandbox.verdict"
    VERDICT_CALLS: Final = "sandbox.verdict.calls"
    VERDICT_FAILED: Final = "sandbox.verdict.failed"
    VERDICT_WHY: Final = "sandbox.verdict.why"

    TAIL: Final[Mapping[Stream, str]] = {s: f"sandbox.{s}.tail" for s in STREAMS}
    # On `sandbox.output.closed`. Lines count log records, and include those counted in gaps.
    LINES: Final[Mapping[Stream, str]] = {s: f"sandbox.{s}.lines" for s in STREAMS}
    BYTES: Final[Mapping[Stream, str]] = {s: f"sandbox.{s}.bytes" for s in STREAMS}


ROLLOUT_PREFIX: Final = "sandbox.rollout."  # of the attributes that a rollout's keywords become
ROLLOUT_SPAN: Final = "rollout"
# Langfuse's SDK, and other filters, keep only the spans that have such attributes.
ROLLOUT_MARKERS: Final[Mapping[str, str]] = {
    Attr.OPERATION: "invoke_workflow",
    "openinference.span.kind": "CHAIN",
}
EXECUTE_TOOL: Final = "execute_tool"
# Any one of these attributes, with this value, makes a span a tool call.
TOOL_MARKERS: Final[Mapping[str, str]] = {
    Attr.OPERATION: EXECUTE_TOOL,
    "openinference.span.kind": "TOOL",
    "traceloop.span.kind": "tool",
    "lmnr.span.type": "TOOL",
}
# What other libraries name a rollout by.
CONVERSATION_IDS: Final = (
    "gen_ai.conversation.id",
    "session.id",
    "lmnr.association.properties.session_id",
)
TOOL_NAMES: Final = (Attr.TOOL_NAME, "tool.name", "traceloop.entity.name")  # the first that is set
# Where libraries put a tool's arguments, and its result.
INPUT_ATTRIBUTES: Final = (
    "gen_ai.tool.call.arguments",
    Attr.INPUT,
    "lmnr.span.input",
    "traceloop.entity.input",
    "tool_arguments",
    "gcp.vertex.agent.tool_call_args",
    "langfuse.observation.input",
    "mlflow.spanInputs",
)
OUTPUT_ATTRIBUTES: Final = (
    "gen_ai.tool.call.result",
    Attr.OUTPUT,
    "lmnr.span.output",
    "traceloop.entity.output",
    "tool_response",
    "gcp.vertex.agent.tool_response",
    "langfuse.observation.output",
    "mlflow.spanOutputs",
)


class SpanIds(NamedTuple):
    """Where a record belongs in a trace. All zero means on no span."""

    trace_id: int = 0
    span_id: int = 0
    flags: int = 0


NO_SPAN: Final = SpanIds()


class Lines(NamedTuple):
    """A block of plain lines from one stream of one owner; each becomes a log record.

    Line `i` has the timestamp `time_ns + i` and the sequence number `sequence + i`.
    """

    resource: Attributes
    ids: SpanIds
    stream: Stream
    attribution: Attribution
    pid: int  # 0 where it is not known
    time_ns: int
    text: bytes  # valid UTF-8, with "\n" after every line, the last one too
    line_count: int
    severities: bytes = b""  # one severity number per line, or empty when all are INFO
    partial: bool = False  # holds for every line of the block
    sequence: int = 0  # set by the journal
    line_end: bool | None = None  # whether a partial record ends its line; None in old journals
    merged: bool = False  # fds 1 and 2 shared a pipe, so it may have been written to either

    def split(self, count: int, end: int) -> tuple[Lines, Lines]:
        """The first `count` lines, which take `end` bytes, and the rest."""
        text, severities = self.text, self.severities
        first = self._replace(text=text[:end], line_count=count, severities=severities[:count])
        return first, self._replace(
            time_ns=self.time_ns + count,
            text=text[end:],
            line_count=self.line_count - count,
            severities=severities[count:],
            sequence=self.sequence + count,
        )


class Log(NamedTuple):
    """One structured log record: an event, a grouped failure, or a `logging` record."""

    resource: Attributes
    ids: SpanIds
    scope: str
    time_ns: int
    severity: int
    body: str
    attributes: Attributes
    event_name: str = ""
    sequence: int = 0  # set by the journal


class SpanEvent(NamedTuple):
    name: str
    time_ns: int
    attributes: Attributes


class SpanLink(NamedTuple):
    ids: SpanIds
    attributes: Attributes


class SpanDetails(TypedDict, total=False):
    """What OTLP carries of a span, and nothing here reads. What is empty or unknown is left out."""

    resource_schema_url: str
    scope_schema_url: str
    scope_attributes: Attributes
    parent_is_remote: bool
    dropped: Sequence[int]  # attributes, events and links, over the SDK's limits
    event_dropped: Sequence[int]  # attributes, for each event
    links: Sequence[tuple[int, bool, str]]  # for each: attributes dropped, is remote, trace state


class Span(NamedTuple):
    """A span as it starts (`end_ns` is 0) or as it ends."""

    resource: Attributes
    ids: SpanIds
    parent_id: int
    name: str
    kind: int
    start_ns: int
    attributes: Attributes
    end_ns: int = 0
    status: int = STATUS_UNSET
    status_message: str = ""
    events: tuple[SpanEvent, ...] = ()
    links: tuple[SpanLink, ...] = ()
    scope: str = SCOPE
    scope_version: str = ""
    trace_state: str = ""
    # The application's exporters send this span, so it is in the journal only to be read.
    exported_by_application: bool = False
    details: SpanDetails = SpanDetails()


Record = Lines | Log | Span


class ProcessExit(NamedTuple):
    """How a process ended, as far as there is evidence. `None` means not known."""

    pid: int | None
    executable: str
    cause: Cause
    code: int | None = None
    signal: int | None = None
    core_dumped: bool = False
    peak_memory: int | None = None  # bytes
    cpu_time: float | None = None  # seconds, user and system
    oom_suspected: bool = False  # the cgroup counted a kill, which may be another process's
    killed_by_worker: bool = False
    exception_type: str | None = None  # from the last traceback or panic that it printed
    detail: str = ""  # the OS error of a failed spawn or read, or the time limit; never output
    limit: str = ""  # the one that it met, such as "pids.max=64" or "RLIMIT_CPU=10"
    survivors: tuple[str, ...] = ()  # descendants that outlived its timeout, as "sleep (pid 42)"
    reported: bool = False  # by the caller, of a command that ran where we cannot see it
    container_gone: bool = False  # by its engine's word
    may_run_on: bool = False  # only its client was stopped


def line_attributes(
    stream: Stream,
    attribution: Attribution,
    pid: int,
    partial: bool,
    line_end: bool | None,
    merged: bool = False,
) -> dict[str, Any]:
    """Of each record of a block of lines."""
    attributes: dict[str, Any] = {Attr.IOSTREAM: stream, Attr.ATTRIBUTION: attribution}
    if pid:
        attributes[Attr.PID] = pid
    if partial:
        attributes[Attr.PARTIAL] = True
    if line_end is not None:
        attributes[Attr.LINE_END] = line_end
    if merged:
        attributes[Attr.MERGED] = True
    return attributes


def severity_text(number: int) -> str:
    return _SEVERITY_TEXTS[(min(max(number, 1), 24) - 1) // 4]


def is_tool_call(span_attributes: Attributes) -> bool:
    return any(span_attributes.get(name) == value for name, value in TOOL_MARKERS.items())


def is_rollout(span_name: str, attributes: Attributes) -> bool:
    return span_name == ROLLOUT_SPAN and Attr.ROLLOUT in attributes


def called_tool(span_name: str, attributes: Attributes) -> str:
    """The name of the tool that a tool span is a call of."""
    named = next(filter(None, map(attributes.get, TOOL_NAMES)), None)
    return str(named or span_name.removeprefix(f"{EXECUTE_TOOL} "))


def rollout_attributes(rollout: str) -> dict[str, Any]:
    return {Attr.ROLLOUT: rollout} if rollout else {}


def record_uid(run_id: str, sequence: int) -> str:
    return f"{run_id}-{sequence:0{COUNTER_DIGITS}d}"


def with_traceback(body: str, attributes: Attributes) -> str:
    """A structured record as a handler would print it."""
    trace = attributes.get(Attr.EXCEPTION_STACKTRACE)
    if not isinstance(trace, str) or trace.strip() in body:
        return body
    return f"{body}\n{trace.rstrip()}"


def gap_event(
    resource: Attributes,
    ids: SpanIds,
    time_ns: int,
    reason: str,
    lines: int | None,
    size: int | None,
    stream: Stream | None = None,
) -> Log:
    """The record of output that was not kept. A count that cannot be known is left out."""
    counts = {Attr.GAP_LINES: lines, Attr.GAP_BYTES: size, Attr.IOSTREAM: stream}
    attributes = {Attr.GAP_REASON: reason} | {k: v for k, v in counts.items() if v is not None}
    known = [f"{n} {unit}" for n, unit in ((lines, "lines"), (size, "bytes")) if n is not None]
    body = f"Output is missing ({reason}): {', '.join(known) or 'an unknown amount'}."
    return Log(resource, ids, SCOPE, time_ns, WARN, body, attributes, Event.GAP)
