"""What a process's span holds, and how spans are closed, whoever comes to close them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final, NamedTuple

from otel_sandbox._diagnosis import exit_report, limits, panes
from otel_sandbox._diagnosis.failure import NO_OUTPUT, Diagnosis, Digest, diagnose_exit
from otel_sandbox._diagnosis.outcome import ExitEvent, cause_of
from otel_sandbox._diagnosis.verdicts import is_scored
from otel_sandbox._schema import (
    INFO,
    NO_SPAN,
    SAMPLED,
    SCOPE,
    STATUS_ERROR,
    WARN,
    Attr,
    Attributes,
    Event,
    Log,
    ProcessExit,
    Span,
    SpanEvent,
    is_rollout,
    is_tool_call,
)

ABANDONED: Final = "The worker and its relay ended together, and the cause is unknown."
# As many spans as the SDK's batch processor queues by default.
MAX_QUEUED: Final = 2048


class Ending(NamedTuple):
    """What a span gains as it ends."""

    attributes: Attributes
    events: list[tuple[str, Attributes]]
    error: str | None  # the status message, if it has failed

    def applied_to(self, span: Span, end_ns: int) -> Span:
        end_ns = max(end_ns, span.start_ns, 1)
        events = (SpanEvent(name, end_ns, attributes) for name, attributes in self.events)
        span = span._replace(end_ns=end_ns, events=(*span.events, *events))
        if span.status == STATUS_ERROR and span.status_message:  # The first failure stands.
            return span._replace(attributes={**self.attributes, **span.attributes})
        span = span._replace(attributes={**span.attributes, **self.attributes})
        if self.error is None:
            return span
        return span._replace(status=STATUS_ERROR, status_message=self.error)


def failure_attributes(error_type: str, last_exit: ExitEvent | None) -> dict[str, Any]:
    return {Attr.ERROR_TYPE: error_type, Attr.CAUSE: cause_of(error_type, last_exit)}


def hidden_attributes(diagnosis: Diagnosis, cause: str) -> dict[str, Any]:
    """Of a span that has a failure, though its status says none."""
    return {**diagnosis.attributes(), Attr.CAUSE: cause, Attr.HIDDEN: True}


def wants_tail(span_output: str, *, failed: bool) -> bool:
    """By the setting SPAN_OUTPUT."""
    return span_output == "all" or (failed and span_output == "failed")


def output_ending(tail: Attributes | None, output: Digest, *, in_attribute: bool) -> Ending:
    """What a span gets of its output. `in_attribute` is the setting SPAN_OUTPUT_ATTRIBUTES."""
    chosen = {Attr.KEY_LINES: output.key_lines} if output.key_lines else {}
    said = {**chosen, Attr.HEADLINE: output.headline} if chosen else {}
    events: list[tuple[str, Attributes]] = [(Event.OUTPUT, {**tail, **said})] if tail else []
    return Ending(chosen if in_attribute else {}, events, None)


def diagnose_process(exit: ProcessExit, output: Digest) -> Diagnosis:
    return diagnose_exit(exit_report.attributes(exit), output, exit_report.sentence(exit))


def process_ending(
    exit: ProcessExit,
    tool: str,
    tail: Attributes | None,
    output: Digest = NO_OUTPUT,
    *,
    in_attribute: bool = False,
) -> Ending:
    """For the span of a child, or of the command under `run`."""
    shown, events, _ = output_ending(tail, output, in_attribute=in_attribute)
    attributes = {**shown} if exit.code is None else {**shown, Attr.EXIT_CODE: exit.code}
    if not exit_report.is_abnormal(exit):
        return Ending(attributes, events, None)
    event = ExitEvent(exit_report.attributes(exit, tool))
    attributes |= failure_attributes(event.error_type, event)
    return Ending(
        attributes | diagnose_process(exit, output).attributes(),
        [*events, (Event.EXIT, event.attributes)],
        exit_report.sentence(exit, tool),
    )


def reconstruct(
    span: Span,
    end_ns: int,
    exit: ProcessExit | None,
    tail: Attributes | None,
    output: Digest = NO_OUTPUT,
    *,
    last_words: Digest | None = None,
    in_attribute: bool = False,
    tool: str = "",
    is_child: bool = False,
    cgroup: Attributes | None = None,
    last_child: Attributes | None = None,
) -> Span:
    """Closes a span that a worker's `exit` left open. None means that the relay died with it.

    `output` is the span's own. The worker's `last_words` give one death one fingerprint.
    For `cgroup`, see `_abandonment`. `last_child` may know the command of a call.
    """
    if exit is None:
        message, event = _abandonment(cgroup)
        event[Attr.EXIT_CAUSE] = "unknown"
    else:
        message = exit_report.sentence(exit, tool)
        event = exit_report.attributes(exit, tool) | {Attr.EXIT_OF_WORKER: True}
    events: list[tuple[str, Attributes]] = [(Event.EXIT, event)]
    if is_child:  # How the child itself ends is not known.
        message, events = f"Its parent {message}", []
    failure = failure_attributes(ExitEvent(event).error_type, ExitEvent(event))
    failure |= diagnose_exit(event, last_words or output).attributes()
    shown = output_ending(tail, output, in_attribute=in_attribute)
    attributes = {**failure, **shown.attributes, Attr.RECONSTRUCTED: True}
    if is_rollout(span.name, span.attributes):
        attributes[Attr.VERDICT] = "valid" if is_scored(span.attributes) else "invalid"
    ending = Ending(attributes, events + shown.events, message)
    if ExitEvent(event).orderly:  # Only children were open, and none of them has failed.
        ending = Ending({Attr.RECONSTRUCTED: True}, [], None)
    ended = ending.applied_to(span, end_ns)
    has_panes = is_tool_call(span.attributes) or is_rollout(span.name, span.attributes)
    if in_attribute and has_panes and ending.error:
        ended = panes.added_to(ended, last_child)
    # A span that was not sampled is kept to be read, and nobody sends it.
    return ended._replace(exported_by_application=not span.ids.flags & SAMPLED)


def _abandonment(cgroup: Attributes | None) -> tuple[str, dict[str, Any]]:
    """`cgroup` is the attributes of the run's `sandbox.cgroup` event, if it has one."""
    if not (cgroup and cgroup.get(Attr.OOM_GROUP)):
        return ABANDONED, {Attr.EXIT_ABANDONED: True}
    why = limits.group_kill_words(cgroup.get(Attr.MEMORY_LIMIT))
    message = f"The worker and its relay ended together, probably out of memory: {why}."
    return message, {Attr.EXIT_ABANDONED: True, Attr.OOM_SUSPECTED: True}


