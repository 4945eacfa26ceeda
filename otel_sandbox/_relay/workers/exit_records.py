"""The records that tell of a process's end."""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import Final

from otel_sandbox._diagnosis import exit_report
from otel_sandbox._journal.recover import reconstruct
from otel_sandbox._relay.output.owner import Owner
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import (
    INFO,
    STATUS_ERROR,
    Attr,
    Attributes,
    Event,
    ProcessExit,
    Span,
    SpanEvent,
    SpanIds,
)

# The `detail` of a worker that ran its exit handlers, on a system that does not tell its status.
ORDERLY: Final = "orderly"
_OF_WORKER: Final[dict[str, object]] = {Attr.EXIT_OF_WORKER: True}


def with_exception(exit: ProcessExit, owner: Owner) -> ProcessExit:
    if exit_report.is_abnormal(exit) and exit.exception_type is None:
        return exit._replace(exception_type=owner.exception_type)
    return exit


def worker_exit_event(worker: Worker, exit: ProcessExit) -> None:
    """It lies on the call that the death cut short, if there is just one."""
    owner = worker.sole_call or worker.base
    exit_event(worker, owner, exit, owner.tool, _OF_WORKER)


def exit_event(
    worker: Worker, owner: Owner, exit: ProcessExit, tool: str, more: Attributes | None = None
) -> None:
    severity, body = exit_report.severity(exit), exit_report.sentence(exit, tool)
    if exit.detail == ORDERLY:
        severity = INFO
        subject = exit_report.subject(exit, tool)
        body = f"{subject} shut down, and the system did not give its exit code."
    attributes = {**exit_report.attributes(exit, tool), **(more or {})}
    worker.context.recorder.event(
        worker.context.resource, owner.ids, Event.EXIT, severity, body, attributes
    )


def take_inherited_spans(
    worker: Worker, inherited: dict[int, Span], others: Collection[SpanIds]
) -> None:
    """Open spans that an earlier relay knew are the last worker's, but for a supervisor's."""
    for span_id, span in list(inherited.items()):
        if span.ids not in others or (worker.hello.supervises and span.ids == worker.base.ids):
            worker.owner(span_id)
            worker.spans.open[span_id] = inherited.pop(span_id)


def close_spans(worker: Worker, exit: ProcessExit | None) -> None:
    """Innermost first. Without an `exit`, the process lives on and has only stopped capture."""
    now = time.time_ns()
    while worker.spans.open:
        span_id, span = worker.spans.open.popitem()
        if exit is None:
            attributes = {**span.attributes, Attr.RECONSTRUCTED: True}
            worker.spans.end(span._replace(end_ns=now, attributes=attributes))
            continue
        owner = worker.owners.get(span_id, worker.base)
        is_child = owner is not worker.base and not owner.tool
        message = exit_report.sentence(exit, owner.tool)
        events = []
        if is_child:
            message = f"Its parent {message}"  # How the child itself ends is not known.
        else:
            events.append(
                SpanEvent(Event.EXIT, now, exit_report.attributes(exit, owner.tool) | _OF_WORKER)
            )
        if worker.context.recorder.settings.span_output != "none":
            is_call = owner is not worker.base and not is_child
            tail = owner.tail(worker.ambiguous if is_call else None)
            events.append(SpanEvent(Event.OUTPUT, now, tail))
        worker.spans.end(reconstruct(span, now, message, exit_report.error_type(exit), events))


def end_command_span(supervisor: Worker, exit: ProcessExit, inherited: dict[int, Span]) -> None:
    command, now = supervisor.base, time.time_ns()
    span = supervisor.spans.open.get(command.ids.span_id) or inherited[command.ids.span_id]
    process = exit_report.attributes(exit)
    attributes = {k: v for k, v in process.items() if k in (Attr.PID, Attr.EXIT_CODE)}
    span = span._replace(
        end_ns=max(now, span.start_ns), attributes={**span.attributes, **attributes}
    )
    failed = exit_report.is_abnormal(exit)
    if failed:
        span = span._replace(
            attributes={**span.attributes, Attr.ERROR_TYPE: exit_report.error_type(exit)},
            status=STATUS_ERROR,
            status_message=exit_report.sentence(exit, command.tool),
            events=(SpanEvent(Event.EXIT, now, exit_report.attributes(exit, command.tool)),),
        )
    span_output = supervisor.context.recorder.settings.span_output
    if span_output == "all" or (failed and span_output == "failed"):
        span = span._replace(events=(*span.events, SpanEvent(Event.OUTPUT, now, command.tail())))
    supervisor.spans.see(span)
