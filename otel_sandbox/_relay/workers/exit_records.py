"""The records that tell of a process's end."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from typing import Final

from otel_sandbox._diagnosis import exit_report, panes, spans
from otel_sandbox._diagnosis.failure import NO_OUTPUT, digest
from otel_sandbox._relay.output.owner import Owner
from otel_sandbox._relay.workers.worker import Worker
from otel_sandbox._schema import (
    INFO,
    SCOPE,
    Attr,
    Attributes,
    Event,
    ProcessExit,
    Span,
    SpanIds,
    rollout_attributes,
)

# The `detail` of a worker that ran its exit handlers, on a system that does not tell its status.
ORDERLY: Final = "orderly"
_OF_WORKER: Final[dict[str, object]] = {Attr.EXIT_OF_WORKER: True}


def with_exception(exit: ProcessExit, owner: Owner) -> ProcessExit:
    return exit_report.with_exception(exit, owner.exception_type)


def worker_exit_event(worker: Worker, exit: ProcessExit) -> None:
    """It lies on the call that the death cut short, if there is just one."""
    owner = worker.sole_call or worker.base
    # Or in the rollout, if there is just one.
    rollouts = {span.attributes.get(Attr.ROLLOUT, "") for span in worker.spans.open.values()} - {""}
    sole_rollout = rollouts.pop() if len(rollouts) == 1 and owner is worker.base else ""
    more = _OF_WORKER | rollout_attributes(sole_rollout)
    speaker = worker.sole_call or worker.last_words
    if speaker is not owner and exit_report.is_abnormal(exit):
        # A reader has all of the worker's lines, and could not tell which were its last words.
        more[Attr.KEY_LINES] = digest(speaker.kept()).key_lines
    exit_event(worker, owner, exit, owner.tool, more, speaker)
    worker.has_exit_event = True


def capture_end_event(worker: Worker, exit: ProcessExit | None, live: Iterable[Worker]) -> None:
    """For a worker with no exit event of its own: it has uninstalled, or its parent tells of it.

    Readers take all processes under one id for one worker, so the last of them speaks.
    """
    resource = worker.context.resource
    sharing = _others_with_id(resource.get(Attr.INSTANCE_ID), worker, live)
    for other in sharing:
        other.has_exit_event |= worker.has_exit_event and other.hello.supervises
    if not (sharing or worker.has_exit_event):
        worker.base.log(spans.capture_end(resource, time.time_ns(), exit))
    if not sharing:
        worker.context.recorder.worker_ids.discard(resource.get(Attr.INSTANCE_ID))


def change_resource(worker: Worker, resource: Attributes, live: Iterable[Worker]) -> None:
    """The SDK gives a provider an id of its own. To a reader, the earlier id would run for ever."""
    before, recorder = worker.context.resource, worker.context.recorder
    old_id, new_id = before.get(Attr.INSTANCE_ID), resource.get(Attr.INSTANCE_ID)
    worker.context.resource = resource
    if old_id == new_id:
        return
    for span in list(worker.spans.open.values()):
        if span.resource is before:
            worker.spans.see(span._replace(resource=resource))
    if old_id in recorder.worker_ids and not _others_with_id(old_id, worker, live):
        body = f"It goes on as worker {new_id}, the id that its tracer provider has."
        worker.base.log(spans.capture_end(before, time.time_ns())._replace(body=body))
        recorder.worker_ids.discard(old_id)


def _others_with_id(instance: object, worker: Worker, live: Iterable[Worker]) -> list[Worker]:
    others = (other for other in live if other is not worker)
    return [other for other in others if other.context.resource.get(Attr.INSTANCE_ID) == instance]


def exit_event(
    worker: Worker,
    owner: Owner,
    exit: ProcessExit,
    tool: str,
    more: Attributes | None = None,
    speaker: Owner | None = None,
) -> None:
    """The output of `speaker` explains it, or else that of `owner`."""
    severity, body = exit_report.severity(exit), exit_report.sentence(exit, tool)
    if exit.detail == ORDERLY:
        severity = INFO
        subject = exit_report.subject(exit, tool)
        body = f"{subject} shut down, and the system did not give its exit code."
    attributes = {**exit_report.attributes(exit, tool), **(more or {})}
    if severity > INFO and Attr.REASON not in attributes:
        attributes |= spans.diagnose_process(exit, digest((speaker or owner).kept())).attributes()
    owner.event(Event.EXIT, severity, body, attributes)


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
    now, settings = time.time_ns(), worker.context.recorder.settings
    base = worker.last_words
    speaker, last_words = worker.sole_call or base, None
    ended_well = exit is not None and (exit.code == 0 or exit.detail == ORDERLY)
    while worker.spans.open:
        span_id, span = worker.spans.open.popitem()
        # The application left a span of its own open as it ended well. That is no failure.
        is_left_open = ended_well and span.scope != SCOPE and span_id not in worker.owners
        if exit is None or is_left_open:
            attributes = {**span.attributes, Attr.RECONSTRUCTED: True}
            worker.spans.end(span._replace(end_ns=now, attributes=attributes))
            continue
        owner = worker.owners.get(span_id, base)
        is_child = owner is not base and not owner.tool
        is_call = owner is not base and not is_child
        tail = None
        if spans.wants_tail(settings.span_output, failed=True):
            tail = owner.tail(worker.ambiguous if is_call else None)
        last_words = last_words or digest(speaker.kept())
        ended = spans.reconstruct(
            span,
            now,
            exit,
            tail,
            digest(owner.kept()),
            last_words=last_words,
            in_attribute=worker.hello.span_output_attributes,
            tool=owner.tool,
            is_child=is_child,
            last_child=worker.spans.last_child.get(span_id),
        )
        worker.spans.end(ended)


def end_command_span(
    supervisor: Worker, exit: ProcessExit, speaker: Owner, inherited: dict[int, Span]
) -> None:
    command, now = supervisor.base, time.time_ns()
    span = supervisor.spans.open.get(command.ids.span_id) or inherited[command.ids.span_id]
    if exit.pid is not None:
        span = span._replace(attributes={**span.attributes, Attr.PID: exit.pid})
    settings, failed = supervisor.context.recorder.settings, exit_report.is_abnormal(exit)
    ending = spans.process_ending(
        exit,
        command.tool,
        speaker.tail() if spans.wants_tail(settings.span_output, failed=failed) else None,
        digest(speaker.kept()) if failed else NO_OUTPUT,
        in_attribute=settings.span_output_attributes,
    )
    span = ending.applied_to(span, now)
    has_panes = failed and command.tool and settings.span_output_attributes
    supervisor.spans.see(panes.added_to(span) if has_panes else span)