def is_abandoned(span: Span) -> bool:
    """Whether it was closed after its worker and its relay had died together."""
    return Attr.RECONSTRUCTED in span.attributes and any(
        event.attributes.get(Attr.EXIT_ABANDONED) for event in span.events
    )


def resent(queued: Iterable[Span], since_ns: int) -> list[Span]:
    """Copies to send of spans that may have died in the application's export queue.

    A duplicate is better than a hole.
    """
    return [
        span._replace(
            attributes={**span.attributes, Attr.RESENT: True}, exported_by_application=False
        )
        for span in queued
        if span.end_ns >= since_ns and span.ids.flags & SAMPLED
    ]


def capture_end(
    resource: Attributes,
    time_ns: int,
    exit: ProcessExit | None = None,
    *,
    abandoned: bool = False,
    cgroup: Attributes | None = None,
) -> Log:
    """The last record of a worker that has no exit event of its own."""
    attributes: Attributes
    if abandoned:
        severity, (body, attributes) = WARN, _abandonment(cgroup)
    elif exit is None:
        severity, body, attributes = INFO, "Capture ended in good order.", {}
    else:
        severity, body = exit_report.severity(exit), exit_report.sentence(exit)
        attributes = exit_report.attributes(exit)
    return Log(resource, NO_SPAN, SCOPE, time_ns, severity, body, attributes, Event.CAPTURE_END)
